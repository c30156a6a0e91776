"""A module that the back ends can start."""

from functools import cached_property

import torch
from torch import nn

from lissom.data.batch import Batch, as_array, as_arrays, as_tensors
from lissom.nn.encoder import Encoder, Headless
from lissom.runtime import pieces
from lissom.runtime.backends import Startable
from lissom.runtime.graph import Graph, in_float, is_int8
from lissom.runtime.in_pytorch import placed
from lissom.runtime.onnx_graph import OnnxGraph
from lissom.runtime.probe import EXACT_TOLERANCE, HALF_TOLERANCE, Probe, relative_error
from lissom.runtime.tracing import to_onnx


class Program(Startable):
    """Its graph is exported when first needed."""

    example: Batch

    def __init__(self, module: nn.Module, example: Batch, hidden: bool = False) -> None:
        self._module, self.example, self.hidden = module, example, hidden
        encoder = module.encoder if isinstance(module, Headless) else module
        self.spec = encoder.spec if isinstance(encoder, Encoder) else None

    @property
    def module(self) -> nn.Module:
        return self._module

    @cached_property
    def _on_cpu(self) -> tuple[nn.Module, Batch]:
        example = {name: x[:2].cpu() for name, x in self.example.items()}
        return placed(self.module, "cpu", torch.float32), example

    @cached_property
    def onnx(self) -> OnnxGraph:
        return self.module.onnx if isinstance(self.module, Graph) else to_onnx(*self._on_cpu)

    @cached_property
    def pieces(self) -> list[OnnxGraph]:
        return pieces.graphs_of(*self._on_cpu) if pieces.suits(self.module) else []


@torch.no_grad()
def probe_of(module: nn.Module, inputs: Batch, exact: bool = False) -> Probe:
    """`exact` rules out half precision."""
    device = module.device if isinstance(module, Encoder) else torch.device("cpu")
    given, floating = as_tensors(inputs, device), in_float(module)
    outputs = as_array(module(**given))
    # Two correct int8 runs differ about as much as either does from float.
    rounding = relative_error(floating(**given), outputs) if is_int8(module) else 0
    if isinstance(module, Encoder) and (module.spec.gates or any(one.tokens for one in module.spec.layers)):
        # Half precision tips the choice among tokens, in any runtime.
        with torch.autocast(device.type, torch.bfloat16):
            rounding = max(rounding, relative_error(floating(**given), outputs))
    return Probe(
        as_arrays(inputs), outputs, EXACT_TOLERANCE if exact else max(HALF_TOLERANCE, 2.5 * rounding)
    )
