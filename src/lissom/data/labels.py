"""A model's classes, and matching the labels in the data to them."""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from lissom.data.text_files import decoded
from lissom.errors import DataError, OptionError, first_line, some
from lissom.results import Task

UNLABELLED = -1
# Stands for a label such as 0.7 or a list, which is an error only if labels are used.
NO_CLASS = "<neither a name nor an index>"


def _plain(text: str) -> str:
    # macOS stores names decomposed, and folders have underscores for spaces.
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("_", " ").split())


@dataclass(frozen=True)
class Classes:
    """The classes of a model, in the order of its outputs."""

    names: tuple[str, ...]
    indices: tuple[int, ...]  # each one's place in the original model
    wordnet: tuple[str, ...] | None = None

    @classmethod
    def named(cls, names: Iterable[str], wordnet: Iterable[str] | None = None) -> Self:
        names = tuple(names)
        return cls(names, tuple(range(len(names))), None if wordnet is None else tuple(wordnet))

    @classmethod
    def of_data(cls, labels: Iterable[str | int | None]) -> Self:
        """For a model with no classes of its own: those that the labels name."""
        spellings = {_plain(str(label)): str(label) for label in labels if label is not None}
        return cls.named(sorted(spellings.values()))

    def __len__(self) -> int:
        return len(self.names)

    def only(self, places: Sequence[int]) -> Self:
        wordnet = tuple(self.wordnet[i] for i in places) if self.wordnet and places else None
        return type(self)(
            tuple(self.names[i] for i in places), tuple(self.indices[i] for i in places), wordnet
        )

    def renamed(self, labels: str | os.PathLike[str] | Sequence[str]) -> Self:
        """The same outputs under the user's names: a list, a file of them, or names between commas."""
        names = _read_names(labels) if isinstance(labels, str | os.PathLike) else list(map(str, labels))
        if len(names) != len(self):
            raise OptionError(f"--labels gives {len(names)} names, but the model has {len(self)} outputs")
        return type(self)(tuple(names), self.indices)

    @cached_property
    def _lookups(self) -> list[dict[str, list[int]]]:
        """From the most exact way to name a class to the least."""
        lookups: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
        for place, name in enumerate(self.names):
            exact = {name, self.wordnet[place]} if self.wordnet else {name}
            synonyms = {part for part in name.split(",") if self.wordnet}
            for lookup, keys in zip(
                lookups, (exact, exact | synonyms, {str(self.indices[place])}), strict=True
            ):
                for key in set(map(_plain, keys)):
                    lookup[key].append(place)
        return lookups

    def find(self, label: str | int) -> int:
        """The output that a name, WordNet id or original index means."""
        key = _plain(str(label))
        attempts = zip(self._lookups, (key, key, str(int(key)) if key.isdecimal() else key), strict=True)
        found = [lookup[text] for lookup, text in attempts if text in lookup]
        if isinstance(label, int):
            found = [self._lookups[-1][key]] if key in self._lookups[-1] else []
        if not found:
            near = get_close_matches(key, self._lookups[1], n=1)
            hint = f" (did you mean {near[0]!r}?)" if near else f", which are {some(self.names, 3)}"
            raise DataError(
                f"the label {label!r} matches none of the model's classes{hint}; "
                "rename it, name the classes with --labels, or use --no-labels"
            )
        if len(found[0]) > 1:
            options = some(f"{self.indices[place]}: {self.names[place]}" for place in found[0])
            raise DataError(
                f"the label {label!r} matches several classes, {options}; "
                "rename it to an index, name the classes with --labels, or use --no-labels"
            )
        return found[0][0]

    def match(self, labels: Sequence[str | int | None]) -> np.ndarray:
        """The output for each label, (N,), with UNLABELLED where there is none."""
        places = {label: self.find(label) for label in dict.fromkeys(labels) if label is not None}
        return np.array([UNLABELLED if label is None else places[label] for label in labels], np.int64)

    def places_in(self, other: "Classes") -> np.ndarray:
        """The output of `other` for each of these classes, with -1 where it has no such class."""
        by_id = self.wordnet and other.wordnet
        own, theirs = (
            c.wordnet if by_id and c.wordnet else tuple(map(_plain, c.names)) for c in (self, other)
        )
        if own == theirs:
            return np.arange(len(own))
        # Of classes that share a name, the one with the same original index is meant.
        by_name = {key: place for place, key in enumerate(theirs)}
        by_both = {pair: place for place, pair in enumerate(zip(theirs, other.indices, strict=True))}
        return np.array(
            [by_both.get(pair, by_name.get(pair[0], -1)) for pair in zip(own, self.indices, strict=True)]
        )


def match_labels(
    task: Task, classes: Classes, labels: Sequence[str | int | None]
) -> tuple[Classes, np.ndarray]:
    """The classes that quality is judged by, and each label's place (N,) among them."""
    if task == "classes":
        return classes, classes.match(labels)
    if task == "embedding" and NO_CLASS not in labels and len(own := Classes.of_data(labels)) > 1:
        return own, own.match([None if label is None else str(label) for label in labels])
    # Other outputs are judged against the original alone.
    return classes, np.full(len(labels), UNLABELLED)


def present(task: Task, labels: np.ndarray) -> list[int]:
    """The classes that `--only-classes` keeps, given the matched labels (N,)."""
    if task != "classes":
        raise OptionError(
            "--only-classes is for single-label classifiers, and this model is not one; drop the option"
        )
    places = np.unique(labels[labels != UNLABELLED]).tolist()
    if len(places) < 2:
        raise OptionError(
            f"--only-classes needs labels of at least two classes, and the data has {len(places)}"
        )
    return places


def _read_names(labels: str | os.PathLike[str]) -> list[str]:
    path = Path(labels)
    if isinstance(labels, str) and "," in labels and not os.path.exists(labels):  # noqa: PTH110 - any length
        return [name.strip() for name in labels.split(",")]
    try:
        if path.suffix.lower() != ".json":
            return [line.strip() for line in decoded(path).splitlines() if line.strip()]
        names = json.loads(path.read_bytes())
        return (
            [str(names[str(i)]) for i in range(len(names))]
            if isinstance(names, Mapping)
            else list(map(str, names))
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OptionError(
            f"cannot read --labels {path} ({first_line(error)}); give names between commas, "
            "a file with one name a line, or a JSON list"
        ) from error
