"""Entities as spans, and the tags that mark them."""

from collections.abc import Iterable
from typing import NamedTuple

OUTSIDE = "O"


class Span(NamedTuple):
    """Of tokens or of characters. The `end` is the first that is not in it."""

    start: int
    end: int
    kind: str


def kind_of(tag: str) -> str:
    return tag.split("-", 1)[-1]


def kinds_of(tags: Iterable[str]) -> list[str]:
    return [kind for kind in dict.fromkeys(map(kind_of, tags)) if kind != OUTSIDE]


def grouped(tags: Iterable[str], start: int = 0) -> list[Span]:
    """The spans of transformers' pipeline with "simple" aggregation, for tokens counted from `start`."""
    spans, before = list[Span](), None
    for place, tag in enumerate(tags, start):
        bare = tag[2:] if tag.startswith(("B-", "I-")) else tag
        if bare == before and not tag.startswith("B-"):
            spans[-1] = spans[-1]._replace(end=place + 1)
        else:
            spans.append(Span(place, place + 1, kind_of(tag)))
        before = bare
    return [span for span in spans if span.kind != OUTSIDE]
