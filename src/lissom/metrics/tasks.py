"""Which metric goes with which task."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lissom.metrics.classification import Classifier, MultiLabel
from lissom.metrics.entities import Tagger
from lissom.metrics.metric import Metric
from lissom.metrics.vectors import Directions, Embedder, Regressor
from lissom.results import Measure, Task


def metric_of(
    task: Task,
    original: Tensor,
    labels: np.ndarray,
    names: Sequence[str],
    of_vectors: Measure = "neighbours kept",
) -> Metric:
    """A metric on the scale of the original's outputs (N, ...) for inputs with these labels (N,).

    `of_vectors` is an embedder's measure without labels.
    """
    if task == "classes":
        hits = (original.argmax(1).numpy() == labels)[labels >= 0]
        return Classifier(original, names, 100 * hits.mean() if len(hits) else 97)
    if task == "entities":
        return Tagger(names)
    if task == "multi-label":
        return MultiLabel(original, names)
    if task == "regression":
        return Regressor(original)
    return Embedder(names, of_vectors) if task == "embedding" else Directions()
