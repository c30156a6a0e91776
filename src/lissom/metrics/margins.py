"""The margin of a decision, by which a cascade passes inputs on."""

import math

from torch import Tensor

from lissom.results import Task


def margin(task: Task, logits: Tensor) -> Tensor:
    """How far (B,) each answer is from being another, for `logits` (B, C) or (B, L, C)."""
    if task == "regression":
        # A reranker's low scores decide nothing: the odds against a pair.
        return logits.neg().exp().amin(1)
    if task == "multi-label":
        return logits.abs().amin(1)
    best = logits.topk(2).values
    gaps = best[..., 0] - best[..., 1]
    # A text is as unsure as its least sure token.
    return gaps.masked_fill(logits.eq(0).all(2), math.inf).amin(1) if task == "entities" else gaps
