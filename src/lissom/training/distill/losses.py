"""The loss terms, and the student with the projections that they need."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.data.labels import UNLABELLED
from lissom.results import Task
from lissom.training.distill.heads import Party, finished, tapped
from lissom.training.loop import LossTerm


class Targets(NamedTuple):
    outputs: Tensor
    hidden: Sequence[Tensor]  # (B, N, D) each
    labels: Tensor | None  # (B,)
    mask: Tensor | None = None  # (B, L) of a text


class ProjectedStudent(nn.Module):
    """Gives the student's outputs, and then its `hidden` modules', projected to the teacher's widths."""

    def __init__(self, student: Party, hidden: Sequence[str], widths: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.party, self.student, self.hidden = student, student.module, hidden
        self.projections = nn.ModuleList(nn.Linear(*pair) for pair in widths)

    def forward(self, **batch: Tensor) -> list[Tensor]:
        if not self.hidden:
            return [finished(self.party, batch, self.student(**batch)).float()]
        with tapped(self.party, self.hidden) as states:
            outputs = finished(self.party, batch, self.student(**batch))
        projected = [project(state.float()) for project, state in zip(self.projections, states, strict=True)]
        return [x.float() for x in (outputs, *projected)]


def softened_divergence(outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL over the last axis, averaged over the others. Its gradient keeps its size at any temperature."""
    ours, theirs = ((side.flatten(0, -2) / temperature).log_softmax(1) for side in (outputs, teacher))
    return temperature**2 * functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")


def _matching(task: Task, temperature: float, spread: float) -> LossTerm:
    def term(outputs: list[Tensor], targets: Targets) -> Tensor:
        ours, theirs = outputs[0], targets.outputs
        if task == "classes":
            return softened_divergence(ours, theirs, temperature)
        if task == "multi-label":
            yes_or_no = [functional.pad(side[..., None], (0, 1)) for side in (ours, theirs)]
            return ours.shape[-1] * softened_divergence(yes_or_no[0], yes_or_no[1], temperature)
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
