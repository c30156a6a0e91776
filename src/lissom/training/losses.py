"""Every loss of distillation: on outputs (Hinton et al.), and on hidden states (FitNets)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lissom.data.labels import UNLABELLED
from lissom.metrics.divergences import binary_kl_divergence, kl_divergence
from lissom.metrics.metric import Metric
from lissom.results import Task
from lissom.training.loop import LossTerm

Head = Callable[[Tensor], Tensor]


class Targets(NamedTuple):
    outputs: Tensor
    hidden: Sequence[Tensor]  # (B, N, D) each
    labels: Tensor | None  # (B,)
    mask: Tensor | None = None  # (B, L) of a text


def _matching(task: Task, temperature: float, spread: float) -> LossTerm:
    def term(outputs: list[Tensor], targets: Targets) -> Tensor:
        ours, theirs = outputs[0], targets.outputs
        if task == "entities" and targets.mask is not None:
            ours, theirs = ours[targets.mask > 0], theirs[targets.mask > 0]
        if task in ("classes", "multi-label", "entities"):
            divergence = binary_kl_divergence if task == "multi-label" else kl_divergence
            # So that the gradient keeps its size at any temperature.
            return temperature**2 * divergence(ours, theirs, temperature)
        error = functional.mse_loss(ours, theirs) / spread
        return (
            error
            if task == "regression"
            else 1 - functional.cosine_similarity(ours, theirs, -1).mean() + 0.1 * error
        )

    return term


def _hidden(outputs: list[Tensor], targets: Targets) -> Tensor:
    """Token by token where both have as many, and otherwise by their means."""
    errors = []
    for ours, theirs in zip(outputs[1:], targets.hidden, strict=True):
        if ours.shape != theirs.shape:
            ours, theirs = ours.mean(1, keepdim=True), theirs.mean(1, keepdim=True)
        error = (ours - functional.layer_norm(theirs, theirs.shape[-1:])).square().mean(2)
        real = (
            targets.mask
            if targets.mask is not None and targets.mask.shape == error.shape
            else torch.ones_like(error)
        )
        errors.append(((error * real).sum(1) / real.sum(1)).mean())
    return torch.stack(errors).mean()


def terms_for(
    task: Task, temperature: float, label_weight: float, hidden: bool, sample: Tensor
) -> dict[str, LossTerm]:
    """`sample` is some of the teacher's outputs, which set the scale of a squared error."""
    spread = sample.var(0).mean() if task == "regression" else sample.square().mean()
    matching = _matching(task, temperature, float(spread) + 1e-12)
    terms: dict[str, LossTerm] = {"outputs": matching}
    if label_weight:
        terms["outputs"] = lambda outputs, targets: (1 - label_weight) * matching(outputs, targets)
        terms["labels"] = lambda outputs, targets: (
            label_weight
            * functional.cross_entropy(
                outputs[0], targets.labels, ignore_index=UNLABELLED, reduction="none"
            ).mean()
        )
    return terms | ({"hidden": _hidden} if hidden else {})


class StudentOutput(NamedTuple):
    features: Tensor
    penalty: Tensor  # () a loss of the student's own


def feature_terms(metric: Metric, head: Head, spread: float) -> dict[str, LossTerm]:
    """For a pruned encoder, which shares its teacher's `head`. `spread` is the features' variance."""
    return {
        "outputs": lambda ours, theirs: 4 * metric.divergence(head(ours.features.float()), head(theirs)),
        "features": lambda ours, theirs: 0.3 * functional.mse_loss(ours.features.float(), theirs) / spread,
        "penalty": lambda ours, _: ours.penalty,
    }


def next_token_terms(head: Head, bf16: bool) -> dict[str, LossTerm]:
    """For a pruned language model's hidden states (T, D), which go through its teacher's `head`."""

    def divergence(ours: Tensor, theirs: Tensor) -> Tensor:
        with torch.autocast(ours.device.type, torch.bfloat16, enabled=bf16):
            logits = head(ours), head(theirs)
        return kl_divergence(*logits)

    return {"outputs": divergence}
