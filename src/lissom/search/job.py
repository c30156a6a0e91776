"""From a model and its data to all that a search starts with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from lissom.compress.compressor import Split
from lissom.compress.pruning import keep_classes
from lissom.data import splits
from lissom.data.batch import Batch
from lissom.data.labels import UNLABELLED, Classes
from lissom.data.near_duplicates import groups_of
from lissom.data.pool import Pool, Reader, nothing_readable
from lissom.data.sources import Example, drawn, queries_of
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, OptionError
from lissom.metrics import bounds, guards
from lissom.metrics.metric import Metric, Truth
from lissom.models.adapted import OnlyOutputs, followed_by
from lissom.models.model import Model, Stage
from lissom.nn.encoder import Encoder
from lissom.results import DataUse, public_name
from lissom.runtime.backends import Runner, Runtime, run_pool
from lissom.runtime.graph import body_and_head, parameter_count
from lissom.runtime.probe import EXACT_TOLERANCE
from lissom.runtime.workload import Workload, versions
from lissom.search import constants, memorisation
from lissom.search.baseline import Baseline, measure_baseline
from lissom.search.evaluator import Clock
from lissom.search.labelling import Ranked, labelling_of
from lissom.search.request import Request
from lissom.spec import WordSpec
from lissom.training.processes import ONE_PROCESS, ProcessGroup


@dataclass(frozen=True)
class Job:
    original: Model
    classes: Classes  # the model's that are kept; an embedder's data's; or the kinds of entity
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
    # If the original seems to have been trained on the data: copies of the check. The search has copies too.
    altered: Split | None = None
    unaltered_search: Split | None = None
    checks_by_teacher: Sequence[Tensor] = ()  # the first checks' outputs in the teacher's precision
    short_of_time: bool = False  # whether some inputs were left unread, though --limit allowed them
    processes: ProcessGroup = ONE_PROCESS

    @property
    def checks(self) -> list[Split]:
        """Those on which the budget must hold."""
        return [self.check, self.altered] if self.altered else [self.check]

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
            signature=original.signature.giving(self.check.outputs),
            classes=self.classes if original.task == "classes" else original.classes,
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
    request: Request,
    limit: int | None,
    seed: int,
    workload: Workload,
    clock: Clock,
    most: int | None = None,
    teacher_runtime: Runtime | None = None,
) -> Job:
    """Reads, scores and splits the data. A replayed plan gives the `most` inputs, and the runtime."""
    task, everything, upstream = original.task, examples + (set_aside or []), original.module
    if request.keep_index and task != "embedding":
        raise OptionError("--keep-index is for embedders, and this model is not one; drop the option")
    labelling = labelling_of(original, everything, request.vector_measure)
    if isinstance(labelling, Ranked) and isinstance(module, Encoder):
        separator = cast(TextPreprocessing, original.preprocessing).template.middle[0, 0]
        module = module.changed(stem=replace(cast(WordSpec, module.spec.stem), separator=int(separator)))
    if only_classes:
        upstream = followed_by(upstream, OnlyOutputs(places := labelling.keep_present_classes()))
        module = keep_classes(module, places) if isinstance(module, Encoder) else upstream
    classes, labels, kinds = labelling.classes, labelling.labels, labelling.strata(labelling.labels)
    module = (module.changed() if isinstance(module, Encoder) else module).to(workload.device)

    clock.announce("Checking the model, and timing the runtimes")
    order = drawn(examples, kinds[: len(examples)], limit, seed)
    chosen = [examples[row] for row in order]
    baseline = measure_baseline(
        upstream, module, original.preprocessing, chosen, workload, clock, teacher_runtime
    )
    affordable = most or _affordable(baseline, chosen, request)
    order, short_of_time = order[:affordable], affordable < len(order)

    clock.announce(f"Running the original on {len(order):,} inputs")
    reader, check = Reader(original.preprocessing, workload.threads), None
    if set_aside:
        # Read first, so that an input in both places is kept here and never trained on.
        count = min(limit or 4 * constants.HELD_OUT, max(baseline.inputs // 2, constants.MIN_INPUTS))
        rows = len(examples) + drawn(set_aside, kinds[len(examples) :], count, seed)
        if not len(check := reader.read([everything[row] for row in rows], labels[rows])):
            raise nothing_readable(reader.unreadable)
    if not len(pool := reader.read(chosen[: len(order)], labels[order])):
        raise DataError(
            "every input is also in the data for the final check; give other inputs for one of them"
        )
    head = body_and_head(module)[1]

    @torch.no_grad()
    def teacher(batch: Batch) -> Tensor:
        return head(baseline.teacher.run(batch).to(workload.device))

    by_teacher = partial(run_pool, teacher, size=workload.batch_size)

    outputs, (groups, *aside) = by_teacher(pool), groups_of(pool, *[check] if check else [])
    sorter = labelling.metric(everyone := Truth(outputs, pool.labels, groups, pool.queries))
    strata = np.where(pool.labels == UNLABELLED, -1 - sorter.strata(outputs), labelling.strata(pool.labels))
    # Near-duplicates of the user's check are not trained on, as exact ones are not.
    # The documents of a kept index are only searched.
    left_out = np.isin(groups, aside) | (labelling.is_document(pool.labels) & request.keep_index)
    scored = Split(pool, outputs, strata, groups).subset(np.flatnonzero(~left_out))
    parts: Sequence[np.ndarray] = np.arange(0), np.arange(0), np.arange(len(scored.pool))
    if check or len(pool) >= constants.MIN_INPUTS:
        shares = _shares(scored, request, sorter, check is None)
        together = splits.merged(scored.groups, labelling.anchors(scored.pool.labels))
        parts = splits.three_ways(scored.strata, *shares, seed, sorter.ease(scored.outputs), together)
    train, search, final = map(scored.subset, parts)
    in_batches = replace(workload, batch_size=max(workload.batch_size, 8))
    # A user's own module may branch on a few inputs, which only running the module itself would show.
    is_stock = isinstance(module, Encoder) or type(original.root).__module__.startswith(
        ("timm.", "transformers.")
    )
    runner = _exact_runner(baseline, head, check or final.pool, in_batches) if is_stock else None
    exactly = partial(run_pool, runner or baseline.upstream, size=in_batches.batch_size)
    steering = scored.subset(np.union1d(parts[0], parts[1]))
    memorised = (
        task == "classes" and not check and len(search.pool) and memorisation.seems_memorised(steering)
    )
    if memorised:
        # There will be two checks, and a slow model may leave no time for so many inputs in each.
        affordable = int(1000 * constants.ALTERED_SHARE * clock.left / 3 / baseline.teacher_ms)
        if len(final.pool) > (kept := max(affordable, len(final.pool) // 2)):
            final, short_of_time = final.sample(kept, seed), True
    taught, is_exact = [] if check else [final.outputs], runner and baseline.exact == baseline.teacher.runtime
    if check:
        final = Split(check, exactly(check), check.labels, aside[0])
    elif not is_exact:
        final = replace(final, outputs=exactly(final.pool))

    steering = steering if len(train.pool) else final
    metric = labelling.metric(steering.truth, everyone, final.truth)
    if check:
        final = final.subset(np.flatnonzero(~(labelling.is_document(check.labels) & request.keep_index)))
    if metric.labelled_measure != "nDCG@10":
        _refuse_near_chance(metric, [steering, final] if task == "classes" else [final], len(classes))
    altered, unaltered = None, search
    if memorised:
        clock.announce("Making altered copies, since the original seems to know the data")
        tried = 1000 * 0.01 * clock.seconds / baseline.teacher_ms
        strength = memorisation.strength_for(train, by_teacher, seed, tried)
        search = memorisation.altered(search, strength, by_teacher, seed)
        altered = memorisation.altered(final, strength, exactly, seed)
        taught += [altered.outputs] * bool(is_exact)
        metric = labelling.metric(search.truth)
    sizes = len(train.pool), len(search.pool), len(final.pool), len(everything)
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
        altered,
        unaltered,
        taught,
        short_of_time,
    )


def _affordable(baseline: Baseline, examples: list[Example], request: Request) -> int:
    """How many to read. A query's rows count as one input, so pairs get more time if the check needs it."""
    if (queries := queries_of(examples)) is None or not request.by_quality:
        return baseline.inputs
    allowed = request.allowed("ranking kept", by_labels=request.max_drop is not None)
    needed = bounds.inputs_needed(allowed, request.confidence, lost=4) / constants.CHECK_SHARES[-1]
    rows = needed * len(queries) / len(set(queries))
    return int(np.clip(rows, baseline.inputs, constants.MORE_FOR_PAIRS * baseline.inputs))


