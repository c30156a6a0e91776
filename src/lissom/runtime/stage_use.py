"""Counts the stages, layers and multiply-adds that each input of a batch used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lissom.data.batch import Batch
from lissom.nn import EncoderSpec
from lissom.nn.work import Use, layer_work, multiply_adds, relative_work
from lissom.runtime.graph import Graph


@dataclass(frozen=True)
class Passage:
    """The inputs that reached one stage."""

    stage: int
    rows: Tensor  # (R,) in the batch
    use: Use  # (R, layers)
    layer_compute: Tensor  # (R, layers) the share of the multiply-adds of the original's layer
    compute: Tensor  # (R,) likewise of the whole original


@dataclass(frozen=True)
class Decided:
    outputs: Tensor  # (B, ...)
    stages: Tensor  # (B,) the one that answered
    passages: list[Passage]

    @property
    def compute(self) -> Tensor:
        """(B,) over every stage that an input reached."""
        total = torch.zeros(len(self.stages))
        for passage in self.passages:
            total[passage.rows] += passage.compute
        return total


@torch.no_grad()
def passages(
    models: Sequence[Any], original: EncoderSpec, batch: Batch, reached: np.ndarray
) -> list[Passage]:
    """`reached` is (stages, B). None stands for the `original`, and a graph counts as one layer.

    Gates are read from PyTorch, since a graph gives only its outputs.
    """
    found, whole = [], torch.full((reached.shape[1],), float(original.flow[0][0]))
    lengths = (batch["attention_mask"] > 0).sum(1).float() if original.is_text else whole
    for stage, (model, own) in enumerate(zip(models, reached, strict=False)):
        if not len(rows := torch.from_numpy(np.flatnonzero(own))):
            continue
        uncut = Use.fixed(original, lengths[rows])
        if isinstance(model, Graph):
            work = model.multiply_adds * (lengths[rows] if original.is_text else 1)
            share, tokens = work / multiply_adds(original, uncut), uncut.entering[:, :1]
            use = Use(tokens, tokens, tokens, torch.zeros_like(tokens), torch.ones_like(tokens))
            found.append(Passage(stage, rows, use, share[:, None], share))
            continue
        spec = model.spec if model else original
        if model and spec.gates:
            use = Use.chosen(spec, model.visit({name: x[rows] for name, x in batch.items()})[1])
        else:
            use = Use.fixed(spec, lengths[rows])
        before = layer_work(original, uncut).clamp_min(1)
        # A student's layers are not the original's.
        before = before if len(spec.layers) == len(original.layers) else before.mean(1, keepdim=True)
        found.append(
            Passage(stage, rows, use, layer_work(spec, use) / before, relative_work(spec, use, original))
        )
    return found
