"""Runs cascades on one split, so that no stage meets an input twice, or one that does not reach it."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lissom.compress.compressor import Split
from lissom.runtime.cascade import Cascade, Routed


class RowCache:
    """`run` gives the outputs (N, ...) of one of a cascade's runners for a part of the `split`."""

    def __init__(self, split: Split, run: Callable[[Any, Split], Tensor]) -> None:
        self._split, self._run = split, run
        self._known: dict[Hashable, dict[int, Tensor]] = defaultdict(dict)

    def add(self, runner: Hashable, outputs: Tensor) -> None:
        """Its outputs (N, ...) for the whole split."""
        self._known[runner] = dict(enumerate(outputs))

    def routed(self, cascade: Cascade) -> Routed:
        pool = self._split.pool
        return cascade.route(np.zeros(len(pool)) if pool.lengths is None else pool.lengths, self._outputs)

    def _outputs(self, runner: Hashable, rows: np.ndarray) -> Tensor:
        known = self._known[runner]
        if new := [row for row in rows.tolist() if row not in known]:
            known.update(zip(new, self._run(runner, self._split.subset(np.array(new))), strict=True))
        return torch.stack([known[row] for row in rows.tolist()])
