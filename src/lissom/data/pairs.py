"""Telling a pair of texts from a text and its label."""

import re
from collections.abc import Sequence
from typing import Any

from lissom.data.labels import Classes, is_missing, is_number
from lissom.errors import DataError
from lissom.results import Task

_WORD = re.compile(r"[^\s.?!\u3002]{1,40}(\.\w+)*")
_PHRASE = re.compile(rf"{_WORD.pattern}( {_WORD.pattern}){{0,4}}")


def check_token_types(token_type_ids: Any) -> None:
    if token_type_ids.any():
        raise DataError("token_type_ids in DATA mark a pair of texts; give the two texts themselves")


def are_texts(
    texts: Sequence[str], seconds: Sequence[Any], task: Task | None, classes: Classes | None
) -> bool:
    """Whether the second items of rows are texts, as they are unless they can be told to be labels."""
    rows = [
        (text, second.strip())
        for text, second in zip(texts, seconds, strict=True)
        if isinstance(second, str) and not is_missing(second) and not is_number(second.strip())
    ]
    return bool(rows) and not _are_labels(rows, task, classes)


def _are_labels(rows: list[tuple[str, str]], task: Task | None, classes: Classes | None) -> bool:
    if task == "regression":
        return False
    values = {second for _, second in rows}
    are_words = all(map(_WORD.fullmatch, values))
    repeat = 1 < len(values) <= len(rows) / 2
    if classes and task in ("classes", "multi-label"):
        named = sum(
            classes.knows(value) or all(map(classes.knows, re.split("[;,|]", value))) for value in values
        )
        if 2 * named >= len(values):
            return True
        fit = are_words and repeat
    else:
        fit = are_words or (repeat and all(map(_PHRASE.fullmatch, values)))
    # A query comes with several documents, but a text has one label.
    return fit and 2 * len({text for text, _ in rows}) > len(set(rows))
