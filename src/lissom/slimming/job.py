"""From a model and its data to all that a search starts with."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lissom import quality
from lissom.data import splits
from lissom.data.labels import UNLABELLED, Classes, present
from lissom.data.pool import Pool, Reader
from lissom.data.sources import Example
from lissom.errors import DataError
from lissom.families.convert import anatomy_of, check_parity, convert
from lissom.families.original import Logits, Original
from lissom.nn.encoder import Encoder, Headless
from lissom.results import DataUse
from lissom.runtime import backends
from lissom.runtime.backends import Program, Runner, Runtime, run_all
from lissom.runtime.selection import Probe, on_device, race
from lissom.runtime.timing import time_in_turns
from lissom.runtime.workload import Workload
from lissom.slimming.clock import Clock
from lissom.slimming.plan import Plan, Round
from lissom.slimming.width import keep_classes

# With fewer distinct inputs than this, no cut could be checked, so none is made.
MIN_INPUTS = 40
MAX_BYTES_HELD = 1_200_000_000
MAX_INPUTS_HELD = 8000
_FIRST_READ = 16
# The share of the run that reading and scoring the inputs may take.
_DATA_SHARE = 0.25


@dataclass(frozen=True)
class Split:
    pool: Pool
    outputs: Tensor  # (N, classes) the original's

    @property
    def answers(self) -> np.ndarray:
        return self.outputs.argmax(1).numpy()

    @property
    def strata(self) -> np.ndarray:
        """Each input's label or, if it has none, the original's answer, kept apart from the labels."""
        return np.where(self.pool.labels == UNLABELLED, -1 - self.answers, self.pool.labels)

    def subset(self, rows: np.ndarray) -> "Split":
        return Split(self.pool.subset(rows), self.outputs[rows])


@dataclass(frozen=True)
class Job:
    original: Original
    classes: Classes
    encoder: Encoder  # computes what the original does, for `classes`
    workload: Workload
    seed: int
    upstream: Runner  # the original in PyTorch
    upstream_ms: float
    teacher: Runner  # the original's features, on the fastest runtime
    teacher_runtime: Runtime
    teacher_ms: float
    train: Split
    search: Split
    check: Split
    drawn: int
    use: DataUse
    fingerprint: str
    setup_seconds: float  # to export the original and race the runtimes; later steps take time in proportion

    def plan(self, rounds: tuple[Round, ...] = (), int8: bool = False) -> Plan:
        return Plan(rounds, int8, self.seed, self.drawn, self.teacher_runtime)


def prepare(
    original: Original,
    examples: list[Example],
    set_aside: list[Example] | None,
    *,
    only_classes: bool,
    limit: int | None,
    seed: int,
    workload: Workload,
    clock: Clock,
    plan: Plan | None,
) -> Job:
    """Converts the model and checks the conversion, then reads, scores and splits the data."""
    if isinstance(original.model, Encoder):
        original = replace(original, model=original.model.dequantised())
    everything, classes = examples + (set_aside or []), original.classes
    labels = classes.match([example.label for example in everything])
    encoder, places = convert(anatomy_of(original.model)), None
    if only_classes:
        places = present(labels)
        encoder, classes = keep_classes(encoder, places), classes.only(places)
        labels = np.where(labels == UNLABELLED, UNLABELLED, np.searchsorted(places, labels))
    encoder = encoder.to(workload.device)
    upstream = backends.pytorch(Logits(original.model, places), workload)

    clock.announce("Checking the conversion, and timing the runtimes")
    order = splits.draw(labels[: len(examples)], limit, seed)
    started = clock.elapsed
    first = _first_inputs(Reader(original.preprocessing, workload.threads), [examples[row] for row in order])
    reading_ms = 1000 * (clock.elapsed - started) / len(first)
    sample = first.batch(range(min(8, len(first))), workload.device)
    with torch.no_grad():
        features = encoder.features(**sample)
        check_parity(encoder.head(features), upstream(sample))

    started, probe = clock.elapsed, Probe(sample, features.cpu(), tolerance=0.05)
    runtimes = backends.available(workload.device)
    runtimes = [plan.teacher] if plan and plan.teacher in runtimes else runtimes
    result = race(Program(Headless(encoder), first.batch([0, 0])), runtimes, workload, probe)
    teacher = result.runners[result.winner]
    times = time_in_turns(
        {0: upstream, 1: teacher}, on_device(probe.batches(workload.batch_size), workload), turns=3
    )
    upstream_ms, teacher_ms = (float(np.median(ms)) for ms in times.values())
    setup_seconds = clock.elapsed - started

    # A quarter of the inputs go through PyTorch, and another quarter through every candidate.
    affordable = 1000 * _DATA_SHARE * clock.seconds / (reading_ms + upstream_ms / 4 + 2.5 * teacher_ms)
    most = int(
        min(max(affordable, 2 * MIN_INPUTS), MAX_INPUTS_HELD, MAX_BYTES_HELD // first.inputs[0].nbytes)
    )
    order = order[: plan.inputs if plan else most]
    clock.announce(f"Running the original on {len(order):,} inputs")
    reader = Reader(original.preprocessing, workload.threads)
    check = None
    if set_aside:
        # Read first, so that an input in both places is kept here and never trained on.
        rows = len(examples) + splits.draw(labels[len(examples) :], min(limit or most, most), seed)
        check = reader.read([everything[row] for row in rows], labels[rows])
        if not len(check):
            raise reader.nothing_readable()
    pool = reader.read([examples[row] for row in order], labels[order])
    with torch.no_grad():
        features = torch.cat([features[:0].cpu(), *(teacher(batch).cpu() for batch in pool.batches(64))])
        scored = Split(pool, encoder.head(features.to(workload.device)).cpu())
    train, search, held_out = _split(scored, check is None, seed)
    check = held_out.pool if check is None else check
    final = Split(check, run_all(upstream, check.batches(max(workload.batch_size, 8))))
    _refuse_near_chance([train, search, final], len(classes))
    use = DataUse(
        len(train.pool), len(search.pool), len(check), len(everything), reader.duplicates, reader.unreadable
    )
    return Job(
        original=original,
        classes=classes,
        encoder=encoder,
        workload=workload,
        seed=seed,
        upstream=upstream,
        upstream_ms=upstream_ms,
        teacher=teacher,
        teacher_runtime=result.winner,
        teacher_ms=teacher_ms,
        train=train,
        search=search,
        check=final,
        drawn=len(order),
        use=use,
        fingerprint=reader.fingerprint,
        setup_seconds=setup_seconds,
    )


def _first_inputs(reader: Reader, examples: list[Example]) -> Pool:
    for start in range(0, len(examples), _FIRST_READ):
        if len(pool := reader.read(examples[start : start + _FIRST_READ], np.full(_FIRST_READ, UNLABELLED))):
            return pool
    raise reader.nothing_readable()


def _split(scored: Split, needs_check: bool, seed: int) -> tuple[Split, Split, Split]:
    pattern: tuple[int, ...] = (splits.TRAIN, splits.SEARCH, splits.TRAIN)
    if needs_check:
        pattern = (splits.CHECK, *pattern) if len(scored.pool) >= MIN_INPUTS else (splits.CHECK,)
    assigned = splits.assign(scored.strata, pattern, seed)
    train, search, check = (
        np.flatnonzero(assigned == part) for part in (splits.TRAIN, splits.SEARCH, splits.CHECK)
    )
    return scored.subset(train), scored.subset(search), scored.subset(check)


def _refuse_near_chance(parts: list[Split], classes: int) -> None:
    hits = np.concatenate(
        [(part.answers == part.pool.labels)[part.pool.labels != UNLABELLED] for part in parts]
    )
    if len(hits) and quality.near_chance(100 * hits.mean(), classes):
        raise DataError(
            f"the original is right on only {hits.mean():.0%} of the labelled inputs, which is near chance, so the "
            "labels or the preprocessing are wrong; check --labels, --mean and --std, or use --no-labels"
        )
