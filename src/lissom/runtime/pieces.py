"""A model with token gates, in pieces that OpenVINO runs at fixed shapes.

One graph of free shapes spends a third of its time on working them out. Here a batch is compacted at each
gate, to as many tokens as its fullest member keeps.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.nn import Encoder
from lissom.nn.block import Layout
from lissom.nn.gates.policy import Choice
from lissom.nn.gates.ragged import Ragged, folded
from lissom.nn.gates.skipping import Padded, through_block
from lissom.runtime.onnx_graph import OnnxGraph
from lissom.runtime.tracing import traced


def suits(model: nn.Module | None) -> bool:
    if not isinstance(model, Encoder) or model.spec.is_text or not model.spec.head.reads_only_class:
        return False
    gates = model.spec.gates
    return any(one.tokens for one in gates) and not any(one.attention or one.mlp for one in gates)


def _piece(
    model: Encoder, start: int, stop: int, sizes: Tensor | None = None, **inputs: Tensor
) -> tuple[Tensor, ...]:
    """Blocks `start` to `stop`, and the next gate. It takes and gives tokens (B, L, D) and sizes (B, L)."""
    spec = model.spec
    tokens = Ragged.of(*(model.stem(**inputs) if sizes is None else (inputs["x"], Layout())))
    tokens = tokens if sizes is None else tokens._replace(sizes=sizes)
    for index in range(start, stop):
        tokens = through_block(spec, index, model.blocks[index], tokens, Choice(None, None, None), Padded())
    if stop == len(spec.layers):
        return (model.head(model.readout(tokens.x, Layout())),)
    keep = model.policies[stop](tokens.x, tokens.sizes, None).tokens
    return folded(tokens, keep, spec.stem.prefix, None)[:2]


def graphs_of(model: nn.Module, inputs: Batch) -> list[OnnxGraph]:
    assert isinstance(model, Encoder)
    gates, graphs = [index for index, one in enumerate(model.spec.gates) if one.tokens], []
    for start, stop in pairwise([0, *gates, len(model.spec.layers)]):
        piece = partial(_piece, model, start, stop)
        axes = {0: "batch", 1: "tokens"} if start else {0: "batch"}
        outputs = ["output", "left"] if stop in gates else ["output"]
        graphs.append(traced(model, inputs, dict.fromkeys(inputs, axes), outputs, piece))
        with torch.no_grad():
            inputs = dict(zip(("x", "sizes"), piece(**inputs), strict=False))
    return graphs
