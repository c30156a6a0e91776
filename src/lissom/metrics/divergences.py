"""The KL divergences that models are steered and trained by. Both arguments are logits."""

import torch
from torch import Tensor
from torch.nn import functional


def kl_divergence(outputs: Tensor, original: Tensor, temperature: float = 1) -> Tensor:
    """Of softmaxes over the last axis, averaged over the others."""
    ours, theirs = (
        (side.flatten(0, -2).float() / temperature).log_softmax(1) for side in (outputs, original)
    )
    return functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")


def binary_kl_divergence(outputs: Tensor, original: Tensor, temperature: float = 1) -> Tensor:
    """Of a sigmoid for each label, summed over the last axis and averaged over the others."""
    ours, theirs = (torch.stack([side, torch.zeros_like(side)], -1) for side in (outputs, original))
    return outputs.shape[-1] * kl_divergence(ours, theirs, temperature)
