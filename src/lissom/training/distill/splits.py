"""From DATA to the feeds for training, for choosing the best epoch, and for the final check."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lissom.data import folders, splits
from lissom.data.documents import DocumentPreprocessing
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.data.sources import Source, TableOptions, drawn, queries_of, source_for
from lissom.errors import DataError, OptionError
from lissom.results import DataUse, Task
from lissom.training.distill.feeds import Decoded, Feed, Indexed, Tensors
from lissom.training.distill.loaders import Fixed, Loaded

MIN_INPUTS = 10
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.08, 1000


@dataclass(frozen=True)
class DistillSplits:
    train: Feed
    select: Feed
    check: Feed
    batch_size: int
    use: DataUse
    fingerprint: str
    notes: list[str]

    @property
    def has_pairs(self) -> bool:
        return isinstance(self.train, Decoded) and queries_of(self.train.examples) is not None


@dataclass(frozen=True)
class DistillReader:
    """Reads and splits DATA. A model's preprocessing is None if it states none."""

    teacher: Preprocessing | None
    student: Preprocessing | None
    table: TableOptions
    labels: bool
    limit: int | None
    batch_size: int | None
    seed: int
    threads: int
    task: Task | None = None  # the teacher's, if it states them
    classes: Classes | None = None

    def read(self, data: Any, eval_data: Any) -> DistillSplits:
        data, eval_data = folders.with_check(data, eval_data)
        feed, given = self._feed(data), None if eval_data is None else self._feed(eval_data)
        self._settle_labels([feed] if given is None else [feed, given])
        check = given.taken(None) if isinstance(given, Loaded) else given
        return self._of_indexed(feed, check) if isinstance(feed, Indexed) else self._of_loader(feed, check)

    def _settle_labels(self, feeds: list[Indexed | Loaded]) -> None:
        """Decides over all of DATA whether numbers are names or indices, which one batch cannot show."""
        if not self.labels:
            return
        classes = self.classes or Classes.named(())
        labels = [label for feed in feeds if isinstance(feed, Indexed) for label in feed.labels]
        # Going through a loader takes time, and only matters for such names.
        for feed in feeds if classes.has_misleading_numbers else ():
            if isinstance(feed, Loaded):
                labels += [label for step in feed.steps(0) for label in step.labels]
        readings = classes.readings(labels)
        for feed in feeds:
            if isinstance(feed, Loaded):
                feed.readings = readings
            else:
                feed.labels = np.array([readings.get(label, label) for label in feed.labels], object)

    def _feed(self, data: Any) -> Indexed | Loaded:
        if isinstance(data, TensorDataset):
            data = data.tensors if len(data.tensors) > 1 else data.tensors[0]
        inputs, labels = data if Source(tensors=True).is_pair(data) else (data, None)
        stated = self.teacher or self.student
        if _is_numbers(inputs) and (torch.as_tensor(inputs[:0]).is_floating_point() or stated is None):
            return Tensors.of(torch.as_tensor(inputs), labels if self.labels else None, self.seed)
        if not isinstance(self.teacher, DocumentPreprocessing) and _gives_tensors(data, stated is None):
            loader = data if isinstance(data, DataLoader) else DataLoader(data, self.batch_size or 64)
            return Loaded(loader, Source().class_names(loader.dataset) if self.labels else None, self.seed)
        if stated is None:
            raise DataError(
                "neither model states how to read photos or texts; give tensors, or a loader of them"
            )
        source = source_for(
            stated, self.table, task=self.task, classes=self.classes, whole=True, labels=self.labels
        )
        if isinstance(data, str | os.PathLike):
            source = replace(source, whole=False)
        examples = source.read_unsettled(data)
        rows = np.sort(
            drawn(examples, splits.strata_of([example.label for example in examples]), self.limit, self.seed)
        )
        return Decoded.of(
            [examples[row] for row in rows], (stated, self.student or stated), self.seed, self.threads
        )

    def _batch_size(self, inputs: int, feed: Feed) -> int:
        if isinstance(feed, Decoded) and isinstance(self.teacher, DocumentPreprocessing):
            return self.batch_size or int(np.clip(512 // np.percentile(feed.lengths[feed.rows], 75), 1, 32))
        return self.batch_size or int(
            np.clip(2 ** round(np.log2(inputs / 120)), 32, 32 if isinstance(feed, Decoded) else 512)
        )

    def _three_ways(
        self, inputs: int, needs_check: bool, groups: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        count = inputs if groups is None else len(set(groups))
        share = _held_out(count) / count
        return splits.three_ways(np.zeros(inputs), share, share * needs_check, self.seed, groups=groups)

    def _of_indexed(self, feed: Indexed, check: Indexed | Fixed | None) -> DistillSplits:
        taken = set(check.contents if check else ())
        rows = np.array([row for row in feed.rows if feed.digests[row] not in taken], int)
        rows = rows[splits.draw(splits.strata_of(feed.labels[rows]), self.limit, self.seed)]
        queries = queries_of([feed.examples[row] for row in rows]) if isinstance(feed, Decoded) else None
        rest, select, held = (rows[part] for part in self._three_ways(len(rows), not check, queries))
        check = check or replace(feed, rows=np.sort(held))
        reader, found = feed.readers[0] if isinstance(feed, Decoded) else None, len(feed.labels)
        broken, truncated = (reader.unreadable, reader.truncated) if reader else ({}, 0)
        use = DataUse(
            len(rest), len(select), check.inputs, found, found - feed.inputs - len(broken), truncated, broken
        )
        train, selecting = (replace(feed, rows=np.sort(part)) for part in (rest, select))
        return DistillSplits(
            train,
            selecting,
            check,
            self._batch_size(len(rest), feed),
            use,
            _fingerprint([*feed.digests, *selecting.contents], feed.labels.tolist()),
            [],
        )

    def _of_loader(self, feed: Loaded, check: Indexed | Fixed | None) -> DistillSplits:
        loader, notes = feed.loader, []
        if self.limit:
            raise OptionError("limit does not apply to a loader or a data set of tensors; give a Subset")
        if settings := _plain_sampling(loader):
            # By index, which holds however its inputs are augmented.
            rest, chosen, held = self._three_ways(len(loader.dataset), not check)

            def part(rows: np.ndarray, shuffle: bool = False) -> Loaded:
                own = DataLoader(Subset(loader.dataset, rows.tolist()), shuffle=shuffle, **settings)
                return replace(feed, loader=own, excluded=set(), inputs=len(rows))

            select, train = part(chosen).taken(None), part(rest, True)
            check = check or part(held).taken(None)
        else:
            total = sum(len(step.keys) for step in feed.steps(0))
            select = feed.taken(_held_out(total))
            if not check:
                check = feed.taken(_held_out(total))
                notes.append(
                    "Held-out inputs were known by their content: if the loader augments, give eval_data."
                )
            train = replace(feed, inputs=total - len(feed.excluded))
            if train.inputs < 2 or not check.inputs:
                raise DataError(
                    "the loader gives too few batches to hold some out; give smaller ones, in every epoch"
                )
        train.excluded |= {*select.contents, *check.contents}
        sizes = train.inputs, select.inputs, check.inputs
        use, fingerprint = DataUse(*sizes, sum(sizes), 0, 0, {}), _fingerprint(select.contents, sizes)
        return DistillSplits(train, select, check, loader.batch_size or 64, use, fingerprint, notes)


def _fingerprint(contents: list[bytes], labels: object) -> str:
    return hashlib.sha256(b"".join(contents) + repr(labels).encode()).hexdigest()


def _held_out(inputs: int) -> int:
    if inputs < MIN_INPUTS:
        raise DataError(
            f"it takes {MIN_INPUTS} different inputs to train and check a student, and there are {inputs}"
        )
    return int(np.clip(_HELD_OUT_SHARE * inputs, 2, _MOST_HELD_OUT))


def _is_numbers(data: object) -> bool:
    return isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind in "fiu")


def _gives_tensors(data: Any, any_type: bool) -> bool:
    """Whether this is a loader or a data set of tensors that are ready for a model."""
    if isinstance(data, DataLoader | IterableDataset):
        first = next(iter(data), None)
    elif hasattr(data, "__getitem__") and not isinstance(data, str | Mapping) and not hasattr(data, "iloc"):
        first = data[0] if len(data) else None
    else:
        return False
    first = first[0] if isinstance(first, tuple | list) and first else first
    values: Any = first.values() if isinstance(first, Mapping) else [first]
    if (
        isinstance(data, DataLoader)
        and isinstance(first, Mapping)
        and isinstance(first.get("input_ids"), Tensor)
    ):
        return True
    return any(
        _is_numbers(one) and np.ndim(one) and (any_type or "float" in str(one.dtype)) for one in values
    )


def _plain_sampling(loader: DataLoader) -> dict[str, Any] | None:
    """The loader's settings, if it only goes through its whole data set, in order or shuffled."""
    sampler: Any = loader.sampler
    plain = type(sampler).__name__ in ("SequentialSampler", "RandomSampler") and not getattr(
        sampler, "replacement", False
    )
    if not (plain and loader.batch_size and len(sampler) == len(loader.dataset)):  # type: ignore[arg-type]
        return None
    kept = (
        "batch_size",
        "collate_fn",
        "num_workers",
        "worker_init_fn",
        "pin_memory",
        "multiprocessing_context",
    )
    return {name: getattr(loader, name) for name in kept}
