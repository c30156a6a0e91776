"""Gives a graph the outputs that the ecosystem's loaders look for, and takes them off."""

import onnx

from lissom.models.interface import Signature
from lissom.runtime.onnx_graph import OnnxGraph

_PREFIX = "export/"
# The loaders pool for themselves. With the embedding at every token, any mean or first token of theirs is it.
_EMBEDDING_OF_TEXT = """
    stock (float[B, D] output)
    => (float[batch, length, {0}] last_hidden_state, float[batch, {0}] sentence_embedding) {{
        export_one = Constant<value_ints = [1]>()
        export_row = Unsqueeze(output, export_one)
        export_texts = Shape(input_ids)
        export_shape = Concat<axis = 0>(export_texts, export_one)
        last_hidden_state = Expand(export_row, export_shape)
        sentence_embedding = Identity(output)
    }}"""
_EMBEDDING_OF_PHOTO = """
    stock (float[B, D] output) => (float[batch, 1, {0}] last_hidden_state, float[batch, {0}] pooler_output) {{
        export_one = Constant<value_ints = [1]>()
        last_hidden_state = Unsqueeze(output, export_one)
        pooler_output = Identity(output)
    }}"""
_RENAMED = "stock (float[B] output) => (float[batch, {axes}] {name}) {{ {name} = Identity(output) }}"


def stock(graph: OnnxGraph, signature: Signature, is_text: bool) -> OnnxGraph:
    task, shape, model = signature.task, signature.shape, graph.model()
    if task == "embedding":
        text = (_EMBEDDING_OF_TEXT if is_text else _EMBEDDING_OF_PHOTO).format(*shape)
    else:
        axes = ", ".join(map(str, [*["length"] * (task == "entities"), *shape]))
        text = _RENAMED.format(axes=axes, name="last_hidden_state" if task == "tokens" else "logits")
    added = onnx.parser.parse_graph(text)
    for number, node in enumerate(added.node):
        node.name = f"{_PREFIX}{number}"
    model.graph.node.extend(added.node)
    model.graph.value_info.append(model.graph.output.pop())
    model.graph.output.extend(added.output)
    return OnnxGraph(model.SerializeToString(), graph.weights)


def undone(graph: OnnxGraph) -> OnnxGraph:
    """What `stock` was given."""
    model = graph.model()
    while model.graph.node[-1].name.startswith(_PREFIX):
        model.graph.node.pop()
    del model.graph.output[:]
    model.graph.output.append(model.graph.value_info.pop())
    return OnnxGraph(model.SerializeToString(), graph.weights)
