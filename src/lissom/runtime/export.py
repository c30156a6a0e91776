"""A module as an ONNX graph that takes any batch size and text length."""

import io
import warnings

import torch
from torch import nn

from lissom.data.batch import Batch


class _InOrder(nn.Module):
    """Takes a module's tensors by position, as the exporter passes them."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.module(**dict(zip(self.names, tensors, strict=True)))


def traced(
    module: nn.Module,
    example: Batch,
    free: dict[str, dict[int, str]],
    outputs: list[str],
    folded: bool = True,
) -> bytes:
    """`free` names the axes of each input and output that may have any size."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Tracing is several times quicker than torch.export, and a search exports many models.
        torch.onnx.export(
            _InOrder(module, list(example)).eval(),
            tuple(example.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=free,
            opset_version=18,
            do_constant_folding=folded,
            dynamo=False,
        )
    return buffer.getvalue()


def to_onnx(module: nn.Module, example: Batch, folded: bool = True) -> bytes:
    axes = {0: "batch", 1: "length"} if "input_ids" in example else {0: "batch"}
    return traced(
        module, example, {**dict.fromkeys(example, axes), "output": {0: "batch"}}, ["output"], folded
    )
