"""Joins the graphs of a cascade's stages into one ONNX graph, and parts them again."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from lissom.results import Task

_MARGINS = {
    "classes": """
        best, classes = TopK(logits, two)
        first, second = Split<axis = 1, num_outputs = 2>(best)
        gaps = Sub(first, second)""",
    "multi-label": "gaps = Abs(logits)",
}
_STEP = """
    step (float[B, C] logits, bool[B] open) => (float[B, C] output) {{
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        threshold = Constant<value_float = {threshold:.9e}>()
        {gaps}
        margin = ReduceMin<keepdims = 0>(gaps, one)
        close = Less(margin, threshold)
        unsure = And(close, open)
        any = Cast<to = 1>(unsure)
        most = ReduceMax<keepdims = 0>(any)
        needed = Cast<to = 9>(most)
        output = If(needed)<
            then_branch = escalated () => (float[B, C] mended) {{
                found = NonZero(unsure)
                rows = Transpose(found)
                mended = ScatterND(logits, rows, later)
            }},
            else_branch = settled () => (float[B, C] same) {{ same = Identity(logits) }}>
    }}"""


def _prefix(stage: int) -> str:
    return f"stage{stage}/"


def _rename(graph: Any, rename: Any) -> None:
    for named in (*graph.node, *graph.initializer, *graph.output):
        named.name = rename(named.name)
    for node in graph.node:
        node.input[:], node.output[:] = (
            [name and rename(name) for name in names] for names in (node.input, node.output)
        )
        for branch in node.attribute if node.op_type == "If" else ():
            _rename(branch.g, rename)


def joined(graphs: Sequence[bytes], thresholds: Sequence[float], task: Task) -> bytes:
    """Each later stage is inside an If, and gets only the rows that the one before was unsure of."""
    whole, *later = models = [onnx.load_from_string(graph) for graph in graphs]
    for stage, model in enumerate(models):
        _rename(model.graph, _prefix(stage).__add__)
    main, names = whole.graph, [port.name for port in whole.graph.input]
    for name in names:
        main.node.insert(0, helper.make_node("Identity", [name], [_prefix(0) + name]))
    main.node.append(
        helper.make_node(
            "Constant", [], ["all"], value=helper.make_tensor("", onnx.TensorProto.BOOL, [], [True])
        )
    )
    logits, unsure = _prefix(0) + "output", "all"
    for stage, (model, threshold) in enumerate(zip(later, thresholds, strict=True), 1):
        step = onnx.parser.parse_graph(_STEP.format(threshold=threshold, gaps=_MARGINS[task]))
        outside = {"logits": logits, "open": unsure, "later": _prefix(stage) + "output"}
        _rename(
            step, lambda name, stage=stage, outside=outside: name and outside.get(name, f"step{stage}/{name}")
        )
        branch = step.node[-1].attribute[0].g
        gathers = [
            helper.make_node("GatherND", [name, f"step{stage}/rows"], [_prefix(stage) + name])
            for name in names
        ]
        scatter = branch.node.pop()
        branch.node.extend([*gathers, *model.graph.node, scatter])
        branch.initializer.extend(model.graph.initializer)
        main.node.extend(step.node)
        logits, unsure = f"step{stage}/output", f"step{stage}/unsure"
    main.node.append(helper.make_node("Identity", [logits], ["output"]))
    main.output[0].name = "output"
    return whole.SerializeToString()


def parted(graph: bytes) -> list[bytes]:
    """The graphs that `joined` was given."""
    whole = onnx.load_from_string(graph)
    main, graphs = whole.graph, []
    branches = [
        node.attribute[0].g
        for node in main.node
        if node.op_type == "If" and node.output[0].startswith("step")
    ]
    for stage, holder in enumerate((main, *branches)):
        prefix = _prefix(stage)
        nodes = [node for node in holder.node if node.name.startswith(prefix)]
        own = helper.make_graph(nodes, prefix, main.input, main.output, holder.initializer)
        _rename(own, lambda name, prefix=prefix: name.removeprefix(prefix))
        graphs.append(
            helper.make_model(
                own, opset_imports=whole.opset_import, ir_version=whole.ir_version
            ).SerializeToString()
        )
    return graphs
