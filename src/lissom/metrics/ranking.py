"""The metric of a reranker, whose scores (N, 1) order each query's candidates."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lissom.metrics import intervals
from lissom.metrics.divergences import binary_kl_divergence
from lissom.metrics.metric import MOST_CHANGED, Difference, Metric, Truth, noise_like
from lissom.results import Quality

DEPTH = 10


def _lists(queries: np.ndarray | None, count: int) -> Iterator[np.ndarray]:
    """The rows of each query."""
    queries = np.zeros(count) if queries is None else queries
    order = queries.argsort(kind="stable")
    return iter(np.split(order, np.flatnonzero(np.diff(queries[order])) + 1))


def ndcg(scores: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """nDCG@10 (...,) of `scores` (..., K) for `gains` (K,). Ties go to the lesser gain."""
    order = np.lexsort([np.broadcast_to(gains, scores.shape), -scores])[..., :DEPTH]
    discounts = 1 / np.log2(2 + np.arange(order.shape[-1]))
    return gains[order] @ discounts / (np.sort(gains)[::-1][:DEPTH] @ discounts)


class Reranker(Metric):
    """nDCG@10 by relevance labels or, without, with gains that grow with the original's scores."""

    labelled_measure = "nDCG@10"
    power = 0.8

    def __init__(self, original: Tensor, queries: np.ndarray) -> None:
        self.measure, scores = "ranking kept", original[:, 0].numpy()
        lists = [np.sort(scores[rows]) for rows in _lists(queries, len(scores))]
        # On this scale a clear answer, two deviations ahead, has nearly all of its query's gain.
        self._temperature = max(math.sqrt(np.mean([own.var() for own in lists])) / 2, 1e-6)
        # Half-way between a typical first and second result, where the order is decided.
        self._centre = float(np.median([own[-2:].mean() for own in lists]))

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        """Scores far below any answer count for little."""
        return binary_kl_divergence(outputs - self._centre, original - self._centre, 2 * self._temperature)

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        scaled = (outputs - self._centre) / (2 * self._temperature)
        shares = scaled.detach().sigmoid()
        return ((shares * (1 - shares) / 2).sqrt() * noise_like(shares, generator) * scaled).sum()

    def _gains(self, truth: Truth) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows of each query that has a relevant candidate, and their gains. No label is no gain."""
        original = truth.original[:, 0].double().numpy()
        for rows in _lists(truth.queries, len(original)):
            if truth.labels is None:
                yield rows, np.exp((original[rows] - original[rows].max()) / self._temperature)
            elif truth.labels[rows].max() > 0:
                yield rows, truth.labels[rows].clip(0).astype(float)

    def _scores(self, outputs: Tensor, truth: Truth) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Likewise the rows, and the original's and the new nDCG (2,)."""
        both = torch.cat([truth.original, outputs], 1).T.numpy()
        return ((rows, ndcg(both[:, rows], gains)) for rows, gains in self._gains(truth))

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        """Each row has its query's."""
        losses = np.full(len(outputs), np.nan)
        for rows, (before, after) in self._scores(outputs, truth):
            losses[rows] = before - after
        return losses

    def losses_alone(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        """What each row's new score would cost (N,) if no other changed, on the scale of `losses`."""
        losses, (before, after) = (
            np.zeros(len(outputs)),
            (one[:, 0].numpy() for one in (truth.original, outputs)),
        )
        for rows, gains in self._gains(truth.unlabelled):
            changed = np.where(np.eye(len(rows), dtype=bool), after[rows], before[rows])
            losses[rows] = len(rows) * (ndcg(before[rows], gains) - ndcg(changed, gains))
        return losses

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        lists = _lists(truth.queries, len(outputs))
        same = np.array([outputs[rows].argmax() == truth.original[rows].argmax() for rows in lists])
        scores = [own for _, own in self._scores(outputs, truth)]
        if not scores:
            return self.assess(outputs, truth.unlabelled)
        before, after = np.transpose(scores)
        return Quality(
            measure=self.measure if truth.labels is None else "nDCG@10",
            inputs=len(outputs),
            original=100 * float(before.mean()),
            score=100 * float(after.mean()),
            loss=intervals.mean(before - after),
            agreement=intervals.proportion(same),
            agreement_measure="same first result",
            classes=[],
        )

    def strata(self, original: Tensor) -> np.ndarray:
        return (original[:, 0] > self._centre).long().numpy()

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        now, before = (
            ((one[:, 0] - self._centre) / self._temperature).sigmoid() for one in (outputs, original)
        )
        return [
            Difference(row, f"{float(original[row]):.4g}", f"{float(outputs[row]):.4g}")
            for row in (now - before).abs().topk(min(MOST_CHANGED, len(now))).indices.tolist()
        ]
