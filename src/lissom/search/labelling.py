"""What the labels in some data mean for a model: its classes, each input's label, and the metric."""

from collections.abc import Sequence
from functools import cache
from typing import cast

import numpy as np
from torch import Tensor

from lissom.data.entities import Gold
from lissom.data.labels import UNLABELLED, match_labels, present, relevance
from lissom.data.retrieval import Document, Query
from lissom.data.sources import Example, queries_of
from lissom.data.splits import strata_of
from lissom.data.texts import TextPreprocessing
from lissom.metrics.entities import Tagger
from lissom.metrics.metric import Metric, Truth
from lissom.metrics.ranking import Reranker
from lissom.metrics.retrieval import Retriever
from lissom.metrics.tasks import metric_of
from lissom.models.interface import Interface
from lissom.results import Measure


class Labelling:
    """Labels are classes. `of_vectors` is an embedder's measure without them."""

    def __init__(self, model: Interface, examples: Sequence[Example], of_vectors: Measure) -> None:
        self._model, self._of_vectors = model, of_vectors
        self.classes, self.labels = match_labels(model.task, model.classes, [one.label for one in examples])

    def keep_present_classes(self) -> list[int]:
        """Gives their places among the model's."""
        places, labels = present(self._model.task, self.labels), self.labels
        self.classes = self.classes.only(places)
        self.labels = np.where(labels == UNLABELLED, labels, np.searchsorted(places, labels))
        return places

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def anchors(self, labels: np.ndarray) -> np.ndarray:
        """Numbers (N,) that inputs share if they must stay in one split."""
        return np.arange(len(labels))

    def is_document(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), bool)

    def metric(self, scale: Truth, *others: Truth) -> Metric:
        """On the `scale` of some inputs. It may look the `others` up."""
        assert scale.labels is not None
        return metric_of(self._model.task, scale.original, scale.labels, self.classes.names, self._of_vectors)


class Ranked(Labelling):
    """Labels are the relevance of pairs."""

    def __init__(self, model: Interface, examples: Sequence[Example], of_vectors: Measure) -> None:
        super().__init__(model, examples, of_vectors)
        self.labels = relevance([one.label for one in examples])

    def metric(self, scale: Truth, *others: Truth) -> Metric:
        assert scale.queries is not None
        return Reranker(scale.original, scale.queries)


class Tagged(Labelling):
    """Labels number the texts, and classes are the kinds of entity."""

    def __init__(self, model: Interface, examples: Sequence[Example], of_vectors: Measure) -> None:
        super().__init__(model, examples, of_vectors)
        gold, takes = (
            Gold(model.classes, [one.entities for one in examples]),
            cast(TextPreprocessing, model.preprocessing),
        )
        spans = cache(lambda number: gold.in_tokens(number, str(examples[number].fetch()), takes))
        opening, closing = map(len, takes.framing())
        self.gold, self.classes, self.labels = gold, gold.kinds, gold.labels
        self._metric = Tagger(model.classes.names, (opening, closing), spans)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels.clip(max=0)

    def metric(self, scale: Truth, *others: Truth) -> Metric:
        return self._metric


class Retrieved(Labelling):
    """Labels number the queries and the documents."""

    def __init__(self, model: Interface, examples: Sequence[Example], of_vectors: Measure) -> None:
        super().__init__(model, examples, of_vectors)
        texts = [one.anchor and one.fetch() for one in examples]
        self._documents = np.array([isinstance(text, Document) for text in texts])
        numbers: dict[object, int] = {text: at for at, text in enumerate(texts) if isinstance(text, Document)}
        self._anchors = strata_of(one.anchor or at for at, one in enumerate(examples))
        self._grades = {
            at: {numbers[document]: grade for document, grade in text.grades.items()}
            for at, text in enumerate(texts)
            if isinstance(text, Query)
        }
        self.labels = np.array(
            [numbers[text] if self._documents[at] else at for at, text in enumerate(texts)]
        )

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return self.is_document(labels).astype(int)

    def anchors(self, labels: np.ndarray) -> np.ndarray:
        return self._anchors[labels]

    def is_document(self, labels: np.ndarray) -> np.ndarray:
        return self._documents[labels]

    def metric(self, scale: Truth, *others: Truth) -> Metric:
        index: dict[int, Tensor] = {}
        for vectors, labels, *_ in (scale, *others):
            assert labels is not None
            index |= zip(labels[rows := self._documents[labels]].tolist(), vectors[rows], strict=True)
        # With relevance, a kept index is judged by that. Recall among other queries would be a harsh floor.
        is_judged = self._of_vectors == "recall" and any(self._grades.values())
        return Retriever(self._grades, index, "neighbours kept" if is_judged else self._of_vectors)


def labelling_of(
    model: Interface, examples: Sequence[Example], of_vectors: Measure = "neighbours kept"
) -> Labelling:
    kind = Tagged if model.task == "entities" else Ranked if model.ranks(queries_of(examples)) else Labelling
    return (Retrieved if any(one.anchor for one in examples) else kind)(model, examples, of_vectors)
