"""Metrics of outputs that end in a decision: one class, or a set of labels. Logits are (N, C)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lissom.metrics import intervals
from lissom.metrics.divergences import binary_kl_divergence, kl_divergence
from lissom.metrics.margins import margin
from lissom.metrics.metric import Difference, Forecast, Metric, Truth, noise_like, softmax_fisher_sample
from lissom.results import ClassScore, Quality

# The share of changed answers that is a net loss of accuracy, by the original's accuracy: the more it gets
# right, the fewer changes can be gains. It counts for as much as _PRIOR_CHANGES observed changes.
_NET_LOSS = ([85, 97.5, 99], [0.25, 0.6, 1])
_PRIOR_CHANGES = 20
# The share of clear answers that may lose half of their margin.
_MOST_FADED = 0.03


def assess_answers(
    answers: np.ndarray, original: np.ndarray, labels: np.ndarray | None, names: Sequence[str]
) -> Quality:
    """Scores `answers` (N,) against the original's, by the labels that are not negative, or by agreement."""
    agreement = intervals.proportion(answers == original)
    truth = original if labels is None else labels
    known = truth >= 0
    truth, before, after = truth[known], (original == truth)[known], (answers == truth)[known]
    counts = [np.bincount(chosen, minlength=len(names)) for chosen in (truth, truth[before], truth[after])]
    return Quality(
        measure="agreement" if labels is None else "accuracy",
        inputs=len(truth),
        original=intervals.proportion(before).value,
        score=intervals.proportion(after).value,
        loss=intervals.shortfall(agreement) if labels is None else intervals.paired_loss(before, after),
        agreement=agreement,
        agreement_measure="agreement",
        classes=[ClassScore(names[c], *(int(count[c]) for count in counts)) for c in np.unique(truth)],
    )


def answer_losses(answers: np.ndarray, original: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """(N,) 1 for a lost answer, and -1 for a gained one. Without labels, a change is a loss."""
    if labels is None:
        return (answers != original).astype(float)
    return np.where(labels >= 0, (original == labels).astype(float) - (answers == labels), np.nan)


def _margins(logits: Tensor, classes: Tensor | None = None) -> Tensor:
    """How far each row's given class (N,), or else its answer, is ahead of its best rival."""
    classes = (logits.argmax(1) if classes is None else classes)[:, None]
    return logits.gather(1, classes)[:, 0] - logits.scatter(1, classes, -math.inf).amax(1)


def _scales(margins: Tensor) -> tuple[float, float]:
    """A temperature that softens a typical decision, and a blur that reaches only the closest ones."""
    return max(float(margins.median()) / 2.5, 1e-6), max(float(margins.quantile(0.1)) / 3, 1e-6)


class Classifier(Metric):
    """The metric of a single-label classifier: accuracy with labels, and agreement without."""

    labelled_measure = "accuracy"
    power = 0.6

    def __init__(self, original: Tensor, names: Sequence[str], accuracy: float = 0) -> None:
        """`accuracy` is the original's, on all the labelled inputs that may steer."""
        self.measure, self.names = "agreement", names
        self._temperature, self._blur = _scales(_margins(original))
        self._net_loss = float(np.interp(accuracy, *_NET_LOSS))

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        return kl_divergence(outputs, original, self._temperature)

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        return softmax_fisher_sample(outputs, self._temperature, generator)

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        return assess_answers(self.strata(outputs), self.strata(truth.original), truth.labels, self.names)

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        return answer_losses(self.strata(outputs), self.strata(truth.original), truth.labels)

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        """Each decision is blurred, so that near misses count in part and no one input swings it."""
        original, labels = truth.original, truth.labels
        # A model that is only less sure of itself changes no answer.
        outputs = (
            outputs * (_margins(original).quantile(0.2) + 1e-9) / (_margins(outputs).quantile(0.2) + 1e-9)
        )

        def falls(classes: Tensor) -> Tensor:
            before, after = ((_margins(side, classes) / self._blur).sigmoid() for side in (original, outputs))
            return before - after

        moves = falls(original.argmax(1)).abs()
        changed = 100 * float(moves.mean())
        if labels is None or self._net_loss == 1:
            return Forecast(changed, 100 * changed)
        known = torch.from_numpy(labels >= 0)
        lost = float(falls(torch.from_numpy(labels).clamp_min(0))[known].sum())
        share = (max(lost, 0) + _PRIOR_CHANGES * self._net_loss) / (
            float(moves[known].sum()) + _PRIOR_CHANGES
        )
        return Forecast(share * changed, 100 * changed)

    def strata(self, original: Tensor) -> np.ndarray:
        return original.argmax(1).numpy()

    def ease(self, original: Tensor) -> np.ndarray:
        return _margins(original).numpy()

    def fades(self, outputs: Tensor, original: Tensor) -> bool:
        """Whether too many of the original's clear answers have lost half of their margin."""
        answers = original.argmax(1)
        before, after = _margins(original), _margins(outputs, answers)
        clear = before > self._temperature
        return bool((after < before / 2)[clear].sum() > _MOST_FADED * clear.sum())

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        now, before = self.strata(outputs), self.strata(original)
        return [
            Difference(int(row), self.names[before[row]], self.names[now[row]])
            for row in np.flatnonzero(now != before)
        ]


class MultiLabel(Metric):
    """The metric of a multi-label head: equal label sets. A label is given if its logit is above zero."""

    power = 0.6

    def __init__(self, original: Tensor, names: Sequence[str]) -> None:
        self.measure, self.names = "equal label sets", names
        self._temperature, self._blur = _scales(torch.from_numpy(margin("multi-label", original.numpy())))

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        return binary_kl_divergence(outputs, original, self._temperature)

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        shares = (outputs.detach() / self._temperature).sigmoid()
        return (
            (shares * (1 - shares) / 2).sqrt() * noise_like(shares, generator) * outputs
        ).sum() / self._temperature

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        now, before = (outputs > 0).numpy(), (truth.original > 0).numpy()
        counts = zip(self.names, before.sum(0).tolist(), (now & before).sum(0).tolist(), strict=True)
        classes = [ClassScore(name, given, given, kept) for name, given, kept in counts if given]
        return self._unlabelled(intervals.proportion((now == before).all(1)), len(now), classes)

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        return ((outputs > 0) != (truth.original > 0)).any(1).double().numpy()

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        moves = ((outputs / self._blur).sigmoid() - (truth.original / self._blur).sigmoid()).abs()
        changed = 100 * float((1 - (1 - moves).prod(1)).mean())
        return Forecast(changed, 100 * changed)

    def ease(self, original: Tensor) -> np.ndarray:
        return margin("multi-label", original.numpy())

    def strata(self, original: Tensor) -> np.ndarray:
        """By each input's rarest label."""
        given = (original > 0).numpy()
        return np.where(given.any(1), 1 + (given / (given.sum(0) + 1)).argmax(1), 0)

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        def named(logits: Tensor) -> str:
            return ", ".join(self.names[label] for label in np.flatnonzero(logits > 0).tolist()) or "none"

        rows = np.flatnonzero(((outputs > 0) != (original > 0)).any(1)).tolist()
        return [Difference(row, named(original[row]), named(outputs[row])) for row in rows]
