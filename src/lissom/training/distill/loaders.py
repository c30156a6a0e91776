"""Feeds from a user's own DataLoader."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lissom.data import pairs
from lissom.data.batch import Batch
from lissom.data.labels import Label, label_of
from lissom.data.sources import Source
from lissom.training.distill.feeds import Feed, FeedBatch, digest
from lissom.training.processes import ONE_PROCESS, ProcessGroup


@dataclass
class Fixed(Feed):
    """Batches that were taken from a loader."""

    held: list[FeedBatch]

    @property
    def inputs(self) -> int:  # type: ignore[override]
        return sum(len(step.keys) for step in self.held)

    @property
    def contents(self) -> list[bytes]:
        return [key for step in self.held for key in step.keys]

    def step_count(self, size: int) -> int:
        return len(self.held)

    def steps(
        self, size: int, epoch: int | None = None, processes: ProcessGroup = ONE_PROCESS
    ) -> Iterator[FeedBatch]:
        return iter(self.held)


@dataclass
class Loaded(Feed):
    """The user's own batches, read again in each epoch. They may be shuffled and augmented at random.

    So an input is known only by its content, and those whose digests are `excluded` are left out.
    """

    loader: Any
    class_names: list[str] | None
    seed: int
    excluded: set[bytes] = field(default_factory=set)
    inputs: int = 0
    readings: dict[Label, Label] = field(default_factory=dict)  # see `Classes.readings`

    def step_count(self, size: int) -> int:
        if hasattr(self.loader, "__len__") and hasattr(getattr(self.loader, "dataset", ()), "__len__"):
            return len(self.loader)
        return sum(1 for _ in self._batches(None))

    def _batches(self, epoch: int | None) -> Iterator[Any]:
        """Every generator that a loader might draw from is seeded for each batch, whatever ran in between."""
        batches = None
        for number in count():
            seed = int(
                np.random.SeedSequence([self.seed, 0 if epoch is None else epoch + 1, number]).generate_state(
                    1
                )[0]
            )
            for seeded in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seeded(seed)
            if batches is None:
                if generator := getattr(self.loader, "generator", None):
                    generator.manual_seed(seed)
                batches = iter(self.loader)
            if (batch := next(batches, None)) is None:
                return
            yield batch

    def steps(
        self, size: int, epoch: int | None = None, processes: ProcessGroup = ONE_PROCESS
    ) -> Iterator[FeedBatch]:
        for raw in self._batches(epoch):
            batch, labels = tensors_of(raw)
            keys = [
                b"".join(map(digest, row)) for row in zip(*(x.numpy() for x in batch.values()), strict=True)
            ]
            if kept := [row for row, key in enumerate(keys) if key not in self.excluded]:
                own, share = processes.part(np.ones(len(kept)))
                rows = np.array(kept)[own].tolist()
                batch = {name: x[rows] for name, x in batch.items()}
                named = [None if labels is None else label_of(labels[row], self.class_names) for row in rows]
                named = [self.readings.get(label, label) for label in named]
                yield FeedBatch(batch, batch, named, [keys[row] for row in rows], share)

    def taken(self, inputs: int | None) -> Fixed:
        """Its first batches, up to this many inputs, which it will not give again."""
        held: list[FeedBatch] = []
        for step in self.steps(0):
            held.append(step)
            if inputs and sum(len(one.keys) for one in held) >= inputs:
                break
        self.excluded |= set(Fixed(held).contents)
        return Fixed(held)


def tensors_of(raw: Any) -> tuple[Batch, Any]:
    """A loader's batch, as the model's arguments and the labels."""
    inputs, labels = (
        (raw[0], raw[1] if len(raw) > 1 else None) if isinstance(raw, tuple | list) else (raw, None)
    )
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        ids, labels = inputs["input_ids"], inputs.get("label", inputs.get("labels", labels))
        if "token_type_ids" in inputs:
            pairs.check_token_types(inputs["token_type_ids"])
        batch = {"input_ids": ids, "attention_mask": inputs.get("attention_mask", torch.ones_like(ids))}
    elif isinstance(inputs, Mapping):
        pixels, labels = Source().parts(inputs)
        batch = {"pixel_values": pixels}
    else:
        batch = {"pixel_values": inputs}
    batch = {
        name: x.detach().to("cpu", torch.float32 if x.is_floating_point() else torch.int64)
        for name, x in batch.items()
    }
    return batch, labels.tolist() if isinstance(labels, Tensor) else labels
