"""Which metric goes with which task."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lissom.metrics.classification import Classifier, MultiLabel
from lissom.metrics.metric import Metric
from lissom.metrics.ranking import Reranker
from lissom.metrics.vectors import Directions, Embedder, Regressor
from lissom.results import Measure, Task


def metric_of(
    task: Task,
    original: Tensor,
    labels: np.ndarray,
    names: Sequence[str],
    of_vectors: Measure = "neighbours kept",
    queries: np.ndarray | None = None,
) -> Metric:
    """A metric on the scale of the original's outputs (N, ...) for inputs with these labels (N,).

    `of_vectors` is an embedder's measure without labels. Outputs that have `queries` (N,) are a reranker's.
    """
    if queries is not None:
        return Reranker(original, queries)
    if task == "classes":
        hits = (original.argmax(1).numpy() == labels)[labels >= 0]
        return Classifier(original, names, 100 * hits.mean() if len(hits) else 97)
    if task == "multi-label":
        return MultiLabel(original, names)
    if task == "regression":
        return Regressor(original)
    return Embedder(names, of_vectors) if task == "embedding" else Directions()
