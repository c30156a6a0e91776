"""Which columns of a table hold its inputs and labels."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from lissom.errors import DataError, some

_IMAGE_NAMES = (
    *("pixel_values", "image", "img"),
    *("image_path", "file_name", "filename", "file_path", "filepath", "path", "file"),
)
_LABEL_NAMES = ("label", "labels", "label_text", "label_name", "label_id")
_WORD_NAMES, _SPAN_NAMES, _TAG_NAMES = ("tokens", "words"), ("entities", "spans"), ("ner_tags", "tags")
_LABEL_LIKE = re.compile(
    r"(.*_)?(labels?|targets?|class(es)?|category|categories|sentiment|polarity|intent|topic|emotion|rating"
    r"|stars|species|breed|tag|truth|gold)(_?(id|idx|index|name|text|str))?|y|y_true|label_?\d+"
)
# The two columns of well-known tables of pairs.
_PAIRS = (
    ("query", "document"),
    ("query", "passage"),
    ("question", "passage"),
    ("question", "document"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)


def _plain(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").split())


def find(names: Collection[Any], *wanted: str) -> Any:
    """The own name of the first `wanted` column that is there, whatever its case; or None."""
    for one in wanted:
        alike = [name for name in names if _plain(name) == _plain(one)]
        if len(alike) > 1 and alike.count(one) != 1:
            raise DataError(f"the table has several columns called {one!r}; rename all but one")
        if alike:
            return one if one in alike else alike[0]
    return None


class Layout(NamedTuple):
    """The own names of the columns that matter in one table."""

    input: Any
    label: Any  # None if there is none
    label_like: tuple[Any, ...]  # with no `label`, those that may hold labels
    second_text: Any
    tensors: tuple[str, ...]  # those that go with `input_ids`
    words: bool = False  # whether an input is a list of them
    kept: tuple[Any, ...] = ()  # those that go with an input's answer

    @property
    def names(self) -> list[Any]:
        names = (self.input, self.label, *self.label_like, self.second_text, *self.tensors, *self.kept)
        return [name for name in dict.fromkeys(names) if name is not None]


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, for a model of text or of photos."""

    input: str | None = None
    label: str | None = None
    is_text: bool = False
    scores_pairs: bool = False  # whether the model could be a cross-encoder
    second: str | None = None  # of pairs
    entities: bool = False  # whether the model is a token classifier
    retrieves: bool = False  # whether pairs are an embedder's queries and documents
    keeps: bool = False  # whether all the other columns are wanted too

    @property
    def input_names(self) -> tuple[str, ...]:
        texts = ("text", *_WORD_NAMES * self.entities, "input_ids")
        return (self.input,) if self.input else texts if self.is_text else _IMAGE_NAMES

    @property
    def _label_names(self) -> tuple[str, ...]:
        return (self.label,) if self.label else (_SPAN_NAMES + _TAG_NAMES) * self.entities + _LABEL_NAMES

    def is_header(self, cells: Collection[Any]) -> bool:
        return bool(self._known_pair(cells)) or not {*map(_plain, cells)}.isdisjoint(
            map(_plain, self.input_names)
        )

    def _known_pair(self, names: Collection[Any]) -> tuple[str, ...]:
        takes_pairs = self.scores_pairs or self.retrieves
        plain = {*map(_plain, names)} if self.is_text and takes_pairs and not self.input else set()
        return next((pair for pair in _PAIRS if plain.issuperset(pair)), ())

    def is_label(self, name: object) -> bool:
        return _plain(name) in map(_plain, self._label_names)

    def among(self, names: Collection[Any], prefer_ids: bool = False) -> Layout:
        """The layout of a table with these columns. A label column need only exist if the user names it."""
        has_ids = self.is_text and prefer_ids and not (self.input or self.entities) and "input_ids" in names
        own = "input_ids" if has_ids and not self.second else find(names, *self.input_names)
        known = () if own is not None else self._known_pair(names)
        own = find(names, known[0]) if known else own
        second = find(names, self.second or (*known[1:], "text_pair")[0]) if self.is_text else None
        label = find(names, *self._label_names)
        if self.entities and not self.input and _plain(label) in _TAG_NAMES:
            own = find(names, *_WORD_NAMES) or own
        for found, wanted, option in (
            (own, self.input or ("text" if self.is_text else "image"), "text" if self.is_text else "image"),
            (label, self.label, "label"),
            (second, self.second, "pair"),
        ):
            if wanted and found is None:
                raise DataError(
                    f"there is no column {wanted!r}, only {some(names)}; name one with --{option}-column"
                )
        others = [name for name in names if name not in (own, label, second)]
        like = [name for name in others if label is None and _LABEL_LIKE.fullmatch(_plain(name))]
        kept = tuple(name for name in names if self.keeps and name not in (own, second, None, ""))
        if not self.is_text:
            return Layout(own, label, tuple(like), None, (), kept=kept)
        partners = [
            other
            for pair in _PAIRS
            for one, other in (pair, pair[::-1])
            if self.scores_pairs
            and second is None
            and (one == _plain(own) or (has_ids and find(others, one)))
        ]
        if (partner := find(others, *partners)) is not None:
            raise DataError(
                f"the column {partner!r} may hold the other of a pair of texts; "
                "name both with --text-column and --pair-column, or drop it"
            )
        tensors = tuple(name for name in ("attention_mask", "token_type_ids") if name in others)
        return Layout(
            own, label, tuple(like), second, tensors, self.entities and _plain(own) in _WORD_NAMES, kept
        )
