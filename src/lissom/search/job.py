"""From a model and its data to all that a search starts with."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lissom.compress.pruning import keep_classes
from lissom.data import splits
from lissom.data.labels import UNLABELLED, Classes, match_labels, present
from lissom.data.pool import Pool, Reader, nothing_readable
from lissom.data.sources import Example
from lissom.errors import DataError, ModelError, OptionError
from lissom.metrics import guards
from lissom.metrics.metric import Metric
from lissom.metrics.tasks import metric_of
from lissom.models.anatomy import Upstream, of_encoder
from lissom.models.convert import convert
from lissom.models.model import Original
from lissom.nn.encoder import Encoder
from lissom.results import DataUse
from lissom.runtime.backends import run_all
from lissom.runtime.selection import EXACT_TOLERANCE, relative_error
from lissom.runtime.workload import Workload
from lissom.search.baseline import MIN_INPUTS, Baseline, measure_baseline
from lissom.search.clock import Clock
from lissom.search.plan import Plan, Round
from lissom.training.processes import ONE_PROCESS, ProcessGroup

# The search and the final check each take a quarter of the inputs, or about this many.
_HELD_OUT = 2000


@dataclass(frozen=True)
class Split:
    pool: Pool
    outputs: Tensor  # (N, ...) the original's
    strata: np.ndarray  # (N,) each input's label or, if it has none, a group apart from the labels

    def subset(self, rows: np.ndarray) -> "Split":
        return Split(self.pool.subset(rows), self.outputs[rows], self.strata[rows])


@dataclass(frozen=True)
class Job:
    original: Original
    classes: Classes  # the model's that are kept or, for an embedder, the data's
    encoder: Encoder  # computes what the original does
    baseline: Baseline
    metric: Metric
    workload: Workload
    seed: int
    train: Split
    search: Split
    check: Split
    drawn: int
    use: DataUse
    fingerprint: str
    processes: ProcessGroup = ONE_PROCESS

    @property
    def output_classes(self) -> Classes:
        return self.classes if self.encoder.spec.named_outputs else Classes.named(())

    def plan(self, rounds: tuple[Round, ...] = (), int8: bool = False, compute: float | None = None) -> Plan:
        return Plan(rounds, int8, self.seed, self.drawn, self.baseline.runtime, compute)


def prepare(
    original: Original,
    examples: list[Example],
    set_aside: list[Example] | None,
    *,
    only_classes: bool,
    keep_index: bool,
    limit: int | None,
    seed: int,
    workload: Workload,
    clock: Clock,
    plan: Plan | None,
) -> Job:
    """Converts the model and checks the conversion, then reads, scores and splits the data."""
    task, everything = original.spec.head.task, examples + (set_aside or [])
    if original.spec.gates:
        raise ModelError(
            f"{original.name} has gates, and cannot be cut further; slim the model that it came from"
        )
    if keep_index and task != "embedding":
        raise OptionError("--keep-index is for embedders, and this model is not one; drop the option")
    classes, labels = match_labels(task, original.classes, [example.label for example in everything])
    encoder, places = convert(original.anatomy), present(task, labels) if only_classes else None
    # One of lissom's own models may be in int8, which PyTorch only simulates.
    upstream = Upstream(
        of_encoder(encoder) if isinstance(original.anatomy.model, Encoder) else original.anatomy, places
    )
    if places:
        encoder, classes = keep_classes(encoder, places), classes.only(places)
        labels = np.where(labels == UNLABELLED, UNLABELLED, np.searchsorted(places, labels))
    encoder = encoder.changed().to(workload.device)

    clock.announce("Checking the conversion, and timing the runtimes")
    order = splits.draw(labels[: len(examples)], limit, seed)
    baseline = measure_baseline(
        original, upstream, encoder, [examples[row] for row in order], workload, clock, plan
    )
    most = plan.inputs if plan else baseline.inputs
    order = order[:most]
    clock.announce(f"Running the original on {len(order):,} inputs")
    reader, check = Reader(original.preprocessing, workload.threads), None
    if set_aside:
        # Read first, so that an input in both places is kept here and never trained on.
        rows = len(examples) + splits.draw(
            labels[len(examples) :], min(limit or 4 * _HELD_OUT, max(baseline.inputs // 2, MIN_INPUTS)), seed
        )
        if not len(check := reader.read([everything[row] for row in rows], labels[rows])):
            raise nothing_readable(reader.unreadable)
    pool = reader.read([examples[row] for row in order], labels[order])
    if not len(pool):
        raise DataError(
            "every input is also in the data for the final check; give other inputs for one of them"
        )

    with torch.no_grad():
        outputs = run_all(
            lambda batch: encoder.head(baseline.teacher(batch).to(workload.device)),
            pool.batches(workload.batch_size),
        )
    sorter = metric_of(task, outputs, pool.labels, classes.names)
    scored = Split(
        pool, outputs, np.where(pool.labels == UNLABELLED, -1 - sorter.groups(outputs), pool.labels)
    )
    assigned = splits.assign(
        scored.strata, sorter.ease(outputs), _pattern(len(pool), needs_check=check is None), seed
    )
    train, search = (
        scored.subset(np.flatnonzero(assigned == part)) for part in (splits.TRAIN, splits.SEARCH)
    )
    check = check or pool.subset(np.flatnonzero(assigned == splits.CHECK))
    final = Split(check, _reference(baseline, encoder, check, workload), check.labels)
    steering = scored.subset(np.flatnonzero(assigned != splits.CHECK)) if len(train.pool) else scored
    metric = metric_of(task, steering.outputs, steering.pool.labels, classes.names, keep_index)
    _refuse_near_chance(metric, [steering, final] if task == "classes" else [final], len(classes))
    sizes = len(train.pool), len(search.pool), len(check), len(everything)
    use = DataUse(*sizes, reader.duplicates, reader.truncated, reader.unreadable)
    return Job(
        original,
        classes,
        encoder,
        baseline,
        metric,
        workload,
        seed,
        train,
        search,
        final,
        len(order),
        use,
        reader.fingerprint,
    )


@torch.no_grad()
def _reference(baseline: Baseline, encoder: Encoder, check: Pool, workload: Workload) -> Tensor:
    """The original's outputs in fp32.

    Every photo takes the same path, so a faster runtime that matches the original on some serves for all.
    """
    workload = replace(workload, batch_size=max(workload.batch_size, 8))
    if not encoder.spec.is_text and baseline.exact.backend != "pytorch" and len(check) > 4 * MIN_INPUTS:
        features, first = baseline.program.start(baseline.exact, workload), check.batch(range(8))
        outputs = run_all(lambda batch: encoder.head(features(batch)), check.batches(workload.batch_size))
        if relative_error(outputs[:8], baseline.upstream(first)) <= EXACT_TOLERANCE:
            return outputs
    return run_all(baseline.upstream, check.batches(workload.batch_size))


def _pattern(inputs: int, needs_check: bool) -> tuple[int, ...]:
    if needs_check and inputs < MIN_INPUTS:
        return (splits.CHECK,)
    rest = (splits.TRAIN, splits.SEARCH, *[splits.TRAIN] * max(1, inputs // _HELD_OUT - 3))
    return (splits.CHECK, *rest) if needs_check else rest


def _refuse_near_chance(metric: Metric, parts: list[Split], classes: int) -> None:
    outputs, labels = (
        torch.cat([part.outputs for part in parts]),
        np.concatenate([part.pool.labels for part in parts]),
    )
    # Neighbours say nothing until there are more inputs than there are neighbours to each.
    if (labels != UNLABELLED).sum() > (1 if metric.labelled_measure == "accuracy" else MIN_INPUTS):
        score = metric.assess(outputs, outputs, labels).original
        if guards.near_chance(score, classes):
            raise DataError(
                f"the original's {metric.labelled_measure} is {score:.0f}%, which is near chance, "
                "so the labels or the preprocessing are wrong; "
                "check --labels and the preprocessing options, or use --no-labels"
            )
