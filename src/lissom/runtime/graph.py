"""A model that is known only by its ONNX graph, and what all kinds of stage have in common."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lissom.nn.encoder import Encoder, Headless
from lissom.runtime import onnx_runtime
from lissom.runtime.onnx_graph import OnnxGraph


class Graph(nn.Module):
    """An ONNX graph that takes the original's tensors. Called as a module, it runs on ONNX Runtime.

    `source` is the float module that an `int8` graph was made from, if that is still at hand.
    """

    def __init__(
        self, onnx: OnnxGraph, int8: bool = False, source: nn.Module | None = None, multiply_adds: float = 0
    ) -> None:
        super().__init__()
        self.onnx, self.int8, self.source, self.multiply_adds = onnx, int8, source, multiply_adds

    @cached_property
    def parameter_count(self) -> int:
        if self.source is not None:
            return parameter_count(self.source)
        return sum(math.prod(tensor.dims) for tensor in self.onnx.model().graph.initializer)

    @cached_property
    def _session(self) -> onnx_runtime.Session:
        return onnx_runtime.Session(self.onnx, torch.get_num_threads())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_session"}

    def forward(self, **inputs: Tensor) -> Tensor:
        outputs = self._session({name: x.numpy(force=True) for name, x in inputs.items()})
        return torch.from_numpy(outputs[0]).to(next(iter(inputs.values())).device)


def parameter_count(module: nn.Module) -> int:
    if isinstance(module, Encoder | Graph):
        return module.parameter_count
    return sum(tensor.numel() for tensor in module.parameters())


@torch.no_grad()
def multiply_adds(module: nn.Module, inputs: dict[str, Tensor]) -> float:
    """For each photo or token of the `inputs`, by PyTorch's counter."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        in_float(module)(**inputs)
    count = inputs["input_ids"].numel() if "input_ids" in inputs else len(inputs["pixel_values"])
    return counter.get_total_flops() / 2 / count


def is_int8(module: nn.Module) -> bool:
    return (
        bool(module.spec.int8) if isinstance(module, Encoder) else isinstance(module, Graph) and module.int8
    )


def has_gates(module: nn.Module) -> bool:
    return isinstance(module, Encoder) and bool(module.spec.gates)


def in_float(module: nn.Module) -> nn.Module:
    """The module without its int8 rounding, where that can be undone."""
    if isinstance(module, Graph) and module.source is not None:
        return module.source
    return module.dequantised() if isinstance(module, Encoder) else module


def body_and_head(module: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The parts before and after its features. Only an encoder's are known, so any other is all body."""
    return (Headless(module), module.head) if isinstance(module, Encoder) else (module, nn.Identity())
