"""The single inputs that a report shows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest

from lissom.data.images import ImagePreprocessing
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.errors import OptionError
from lissom.inspection.dataset import Observation
from lissom.inspection.maps import LayerMaps, Maps, image_maps, text_maps
from lissom.inspection.records import REPEATED_TOKENS
from lissom.inspection.subject import Subject
from lissom.inspection.text_heads import repeated_tokens

MAX_SHOWN, MAX_TOKENS_SHOWN = 8, 1024
_PROBE_PERIOD = 14

Numbers = str | int | Iterable[int] | None


def chosen(option: str, wanted: Numbers, existing: Iterable[int]) -> set[int]:
    """The numbers that a list, or a text such as "0,4-6", names; by default, all."""
    existing = set(existing)
    if wanted is None:
        return existing
    text = str(wanted) if isinstance(wanted, str | int) else ",".join(map(str, wanted))
    spans = [re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part) for part in text.split(",")]
    numbers = {n for span in spans if span for n in range(int(span[1]), int(span[2] or span[1]) + 1)}
    if not all(spans) or not numbers & existing or max(numbers) > max(existing):
        raise OptionError(
            f"--{option} takes numbers from 0 to {max(existing)} that the model has, "
            f"such as 0,2-3; not {text!r}"
        )
    return numbers & existing


def shown_inputs(
    subject: Subject, observations: Sequence[Observation], every: bool
) -> list[tuple[str, Example]]:
    """With their data sets' names: the first of each (two, for one set of photos), or `every` input."""
    each = MAX_SHOWN if every else 2 if len(observations) == 1 and not subject.is_text else 1

    def firsts(seen: Observation) -> Iterator[tuple[str, Example]]:
        few = len(seen.dataset.order) <= each
        rows = sorted(seen.dataset.order) if few else seen.dataset.order
        readable = (row for row in rows if row not in seen.unreadable)
        return ((seen.dataset.name, seen.dataset.examples[row]) for row in islice(readable, each))

    return [pair for pairs in zip_longest(*map(firsts, observations)) for pair in pairs if pair][:MAX_SHOWN]


def shown_repeats(subject: Subject, seed: int) -> tuple[str, Example]:
    assert isinstance(subject.preprocessing, TextPreprocessing)
    ids = repeated_tokens(subject.preprocessing, 1, _PROBE_PERIOD, seed)[0][0]
    return REPEATED_TOKENS, Example("", lambda: ids, None)


def for_viewing(text: TextPreprocessing) -> TextPreprocessing:
    return text if text.max_length <= MAX_TOKENS_SHOWN else text.overridden(max_length=MAX_TOKENS_SHOWN)


def maps_of[Kept](
    subject: Subject, item: object, keep: Callable[[int, LayerMaps], Kept | None]
) -> Maps[Kept]:
    if isinstance(own := subject.preprocessing, ImagePreprocessing):
        prepared = own.prepare(item)
        return image_maps(subject, own.collate([prepared]), own.picture(prepared), keep)
    assert isinstance(own, TextPreprocessing)
    text = for_viewing(own)
    return text_maps(subject, text.collate([text.prepare(item)]), text.pieces(item), keep)
