"""A module as an ONNX graph that takes any batch size."""

import io
import warnings

import torch
from torch import nn

from lissom.data.images import Batch


def to_onnx(module: nn.Module, example: Batch) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Tracing is several times quicker than torch.export, and a search exports many models.
        torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(example),
            output_names=["output"],
            dynamic_axes={name: {0: "batch"} for name in (*example, "output")},
            opset_version=18,
            dynamo=False,
        )
    return buffer.getvalue()
