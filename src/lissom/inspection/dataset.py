"""One data set, and the single pass of the model over it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch

from lissom.data import splits
from lissom.data.pool import windows
from lissom.data.sources import Example
from lissom.inspection.attention import observing
from lissom.inspection.image_heads import ImageHeads
from lissom.inspection.routes import Routes
from lissom.inspection.subject import Subject
from lissom.inspection.tally import Tally
from lissom.inspection.text_heads import TextHeads
from lissom.models.routing import Dispatch, dispatches
from lissom.runtime.workload import Workload
from lissom.training.processes import ONE_PROCESS, ProcessGroup

# The test between data sets holds counts for each document, so it takes no more than these of each.
MAX_TESTED = 2000


@dataclass(frozen=True)
class Dataset:
    name: str
    examples: list[Example]
    order: np.ndarray  # the rows that are read, so ordered that every prefix is an even sample

    @classmethod
    def drawn(cls, name: str, examples: list[Example], limit: int | None, seed: int) -> Dataset:
        strata = splits.strata_of(example.label for example in examples)
        return cls(name, examples, splits.draw(strata, limit, seed))


@dataclass
class Observation:
    dataset: Dataset = field(repr=False)
    routes: Routes
    heads: Tally = field(default_factory=Tally)
    unreadable: dict[int, str] = field(default_factory=dict)
    inputs: int = 0
    tokens: int = 0
    truncated: int = 0

    def merged(self, processes: ProcessGroup) -> Observation:
        """With what the other processes saw. The data set stays behind, since it may not pickle."""
        whole = Observation(self.dataset, Routes(self.routes.tested))
        for part in processes.gather(replace(self, dataset=Dataset("", [], np.arange(0)))):
            whole.heads.merge(part.heads)
            whole.routes.merge(part.routes)
            whole.unreadable |= part.unreadable
            whole.inputs += part.inputs
            whole.tokens += part.tokens
            whole.truncated += part.truncated
        return whole

    def sample(self, count: int) -> Iterator[Example]:
        """Of the readable inputs."""
        rows = (row for row in self.dataset.order if row not in self.unreadable)
        return (self.dataset.examples[row] for row in islice(rows, count))


@torch.no_grad()
def observe(
    subject: Subject,
    dataset: Dataset,
    workload: Workload,
    attention: bool,
    announce: Callable[[str], None],
    processes: ProcessGroup = ONE_PROCESS,
) -> Observation:
    # Not the first of `order`, which has more than their share of the rare classes.
    tested = np.random.default_rng(0).permutation(dataset.order)[:MAX_TESTED]
    seen = Observation(dataset, Routes(frozenset(tested.tolist())))
    rows = processes.share(np.sort(dataset.order))
    heads = (TextHeads if subject.is_text else ImageHeads)(subject, seen.heads)
    examples = (dataset.examples[row] for row in rows)
    for window, batches in windows(examples, subject.preprocessing, workload.batch_size, workload.threads):
        seen.unreadable |= {
            int(rows[at]): str(item) for at, item in window.items() if isinstance(item, Exception)
        }
        for places in batches:
            announce(f"Reading {dataset.name} ({seen.inputs:,} of {len(rows):,})")
            prepared, own = [window[at] for at in places], rows[places].tolist()
            batch = subject.batch(prepared)

            def count(layer: int, dispatch: Dispatch, own: list[int] = own, batch: dict = batch) -> None:
                seen.routes.count(
                    layer, dispatch.experts, subject.mixtures[layer].count, batch["attention_mask"], own
                )

            with ExitStack() as watchers:
                watchers.enter_context(dispatches(subject.mixtures, count))
                if attention:
                    heads.begin(batch, own)
                    watchers.enter_context(observing(subject, heads.receive))
                subject.blocks(batch)
            if attention:
                heads.end()
            seen.inputs += len(places)
            seen.tokens += int(batch["attention_mask"].sum()) if subject.is_text else 0
            seen.truncated += sum(map(subject.preprocessing.truncates, prepared))
    return seen.merged(processes)
