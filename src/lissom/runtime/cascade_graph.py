"""Joins the graphs of a cascade's stages into one ONNX graph, and parts them again."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from lissom.metrics.novelty import Detector, has_hidden_features
from lissom.results import Task
from lissom.runtime.onnx_graph import OnnxGraph, hidden_nodes

_MARGINS = {
    "classes": """
        best, classes = TopK(logits, two)
        first, second = Split<axis = 1, num_outputs = 2>(best)
        gaps = Sub(first, second)""",
    "entities": """
        best, classes = TopK(logits, two)
        first, second = Split<axis = 2, num_outputs = 2>(best)
        each = Sub(first, second)
        size = ReduceL1(logits, two)
        real = Cast<to = 9>(size)
        sure = Constant<value_float = 1e30>()
        known = Where(real, each, sure)
        gaps = Squeeze(known, two)""",
    "multi-label": "gaps = Abs(logits)",
    "regression": "negated = Neg(logits) gaps = Exp(negated)",
}
_CLOSE = """
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        threshold = Constant<value_float = {threshold:.9e}>()
        {gaps}
        margin = ReduceMin<keepdims = 0>(gaps, one)
        close = Less(margin, threshold)"""
# Of the rows that are still `open`, those that are `close` go on; and so do any that are `sent`.
_STEP = """
    step (float[{axes}] logits, bool[B] open, bool[B] sent) => (float[{axes}] output) {{
        {close}
        doubted = And(close, open)
        unsure = Or(doubted, sent)
        any = Cast<to = 1>(unsure)
        most = ReduceMax<keepdims = 0>(any)
        needed = Cast<to = 9>(most)
        output = If(needed)<
            then_branch = escalated () => (float[{axes}] mended) {{
                found = NonZero(unsure)
                rows = Transpose(found)
                mended = ScatterND(logits, rows, later)
            }},
            else_branch = settled () => (float[{axes}] same) {{ same = Identity(logits) }}>
    }}"""
_LENGTHS = """
        none = Constant<value_int = 0>()
        shortest = Constant<value_int = {0}>()
        longest = Constant<value_int = {1}>()
        real = Greater(attention_mask, none)
        ones = Cast<to = 7>(real)
        lengths = ReduceSum<keepdims = 0>(ones, one)
        short = Less(lengths, shortest)
        long = Greater(lengths, longest)
        odd = Or(short, long)"""
_POOLED = {
    "tokens": "features = ReduceMean<keepdims = 0>(given, one)",
    "entities": """
        two = Constant<value_ints = [2]>()
        column = Unsqueeze(attention_mask, two)
        weights = Cast<to = 1>(column)
        weighted = Mul(given, weights)
        total = ReduceSum<keepdims = 0>(weighted, one)
        count = ReduceSum<keepdims = 0>(weights, one)
        features = Div(total, count)""",
}
_DETECTOR = """
    detector (float[B, F] given) => (bool[B] familiar) {{
        one = Constant<value_ints = [1]>()
        limit = Constant<value_float = {limit:.9e}>()
        {pooled}
        centred = Sub(features, mean)
        standard = Mul(centred, scale)
        along = MatMul(standard, directions)
        usual = Gemm<transB = 1>(along, directions)
        white = Sub(standard, usual)
        squares = Mul(white, white)
        distance = ReduceMean<keepdims = 0>(squares, one)
        far = Greater(distance, limit)
        {odd}
        unfamiliar = Or(far, odd)
        familiar = Not(unfamiliar)
    }}"""


def prefix_of(stage: int) -> str:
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


def _parsed(text: str, prefix: str, outside: dict[str, str]) -> Any:
    """A graph whose names get the `prefix`, but for those that stand for tensors `outside` it."""
    graph = onnx.parser.parse_graph(text)
    _rename(graph, lambda name: name and outside.get(name, prefix + name))
    return graph


def _add_detector(main: Any, detector: Detector, task: Task) -> None:
    given = "detector/hidden" if has_hidden_features(task) else main.output[0].name
    main.node.extend(hidden_nodes(main, given) if has_hidden_features(task) else ())
    text = _DETECTOR.format(
        limit=detector.limit,
        pooled=_POOLED.get(task, "features = Identity(given)"),
        odd=_LENGTHS.format(*detector.lengths) if detector.lengths else "odd = Identity(far)",
    )
    main.node.extend(_parsed(text, "detector/", {"given": given, "attention_mask": "attention_mask"}).node)
    for name in ("mean", "scale", "directions"):
        main.initializer.append(numpy_helper.from_array(getattr(detector, name), f"detector/{name}"))


def joined(
    graphs: Sequence[OnnxGraph], thresholds: Sequence[float], task: Task, detector: Detector | None = None
) -> OnnxGraph:
    """Each later stage is inside an If, and gets only the rows that the one before was unsure of.

    The last also gets those that the `detector` finds unfamiliar.
    """
    whole, *later = models = [graph.model() for graph in graphs]
    for stage, model in enumerate(models):
        _rename(model.graph, prefix_of(stage).__add__)
    main, names = whole.graph, [port.name for port in whole.graph.input]
    for name in names:
        main.node.insert(0, helper.make_node("Identity", [name], [prefix_of(0) + name]))
    if detector:
        _add_detector(main, detector, task)
    logits, unsure = prefix_of(0) + "output", "detector/familiar" if detector else "all"
    for stage, (model, threshold) in enumerate(zip(later, thresholds, strict=True), 1):
        close = "close = Not(open)"
        if task in _MARGINS:
            close = _CLOSE.format(threshold=threshold, gaps=_MARGINS[task])
        text = _STEP.format(close=close, axes="B, P, D" if task in _POOLED else "B, C")
        sent = "detector/unfamiliar" if detector and stage == len(later) else "none"
        outside = {"logits": logits, "open": unsure, "sent": sent, "later": prefix_of(stage) + "output"}
        step = _parsed(text, f"step{stage}/", outside)
        branch = step.node[-1].attribute[0].g
        gathers = [
            helper.make_node("GatherND", [name, f"step{stage}/rows"], [prefix_of(stage) + name])
            for name in names
        ]
        scatter = branch.node.pop()
        branch.node.extend([*gathers, *model.graph.node, scatter])
        branch.initializer.extend(model.graph.initializer)
        main.node.extend(step.node)
        logits, unsure = f"step{stage}/output", f"step{stage}/unsure"
    for name, value in (("all", True), ("none", False)):
        # ONNX Runtime warns of a constant that nothing reads.
        if any(name in node.input for node in main.node):
            constant = helper.make_tensor("", onnx.TensorProto.BOOL, [], [value])
            main.node.insert(0, helper.make_node("Constant", [], [name], value=constant))
    main.node.append(helper.make_node("Identity", [logits], ["output"]))
    main.output[0].name = "output"
    weights = {
        prefix_of(at) + name: x for at, graph in enumerate(graphs) for name, x in graph.weights.items()
    }
    return OnnxGraph(whole.SerializeToString(), weights)


def parted(graph: OnnxGraph) -> list[OnnxGraph]:
    """The graphs that `joined` was given."""
    whole = graph.model()
    main, graphs = whole.graph, []
    branches = [
        node.attribute[0].g
        for node in main.node
        if node.op_type == "If" and node.output[0].startswith("step")
    ]
    for stage, holder in enumerate((main, *branches)):
        prefix = prefix_of(stage)
        nodes = [node for node in holder.node if node.name.startswith(prefix)]
        weights = [tensor for tensor in holder.initializer if tensor.name.startswith(prefix)]
        own = helper.make_graph(nodes, prefix, main.input, main.output, weights)
        _rename(own, lambda name, prefix=prefix: name.removeprefix(prefix))
        model = helper.make_model(own, opset_imports=whole.opset_import, ir_version=whole.ir_version)
        held = {name.removeprefix(prefix): x for name, x in graph.weights.items() if name.startswith(prefix)}
        graphs.append(OnnxGraph(model.SerializeToString(), held))
    return graphs
