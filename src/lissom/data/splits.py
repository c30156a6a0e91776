"""Stratified samples and splits."""

from collections.abc import Hashable, Iterable

import numpy as np

TRAIN, SEARCH, CHECK = range(3)

# A sample holds this many of each class, where it can: three or more for the final check.
_CLASS_FLOOR = 12


def strata_of(labels: Iterable[Hashable]) -> np.ndarray:
    """A number (N,) for each label, of whatever type."""
    places: dict[Hashable, int] = {}
    return np.array([places.setdefault(label, len(places)) for label in labels])


def draw(strata: np.ndarray, limit: int | None, seed: int) -> np.ndarray:
    """Up to `limit` indices into `strata` (N,), so ordered that every prefix is an even sample too."""
    count = min(len(strata), limit or len(strata))
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    groups = np.unique(strata)
    floor = int(np.clip(count // (4 * len(groups)), 1, _CLASS_FLOOR))
    urgency = np.empty(len(strata))
    for group in groups:
        members = np.flatnonzero(strata[shuffled] == group)
        rank = np.arange(len(members))
        urgency[members] = np.where(rank < floor, rank - floor, (rank + 0.5) / len(members))
    return shuffled[np.argsort(urgency, kind="stable")[:count]]


def assign(strata: np.ndarray, ease: np.ndarray, pattern: tuple[int, ...], seed: int) -> np.ndarray:
    """The split (N,) of each input. Each stratum is dealt out by `pattern`, in order of `ease` (N,).

    Near-ties decide most changed answers, so every split gets its share of them.
    """
    random, splits = np.random.default_rng(seed), np.empty(len(strata), np.int64)
    _, groups, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    # Strata too small to go round are dealt together.
    groups = np.where(sizes[groups] < len(pattern), -1, groups)
    for group in np.unique(groups):
        members = random.permutation(np.flatnonzero(groups == group))
        hands = random.permuted(np.tile(pattern, (len(members) // len(pattern) + 1, 1)), axis=1)
        splits[members[np.argsort(ease[members], kind="stable")]] = hands.flatten()[: len(members)]
    return splits


def three_ways(
    strata: np.ndarray, period: int, needs_check: bool, seed: int, ease: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows for training, for the search and for the final check. The last two each get one in `period`.

    If the user has set inputs aside for the check, it gets none of these.
    """
    pattern = (*[CHECK] * needs_check, TRAIN, SEARCH, *[TRAIN] * (period - 3))
    assigned = assign(strata, np.zeros(len(strata)) if ease is None else ease, pattern, seed)
    return (
        np.flatnonzero(assigned == TRAIN),
        np.flatnonzero(assigned == SEARCH),
        np.flatnonzero(assigned == CHECK),
    )


def balanced_weights(strata: np.ndarray) -> np.ndarray:
    """Chances (N,) that lift rare strata half-way, on a log scale, to the common ones."""
    _, inverse, counts = np.unique(strata, return_inverse=True, return_counts=True)
    weights = counts[inverse] ** -0.5
    return weights / weights.sum()
