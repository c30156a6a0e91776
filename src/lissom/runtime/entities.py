"""Finds a token classifier's entities in texts of any length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, islice
from typing import Any, NamedTuple, TypedDict

import numpy as np

from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing, Window
from lissom.errors import DataError, UnreadableError
from lissom.metrics.probabilities import softmax
from lissom.metrics.spans import grouped

# Few enough long ones to hold their tokens, and enough short ones to sort into even batches.
_TEXTS_AT_ONCE = 256


class Entity(TypedDict):
    start: int
    end: int
    label: str
    score: float


class Found(NamedTuple):
    entities: list[Entity]
    unfamiliar: bool


def _windows(example: Example, takes: TextPreprocessing) -> tuple[list[Window], np.ndarray] | UnreadableError:
    if not isinstance(text := example.fetch(), str | UnreadableError):
        raise DataError("entities are spans of a text; give strings, or call the model with its token ids")
    try:
        return text if isinstance(text, UnreadableError) else takes.windows(text)
    except UnreadableError as error:
        return error


def find(
    examples: Iterable[Example],
    takes: TextPreprocessing,
    tags: Sequence[str],
    answer: Callable[[Iterable[Example]], Iterator[Any]],
) -> Iterator[Found | UnreadableError]:
    """For each example in turn. `answer` is the model's, and is given the windows."""
    for part in batched(examples, _TEXTS_AT_ONCE, strict=False):
        texts = [_windows(example, takes) for example in part]
        windows = (window for own in texts if isinstance(own, tuple) for window in own[0])
        answers = answer(Example("", lambda window=window: window, None) for window in windows)  # type: ignore[misc]
        for text in texts:
            if isinstance(text, UnreadableError):
                yield text
                continue
            (own, offsets), given = text, [*islice(answers, len(text[0]))]
            logits = np.concatenate([one.output[window.own] for window, one in zip(own, given, strict=True)])
            scores = softmax(logits).max(1) if len(logits) else logits
            entities = [
                Entity(
                    start=int(offsets[a, 0]),
                    end=int(offsets[b - 1, 1]),
                    label=kind,
                    score=float(scores[a:b].mean()),
                )
                for a, b, kind in grouped(tags[tag] for tag in logits.argmax(1))
            ]
            yield Found(entities, any(one.unfamiliar for one in given))
