"""Stratified samples and splits."""

from collections.abc import Hashable, Iterable

import numpy as np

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


def three_ways(
    strata: np.ndarray,
    search: float,
    check: float,
    seed: int,
    ease: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows for training, for the search and for the final check. The last two get these shares.

    Each of the `groups` (N,) stays whole. A systematic sample in order of `strata` and `ease` (N,) gives
    every split its share of each class, and of the near-ties that decide most changed answers.
    """
    random, groups = np.random.default_rng(seed), np.arange(len(strata)) if groups is None else groups
    left = random.permutation(np.unique(groups, return_index=True)[1])
    left = left[np.lexsort([strata[left]] if ease is None else [ease[left], strata[left]])]
    parts: list[np.ndarray] = []
    for share in (check, search / (1 - check)):
        taken = np.diff(np.floor(np.arange(len(left) + 1) * share + random.random())) > 0
        parts, left = [left[taken], *parts], left[~taken]
    train, steering, final = (np.flatnonzero(np.isin(groups, groups[rows])) for rows in (left, *parts))
    return train, steering, final


def merged(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The smallest groups (N,) that keep both kinds whole."""
    from scipy import sparse
    from scipy.sparse import csgraph

    own, other = (np.unique(side, return_inverse=True)[1] for side in (groups, others))
    links = sparse.coo_array((np.ones(len(own)), (own, len(own) + other)), (2 * len(own),) * 2)
    return csgraph.connected_components(links, directed=False)[1][own]


def balanced_weights(strata: np.ndarray) -> np.ndarray:
    """Chances (N,) that lift rare strata half-way, on a log scale, to the common ones."""
    _, inverse, counts = np.unique(strata, return_inverse=True, return_counts=True)
    weights = counts[inverse] ** -0.5
    return weights / weights.sum()
