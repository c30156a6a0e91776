"""From a model and its data to all that a search starts with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lissom.compress.compressor import Split
from lissom.compress.pruning import keep_classes
from lissom.data import splits
from lissom.data.labels import UNLABELLED, Classes, match_labels, present
from lissom.data.pool import Pool, Reader, nothing_readable
from lissom.data.sources import Example
from lissom.errors import DataError, OptionError
from lissom.metrics import guards
from lissom.metrics.metric import Metric
from lissom.metrics.tasks import metric_of
from lissom.models.adapted import OnlyOutputs, followed_by
from lissom.models.model import Model, Stage
from lissom.nn.encoder import Encoder
from lissom.results import DataUse, public_name
from lissom.runtime.backends import Runtime, run_all
from lissom.runtime.graph import body_and_head, parameter_count
from lissom.runtime.probe import EXACT_TOLERANCE, relative_error
from lissom.runtime.workload import Workload, versions
from lissom.search import constants
from lissom.search.baseline import Baseline, measure_baseline
from lissom.search.evaluator import Clock
from lissom.training.processes import ONE_PROCESS, ProcessGroup


@dataclass(frozen=True)
class Job:
    original: Model
    classes: Classes  # the model's that are kept or, for an embedder, the data's
    module: nn.Module  # computes what the original does for those: an encoder, if it has an anatomy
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

    @cached_property
    def parameters(self) -> int:
        return parameter_count(self.module)

    @property
    def provenance(self) -> dict[str, Any]:
        name, revision = self.original.name, self.original.revision
        made_with = {"data_fingerprint": self.fingerprint, "seed": self.seed, "versions": versions()}
        return {"model": public_name(name, revision), "revision": revision, **made_with}

    def result_of(self, stages: Sequence[Stage]) -> Model:
        """The model that these stages make, with the original's preprocessing."""
        original, uncut = self.original, self.module.spec if isinstance(self.module, Encoder) else None
        return replace(
            original.with_module(stages[-1].module),
            signature=replace(original.signature, shape=tuple(self.check.outputs.shape[1:])),
            classes=self.classes if original.signature.named_outputs else original.classes,
            earlier=tuple(stages[:-1]),
            uncut=uncut,
        )


def prepare(
    original: Model,
    module: nn.Module,
    examples: list[Example],
    set_aside: list[Example] | None,
    *,
    only_classes: bool,
    keep_index: bool,
    limit: int | None,
    seed: int,
    workload: Workload,
    clock: Clock,
    most: int | None = None,
    teacher_runtime: Runtime | None = None,
) -> Job:
    """Reads, scores and splits the data. A replayed plan gives the `most` inputs, and the runtime."""
    task, everything, upstream = original.task, examples + (set_aside or []), original.module
    if keep_index and task != "embedding":
        raise OptionError("--keep-index is for embedders, and this model is not one; drop the option")
    classes, labels = match_labels(task, original.classes, [example.label for example in everything])
    if only_classes:
        upstream = followed_by(upstream, OnlyOutputs(places := present(task, labels)))
        module = keep_classes(module, places) if isinstance(module, Encoder) else upstream
        classes = classes.only(places)
        labels = np.where(labels == UNLABELLED, labels, np.searchsorted(places, labels))
    module = (module.changed() if isinstance(module, Encoder) else module).to(workload.device)

    clock.announce("Checking the model, and timing the runtimes")
    order = splits.draw(labels[: len(examples)], limit, seed)
    drawn = [examples[row] for row in order]
    baseline = measure_baseline(
        upstream, module, original.preprocessing, drawn, workload, clock, teacher_runtime
    )
    order = order[: most or baseline.inputs]

    clock.announce(f"Running the original on {len(order):,} inputs")
    reader, check = Reader(original.preprocessing, workload.threads), None
    if set_aside:
        # Read first, so that an input in both places is kept here and never trained on.
        count = min(limit or 4 * constants.HELD_OUT, max(baseline.inputs // 2, constants.MIN_INPUTS))
        rows = len(examples) + splits.draw(labels[len(examples) :], count, seed)
        if not len(check := reader.read([everything[row] for row in rows], labels[rows])):
            raise nothing_readable(reader.unreadable)
    if not len(pool := reader.read(drawn[: len(order)], labels[order])):
        raise DataError(
            "every input is also in the data for the final check; give other inputs for one of them"
        )
    head = body_and_head(module)[1]
    with torch.no_grad():
        batches = pool.batches(workload.batch_size)
        outputs = run_all(lambda batch: head(baseline.teacher.run(batch).to(workload.device)), batches)
    sorter = metric_of(task, outputs, pool.labels, classes.names)
    scored = Split(
        pool, outputs, np.where(pool.labels == UNLABELLED, -1 - sorter.groups(outputs), pool.labels)
    )
    parts: Sequence[np.ndarray] = np.arange(0), np.arange(0), np.arange(len(pool))
    if check or len(pool) >= constants.MIN_INPUTS:
        period = max(4, len(pool) // constants.HELD_OUT)
        parts = splits.three_ways(scored.strata, period, not check, seed, sorter.ease(outputs))
    train, search, check = scored.subset(parts[0]), scored.subset(parts[1]), check or pool.subset(parts[2])
    final = Split(check, _reference(baseline, head, check, workload), check.labels)

    steering = scored.subset(np.union1d(parts[0], parts[1])) if len(train.pool) else scored
    metric = metric_of(task, steering.outputs, steering.pool.labels, classes.names, keep_index)
    _refuse_near_chance(metric, [steering, final] if task == "classes" else [final], len(classes))
    sizes = len(train.pool), len(search.pool), len(check), len(everything)
    use = DataUse(*sizes, reader.duplicates, reader.truncated, reader.unreadable)
    return Job(
        original,
        classes,
        module,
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
def _reference(baseline: Baseline, head: nn.Module, check: Pool, workload: Workload) -> Tensor:
    """The original's outputs in fp32.

    Every photo takes the same path through an encoder, so a runtime that matches it on some serves for all.
    """
    workload = replace(workload, batch_size=max(workload.batch_size, 8))
    same_path = not isinstance(head, nn.Identity) and "input_ids" not in baseline.teacher.program.example
    if same_path and baseline.exact.backend != "pytorch" and len(check) > 4 * constants.MIN_INPUTS:
        features, first = baseline.teacher.program.start(baseline.exact, workload), check.batch(range(8))
        outputs = run_all(lambda batch: head(features(batch)), check.batches(workload.batch_size))
        if relative_error(outputs[:8], baseline.upstream(first)) <= EXACT_TOLERANCE:
            return outputs
    return run_all(baseline.upstream, check.batches(workload.batch_size))


def _refuse_near_chance(metric: Metric, parts: list[Split], classes: int) -> None:
    outputs = torch.cat([part.outputs for part in parts])
    labels = np.concatenate([part.pool.labels for part in parts])
    # Neighbours say nothing until there are more inputs than there are neighbours to each.
    if (labels != UNLABELLED).sum() > (1 if metric.labelled_measure == "accuracy" else constants.MIN_INPUTS):
        score = metric.assess(outputs, outputs, labels).original
        if guards.near_chance(score, classes):
            raise DataError(
                f"the original's {metric.labelled_measure} is {score:.0f}%, which is near chance, "
                "so the labels or the preprocessing are wrong; "
                "check --labels and the preprocessing options, or use --no-labels"
            )
