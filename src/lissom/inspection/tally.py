"""Running statistics of each layer's heads, in memory that does not grow with the inputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

DRIVERS = 3


@dataclass
class Tally:
    """Sums and counts by layer and name; and, by layer, the strongest drives (H, DRIVERS) with their rows."""

    sums: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    counts: dict[tuple[int, str], float] = field(default_factory=lambda: defaultdict(float))
    drivers: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def add(self, layer: int, sums: Mapping[str, Tensor | np.ndarray], count: float) -> None:
        for name, total in sums.items():
            total = total.numpy(force=True) if isinstance(total, Tensor) else total
            self.sums[layer, name] = self.sums.get((layer, name), 0) + total.astype(float)
            self.counts[layer, name] += count

    def offer(self, layer: int, drives: np.ndarray, rows: Sequence[int] | np.ndarray) -> None:
        """`drives` (H, N) are those of the inputs in `rows`, (N,) or (H, N)."""
        rows = np.broadcast_to(rows, drives.shape)
        if layer in self.drivers:
            drives, rows = (np.hstack(pair) for pair in zip(self.drivers[layer], (drives, rows), strict=True))
        best = np.lexsort((rows, -drives))[:, :DRIVERS]
        self.drivers[layer] = np.take_along_axis(drives, best, 1), np.take_along_axis(rows, best, 1)

    def merge(self, other: Tally) -> None:
        for (layer, name), total in other.sums.items():
            self.add(layer, {name: total}, other.counts[layer, name])
        for layer, (drives, rows) in other.drivers.items():
            self.offer(layer, drives, rows)

    def means(self, layer: int) -> dict[str, np.ndarray]:
        """NaN where nothing was counted."""
        return {
            name: total / (self.counts[layer, name] or np.nan)
            for (place, name), total in self.sums.items()
            if place == layer
        }


def sharpness(weights: Tensor, keys: Tensor | int) -> dict[str, Tensor]:
    """Of each row of `weights` (..., K), of which `keys` (...) are real, as it is: not renormalised."""
    mean, maximum, squares = weights.sum(-1) / keys, weights.amax(-1), square_sums(weights)
    return {
        "entropy": -weights.clamp_min(1e-30).log_().mul_(weights).sum(-1),
        "focus": maximum / mean.clamp_min(1e-30),
        "maximum": maximum,
        "variance": (squares / keys - mean.square()).clamp_min(0),
        "broad": breadth(mean * keys, squares, keys),
    }


def square_sums(weights: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weights, dim=-1).square()


def breadth(totals: Tensor, squares: Tensor, keys: Tensor | int) -> Tensor:
    """The share of the keys that a row is in effect spread over: 1 if it is even."""
    return totals.square() / (squares * keys).clamp_min(1e-30)


def cosines(gram: Tensor) -> Tensor:
    """(B, H, H) products of the heads' maps -> their cosines."""
    lengths = gram.diagonal(dim1=1, dim2=2).sqrt().clamp_min(1e-15)
    return gram / lengths[:, None] / lengths[:, :, None]
