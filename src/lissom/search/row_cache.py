"""Runs cascades on the checks, so that no stage meets an input twice, or one that does not reach it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from lissom.compress.compressor import Split
from lissom.data.batch import concatenated
from lissom.runtime.cascade import Cascade, Routed


class RowCache:
    """`run` gives the outputs (N, ...) of one of a cascade's runners for a part of the `split`."""

    def __init__(self, split: Split, run: Callable[[Any, Split], Tensor]) -> None:
        self.split, self._run = split, run
        self._known: dict[Hashable, dict[int, Tensor]] = defaultdict(dict)

    def add(self, runner: Hashable, outputs: Tensor) -> None:
        """Its outputs (N, ...) for the whole split."""
        self._known[runner] = dict(enumerate(outputs))

    def routed(self, cascade: Cascade, among: np.ndarray | None = None) -> Routed:
        """For all of the split, or the rows `among` it."""
        pool = self.split.pool
        rows = np.arange(len(pool)) if among is None else among
        lengths = np.zeros(len(rows)) if pool.lengths is None else pool.lengths[rows]
        return cascade.route(lengths, lambda runner, own: self._outputs(runner, rows[own]))

    def _outputs(self, runner: Hashable, rows: np.ndarray) -> Tensor:
        known = self._known[runner]
        if new := [row for row in rows.tolist() if row not in known]:
            known.update(zip(new, self._run(runner, self.split.subset(np.array(new))), strict=True))
        return concatenated([known[row][None] for row in rows.tolist()])


def on_checks(
    cascade: Cascade, caches: Sequence[RowCache], independent: Sequence[bool]
) -> tuple[Routed, list[tuple[Tensor, Split]]]:
    """How the check's inputs were routed; and the outputs for it and any altered copies, each with its split.

    An input that an `independent` stage answers is not altered.
    """
    (check, *altered), routed = caches, caches[0].routed(cascade)
    found, rows = [(routed.outputs, check.split)], np.flatnonzero(~np.array(independent)[routed.stages])
    for cache in altered if len(rows) else ():
        outputs, original = routed.outputs.clone(), check.split.outputs.clone()
        outputs[rows], original[rows] = cache.routed(cascade, rows).outputs, cache.split.outputs[rows]
        found.append((outputs, replace(check.split, outputs=original)))
    return routed, found
