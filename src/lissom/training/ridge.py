"""Ridge regression, by which a layer is refitted or a new head is made."""

import torch
from torch import Tensor, nn


def solve_ridge(gram: Tensor, products: Tensor, ridge: Tensor | float) -> Tensor:
    """The weights (in, out) from X to Y, given X'X (in, in), X'Y (in, out) and a ridge (in,) or ()."""
    system = gram.clone()
    system.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(system)
    # Rounding can leave a matrix of nearly equal inputs just short of positive definite.
    return torch.linalg.solve(system, products) if failed else torch.cholesky_solve(products, factor)


def fitted_linear(features: Tensor, targets: Tensor, strength: float = 0.1) -> nn.Linear:
    """The layer that maps `features` (N, F) nearest to `targets` (N, outputs)."""
    features, targets = features.double(), targets.double()
    centred = features - features.mean(0)
    gram = centred.T @ centred
    ridge = strength * max(1, len(gram) / len(features)) * gram.diagonal().mean() + 1e-12
    weight = solve_ridge(gram, centred.T @ targets, ridge)
    linear = nn.Linear(len(weight), weight.shape[1], device=weight.device)
    linear.load_state_dict({"weight": weight.T, "bias": targets.mean(0) - features.mean(0) @ weight})
    return linear
