"""A module as an ONNX graph that takes any batch size and text length."""

import io
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from lissom.data.batch import Batch
from lissom.nn.encoder import Encoder, Headless
from lissom.runtime.onnx_graph import OnnxGraph, external, is_large


class _InOrder(nn.Module):
    """Takes a module's tensors by position, as the exporter passes them."""

    def __init__(self, module: nn.Module, names: list[str], call: Callable[..., Any] | None) -> None:
        super().__init__()
        self.module, self.names, self.call = module, names, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return (self.call or self.module)(**dict(zip(self.names, tensors, strict=True)))


def traced(
    module: nn.Module,
    example: Batch,
    free: dict[str, dict[int, str]],
    outputs: list[str],
    call: Callable[..., Any] | None = None,
) -> OnnxGraph:
    """`free` names the axes that may have any size. `call` runs a part of the module in its place.

    An encoder's graph shares its tensors. Any other has its constants, such as batch norms, folded.
    """
    wrapped, shares = _InOrder(module, list(example), call).eval(), isinstance(module, Encoder | Headless)

    def export(target: Any) -> None:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            # Tracing is several times quicker than torch.export, and a search exports many models.
            torch.onnx.export(
                wrapped,
                tuple(example.values()),
                target,
                input_names=list(example),
                output_names=outputs,
                dynamic_axes=free,
                opset_version=18,
                export_params=not shares,
                do_constant_folding=not shares,
                dynamo=False,
            )

    if not shares:
        # Past 2 GB, the exporter writes a file for each weight beside the graph.
        with tempfile.TemporaryDirectory(prefix="lissom-") as scratch:
            export(file := str(Path(scratch) / "model.onnx"))
            return OnnxGraph.of(onnx.load(file))
    export(buffer := io.BytesIO())
    model, state = onnx.load_from_string(buffer.getvalue()), wrapped.state_dict()
    graph, weights = model.graph, {name: x.contiguous().numpy() for name, x in state.items()}
    read = {name for node in graph.node for name in node.input}
    for name in (port.name for port in graph.input if port.name in weights and port.name in read):
        own = weights[name]
        graph.initializer.append(
            external(name, own) if is_large(own.shape) else onnx.numpy_helper.from_array(own, name)
        )
    ports = [port for port in graph.input if port.name in example]
    del graph.input[:]
    graph.input.extend(ports)
    return OnnxGraph.of(model, weights)


def to_onnx(module: nn.Module, example: Batch) -> OnnxGraph:
    axes = {0: "batch", 1: "length"} if "input_ids" in example else {0: "batch"}
    return traced(module, example, {**dict.fromkeys(example, axes), "output": {0: "batch"}}, ["output"])
