"""An ONNX graph with its weights apart, so that they are never copied with it, and may pass 2 GB."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from lissom.metrics.novelty import TOKEN_FEATURES

# The most that one protobuf holds, less room for the nodes.
MAX_INLINE_BYTES = 2_000_000_000
# Runtimes read small tensors, such as shapes, before they look for external data.
_MOST_INLINE_VALUES = 256


def initializers(graph: Any) -> Iterator[Any]:
    """Those of a GraphProto, and of its branches."""
    yield from graph.initializer
    for node in graph.node:
        for branch in node.attribute if node.op_type == "If" else ():
            yield from initializers(branch.g)


def is_external(tensor: Any) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def point_to(tensor: Any, file: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    for key, value in (("location", file), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    tensor.data_location = onnx.TensorProto.EXTERNAL


def external(name: str, array: np.ndarray) -> Any:
    """The TensorProto of a weight that is held apart."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    point_to(
        tensor := onnx.TensorProto(name=name, data_type=kind, dims=array.shape), "apart", 0, array.nbytes
    )
    return tensor


def is_large(shape: Any) -> bool:
    return math.prod(shape) > _MOST_INLINE_VALUES


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    structure: bytes  # a ModelProto, whose large initializers are marked as external
    weights: Mapping[str, np.ndarray]  # their values, by name

    @classmethod
    def of(cls, model: Any, weights: Mapping[str, np.ndarray] | None = None) -> OnnxGraph:
        """Takes the weights out of a ModelProto. `weights` may have those that are external already."""
        found, weights = dict[str, np.ndarray](), weights or {}
        for tensor in initializers(model.graph):
            if is_external(tensor):
                found |= {tensor.name: weights[tensor.name]} if tensor.name in weights else {}
            elif is_large(tensor.dims):
                # OpenVINO shares only an array that can be written.
                found[tensor.name] = numpy_helper.to_array(tensor).copy()
                tensor.CopyFrom(external(tensor.name, found[tensor.name]))
        return cls(model.SerializeToString(), found)

    @cached_property
    def missing(self) -> list[str]:
        """The weights that are still in a file."""
        apart = filter(is_external, initializers(self.model().graph))
        return [tensor.name for tensor in apart if tensor.name not in self.weights]

    @property
    def nbytes(self) -> int:
        return len(self.structure) + sum(x.nbytes for x in self.weights.values())

    def model(self) -> Any:
        """A new ModelProto, without the weights."""
        return onnx.load_from_string(self.structure)

    def whole(self, but: Container[str] = ()) -> Any:
        """A new ModelProto, with all of them `but` these."""
        for tensor in filter(is_external, initializers((model := self.model()).graph)):
            if tensor.name not in but:
                tensor.CopyFrom(numpy_helper.from_array(self.weights[tensor.name], tensor.name))
        return model

    def with_hidden(self) -> OnnxGraph:
        """The same graph, whose outputs (B, ..., C) are followed by the input of its last linear layer."""
        model = self.model()
        (port,), hidden, joined = model.graph.output, "last hidden", "output and hidden"
        concat = onnx.helper.make_node("Concat", [port.name, hidden], [joined], axis=-1)
        model.graph.node.extend([*hidden_nodes(model.graph, hidden), concat])
        axes = ["batch", *[None] * (len(port.type.tensor_type.shape.dim) - 1)]
        port.CopyFrom(onnx.helper.make_tensor_value_info(joined, onnx.TensorProto.FLOAT, axes))
        return OnnxGraph(model.SerializeToString(), self.weights)


def hidden_nodes(graph: Any, name: str) -> list[Any]:
    """Nodes that give this `name` to the input of a graph's last linear layer, or else to its output."""
    make_node, by_token = onnx.helper.make_node, len(graph.output[0].type.tensor_type.shape.dim) == 3
    linears = (node for node in reversed(graph.node) if node.op_type == ("MatMul" if by_token else "Gemm"))
    hidden = next((node.input[0] for node in linears), graph.output[0].name)
    if not by_token:
        return [make_node("Identity", [hidden], [name])]
    limits = {f"{name}/start": 0, f"{name}/end": TOKEN_FEATURES, f"{name}/axis": 2}
    constants = (make_node("Constant", [], [own], value_ints=[value]) for own, value in limits.items())
    return [*constants, make_node("Slice", [hidden, *limits], [name])]
