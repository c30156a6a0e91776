"""Labelled entities: character spans, or a tag for each word."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from lissom.data.conll import TAG
from lissom.data.labels import UNLABELLED, Classes, is_missing
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError
from lissom.metrics.spans import OUTSIDE, Span, kinds_of

_KIND_NAMES = ("label", "entity_group", "type")

Labelled = Callable[[], list[Span]]  # reads a text's spans of characters, which only some commands need


def listed(cell: Any) -> list[Any]:
    """A cell that holds a list. In a CSV file or a workbook, that is JSON."""
    try:
        values = (
            json.loads(cell) if isinstance(cell, str) else cell.tolist() if hasattr(cell, "tolist") else cell
        )
    except ValueError:
        values = None
    if not isinstance(values, list | tuple):
        raise DataError(f"{str(cell)[:40]!r} is not a list in JSON; save the table as JSON lines or Parquet")
    return list(values)


def text_of_words(cell: Any) -> Any:
    """With a space between them. Token ids, or an empty cell, stay as they are."""
    words = cell if is_missing(cell) else listed(cell)
    return " ".join(words) if isinstance(words, list) and all(isinstance(one, str) for one in words) else cell


def spans_in(text: str, cell: Any, tags: Sequence[str]) -> list[Span]:
    """Of a list of spans, or of a tag for each word. A tag that is a number is one of `tags`."""
    values = listed(cell)
    if all(isinstance(one, Mapping | list | tuple) for one in values):
        return [_span(text, one) for one in values]
    if len(words := [*re.finditer(r"\S+", text)]) != len(values):
        raise DataError(f"{text[:40]!r} has {len(words)} words and {len(values)} tags; give one for each")
    spans, open_kind = list[Span](), None
    for word, value in zip(words, values, strict=True):
        if not isinstance(tag := tags[value] if value in range(len(tags)) else value, str):
            raise DataError(f"the tag {value!r} is not one of the {len(tags)} that are named; give names")
        prefix, kind = (tag[0], tag[2:]) if TAG.fullmatch(tag) and tag != OUTSIDE else ("I", tag)
        if kind == open_kind and prefix in "IEL":
            spans[-1] = spans[-1]._replace(end=word.end())
        else:
            spans.append(Span(*word.span(), kind))
        open_kind = kind if prefix in "BI" else None
    return [span for span in spans if span.kind != OUTSIDE]


def _span(text: str, given: Any) -> Span:
    values = given
    if isinstance(given, Mapping):
        values = given.get("start"), given.get("end"), next(filter(None, map(given.get, _KIND_NAMES)), None)
    match values:
        case [int() | np.integer() as start, int() | np.integer() as end, str(kind)] if (
            0 <= start < end <= len(text)
        ):
            return Span(int(start), int(end), kind)
    raise DataError(f"{str(given)[:60]} is no entity of {text[:40]!r}; give its start, end and label")


def trimmed(text: str, span: Span) -> Span:
    """Without the spaces that some tokenizers count as part of a word."""
    inside = text[span.start : span.end]
    start = span.end - len(inside.lstrip())
    return Span(start, start + len(inside.strip()), span.kind)


class Gold:
    """The labelled entities of some texts. A text's label is its number, if it has any."""

    def __init__(self, tags: Classes, labelled: Sequence[Labelled | None]) -> None:
        self.kinds = Classes.named(kinds_of(tags.names))
        name = cache(lambda kind: self.kinds.names[self.kinds.find(kind)])
        self.spans = [read and {one._replace(kind=name(one.kind)) for one in read()} for read in labelled]
        self.labels = np.array([UNLABELLED if own is None else at for at, own in enumerate(self.spans)])

    def in_tokens(self, number: int, text: str, takes: TextPreprocessing) -> set[Span]:
        """Each is the tokens that overlap it. One that the model does not read is left out."""
        starts, ends = takes.offsets(text).T
        overlaps = (
            (np.flatnonzero((ends > a) & (starts < b)), kind) for a, b, kind in self.spans[number] or ()
        )
        return {Span(int(own[0]), int(own[-1]) + 1, kind) for own, kind in overlaps if len(own)}
