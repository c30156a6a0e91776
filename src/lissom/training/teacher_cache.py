"""A teacher's outputs, each computed once where memory allows."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from lissom.data.batch import Batch

MAX_BYTES = 1_000_000_000
_BYTES_AN_ENTRY = 300


class TeacherCache:
    """Keeps the rows of what `teacher` gives for a batch, by key. Equal keys must mean equal inputs."""

    def __init__(self, teacher: Callable[[Batch], Sequence[Tensor]], max_bytes: float = MAX_BYTES) -> None:
        self.teacher, self._room = teacher, max_bytes
        self._rows: dict[Hashable, tuple[Sequence[Tensor], int]] = {}  # a batch's outputs, and a row of them

    def release_teacher(self) -> None:
        """Lets its memory go. Only what is kept can be asked for after this."""
        del self.teacher

    def outputs(self, batch: Batch, keys: Sequence[Hashable], remember: bool = True) -> list[Tensor]:
        """On the batch's device. Rounding depends on the batch, so an output that is kept is always given."""
        known, device = [self._rows.get(key) for key in keys], next(iter(batch.values())).device
        fresh = [] if all(known) else list(self.teacher(batch))
        if fresh and remember and self._room > 0:
            kept = [x.cpu() for x in fresh]
            for row, key in enumerate(keys):
                self._rows.setdefault(key, (kept, row))
            self._room -= sum(x.nbytes for x in kept) + len(keys) * _BYTES_AN_ENTRY
        if not any(known):
            return [x.to(device) for x in fresh]
        sources = [one or (fresh, row) for row, one in enumerate(known)]
        return [
            torch.stack([parts[place][row].to(device) for parts, row in sources])
            for place in range(len(sources[0][0]))
        ]
