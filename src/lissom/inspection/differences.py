"""Whether data sets are routed differently. Counts are (documents, layers, experts).

The tokens of one document go to like experts, so documents are what is shuffled and resampled.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import rel_entr

SIGNIFICANCE = 0.05
DRAWS = 1999
_DRAWS_AT_ONCE = 200


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(-1, keepdims=True)


def divergence_terms(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each expert's part (..., E), in bits, of the Jensen-Shannon divergence between counts (..., E)."""
    a, b = _shares(a), _shares(b)
    return (rel_entr(a, (a + b) / 2) + rel_entr(b, (a + b) / 2)) / (2 * np.log(2))


def _shuffled_divergences(a: np.ndarray, b: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(1 + DRAWS, layers), with the true grouping first."""
    both = np.concatenate([a, b]).astype(float)
    truth = np.arange(len(both)) < len(a)
    groupings = np.vstack([truth, random.permuted(np.tile(truth, (DRAWS, 1)), axis=1)])
    sums = (np.tensordot(part, both, 1) for part in np.array_split(groupings, DRAWS // _DRAWS_AT_ONCE))
    return np.concatenate([divergence_terms(part, both.sum(0) - part).sum(-1) for part in sums])


def corrected_p(pairs: Sequence[tuple[np.ndarray, np.ndarray]], seed: int) -> np.ndarray:
    """(pairs, layers): how often the most extreme of all the comparisons is as extreme, by chance."""
    random = np.random.default_rng(seed)
    divergences = np.stack([_shuffled_divergences(a, b, random) for a, b in pairs], 1)
    # On one scale, or the noisiest layer and the smallest data set would set the bar for all.
    scores = (divergences - divergences.mean(0)) / (divergences.std(0) + 1e-12)
    return (scores.max((1, 2))[:, None, None] >= scores[0] - 1e-6).mean(0)


def share_intervals(a: np.ndarray, b: np.ndarray, seed: int) -> np.ndarray:
    """The 95% bootstrap interval (2, layers, experts) of each share in `a` less that in `b`."""
    random = np.random.default_rng(seed)
    weights = [random.multinomial(len(side), np.full(len(side), 1 / len(side)), 1000) for side in (a, b)]
    by_layer = [
        np.percentile(
            _shares(weights[0] @ a[:, layer]) - _shares(weights[1] @ b[:, layer]), [2.5, 97.5], axis=0
        )
        for layer in range(a.shape[1])
    ]
    return np.stack(by_layer, 1)
