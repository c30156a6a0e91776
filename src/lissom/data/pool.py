"""Decoding examples, as a stream or into a pool that stays in memory."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np

from lissom.data.batch import Batch, as_tensors
from lissom.data.images import ImagePreprocessing
from lissom.data.sources import Example
from lissom.data.splits import strata_of
from lissom.data.tensors import TensorPreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, UnreadableError

Preprocessing = ImagePreprocessing | TextPreprocessing | TensorPreprocessing
Decoded = np.ndarray | UnreadableError


def decode(examples: Iterable[Example], preprocessing: Preprocessing, threads: int) -> Iterator[Decoded]:
    """Each example prepared, or why it could not be, in order. Pillow lets threads run side by side."""

    def prepare(fetched: object) -> Decoded:
        try:
            return fetched if isinstance(fetched, UnreadableError) else preprocessing.prepare(fetched)
        except UnreadableError as error:
            return error

    with ThreadPoolExecutor(threads) as executor:
        ahead: deque[Future[list[Decoded]]] = deque()
        remaining = iter(examples)
        # Fetching stays on this thread: a user's data set may not be safe to index from several.
        while chunk := [example.fetch() for example in islice(remaining, preprocessing.chunk)]:
            ahead.append(executor.submit(list, map(prepare, chunk)))
            if len(ahead) > max(32 // preprocessing.chunk, 2 * threads):
                yield from ahead.popleft().result()
        while ahead:
            yield from ahead.popleft().result()


def windows(
    examples: Iterable[Example], preprocessing: Preprocessing, size: int, threads: int
) -> Iterator[tuple[dict[int, Any], list[list[int]]]]:
    """A stretch of the examples at a time, decoded, by row; and the rows of each batch of readable ones."""
    decoded = enumerate(decode(examples, preprocessing, threads))
    while window := dict(islice(decoded, size * preprocessing.chunk)):
        lengths = {row: len(item) for row, item in window.items() if isinstance(item, np.ndarray)}
        # Texts of like length go together, so that attention has little padding to look at.
        rows = sorted(lengths, key=lengths.__getitem__)
        yield window, [rows[start : start + size] for start in range(0, len(rows), size)]


def nothing_readable(reasons: Mapping[str, str]) -> DataError:
    name, reason = next(iter(reasons.items()))
    return DataError(f"none of the inputs can be read, such as {name} ({reason}); mend them, or give others")


@dataclass(frozen=True)
class Pool:
    """Prepared inputs, each one distinct, with their labels."""

    preprocessing: Preprocessing
    names: list[str]
    inputs: list[np.ndarray]
    labels: np.ndarray  # (N,)

    def __len__(self) -> int:
        return len(self.inputs)

    def subset(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        names, inputs = [self.names[row] for row in rows], [self.inputs[row] for row in rows]
        return replace(self, names=names, inputs=inputs, labels=self.labels[rows])

    def batch(self, rows: Iterable[int], device: Any = "cpu") -> Batch:
        return as_tensors(self.preprocessing.arrays([self.inputs[row] for row in rows]), device)

    @property
    def lengths(self) -> np.ndarray | None:
        """Of texts, the tokens (N,) that the model reads."""
        if not isinstance(self.preprocessing, TextPreprocessing):
            return None
        return np.minimum([len(ids) for ids in self.inputs], self.preprocessing.max_length)

    @cached_property
    def queries(self) -> np.ndarray | None:
        """Of pairs, a number (N,) for each that the others with its first text share."""
        if not (isinstance(takes := self.preprocessing, TextPreprocessing) and takes.pairs == "expected"):
            return None
        return strata_of(takes.query_of(ids).tobytes() for ids in self.inputs)

    def batches(self, size: int, device: Any = "cpu") -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.batch(range(start, min(start + size, len(self))), device)


@dataclass
class Reader:
    """Fills pools, leaving out what is broken and what any of its pools already holds."""

    preprocessing: Preprocessing
    threads: int
    unreadable: dict[str, str] = field(default_factory=dict)
    duplicates: int = 0
    truncated: int = 0
    _seen: dict[bytes, int] = field(default_factory=dict)

    def read(self, examples: Sequence[Example], labels: np.ndarray) -> Pool:
        rows, inputs = [], []
        for row, prepared in enumerate(decode(examples, self.preprocessing, self.threads)):
            if isinstance(prepared, UnreadableError):
                self.unreadable[examples[row].name] = str(prepared)
            elif (digest := hashlib.sha256(prepared.tobytes()).digest()) in self._seen:
                self.duplicates += 1
            else:
                self._seen[digest] = int(labels[row])
                self.truncated += self.preprocessing.truncates(prepared)
                rows.append(row)
                inputs.append(prepared)
        return Pool(self.preprocessing, [examples[row].name for row in rows], inputs, labels[rows])

    @property
    def fingerprint(self) -> str:
        """Of the inputs and labels read so far, whatever their names and order."""
        return hashlib.sha256(repr(sorted(self._seen.items())).encode()).hexdigest()
