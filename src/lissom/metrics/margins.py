"""The margin of a decision, by which a cascade passes inputs on."""

import numpy as np

from lissom.results import Task


def margin(task: Task, logits: np.ndarray) -> np.ndarray:
    """How far (B,) each answer is from being another, for `logits` (B, C) or (B, L, C)."""
    if task == "regression":
        # A reranker's low scores decide nothing: the odds against a pair.
        with np.errstate(over="ignore"):
            return np.exp(-logits).min(1)
    if task == "multi-label":
        return np.abs(logits).min(1)
    best = np.partition(logits, -2)
    gaps = best[..., -1] - best[..., -2]
    # A text is as unsure as its least sure token.
    return np.where(logits.any(2), gaps, np.inf).min(1) if task == "entities" else gaps
