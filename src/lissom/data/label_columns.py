"""Choosing the labels among the columns that may hold them."""

import warnings
from collections.abc import Mapping
from typing import Any

from lissom.data.columns import Columns
from lissom.data.labels import Classes, Label, UnusableLabel, is_number
from lissom.data.rows import SECOND
from lissom.errors import some, spelt
from lissom.results import Task


def chosen_labels(
    found: Mapping[Any, list[Label]], columns: Columns, task: Task | None, classes: Classes | None, warn: bool
) -> list[Label]:
    """The label column or else one such as `target`, if it holds the model's classes."""
    if sure := [found[name] for name in found if name is SECOND or columns.is_label(name)]:
        # Rows of a stream may differ in where they have it.
        return [next((one for one in row if one is not None), None) for row in zip(*sure, strict=True)]
    count = len(next(iter(found.values())))
    values = {name: own for name, column in found.items() if (own := set(column) - {None})}
    fitting = [name for name, own in values.items() if task == "classes" and classes and _fits(own, classes)]
    if len(fitting) > 1:
        reason = f"the columns {some(fitting)} could each be the labels; name one with --label-column"
        return [UnusableLabel.because(reason)] * count
    if fitting:
        return found[fitting[0]]
    if warn and values and task in ("classes", "embedding"):
        warnings.warn(
            f"the column {some(values)} is not used as labels, so quality is agreement with the original; "
            + spelt("name it with --label-column, or use --no-labels"),
            stacklevel=2,
        )
    return [None] * count


def _fits(values: set[Any], classes: Classes) -> bool:
    """Whether these are a classifier's labels. One class's name shows it, but a number may be any code."""
    words = [value for value in values if not is_number(value)]
    return any(map(classes.knows, words)) if words else all(map(classes.knows, values))
