"""Refits a sublayer's last projection, so that the residual stream comes back to the original's.

The target is the original's stream itself, so each block also makes up for what those before it lost. With
experts, that folds the work of those that were removed into those that now get their tokens.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lissom.training.ridge import solve_ridge

# Shares of each input's own variance. The one that does best on tokens that were not fitted is taken.
RIDGES = (0.003, 0.03, 0.3, 3.0)


class Projection(NamedTuple):
    weight: Tensor  # (D, inputs), changed in place
    rows: Tensor  # (n,) the tokens that pass through it
    inputs: Tensor  # (n, inputs) scaled as its output is when it joins the stream


def refit(
    projections: Iterable[Projection], stream: Tensor, wanted: Tensor, fitted: int, ridges: Iterable[float]
) -> Tensor:
    """The `stream` (T, D) as it is afterwards.

    Its first `fitted` tokens are fitted, and the rest test the fit.
    """
    # Norms see only a token's direction, and a few tokens are a hundred times the size of the rest.
    scale = wanted.float().norm(dim=1, keepdim=True).clamp_min(1e-6)
    missing = (wanted.float() - stream.float()) / scale
    for weight, rows, inputs in projections:
        inputs, learning = inputs.float() / scale[rows], rows < fitted
        if learning.all() or not learning.any():
            continue
        known, unseen, due = inputs[learning], inputs[~learning], missing[rows[~learning]]
        gram, products = known.T @ known, known.T @ missing[rows[learning]]
        spread = gram.diagonal() + 0.05 * gram.diagonal().mean() + 1e-30
        changes = [
            torch.zeros_like(products),
            *(solve_ridge(gram, products, ridge * spread) for ridge in ridges),
        ]
        best = min(changes, key=lambda change: float((due - unseen @ change).square().sum()))
        weight += best.T.to(weight.dtype)
        missing.index_add_(0, rows, inputs @ best, alpha=-1)
    return (wanted.float() - missing * scale).to(stream.dtype)
