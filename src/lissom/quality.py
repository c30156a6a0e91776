"""Each measure of quality, and its interval. N is the inputs and C the classes."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from lissom.results import ClassScore, Estimate, Measure, Quality

Z = 1.959964
# A class with fewer inputs than this in the final check is named as unchecked.
MIN_CLASS_INPUTS = 3
# Above this accuracy the original has probably seen the inputs, so every changed answer counts as lost.
SATURATED = 99.0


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


def assess(
    answers: np.ndarray, original: np.ndarray, labels: np.ndarray | None, names: Sequence[str]
) -> Quality:
    """Scores `answers` (N,) against the original's, by the labels that are not negative, or by agreement."""
    agreement = proportion(answers == original)
    truth = original if labels is None else labels
    known = truth >= 0
    truth, before, after = truth[known], (original == truth)[known], (answers == truth)[known]
    counts = [np.bincount(truth[hits], minlength=len(names)) for hits in (slice(None), before, after)]
    classes = [ClassScore(names[c], *(int(count[c]) for count in counts)) for c in np.unique(truth)]
    measure: Measure = "agreement" if labels is None else "accuracy"
    loss = paired_loss(before, after)
    if labels is None:
        loss = Estimate(loss.value, 100 - agreement.high, 100 - agreement.low)
    return Quality(
        measure, len(truth), proportion(before).value, proportion(after).value, loss, agreement, classes
    )


def counted_loss(quality: Quality) -> float:
    """The points that count against a budget."""
    if quality.measure == "accuracy" and quality.original >= SATURATED:
        return max(quality.loss.value, 100 - quality.agreement.value)
    return quality.loss.value


def collapsed(quality: Quality, allowed: float, protected: Collection[str] = ()) -> list[str]:
    """The classes that lost far more than `allowed` points explain; if protected, any more at all."""

    def tolerance(row: ClassScore) -> float:
        share = allowed / 100 * row.inputs
        if row.name in protected:
            return share + 1e-9
        if row.original < MIN_CLASS_INPUTS:
            return math.inf
        return min(2 * share + 0.6 * math.sqrt(row.inputs), 0.75 * row.original)

    return [row.name for row in quality.classes if row.original - row.slimmed > tolerance(row)]


def near_chance(accuracy: float, classes: int) -> bool:
    chance = 100 / classes
    return accuracy < chance + 0.1 * (100 - chance)


def _margins(logits: Tensor, classes: Tensor) -> Tensor:
    """How far each row's given class (N,) is ahead of its best rival."""
    rivals = logits.scatter(1, classes[:, None], -math.inf).amax(1)
    return logits.gather(1, classes[:, None])[:, 0] - rivals


class Signals:
    """Quieter signs of harm than a count of wrong answers, on the scale of the original's logits (N, C)."""

    def __init__(self, original: Tensor) -> None:
        margins = _margins(original, original.argmax(1))
        self.temperature = max(float(margins.median()) / 2.5, 1e-6)
        self._blur = max(float(margins.quantile(0.1)) / 2.5, 1e-6)

    def divergence(self, logits: Tensor, original: Tensor) -> Tensor:
        """Mean KL divergence from the original, both softened."""
        ours, theirs = ((side / self.temperature).log_softmax(1) for side in (logits, original))
        return torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")

    def probe(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """A random scalar whose squared change, as one row of `logits` moves, is on average the divergence."""
        shares = (logits.detach().float() / self.temperature).softmax(1)
        direction = shares.sqrt() * torch.randn(shares.shape, generator=generator).to(shares.device)
        direction = direction - shares * direction.sum(1, keepdim=True)
        return (direction * logits).sum() / self.temperature / math.sqrt(2)

    def forecast(self, logits: Tensor, original: Tensor, labels: np.ndarray | None) -> tuple[float, float]:
        """The points of quality, and of agreement, that are likely lost on other inputs.

        Each decision is blurred, so that near misses count in part and one input cannot swing the result.
        """

        def fall(rows: Tensor | slice, classes: Tensor) -> Tensor:
            before, after = (
                (_margins(side[rows], classes) / self._blur).sigmoid() for side in (original, logits)
            )
            return 100 * (before - after)

        changed = float(fall(slice(None), original.argmax(1)).abs().mean())
        if labels is None:
            return changed, changed
        known, truth = torch.from_numpy(labels >= 0), torch.from_numpy(labels[labels >= 0])
        if not len(truth):
            return changed / 2, changed
        if 100 * float((original[known].argmax(1) == truth).float().mean()) >= SATURATED:
            return changed, changed
        # Gains and losses cancel by luck in a small sample; on new inputs, losses are about twice the gains.
        return max(float(fall(known, truth).mean()), changed / 3), changed
