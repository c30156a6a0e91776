"""Estimates with their 95% intervals."""

import math

import numpy as np

from lissom.results import Estimate

Z = 1.959964


def proportion(hits: np.ndarray) -> Estimate:
    """The share of `hits` (N,) that are true, with Wilson's interval."""
    count, share = len(hits), float(hits.mean())
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return Estimate(100 * int(hits.sum()) / count, 100 * max(centre - half, 0), 100 * min(centre + half, 1))


def paired_loss(before: np.ndarray, after: np.ndarray) -> Estimate:
    """The fall in the share of hits (N,) on the same inputs, with Agresti and Min's interval."""
    lost, gained, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    centre = (lost - gained) / (count + 2)
    half = Z * math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / (count + 2)) / (count + 2)
    return Estimate(100 * (lost - gained) / count, 100 * max(centre - half, -1), 100 * min(centre + half, 1))


def mean(values: np.ndarray) -> Estimate:
    """Of `values` (N,) that are at most 1, with the normal interval."""
    value = 100 * float(values.mean())
    half = 100 * Z * float(values.std(ddof=len(values) > 1)) / math.sqrt(len(values))
    return Estimate(min(value, 100), value - half, min(value + half, 100))


def correlation(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """Pearson's, averaged over the columns of (N, outputs), with Fisher's interval."""
    ours, theirs = (side - side.mean(0) for side in (ours.astype(float), theirs.astype(float)))
    # The floor makes two constant columns agree.
    each = ((ours * theirs).sum(0) + 1e-24) / np.sqrt(
        ((ours**2).sum(0) + 1e-24) * ((theirs**2).sum(0) + 1e-24)
    )
    value = float(np.clip(each.mean(), -1 + 1e-15, 1 - 1e-15))
    low, high = (math.tanh(math.atanh(value) + z / math.sqrt(max(len(ours) - 3, 1e-9))) for z in (-Z, Z))
    return Estimate(100 * value, 100 * low, 100 * high)


def shortfall(score: Estimate) -> Estimate:
    """From a perfect score."""
    return Estimate(100 - score.value, 100 - score.high, 100 - score.low)
