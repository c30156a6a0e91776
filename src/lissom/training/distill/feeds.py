"""DATA as batches for the teacher and the student, the same for the same seed and epoch."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lissom.data.augment import augment
from lissom.data.batch import Batch, batch_size
from lissom.data.documents import DocumentPreprocessing
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Label, label_of
from lissom.data.pool import Preprocessing, Reader, decode, nothing_readable
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, UnreadableError
from lissom.training.processes import ONE_PROCESS, ProcessGroup

# Photos get random views, about this many in all, which then come round again with the teacher's answers
# kept.
# A student learns a few thousand of them by heart.
_VIEWS, _MOST_VIEWS_EACH, _SMALLEST_AREA = 12_000, 12, 0.25
_MAX_BYTES_HELD = 1_200_000_000
_READ_AT_ONCE = 512


@dataclass(frozen=True)
class FeedBatch:
    """One process's part of a batch. Equal `keys` mean that the teacher sees the same."""

    teacher: Batch
    student: Batch
    labels: Sequence[Label]
    keys: Sequence[Any]
    share: float = 1.0


def digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


class Feed(ABC):
    inputs: int
    fresh_epochs = 1  # after these, no input or view is new that is worth keeping the teacher's answer to

    @abstractmethod
    def step_count(self, size: int) -> int: ...

    @abstractmethod
    def steps(
        self, size: int, epoch: int | None = None, processes: ProcessGroup = ONE_PROCESS
    ) -> Iterator[FeedBatch]:
        """With no `epoch`: in order, and as they are."""


