"""Metrics of outputs that are used as numbers: embeddings (N, D), patch features (N, P, D), regressions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lissom.metrics import intervals
from lissom.metrics.classification import Classifier, assess_answers
from lissom.metrics.metric import MOST_CHANGED, Difference, Forecast, Metric, noise_like
from lissom.results import Quality

NEIGHBOURS = 10
# A neighbour's vote falls by a factor of e with each such step down in cosine, as in DINO's evaluation.
_VOTE_TEMPERATURE = 0.07


def nearest(queries: Tensor, gallery: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and rows (N, 10) of the `gallery` (N, D) nearest to each query (N, D), other than its own."""
    gallery, found = functional.normalize(gallery), []
    for start in range(0, len(queries), 512):
        cosines = functional.normalize(queries[start : start + 512]) @ gallery.T
        cosines.diagonal(start).fill_(-math.inf)
        found.append(cosines.topk(min(NEIGHBOURS, len(gallery) - 1)))
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def votes(vectors: Tensor, labels: np.ndarray, classes: int) -> Tensor:
    """Each class's share (N, classes) among each input's neighbours in the same set."""
    cosines, rows = nearest(vectors, vectors)
    weights = (cosines / _VOTE_TEMPERATURE).softmax(1)
    return torch.zeros(len(vectors), classes).scatter_add(1, torch.from_numpy(labels)[rows], weights)


def recalls(outputs: Tensor, original: Tensor) -> np.ndarray:
    """Of the original's neighbours, the share (N,) that a new query finds among the original's vectors."""
    (_, found), (_, wanted) = nearest(outputs, original), nearest(original, original)
    return (found[:, :, None] == wanted[:, None]).any(2).float().mean(1).numpy()


class Directions(Metric):
    """The mean cosine to the original."""

    def __init__(self) -> None:
        self.measure = "cosine"

    @staticmethod
    def _cosines(outputs: Tensor, original: Tensor) -> Tensor:
        return functional.cosine_similarity(outputs, original, dim=-1).reshape(len(outputs), -1).mean(1)

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        return 1 - self._cosines(outputs, original).mean()

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        vectors = outputs[0].numel() // outputs.shape[-1]
        return (functional.normalize(outputs, dim=-1) * noise_like(outputs, generator)).sum() / math.sqrt(
            2 * vectors
        )

    def assess(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Quality:
        cosine = intervals.mean(self._cosines(outputs, original).numpy())
        return replace(self._unlabelled(cosine, len(outputs)), measure="cosine", agreement_measure="cosine")

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        cosines, rows = self._cosines(outputs, original).topk(min(MOST_CHANGED, len(outputs)), largest=False)
        return [
            Difference(row, "", f"cosine {value:.3f}")
            for value, row in zip(cosines.tolist(), rows.tolist(), strict=True)
        ]


class Embedder(Directions):
    """The metric of an embedder: cosine, neighbour accuracy with labels, or recall to `keep_index`."""

    labelled_measure = "neighbour accuracy"
    power = 0.8

    def __init__(self, names: Sequence[str], keep_index: bool = False) -> None:
        self.measure, self.names = "recall" if keep_index else "cosine", names

    def _votes(
        self, outputs: Tensor, original: Tensor, labels: np.ndarray
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        known, truth = torch.from_numpy(labels >= 0), labels[labels >= 0]
        return (
            votes(outputs[known], truth, len(self.names)),
            votes(original[known], truth, len(self.names)),
            truth,
        )

    def assess(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Quality:
        quality = super().assess(outputs, original, None)
        if len(outputs) < 2:
            return quality
        recall = intervals.mean(recalls(outputs, original))
        if labels is not None:
            now, before, truth = self._votes(outputs, original, labels)
            by_votes = assess_answers(now.argmax(1).numpy(), before.argmax(1).numpy(), truth, self.names)
            quality = replace(by_votes, measure="neighbour accuracy", agreement=quality.agreement)
        elif self.measure == "recall":
            quality = replace(self._unlabelled(recall, len(outputs)), agreement=quality.agreement)
        return replace(quality, agreement_measure="cosine", recall=recall)

    def forecast(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Forecast:
        # With too few labels to steer by, a point of cosine is taken for one of accuracy, which is cautious.
        if labels is None or (labels >= 0).sum() <= NEIGHBOURS:
            return super().forecast(outputs, original, None)
        now, before, truth = self._votes(outputs, original, labels)
        # However well it scores, the original was not fitted to these labels, so changes are often gains.
        return Classifier(before, self.names, accuracy=0).forecast(now, before, truth)


class Regressor(Metric):
    """The correlation with the original's outputs (N, outputs)."""

    def __init__(self, original: Tensor) -> None:
        self.measure = "correlation"
        spread = original.std(0, correction=0) if len(original) > 1 else torch.ones_like(original[0])
        self._spread = (spread + 1e-12) * math.sqrt(2 * original.shape[1])

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        return ((outputs - original) / self._spread.to(outputs.device)).square().sum(1).mean()

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        return (outputs / self._spread.to(outputs.device) * noise_like(outputs, generator)).sum()

    def assess(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Quality:
        return self._unlabelled(intervals.correlation(outputs.numpy(), original.numpy()), len(outputs))

    def forecast(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Forecast:
        # Correlation is blind to a shift or a change of scale, and a user of the numbers is not.
        loss, variance = super().forecast(outputs, original, None)
        return Forecast(max(loss, 100 * float(self.divergence(outputs, original))), variance)

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        def written(values: Tensor) -> str:
            return ", ".join(f"{value:.4g}" for value in values.tolist())

        rows = ((outputs - original) / self._spread).norm(dim=1).topk(min(MOST_CHANGED, len(outputs))).indices
        return [Difference(row, written(original[row]), written(outputs[row])) for row in rows.tolist()]
