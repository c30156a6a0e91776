"""One-sided upper bounds on a mean loss. A `confidence` is in percent, and bounds are in points."""

import math

import numpy as np
from scipy import optimize, special


def _terms(confidence: float) -> tuple[float, float]:
    """The normal quantile; and a continuity correction, so that no count's bound is under the exact one."""
    z = float(special.ndtri(confidence / 100))
    return z, max(0.5, 0.7 - z * z / 6)


def upper_bound(losses: np.ndarray, groups: np.ndarray, confidence: float) -> float:
    """On the mean of `losses` (N,), of which 1 is a total loss and NaN says nothing. Each group counts once.

    A score test whose variance is that of the likeliest distribution with the tested mean, where a total
    loss is possible even if none was seen. For losses of -1, 0 and 1 that is Tango's test.
    """
    known, (z, correction) = ~np.isnan(losses), _terms(confidence)
    if not known.any():
        return 100.0
    _, members, sizes = np.unique(groups[known], return_inverse=True, return_counts=True)
    means = np.bincount(members, losses[known]) / sizes
    worst, count = max(1.0, float(means.max())), len(means)
    values, counts = np.unique(means / worst, return_counts=True)
    observed = float(values @ counts / count)
    values, weights = np.append(values, 1), np.append(counts, 1e-9)

    def tilted(strength: float) -> tuple[float, float]:
        shares = weights / (1 - values + values * math.exp(-strength))
        mean = values @ shares / shares.sum()
        return float(mean), float((values - mean) ** 2 @ shares / shares.sum())

    def excess(strength: float) -> float:
        mean, variance = tilted(strength)
        return mean - observed - correction / count - z * math.sqrt(variance / count)

    bound = tilted(optimize.brentq(excess, 0, 80))[0] if excess(80) > 0 else 1
    # A large group that does badly costs the user as many answers as it has rows.
    return 100 * float(worst * bound + max(0, losses[known].mean() - means.mean()))


def expected_bound(loss: float, variance: float, count: float, confidence: float) -> float:
    """About what `upper_bound` gives for `count` losses, in points, that have this mean and variance."""
    (z, correction), step = _terms(confidence), 100 / max(count, 1)
    spread = z**2 * step * (variance / 100 + correction * step) + (z**2 * step / 2) ** 2
    return loss + (correction + z**2 / 2) * step + math.sqrt(spread)


def inputs_needed(allowed: float, confidence: float, lost: int = 0) -> float:
    """The fewest independent inputs that bound a loss by `allowed` points, if this many are `lost`."""
    z, correction = _terms(confidence)
    return 100 * ((z + math.sqrt(z * z + 4 * (lost + correction))) / 2) ** 2 / max(allowed, 1e-9)
