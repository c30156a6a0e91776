"""Data that the original was trained on is easier than new inputs, so altered copies stand in for it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from lissom.compress.compressor import Split
from lissom.data.augment import degraded
from lissom.data.pool import Pool
from lissom.search import constants

_TRIED_ON = 100, 400


def seems_memorised(split: Split) -> bool:
    """Whether a classifier is nearly always right or, with few labels, nearly always sure."""
    labels = split.pool.labels
    if (known := labels >= 0).sum() >= constants.MIN_INPUTS:
        return 100 * (split.outputs.argmax(1).numpy() == labels)[known].mean() >= constants.MEMORISED
    return 100 * float(split.outputs.softmax(1).amax(1).mean()) >= constants.MEMORISED


def altered(split: Split, strength: float, run: Callable[[Pool], Tensor], seed: int) -> Split:
    """A degraded copy of each input, with its label. `run` gives the original's outputs."""
    random, takes = np.random.default_rng(seed), split.pool.preprocessing
    pool = replace(split.pool, inputs=[degraded(item, takes, strength, random) for item in split.pool.inputs])
    return replace(split, pool=pool, outputs=run(pool))


def strength_for(train: Split, run: Callable[[Pool], Tensor], seed: int, inputs: float) -> float:
    """The mildest alteration under which the original errs about as often as on inputs that are new to it.

    Each try runs about this many `inputs`.
    """
    sample, strengths = train.sample(int(np.clip(inputs, *_TRIED_ON)), seed), constants.ALTERATIONS

    def changes(strength: float) -> float:
        changed = altered(sample, strength, run, seed).outputs.argmax(1) != sample.outputs.argmax(1)
        return 100 * float(changed.float().mean())

    return strengths[bisect_left(strengths, constants.ALTERED_ERRORS, hi=len(strengths) - 1, key=changes)]
