"""Static int8 for the convolutions and linear layers of any ONNX graph, by ONNX Runtime's quantizer."""

import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from lissom.compress.compressor import Compressor, Step
from lissom.data.batch import Batch
from lissom.runtime.graph import Graph
from lissom.runtime.onnx_graph import MAX_INLINE_BYTES, OnnxGraph
from lissom.runtime.program import Program

# Between two int8 convolutions these stay in int8, which spares a conversion each way.
_FOLLOWERS = ("Add", "Relu", "Clip", "MaxPool")
_SWITCHES = "int8_layers"


def layers_of(graph: Any) -> list[Any]:
    """The convolutions and linear layers, in order. Products of two activations, as in attention, are not."""
    weights = {tensor.name for tensor in graph.initializer}
    return [
        node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in weights
    ]


def _followers(graph: Any, layers: Collection[Any]) -> list[Any]:
    """The nodes that read only what these convolutions, and other such nodes, write."""
    written, found = {node.output[0] for node in layers if node.op_type == "Conv"}, []
    for node in graph.node:
        read = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in _FOLLOWERS and written.issuperset(read):
            written.add(node.output[0])
            found.append(node)
    return found


def quantise_graph(
    graph: OnnxGraph, calibration: Iterable[Batch], float_layers: Collection[int] = ()
) -> OnnxGraph:
    """In QDQ form, with the `float_layers`, counted as in `layers_of`, left as they are."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = ({name: x.numpy(force=True) for name, x in batch.items()} for batch in calibration)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.batches, None)

    model, is_huge = graph.whole(), graph.nbytes > MAX_INLINE_BYTES
    layers = [node for place, node in enumerate(layers_of(model.graph)) if place not in float_layers]
    if not layers:
        return graph
    nodes = [*layers, *_followers(model.graph, layers)]
    # The exporter has already folded constants and batch norms; unless told so, the quantizer logs a warning.
    quantization.quant_utils.add_pre_process_metadata(model)
    with tempfile.TemporaryDirectory(prefix="lissom-") as scratch:
        onnx.save(model, source := Path(scratch) / "float.onnx", save_as_external_data=is_huge)
        quantization.quantize_static(
            source,
            target := Path(scratch) / "int8.onnx",
            Reader(),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            use_external_data_format=is_huge,
            reduce_range=True,  # seven bits, so that CPUs without VNNI do not saturate
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        )
        model = onnx.load(target)
    # Inferred shapes would go stale when stages are joined.
    del model.graph.value_info[:]
    return OnnxGraph.of(model)


def _switchable(graph: OnnxGraph) -> tuple[Graph, int]:
    """A float graph in which one more input (layers,) says whose activations are rounded; and their count."""
    model = graph.model()
    places, nodes = {node.name: place for place, node in enumerate(layers_of(model.graph))}, []

    def rounding(x: str, result: str, switch: str) -> list[Any]:
        codes = [f"{result}/{part}" for part in ("codes", "scale", "zero")]
        return [
            helper.make_node("DynamicQuantizeLinear", [x], codes),
            helper.make_node("DequantizeLinear", codes, [f"{result}/rounded"]),
            helper.make_node("Where", [switch, f"{result}/rounded", x], [result]),
        ]

    for node in model.graph.node:
        if node.name not in places:
            nodes.append(node)
            continue
        place, switch, read = (f"{node.name}/{part}" for part in ("place", "switch", "read"))
        model.graph.initializer.append(numpy_helper.from_array(np.array(places[node.name]), place))
        nodes += [
            helper.make_node("Gather", [_SWITCHES, place], [switch]),
            *rounding(node.input[0], read, switch),
            node,
        ]
        node.input[0] = read
        if node.op_type == "Conv":
            nodes += rounding(f"{node.name}/written", node.output[0], switch)
            node.output[0] = f"{node.name}/written"
    inputs = [
        *model.graph.input,
        helper.make_tensor_value_info(_SWITCHES, onnx.TensorProto.BOOL, [len(places)]),
    ]
    model.graph.CopyFrom(
        helper.make_graph(nodes, "switchable", inputs, model.graph.output, model.graph.initializer)
    )
    return Graph(OnnxGraph.of(model, graph.weights)), len(places)


def layer_divergences(compressor: Compressor, module: nn.Module) -> np.ndarray:
    """The divergence (layers,) that rounding each layer's activations alone causes, on training inputs."""
    batch = next(compressor.batches(0, 8 * compressor.inputs_per_photo))
    graph, count = _switchable(_exported(compressor, module))
    exact = graph(**batch, **{_SWITCHES: torch.zeros(count, dtype=torch.bool)})
    each = (graph(**batch, **{_SWITCHES: one}) for one in torch.eye(count, dtype=torch.bool))
    return np.array([max(float(compressor.metric.divergence(outputs, exact)), 0) for outputs in each])


def _exported(compressor: Compressor, module: nn.Module) -> OnnxGraph:
    return Program(module, compressor.teacher.program.example).onnx


@dataclass(frozen=True)
class QuantizeGraph(Step):
    """Exports any module, and quantises all of its layers but the `float_layers`."""

    float_layers: tuple[int, ...] = ()
    cuts = False

    def fits(self, module: nn.Module) -> bool:
        return True

    def apply(self, compressor: Compressor, module: nn.Module) -> nn.Module:
        graph = _exported(compressor, module)
        calibration = compressor.batches(0, compressor.sample_size(3, 96))
        quantised = quantise_graph(graph, calibration, self.float_layers)
        return Graph(quantised, quantised is not graph, module)

    def describe(self) -> str:
        return "int8" + f" but for {len(self.float_layers)} layers" * bool(self.float_layers)
