"""The metric of an embedder that finds documents for queries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lissom.metrics import intervals
from lissom.metrics.classification import Classifier
from lissom.metrics.metric import Forecast, Truth
from lissom.metrics.ranking import ndcg
from lissom.metrics.vectors import Embedder
from lissom.results import Measure, Quality

# A relevant document that falls from first to second costs 0.37 of nDCG, and to third 0.5.
_COST_OF_A_FALL = 0.45


class Retriever(Embedder):
    """nDCG@10 of each query among all documents, by cosine. A label is the number of a query or a document.

    `grades` has those of each query's relevant documents, and `index` the original's vector (D,) of each
    document. A document that is among the outputs gets its new vector.
    """

    labelled_measure = "nDCG@10"

    def __init__(
        self, grades: Mapping[int, Mapping[int, int]], index: Mapping[int, Tensor], measure: Measure
    ) -> None:
        super().__init__((), measure)
        self._places = {number: place for place, number in enumerate(index)}
        self._index = functional.normalize(torch.stack([*index.values()])) if index else torch.empty(0)
        known = (
            (query, {self._places[one]: own[one] for one in own if one in index})
            for query, own in grades.items()
        )
        self._grades = {query: own for query, own in known if own}

    def scored(self, labels: np.ndarray) -> np.ndarray:
        return np.isin(labels, [*self._grades])

    def _cosines_to_documents(self, vectors: Tensor, labels: np.ndarray) -> Tensor:
        """(queries, documents)."""
        vectors, index = functional.normalize(vectors), self._index.clone()
        rows = np.flatnonzero(np.isin(labels, [*self._places]))
        index[[self._places[number] for number in labels[rows]]] = vectors[rows]
        return vectors[self.scored(labels)] @ index.T

    def _judged(self, outputs: Tensor, truth: Truth) -> tuple[Tensor, Sequence[Mapping[int, int]]]:
        """The original's and the new cosines (2, queries, documents), and each query's grades by place."""
        labels = truth.labels
        assert labels is not None
        cosines = torch.stack(
            [self._cosines_to_documents(side, labels) for side in (truth.original, outputs)]
        )
        return cosines, [self._grades[number] for number in labels[self.scored(labels)]]

    def _scores(self, cosines: Tensor, grades: Sequence[Mapping[int, int]]) -> np.ndarray:
        """(2, queries)."""
        gains = np.zeros(cosines.shape[1:], np.float32)
        for row, own in zip(gains, grades, strict=True):
            row[[*own]] = [*own.values()]
        return np.transpose([*map(ndcg, cosines.transpose(0, 1).numpy(), gains, strict=True)])

    def assess(self, outputs: Tensor, truth: Truth) -> Quality:
        quality = super().assess(outputs, truth.unlabelled)
        if truth.labels is None or not self.scored(truth.labels).any():
            return quality
        cosines, grades = self._judged(outputs, truth)
        before, after = self._scores(cosines, grades)
        return replace(
            quality,
            measure="nDCG@10",
            inputs=len(grades),
            original=100 * float(before.mean()),
            score=100 * float(after.mean()),
            loss=intervals.mean(before - after),
            agreement=intervals.proportion(torch.eq(*cosines.argmax(2)).numpy()),
            agreement_measure="same first result",
        )

    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        if truth.labels is None:
            return super().losses(outputs, truth)
        losses = np.full(len(outputs), np.nan)
        losses[self.scored(truth.labels)] = np.subtract(*self._scores(*self._judged(outputs, truth)))
        return losses

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        """As of a classifier whose classes are the documents."""
        if truth.labels is None or len(self._index) < 2:
            return super().forecast(outputs, truth.unlabelled)
        (before, after), grades = self._judged(outputs, truth)
        best = np.array([max(own, key=own.__getitem__) for own in grades])
        loss, variance = Classifier(before, ()).forecast(after, Truth(before, best))
        return Forecast(_COST_OF_A_FALL * loss, _COST_OF_A_FALL**2 * variance)
