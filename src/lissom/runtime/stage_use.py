"""Counts the stages, layers and multiply-adds that each input of a batch used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lissom.data.batch import Batch
from lissom.nn import Encoder, EncoderSpec
from lissom.nn.work import Use, layer_work, relative_work


@dataclass(frozen=True)
class Passage:
    """The inputs that reached one stage."""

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
def passages(models: Sequence[Encoder], original: EncoderSpec, batch: Batch, stages: Tensor) -> list[Passage]:
    """`stages` (B,) answered. Gates are read from PyTorch, since a graph gives only its outputs."""
    found, whole = [], torch.full((len(stages),), float(original.flow[0][0]))
    lengths = (batch["attention_mask"] > 0).sum(1).float() if original.is_text else whole
    for stage, model in enumerate(models):
        if not len(rows := (stages >= stage).nonzero()[:, 0]):
            break
        if model.spec.gates:
            use = Use.chosen(model.spec, model.visit({name: x[rows] for name, x in batch.items()})[1])
        else:
            use = Use.fixed(model.spec, lengths[rows])
        before = layer_work(original, Use.fixed(original, lengths[rows])).clamp_min(1)
        found.append(
            Passage(rows, use, layer_work(model.spec, use) / before, relative_work(model.spec, use, original))
        )
    return found
