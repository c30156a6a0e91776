"""The metric of a token classifier, whose logits (N, L, C) are all zero where a text has no token."""

from collections import Counter
from collections.abc import Callable, Sequence, Set

import numpy as np
import torch
from torch import Tensor

from lissom.metrics import intervals
from lissom.metrics.divergences import kl_divergence
from lissom.metrics.margins import margin
from lissom.metrics.metric import Difference, Forecast, Metric, Truth, softmax_fisher_sample
from lissom.metrics.spans import Span, grouped
from lissom.results import ClassScore, Quality

_TEMPERATURE = 2
# Of changed entities. In int8, BERT changed 3.6 points of WikiGold's and lost none.
_NET_LOSS = 0.25


def _f1(found: Sequence[Set[Span]], wanted: Sequence[Set[Span]]) -> tuple[np.ndarray, np.ndarray, float]:
    """Each text's part (N,) in the numerator and in the denominator of F1; and F1."""
    hits, sizes = np.array([(2 * len(a & b), len(a) + len(b)) for a, b in zip(found, wanted, strict=True)]).T
    return hits, sizes, float(hits.sum() / sizes.sum()) if sizes.any() else 1.0


def _losses(
    found: Sequence[Set[Span]], original: Sequence[Set[Span]], wanted: Sequence[Set[Span]]
) -> np.ndarray:
    """Each text's part (N,) in the fall of F1, which is their mean. A text that has not changed has none."""
    (hits, sizes, _), (hits_before, sizes_before, before) = _f1(found, wanted), _f1(original, wanted)
    return (hits_before - hits - before * (sizes_before - sizes)) / (sizes.mean() or 1)


def assess_spans(
    found: Sequence[Set[Span]], original: Sequence[Set[Span]], labels: Sequence[Set[Span] | None]
) -> Quality:
    """By the texts that have `labels` or, if none has, against the original's spans."""
    agreement = intervals.shortfall(intervals.mean(_losses(found, original, original)))
    known = [
        (*own, wanted) for *own, wanted in zip(found, original, labels, strict=True) if wanted is not None
    ]
    ours, theirs, truth = zip(*known, strict=True) if known else (found, original, original)
    stated, before, after = (
        Counter(span.kind for own, wanted in zip(side, truth, strict=True) for span in own & wanted)
        for side in (truth, theirs, ours)
    )
    return Quality(
        measure="entity F1" if known else "same entities",
        inputs=len(truth),
        original=100 * _f1(theirs, truth)[2],
        score=100 * _f1(ours, truth)[2],
        loss=intervals.mean(_losses(ours, theirs, truth)),
        agreement=agreement,
        agreement_measure="same entities",
        classes=[ClassScore(kind, stated[kind], before[kind], after[kind]) for kind in sorted(stated)],
    )


class Tagger(Metric):
    """Entity F1, against the labels or the original's entities.

    `special` counts the tokens before and after a text. A label is a number, whose spans `gold` gives.
    """

    labelled_measure = "entity F1"
    power = 0.6

    def __init__(
        self,
        tags: Sequence[str],
        special: tuple[int, int] = (1, 1),
        gold: Callable[[int], Set[Span]] = lambda label: frozenset(),
    ) -> None:
        self.measure, self._tags, self._special, self._gold = "same entities", tags, special, gold

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Other processes only train.
        return type(self), (self._tags, self._special)

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        """Summed over a text's tokens."""
        return outputs.shape[1] * kl_divergence(outputs, original, _TEMPERATURE)

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        return softmax_fisher_sample(outputs, _TEMPERATURE, generator)

    def _spans(self, outputs: Tensor) -> list[frozenset[Span]]:
        (opening, closing), lengths = self._special, outputs.ne(0).any(2).sum(1).tolist()
        return [
            frozenset(grouped((self._tags[tag] for tag in tags[opening : length - closing]), opening))
            for tags, length in zip(outputs.argmax(2).tolist(), lengths, strict=True)
        ]

    def _labels(self, truth: Truth) -> list[Set[Span] | None]:
        numbers = [-1] * len(truth.original) if truth.labels is None else truth.labels.tolist()
        return [self._gold(number) if number >= 0 else None for number in numbers]

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        return assess_spans(self._spans(outputs), self._spans(truth.original), self._labels(truth))

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        if truth.labels is None:
            return _losses(self._spans(outputs), original := self._spans(truth.original), original)
        losses, rows = np.full(len(outputs), np.nan), np.flatnonzero(truth.labels >= 0)
        wanted = [*map(self._gold, truth.labels[rows].tolist())]
        losses[rows] = _losses(self._spans(outputs[rows]), self._spans(truth.original[rows]), wanted)
        return losses

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        """By labels, many changes are gains, so the few that are seen are blended with a usual share."""
        changed, variance = super().forecast(outputs, truth)
        if truth.labels is None:
            return Forecast(changed, variance)
        lost = 100 * max(float(np.nanmean(self.losses(outputs, truth))), 0)
        return Forecast((lost + _NET_LOSS * changed) / 2, variance / 2)

    def ease(self, original: Tensor) -> np.ndarray:
        return margin("entities", original.numpy())

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        def written(spans: Set[Span]) -> str:
            return ", ".join(f"{kind} at tokens {start} to {end - 1}" for start, end, kind in sorted(spans))

        return [
            Difference(row, written(before - now) or "none", written(now - before) or "none")
            for row, (now, before) in enumerate(zip(self._spans(outputs), self._spans(original), strict=True))
            if now != before
        ]
