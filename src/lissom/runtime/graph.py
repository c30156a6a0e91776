"""A model that is known only by its ONNX graph, and what all kinds of stage have in common."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lissom.metrics.novelty import TOKEN_FEATURES
from lissom.nn.encoder import Encoder, Headless
from lissom.runtime import onnx_runtime


class Graph(nn.Module):
    """An ONNX graph that takes the original's tensors. Called as a module, it runs on ONNX Runtime.

    `source` is the float module that an `int8` graph was made from, if that is still at hand.
    """

    def __init__(
        self, onnx: bytes, int8: bool = False, source: nn.Module | None = None, multiply_adds: float = 0
    ) -> None:
        super().__init__()
        self.onnx, self.int8, self.source, self.multiply_adds = onnx, int8, source, multiply_adds

    @cached_property
    def parameter_count(self) -> int:
        if self.source is not None:
            return parameter_count(self.source)
        import onnx

        return sum(math.prod(tensor.dims) for tensor in onnx.load_from_string(self.onnx).graph.initializer)

    @cached_property
    def _session(self) -> onnx_runtime.Session:
        return onnx_runtime.Session(self.onnx, torch.get_num_threads())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_session"}

    def forward(self, **inputs: Tensor) -> Tensor:
        outputs = self._session({name: x.numpy(force=True) for name, x in inputs.items()})
        return torch.from_numpy(outputs[0]).to(next(iter(inputs.values())).device)


def hidden_nodes(graph: Any, name: str) -> list[Any]:
    """Nodes that give this `name` to the input of a graph's last linear layer, or else to its output."""
    from onnx import helper

    by_token = len(graph.output[0].type.tensor_type.shape.dim) == 3
    linears = (node for node in reversed(graph.node) if node.op_type == ("MatMul" if by_token else "Gemm"))
    hidden = next((node.input[0] for node in linears), graph.output[0].name)
    if not by_token:
        return [helper.make_node("Identity", [hidden], [name])]
    limits = {f"{name}/start": 0, f"{name}/end": TOKEN_FEATURES, f"{name}/axis": 2}
    constants = (helper.make_node("Constant", [], [own], value_ints=[value]) for own, value in limits.items())
    return [*constants, helper.make_node("Slice", [hidden, *limits], [name])]


def with_hidden(graph: bytes) -> bytes:
    """The same graph, whose outputs (B, ..., C) are followed by that tensor."""
    import onnx

    model = onnx.load_from_string(graph)
    (port,), hidden, joined = model.graph.output, "last hidden", "output and hidden"
    concat = onnx.helper.make_node("Concat", [port.name, hidden], [joined], axis=-1)
    model.graph.node.extend([*hidden_nodes(model.graph, hidden), concat])
    axes = ["batch", *[None] * (len(port.type.tensor_type.shape.dim) - 1)]
    port.CopyFrom(onnx.helper.make_tensor_value_info(joined, onnx.TensorProto.FLOAT, axes))
    return model.SerializeToString()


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
