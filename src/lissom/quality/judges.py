"""Which judge goes with which task."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lissom.quality.decisions import Classifier, MultiLabel
from lissom.quality.judge import Judge
from lissom.quality.vectors import Directions, Embedder, Regressor
from lissom.results import Task


def judge_of(
    task: Task, original: Tensor, labels: np.ndarray, names: Sequence[str], keep_index: bool = False
) -> Judge:
    """A judge on the scale of the original's outputs (N, ...) for inputs with these labels (N,)."""
    if task == "classes":
        hits = (original.argmax(1).numpy() == labels)[labels >= 0]
        return Classifier(original, names, 100 * hits.mean() if len(hits) else 97)
    if task == "multi-label":
        return MultiLabel(original, names)
    if task == "regression":
        return Regressor(original)
    return Embedder(names, keep_index) if task == "embedding" else Directions()
