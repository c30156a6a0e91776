"""Runs a model with token gates on OpenVINO, in pieces that each have a fixed shape.

One graph of free shapes spends a third of its time on working them out. Here a batch is compacted at each
gate, to as many tokens as its fullest member keeps.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.nn import Encoder
from lissom.nn.block import Layout
from lissom.nn.gates.policy import Choice
from lissom.nn.gates.ragged import Ragged, folded
from lissom.nn.gates.skipping import Padded, through_block
from lissom.runtime import openvino
from lissom.runtime.export import traced

# Each piece is compiled for each multiple of this many tokens that it meets.
_MULTIPLE = 8


def suits(model: nn.Module | None) -> bool:
    if not isinstance(model, Encoder) or model.spec.is_text or not model.spec.head.reads_only_class:
        return False
    gates = model.spec.gates
    return any(one.tokens for one in gates) and not any(one.attention or one.mlp for one in gates)


class _Piece(nn.Module):
    """Blocks `start` to `stop`, and the next gate. It takes and gives tokens (B, L, D) and sizes (B, L)."""

    def __init__(self, model: Encoder, start: int, stop: int) -> None:
        super().__init__()
        self.model, self.start, self.stop = model, start, stop

    def forward(self, sizes: Tensor | None = None, **inputs: Tensor) -> tuple[Tensor, ...]:
        model, spec = self.model, self.model.spec
        tokens = Ragged.of(*(model.stem(**inputs) if sizes is None else (inputs["x"], Layout())))
        tokens = tokens if sizes is None else tokens._replace(sizes=sizes)
        for index in range(self.start, self.stop):
            tokens = through_block(
                spec, index, model.blocks[index], tokens, Choice(None, None, None), Padded()
            )
        if self.stop == len(spec.layers):
            return (model.head(model.readout(tokens.x, Layout())),)
        keep = model.policies[self.stop](tokens.x, tokens.sizes, None).tokens
        return folded(tokens, keep, spec.stem.prefix, None)[:2]


def graphs_of(model: Encoder, example: Batch) -> list[bytes]:
    gates, graphs = [index for index, one in enumerate(model.spec.gates) if one.tokens], []
    inputs = {name: x[:2].cpu() for name, x in example.items()}
    for start, stop in pairwise([0, *gates, len(model.spec.layers)]):
        piece, axes = _Piece(model, start, stop), {0: "batch", 1: "tokens"} if start else {0: "batch"}
        outputs = ["output", "left"] if stop in gates else ["output"]
        graphs.append(traced(piece, inputs, dict.fromkeys(inputs, axes), outputs))
        with torch.no_grad():
            inputs = dict(zip(("x", "sizes"), piece(**inputs), strict=False))
    return graphs


def run(sessions: Sequence[openvino.Session], arrays: openvino.Arrays) -> np.ndarray:
    """Through a session for each piece or, for any other model, its only one."""
    x, *more = sessions[0](arrays)
    for session in sessions[1:]:
        (sizes,) = more
        # Tokens that have left have size 0, so they serve as padding.
        most = np.count_nonzero(sizes, axis=1).max()
        columns = np.argsort(sizes == 0, kind="stable")[:, : most + -most % _MULTIPLE]
        rows = np.arange(len(x))[:, None]
        x, *more = session({"x": x[rows, columns], "sizes": sizes[rows, columns]})
    return x