def _shares(data: Split, request: Request, metric: Metric, needs_check: bool) -> tuple[float, float]:
    """Of the groups, for the search and for the final check, which gets more the tighter the budget is."""
    count, check = max(len(set(data.groups)), 1), 0.0
    if needs_check:
        labelled = metric.scored(data.pool.labels).sum()
        by_labels = request.takes_labels(metric.labelled_measure) and labelled >= constants.MIN_INPUTS
        allowed = request.allowed(metric.measure, bool(by_labels)) if request.by_quality else 100
        # With these a few lost answers pass; and with three times as many, most of the budget can be used.
        needed = bounds.inputs_needed(allowed, request.confidence, lost=4 if by_labels else 2) / count
        least, usual, most = constants.CHECK_SHARES
        # The search must keep enough to steer by.
        spare = 1 - 3 * (constants.MIN_INPUTS / 4 + 1) / count
        wanted = max(min(3 * needed, usual), min(needed, most))
        check = max(min(least, constants.HELD_OUT / count), min(wanted, spare))
    return min(0.25, constants.HELD_OUT / count, (1 - check) / 3), check


def _exact_runner(baseline: Baseline, head: nn.Module, check: Pool, workload: Workload) -> Runner | None:
    """One that is faster than the original in PyTorch, and matches it in fp32 on inputs of every length."""
    if baseline.exact.backend != "pytorch" and len(check) > 4 * constants.MIN_INPUTS:
        features = baseline.teacher.program.start(baseline.exact, workload)
        run = torch.no_grad()(lambda batch: head(features(batch)))
        order = np.arange(len(check)) if check.lengths is None else check.lengths.argsort()
        sample = check.batch(order[np.linspace(0, len(check) - 1, 8).astype(int)])
        if torch.allclose(
            run(sample), wanted := baseline.upstream(sample), 0, EXACT_TOLERANCE * float(wanted.abs().max())
        ):
            return run
    return None


def _refuse_near_chance(metric: Metric, parts: list[Split], classes: int) -> None:
    outputs = torch.cat([part.outputs for part in parts])
    labels = np.concatenate([part.pool.labels for part in parts])
    # Neighbours say nothing until there are more inputs than there are neighbours to each.
    if (labels != UNLABELLED).sum() > (1 if metric.labelled_measure == "accuracy" else constants.MIN_INPUTS):
        quality = metric.assess(outputs, Truth(outputs, labels))
        if guards.near_chance(quality, classes):
            raise DataError(
                f"the original's {metric.labelled_measure} is {quality.original:.0f}%, which is near chance, "
                "so the labels or the preprocessing are wrong; "
                "check --labels and the preprocessing options, or use --no-labels"
            )
