"""Metrics of outputs that are used as numbers: embeddings (N, D), patch features (N, P, D), regressions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lissom.metrics import intervals, neighbours
from lissom.metrics.classification import Classifier, answer_losses, assess_answers
from lissom.metrics.metric import MOST_CHANGED, Difference, Forecast, Metric, Truth, noise_like
from lissom.results import Measure, Quality


class Directions(Metric):
    """The mean cosine to the original."""

    def __init__(self) -> None:
        self.measure = "cosine"

    @staticmethod
    def _cosines(outputs: Tensor, original: Tensor) -> Tensor:
        return functional.cosine_similarity(outputs, original, dim=-1).reshape(len(outputs), -1).mean(1)

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        return 1 - self._cosines(outputs, original).mean()

    def student_loss(self, outputs: Tensor, original: Tensor) -> Tensor:
        """A cosine would leave the vectors' lengths to chance."""
        return (outputs - original).square().mean() / (2 * original.square().mean())

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        vectors = outputs[0].numel() // outputs.shape[-1]
        return (functional.normalize(outputs, dim=-1) * noise_like(outputs, generator)).sum() / math.sqrt(
            2 * vectors
        )

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        cosine = intervals.mean(self._cosines(outputs, truth.original).numpy())
        return replace(self._unlabelled(cosine, len(outputs)), measure="cosine", agreement_measure="cosine")

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        return 1 - self._cosines(outputs, truth.original).double().numpy()

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        cosines, rows = self._cosines(outputs, original).topk(min(MOST_CHANGED, len(outputs)), largest=False)
        return [
            Difference(row, "", f"cosine {value:.3f}")
            for value, row in zip(cosines.tolist(), rows.tolist(), strict=True)
        ]


class Embedder(Directions):
    """The metric of an embedder: neighbour accuracy with labels, and the given `measure` without."""

    labelled_measure: ClassVar[Measure | None] = "neighbour accuracy"
    power = 0.8

    def __init__(self, names: Sequence[str], measure: Measure = "neighbours kept") -> None:
        self.measure, self.names = measure, names

    def _votes(self, outputs: Tensor, truth: Truth) -> tuple[Tensor, Tensor, np.ndarray]:
        """The new and the original's shares (labelled, classes), and the labels."""
        assert truth.labels is not None
        known = truth.labels >= 0
        labels, groups = truth.labels[known], None if truth.groups is None else truth.groups[known]
        now, before = (
            neighbours.votes(side[torch.from_numpy(known)], labels, len(self.names), groups)
            for side in (outputs, truth.original)
        )
        return now, before, labels

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        quality = super().assess(outputs, truth)
        if len(outputs) < 2:
            return quality
        recall, kept = (
            intervals.mean(each(outputs, truth.original, truth.groups))
            for each in (neighbours.recalls, neighbours.kept)
        )
        cosine = quality.agreement
        if truth.labels is not None:
            now, before, labels = self._votes(outputs, truth)
            by_votes = assess_answers(now.argmax(1).numpy(), before.argmax(1).numpy(), labels, self.names)
            quality = replace(by_votes, measure="neighbour accuracy")
        elif self.measure != "cosine":
            quality = self._unlabelled(recall if self.measure == "recall" else kept, len(outputs))
        return replace(quality, agreement=cosine, agreement_measure="cosine", recall=recall, neighbours=kept)

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        if truth.labels is not None:
            now, before, labels = self._votes(outputs, truth)
            losses = np.full(len(outputs), np.nan)
            losses[truth.labels >= 0] = answer_losses(now.argmax(1).numpy(), before.argmax(1).numpy(), labels)
            return losses
        if self.measure == "cosine" or len(outputs) < 2:
            return super().losses(outputs, truth)
        each = neighbours.recalls if self.measure == "recall" else neighbours.kept
        return 1 - each(outputs, truth.original, truth.groups)

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        # With too few labels to steer by, a point without them counts as one of accuracy, to be safe.
        if truth.labels is None or (truth.labels >= 0).sum() <= neighbours.NEIGHBOURS:
            return super().forecast(outputs, truth)
        now, before, labels = self._votes(outputs, truth)
        # However well it scores, the original was not fitted to these labels, so changes are often gains.
        return Classifier(before, self.names, accuracy=0).forecast(now, Truth(before, labels))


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

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        return self._unlabelled(intervals.correlation(outputs.numpy(), truth.original.numpy()), len(outputs))

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        """Their mean is 1 less the correlation."""
        ours, theirs = (
            (side - side.mean(0)) / (side.std(0, correction=0) + 1e-12)
            for side in (outputs.double(), truth.original.double())
        )
        return (ours - theirs).square().mean(1).numpy() / 2

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        # Correlation is blind to a shift or a change of scale, and a user of the numbers is not.
        loss, variance = super().forecast(outputs, truth)
        return Forecast(max(loss, 100 * float(self.divergence(outputs, truth.original))), variance)

    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]:
        def written(values: Tensor) -> str:
            return ", ".join(f"{value:.4g}" for value in values.tolist())

        rows = ((outputs - original) / self._spread).norm(dim=1).topk(min(MOST_CHANGED, len(outputs))).indices
        return [Difference(row, written(original[row]), written(outputs[row])) for row in rows.tolist()]
