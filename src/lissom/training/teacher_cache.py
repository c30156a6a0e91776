"""The teacher's answers, each computed once where memory allows."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from lissom.data.batch import Batch, batch_size
from lissom.runtime.workload import has_fast_bf16, keep_working_memory
from lissom.training.distill.feeds import Step
from lissom.training.distill.heads import Party, size_of, tapped

MAX_REMEMBERED_BYTES = 1_000_000_000
_BYTES_AN_ENTRY = 300
# Below this many parameters, casting costs more than bf16 gains.
_MIXED_FROM = 1_000_000
# More inputs at once than this fall out of a CPU's cache, and can take several times as long each.
_CPU_PIECE = 64


def gains_from_bf16(party: Party, device: str) -> bool:
    return has_fast_bf16(device) and size_of(party.module)[0] >= _MIXED_FROM


def placed(batch: Batch, device: str) -> Batch:
    return {name: x.to(device) for name, x in batch.items()}


class Teacher:
    """It gives its outputs, and then those of its `hidden` modules, each with a row for every input."""

    def __init__(self, party: Party, hidden: Sequence[str], device: str) -> None:
        keep_working_memory()
        self.party, self._hidden, self._device = party, hidden, device
        self._bf16, self._room = gains_from_bf16(party, device), MAX_REMEMBERED_BYTES
        self._answers: dict[Hashable, tuple[np.ndarray, ...]] = {}

    def run(self, batch: Batch) -> list[Tensor]:
        size = _CPU_PIECE if self._device == "cpu" else batch_size(batch)
        pieces = zip(*(x.split(size) for x in batch.values()), strict=True)
        answers = [self._run(dict(zip(batch, piece, strict=True))) for piece in pieces]
        return [*map(torch.cat, zip(*answers, strict=True))]

    @torch.no_grad()
    def _run(self, batch: Batch) -> list[Tensor]:
        autocast = torch.autocast(torch.device(self._device).type, torch.bfloat16, enabled=self._bf16)
        with autocast, tapped(self.party, self._hidden) as states:
            outputs = self.party.module(**placed(batch, self._device))
        return [x.float() for x in (outputs, *states)]

    def answer(self, step: Step, remember: bool) -> list[Tensor]:
        """Rounding depends on the batch, so an answer, once kept, is the one that is always given."""
        known = [self._answers.get(key) for key in step.keys]
        if not all(known):
            fresh = self.run(step.teacher)
            if not (remember and self._room > 0) and not any(known):
                return fresh
            for place, row in enumerate(zip(*(x.numpy(force=True) for x in fresh), strict=True)):
                if known[place] is None:
                    known[place] = row
                    if remember and self._room > 0:
                        self._answers[step.keys[place]] = row
            self._room -= remember * (sum(x.nbytes for x in fresh) + len(known) * _BYTES_AN_ENTRY)
        return [torch.from_numpy(np.array(rows)).to(self._device) for rows in zip(*known, strict=True)]
