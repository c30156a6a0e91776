"""From DATA to the feeds for training, for choosing the best epoch, and for the final check."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lissom.data import folders, splits
from lissom.data.documents import DocumentPreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.sources import Source
from lissom.distilling.feeds import Decoded, Feed, Indexed, Loaded, Tensors
from lissom.errors import DataError, OptionError
from lissom.results import DataUse
from lissom.runtime.model import source_for

MIN_INPUTS = 10
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.08, 1000


@dataclass(frozen=True)
class Course:
    train: Feed
    select: Feed
    check: Feed
    batch_size: int
    use: DataUse
    fingerprint: str
    notes: list[str]


@dataclass(frozen=True)
class Intake:
    """How DATA is read. A model's preprocessing is None if it states none."""

    teacher: Preprocessing | None
    student: Preprocessing | None
    text_column: str | None
    label_column: str | None
    labels: bool
    limit: int | None
    batch_size: int | None
    seed: int
    threads: int

    def course(self, data: Any, eval_data: Any) -> Course:
        if isinstance(data, str | os.PathLike) and (folder := Path(data).expanduser()).is_dir():
            data, beside = folders.train_and_check(folder) or (folder, None)
            eval_data = beside if eval_data is None else eval_data
        feed, check = self._feed(data), None if eval_data is None else self._feed(eval_data)
        check = check.taken(None) if isinstance(check, Loaded) else check
        return self._of_indexed(feed, check) if isinstance(feed, Indexed) else self._of_loader(feed, check)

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
        source = source_for(stated, self.text_column, self.label_column, whole=True, labels=self.labels)
        if isinstance(data, str | os.PathLike):
            source = replace(source, whole=False)
        examples = source.read(data)
        rows = np.sort(splits.draw(_strata([example.label for example in examples]), self.limit, self.seed))
        return Decoded.of(
            [examples[row] for row in rows], (stated, self.student or stated), self.seed, self.threads
        )

    def _batch_size(self, inputs: int, feed: Feed) -> int:
        if isinstance(feed, Decoded) and isinstance(self.teacher, DocumentPreprocessing):
            return self.batch_size or int(np.clip(512 // np.percentile(feed.lengths[feed.rows], 75), 1, 32))
        return self.batch_size or int(
            np.clip(2 ** round(np.log2(inputs / 200)), 32, 32 if isinstance(feed, Decoded) else 256)
        )

    def _of_indexed(self, feed: Indexed, check: Feed | None) -> Course:
        distinct = len(feed.rows)
        taken = (
            set(check.digests)
            if isinstance(check, Indexed)
            else {key for step in check.steps(0) for key in step.keys}
            if check
            else set()
        )
        rows = np.array([row for row in feed.rows if feed.digests[row] not in taken], int)
        held = _held_out(min(len(rows), self.limit or len(rows)))
        rows = rows[splits.draw(_strata(feed.labels[rows]), self.limit, self.seed)]
        # Dealt in turn, so that the two are alike.
        select, rest = (rows[:held], rows[held:]) if check else (rows[: 2 * held : 2], rows[2 * held :])
        check = check or replace(feed, rows=np.sort(rows[1 : 2 * held : 2]))
        reader = feed.readers[0] if isinstance(feed, Decoded) else None
        broken, truncated = (reader.unreadable, reader.truncated) if reader else ({}, 0)
        use = DataUse(
            len(rest),
            held,
            check.inputs,
            len(feed.labels),
            len(feed.labels) - distinct - len(broken),
            truncated,
            broken,
        )
        fingerprint = hashlib.sha256(b"".join(feed.digests) + repr(feed.labels.tolist()).encode()).hexdigest()
        size = self._batch_size(len(rest), feed)
        return Course(
            replace(feed, rows=np.sort(rest)),
            replace(feed, rows=np.sort(select)),
            check,
            size,
            use,
            fingerprint,
            [],
        )

    def _of_loader(self, feed: Any, check: Feed | None) -> Course:
        loader, notes = feed.loader, []
        if self.limit:
            raise OptionError("limit does not apply to a loader or a data set of tensors; give a Subset")
        if (plain := _plain_sampling(loader)) is not None:
            # By index, which holds however its inputs are augmented.
            order, held = (
                np.random.default_rng(self.seed).permutation(len(loader.dataset)),
                _held_out(len(loader.dataset)),
            )
            parts = np.split(order, [held, held if check else 2 * held])
            select, own_check, train = (
                replace(
                    feed,
                    loader=DataLoader(Subset(loader.dataset, part.tolist()), shuffle=place == 2, **plain),
                    excluded=set(),
                )
                for place, part in enumerate(parts)
            )
            select, check, train.inputs = select.taken(None), check or own_check.taken(None), len(parts[2])
        else:
            total = sum(len(step.keys) for step in feed.steps(0))
            select, train = feed.taken(held := _held_out(total)), feed
            check = check or feed.taken(held)
            if (inputs := total - len(feed.excluded)) < 2 or not check.inputs:
                raise DataError(
                    "the loader's batches are too few to hold some out; "
                    "give smaller ones, and a loader that can be read again"
                )
            train.inputs = inputs
            notes.append(
                "Held-out inputs were known by their content: "
                "if the loader augments, give eval_data for the check."
            )
        held_keys = [
            key
            for one in (select, check)
            for key in (
                one.digests if isinstance(one, Indexed) else [k for s in one.steps(0) for k in s.keys]
            )
        ]
        train.excluded |= set(held_keys)
        use = DataUse(
            train.inputs, select.inputs, check.inputs, train.inputs + select.inputs + check.inputs, 0, 0, {}
        )
        fingerprint = hashlib.sha256(b"".join(held_keys) + bytes(str(train.inputs), "ascii")).hexdigest()
        return Course(train, select, check, loader.batch_size or 64, use, fingerprint, notes)


def _held_out(inputs: int) -> int:
    if inputs < MIN_INPUTS:
        raise DataError(
            f"it takes {MIN_INPUTS} different inputs to train and check a student, and there are {inputs}"
        )
    return int(np.clip(_HELD_OUT_SHARE * inputs, 2, _MOST_HELD_OUT))


def _strata(labels: Any) -> np.ndarray:
    places: dict[object, int] = {}
    return np.array([places.setdefault(label, len(places)) for label in labels])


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
    values = first.values() if isinstance(first, Mapping) else [first]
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
