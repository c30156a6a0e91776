"""A model's classes, and matching the labels in the data to them."""

import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Self

import numpy as np

from lissom.data.class_names import read_names
from lissom.errors import DataError, OptionError, some
from lissom.results import Task

# An int is a class's index, once `Classes.readings` has been applied.
Label = str | int | None

UNLABELLED = -1
_IGNORE_INDEX = -100  # PyTorch's mark for a row with no label
_WHOLE = re.compile(r"([-+]?\d{1,18})(\.0*)?(e\+0+)?")
_FRACTION = re.compile(r"(?i)[-+]?(\d*\.\d+|\d+(?=e[-+]))(e[-+]\d+)?")
_BOOLEANS = {"false": 0, "true": 1}


class UnusableLabel(str):
    """Stands for a label that is an error only if labels are used, which they are not by `run`."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> Self:
        label = cls("<not a label>")
        label.reason = reason
        return label


def is_missing(cell: Any) -> bool:
    """Whether a cell is empty: None, blank, NaN, or pandas' NA or NaT."""
    if isinstance(cell, str):
        return not cell.strip()
    # By name, since serving a model does not import pandas.
    is_null = cell is None or type(cell).__name__ in ("NAType", "NaTType")
    return is_null or (isinstance(cell, float | np.floating) and bool(np.isnan(cell)))


def label_of(cell: Any, names: list[str] | None = None, classes: Classes | None = None) -> Label:
    """A cell as a label, the same for 1, 1.0 and "1". `names` are what the data set's indices mean."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if is_missing(cell):
        return None
    if isinstance(cell, list | tuple | set | Mapping):
        return UnusableLabel.because("a label is a list of values; give one class a row, or use --no-labels")
    if names and isinstance(cell, str) and cell in names:
        return cell
    text = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
    if text.casefold() in _BOOLEANS:
        return text.capitalize()
    number = _whole(text)
    if number is None and _FRACTION.fullmatch(text) and not (classes and classes.knows(text)):
        return UnusableLabel.because(
            f"the label {text} is a score, not a class; give classes, or use --no-labels"
        )
    # A code such as 007 keeps its zeros.
    if number is None or re.match(r"0\d", text):
        return text
    if number == _IGNORE_INDEX or (names and number < 0):
        return None
    return names[number] if names and number < len(names) else number


def _whole(label: str | int) -> int | None:
    match = _WHOLE.fullmatch(text := _plain(str(label)))
    return int(match[1]) if match else _BOOLEANS.get(text)


def is_number(label: str | int) -> bool:
    return _whole(label) is not None or bool(_FRACTION.fullmatch(str(label)))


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
    def of_data(cls, labels: Iterable[Label]) -> Self:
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
        names = read_names(labels, len(self))
        if len(names) != len(self):
            raise OptionError(
                f"--labels gives {len(names)} names ({some(names, 3)}), but the model has {len(self)} outputs"
            )
        if "" in names:
            raise OptionError(f"--labels has an empty name for output {names.index('')}; name each output")
        repeated = [name for name, count in Counter(names).items() if count > 1]
        # ImageNet itself has two classes called "crane".
        if repeated and not self.wordnet and len(set(self.names)) == len(self):
            raise OptionError(f"--labels repeats {some(repeated)}; give each output its own name")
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

    def knows(self, label: str | int) -> bool:
        """Whether a class has this name, or this index."""
        return _plain(str(label)) in self._lookups[1] or str(_whole(label)) in self._lookups[2]

    @cached_property
    def _by_number(self) -> dict[int, str]:
        """The names that are whole numbers."""
        return {number: name for name in self.names if (number := _whole(name)) is not None}

    @property
    def has_misleading_numbers(self) -> bool:
        """Whether a number could mean one class as a name, and another or none as an index."""
        return any(
            _whole(name) not in (None, own) for name, own in zip(self.names, self.indices, strict=True)
        )

    def readings(self, column: Iterable[Label]) -> dict[Label, Label]:
        """What the numbers among all of DATA's labels mean: all names (str), or else all indices (int)."""
        labels = [label for label in dict.fromkeys(column) if label is not None]
        numbers = {label: number for label in labels if (number := _whole(label)) is not None}
        if not self.has_misleading_numbers:
            return dict(numbers.items())
        names: dict[Label, Label] = {
            label: label if label in self.names else self._by_number.get(number)
            for label, number in numbers.items()
        }
        are_names, are_indices = None not in names.values(), set(numbers.values()) <= set(self.indices)
        # Indices start at 0, so if no class has that name the numbers are names. So are folders' names.
        could_be_indices = are_indices and 0 in self._by_number and all(isinstance(x, int) for x in labels)
        if are_names and not could_be_indices:
            return names
        indexed = dict(zip(self.indices, self.names, strict=True))
        if are_indices and (not are_names or all(indexed[numbers[x]] == names[x] for x in numbers)):
            return dict(numbers.items())
        problem = "could be either the names or" if are_names else "are neither all names nor all"
        unusable = UnusableLabel.because(
            f"the labels {some(sorted(numbers.values()), 6)} {problem} the indices of the classes "
            f"{some(self.names)}; name the classes in words with --labels and label with those words or "
            "with indices, or use --no-labels"
        )
        return dict.fromkeys(numbers, unusable)

    def find(self, label: str | int) -> int:
        """The output that a name, WordNet id or original index means."""
        if isinstance(label, UnusableLabel):
            raise DataError(label.reason)
        key = _plain(str(label))
        attempts = zip(self._lookups, (key, key, str(_whole(label))), strict=True)
        found = [lookup[text] for lookup, text in attempts if text in lookup]
        if isinstance(label, int):
            found = [self._lookups[-1][key]] if key in self._lookups[-1] else []
        if not found:
            if isinstance(label, int) and label < 0:
                raise DataError(
                    f"the label {label} matches none of the model's classes, {some(self.names, 3)}; "
                    "name the classes with --labels, leave it empty if it means no label, or use --no-labels"
                )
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

    def match(self, labels: Sequence[Label]) -> np.ndarray:
        """The output for each label, (N,), with UNLABELLED where there is none."""
        places = {label: self.find(label) for label in dict.fromkeys(labels) if label is not None}
        return np.array([UNLABELLED if label is None else places[label] for label in labels], np.int64)

    def places_in(self, other: Classes) -> np.ndarray:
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


def match_labels(task: Task, classes: Classes, labels: Sequence[Label]) -> tuple[Classes, np.ndarray]:
    """The classes that quality is judged by, and each label's place (N,) among them."""
    if task == "classes":
        return classes, classes.match(labels)
    if task == "embedding":
        if any(isinstance(label, UnusableLabel) for label in labels):
            warnings.warn("the labels are scores or lists, not classes, so they are not used", stacklevel=2)
        elif len(own := Classes.of_data(labels)) > 1:
            return own, own.match([None if label is None else str(label) for label in labels])
    # Other outputs are judged against the original alone.
    return classes, np.full(len(labels), UNLABELLED)


def relevance(labels: Sequence[Label]) -> np.ndarray:
    """Whole numbers (N,) from 0, which is not relevant; or no labels at all if any is something else."""
    numbers = {label: _whole(label) for label in labels if label is not None}
    if None in numbers.values():
        warnings.warn("the labels are not whole numbers, so they are not used as relevance", stacklevel=2)
        numbers = {}
    return np.array([max(numbers[one] or 0, 0) if one in numbers else UNLABELLED for one in labels], np.int64)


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