@dataclass
class Indexed(Feed):
    """Inputs that can be read in any order.

    `rows` are the distinct, readable ones that belong to this split.
    """

    rows: np.ndarray
    labels: np.ndarray  # of objects, for every row of the data
    digests: list[bytes]
    seed: int

    @property
    def inputs(self) -> int:  # type: ignore[override]
        return len(self.rows)

    @property
    def contents(self) -> list[bytes]:
        return [self.digests[row] for row in self.rows]

    def step_count(self, size: int) -> int:
        return -(-len(self.rows) // size)

    def _groups(self, size: int, epoch: int | None) -> list[np.ndarray]:
        rows = (
            self.rows if epoch is None else np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        )
        # Equal parts, since a last batch of one would upset a batch norm.
        return np.array_split(rows, self.step_count(size))


@dataclass
class Tensors(Indexed):
    tensor: Tensor

    @classmethod
    def of(cls, inputs: Tensor, labels: Any, seed: int) -> Tensors:
        if labels is not None and len(labels) != len(inputs):
            raise DataError(
                f"there are {len(inputs)} inputs and {len(labels)} labels; give one label an input"
            )
        inputs = inputs.detach().to("cpu", torch.float32 if inputs.is_floating_point() else torch.int64)
        if not inputs.sum().isfinite():
            raise DataError("the inputs hold values that are not finite; mend them, or leave them out")
        digests = [*map(digest, inputs.numpy())]
        cells = [] if labels is None else labels.tolist() if hasattr(labels, "tolist") else labels
        named = np.array([*map(label_of, cells)], object)
        rows = np.sort([*{own: row for row, own in enumerate(digests)}.values()])
        return cls(rows, np.full(len(inputs), None) if labels is None else named, digests, seed, inputs)

    def steps(
        self, size: int, epoch: int | None = None, processes: ProcessGroup = ONE_PROCESS
    ) -> Iterator[FeedBatch]:
        for group in self._groups(size, epoch):
            own, share = processes.part(np.ones(len(group)))
            batch = {"pixel_values": self.tensor.index_select(0, torch.from_numpy(group[own]))}
            yield FeedBatch(batch, batch, self.labels[group[own]], group[own].tolist(), share)


@dataclass
class Decoded(Indexed):
    """Photos or texts, which each model reads in its own way. They are held as far as memory allows."""

    examples: Sequence[Example]
    readers: list[Reader]  # the teacher's, and the student's if it differs
    held: dict[int, list[np.ndarray]] = field(default_factory=dict)
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(
        cls, examples: Sequence[Example], sides: Iterable[Preprocessing], seed: int, threads: int
    ) -> Decoded:
        first, second = sides
        readers = [Reader(side, threads) for side in ([first] if first == second else [first, second])]
        labels = np.array([example.label for example in examples], object)
        feed = cls(np.arange(0), labels, [b""] * len(examples), seed, examples, readers)
        rows = []
        room = _MAX_BYTES_HELD
        feed.lengths = np.zeros(len(examples), int)
        for start in range(0, len(examples), _READ_AT_ONCE):
            # A reader hands back the labels of the rows that it keeps, so the rows stand in for them.
            pools = [
                readers[0].read(examples[start : start + _READ_AT_ONCE], start + np.arange(_READ_AT_ONCE))
            ]
            kept = pools[0].labels.tolist()
            others = [
                decode((examples[row] for row in kept), reader.preprocessing, threads)
                for reader in readers[1:]
            ]
            for row, *prepared in zip(kept, pools[0].inputs, *others, strict=True):
                if isinstance(prepared[-1], UnreadableError):
                    readers[0].unreadable[examples[row].name] = str(prepared[-1])
                    continue
                rows.append(row)
                feed.digests[row], feed.lengths[row] = digest(prepared[0]), len(prepared[0])
                if (room := room - sum(one.nbytes for one in prepared)) > 0:
                    feed.held[row] = prepared
        if not rows:
            raise nothing_readable(readers[0].unreadable)
        return replace(feed, rows=np.array(rows))

    @property
    def _is_text(self) -> bool:
        return isinstance(self.readers[0].preprocessing, TextPreprocessing)

    @property
    def fresh_epochs(self) -> int:  # type: ignore[override]
        return 1 if self._is_text else min(math.ceil(_VIEWS / len(self.rows)), _MOST_VIEWS_EACH)

    def _groups(self, size: int, epoch: int | None) -> list[np.ndarray]:
        if not self._is_text:
            return super()._groups(size, epoch)
        # Texts of like length stay together, which spares padding and keeps each text's padding the same.
        groups = np.array_split(
            self.rows[np.argsort(self.lengths[self.rows], kind="stable")], self.step_count(size)
        )
        return (
            groups
            if epoch is None
            else [groups[at] for at in np.random.default_rng([self.seed, epoch]).permutation(len(groups))]
        )

    def _step(self, group: np.ndarray, epoch: int | None, processes: ProcessGroup) -> FeedBatch:
        longest = getattr(self.readers[0].preprocessing, "max_length", None)
        by_token = isinstance(self.readers[0].preprocessing, DocumentPreprocessing)
        own, share = processes.part(self.lengths[group].clip(0, longest) if by_token else np.ones(len(group)))
        rows, batches = group[own].tolist(), []
        view = None if epoch is None or self._is_text else epoch % self.fresh_epochs
        for side, reader in enumerate(self.readers):
            missing = [row for row in rows if row not in self.held]
            fresh = (
                decode((self.examples[row] for row in missing), reader.preprocessing, reader.threads)
                if missing
                else ()
            )
            read: dict[int, Any] = dict(zip(missing, fresh, strict=True))
            if broken := {
                self.examples[row].name: str(item)
                for row, item in read.items()
                if isinstance(item, Exception)
            }:
                raise DataError(
                    f"{min(broken)} can no longer be read ({broken[min(broken)]}); mend it, and run again"
                )
            prepared = [read[row] if row in read else self.held[row][side] for row in rows]
            batch = reader.preprocessing.collate(prepared)
            # A ready tensor need not be a picture, so only pictures are cropped and mirrored.
            if (
                view is not None
                and isinstance(reader.preprocessing, ImagePreprocessing)
                and prepared[0].dtype == np.uint8
            ):
                pairs = zip(rows, batch["pixel_values"].split(1), strict=True)
                views = [
                    augment(
                        {"pixel_values": x},
                        reader.preprocessing,
                        np.random.default_rng([self.seed, view, row]),
                        _SMALLEST_AREA,
                    )
                    for row, x in pairs
                ]
                batch = {"pixel_values": torch.cat([one["pixel_values"] for one in views])}
            batches.append(batch)
        return FeedBatch(batches[0], batches[-1], self.labels[rows], [(row, view) for row in rows], share)

    def steps(
        self, size: int, epoch: int | None = None, processes: ProcessGroup = ONE_PROCESS
    ) -> Iterator[FeedBatch]:
        """Each is made while the one before it is learnt."""
        with ThreadPoolExecutor(1) as maker:
            waiting = None
            for group in self._groups(size, epoch):
                waiting, ready = maker.submit(self._step, group, epoch, processes), waiting
                if ready:
                    yield ready.result()
            if waiting:
                yield waiting.result()


def first_inputs(feed: Feed, size: int, most: int) -> Iterator[FeedBatch]:
    steps = feed.steps(size, 0)
    first = next(steps)
    yield first
    yield from islice(steps, most // batch_size(first.student))
