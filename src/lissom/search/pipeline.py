"""One run of `slim`, from a prepared job to a checked folder and its summary."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lissom.compress.compressor import Compressor
from lissom.compress.token_reduction import skip_unused
from lissom.errors import BudgetError, some
from lissom.nn import Encoder
from lissom.results import EncoderSummary, public_name
from lissom.runtime.cascade import Scout
from lissom.runtime.workload import versions
from lissom.search import ablation
from lissom.search.baseline import MIN_INPUTS
from lissom.search.budget import Goal
from lissom.search.candidate import Candidate, parameters, shortlist
from lissom.search.clock import SEARCH_STOPS, Clock, stopped_early
from lissom.search.final_evaluation import Entry, Verdict, metric
from lissom.search.job import Job
from lissom.search.levers import Levers
from lissom.search.plan import Plan, describe_stages
from lissom.search.state import Bench
from lissom.search.strategies.prune import Search

# For the result and, to time it against, the original.
_COMPILING_SECONDS = 150


def _reserve(job: Job, clock: Clock) -> float:
    """Seconds for two final checks and the report."""
    compiles = job.workload.device != "cpu" and not job.encoder.spec.is_text
    return (
        2.5 * job.baseline.seconds
        + compiles * min(_COMPILING_SECONDS, 0.5 * clock.seconds)
        + 2 * len(job.check.pool) * job.baseline.teacher_ms / 1000
        + 0.08 * clock.seconds
    )


def _replay(job: Job, plan: Plan, clock: Clock) -> Entry:
    if not (plan.rounds or plan.int8 or plan.earlier):
        return Entry(skip_unused(job.encoder), plan)
    if not len(job.search.pool):
        raise BudgetError(
            "there are too few inputs to replay this --plan; give the data that it was made with"
        )
    compressor, earlier = Compressor(job), plan.earlier
    scout = Scout(_remade(compressor, earlier.plan, clock), earlier.threshold) if earlier else None
    return Entry(_remade(compressor, plan, clock), plan, scout)


def _remade(compressor: Compressor, plan: Plan, clock: Clock) -> Encoder:
    draft = compressor.original
    for number, step in enumerate(plan.rounds, 1):

        def stop(done: int, number: int = number, taken: int = step.taken) -> bool:
            clock.announce(f"Replaying round {number} of {len(plan.rounds)} (step {done + 1} of {taken})")
            if clock.left < 2 * compressor.job.baseline.seconds:
                raise BudgetError("this --plan cannot be replayed in time; give more --minutes")
            return done >= taken

        draft = compressor.advance(draft, step.shape, step.steps, stop, step.compute)
    return compressor.finish(draft, plan)


class Found(NamedTuple):
    entries: list[Entry]  # for the final check, in order
    candidates: list[Candidate]
    compressor: Compressor | None  # unless there was no search, or it was cut short
    notes: list[str]


def search(job: Job, goal: Goal, levers: Levers, plan: Plan | None, clock: Clock) -> Found:
    """Searches, or replays `plan`."""
    notes: list[str] = []
    candidates: list[Candidate] = []
    compressor, interrupted = None, False
    if plan:
        entries = [_replay(job, plan, clock)]
    elif min(len(job.search.pool), len(job.check.pool)) < MIN_INPUTS / 4:
        entries = []
        notes.append(
            f"Nothing was cut: it takes {MIN_INPUTS} inputs to check a cut, and hundreds to cut much."
        )
    else:
        compressor = Compressor(job)
        bench = Bench(compressor, goal, clock, _reserve(job, clock))
        try:
            Search(bench, levers).run()
        except SEARCH_STOPS as stop:
            if not bench.candidates and not isinstance(stop, KeyboardInterrupt):
                raise
            interrupted = True
            notes.append(stopped_early(stop))
        candidates = bench.candidates
        entries = [Entry(one.model, one.plan, one.scout) for one in shortlist(candidates, goal, levers)]
        if (
            not interrupted
            and not any(candidate.plan.rounds for candidate in candidates)
            and goal.allowed is not None
            and (levers.cut or "gates" in levers)
        ):
            notes.append("There was no time to try any cut; give more --minutes.")

    # The last resort is no cut at all, which is no gamble on the final check.
    uncut = skip_unused(job.encoder)
    if goal.allowed is not None and not (plan and (plan.rounds or plan.int8 or plan.earlier)):
        if not any(entry.model.spec == uncut.spec and not entry.scout for entry in entries):
            entries.append(Entry(uncut, job.plan()))
        entries.append(Entry(uncut, job.plan(), exact=True))
    return Found(entries, candidates, None if interrupted else compressor, [*job.original.notes, *notes])


def finish(
    job: Job,
    goal: Goal,
    found: Found,
    place: Path,
    clock: Clock,
    options: dict[str, Any],
    hurried: Callable[[], bool],
) -> tuple[EncoderSummary, Verdict]:
    """Leaves the model that passes the final check in `place`."""
    entries, candidates, compressor, notes = found
    provenance = {
        "model": public_name(job.original.name, job.original.revision),
        "revision": job.original.revision,
        "data_fingerprint": job.fingerprint,
        "seed": job.seed,
        "versions": versions(),
    }
    verdict = metric(job, goal, entries, place, provenance, clock)
    final, scout = verdict.entry.model, verdict.entry.scout

    chosen = next((candidate for candidate in candidates if candidate.plan is verdict.entry.plan), None)
    clock.announce("Measuring what each lever bought")
    gains = (
        ablation.gains(compressor, chosen, candidates, verdict.model.runtime, clock)
        if compressor and chosen and not hurried()
        else []
    )
    unchecked = goal.unchecked(job)
    summary = EncoderSummary(
        model=job.original.name,
        revision=job.original.revision,
        task=final.spec.head.task,
        text=final.spec.is_text,
        goal=str(goal),
        description=describe_stages(final, scout, job.encoder.spec),
        quality=verdict.quality,
        speed=verdict.speed,
        parameters=(parameters(final, scout), job.encoder.parameter_count),
        preprocessing=str(job.original.preprocessing),
        data=job.use,
        unchecked_classes=unchecked,
        notes=[*notes, *_cautions(job, verdict, unchecked)],
        layers=ablation.layers(final.spec, job.encoder.spec),
        gains=gains,
        attempts=ablation.attempts(job, goal, candidates, verdict),
        changes=list(ablation.changes(job, verdict).values()),
        adaptation=ablation.adaptation(job, goal, verdict),
        options=options,
        seconds=clock.elapsed,
    )
    return summary, verdict


def _cautions(job: Job, verdict: Verdict, unchecked: list[str]) -> list[str]:
    notes = [
        f"A model ({describe_stages(entry.model, entry.scout, job.encoder.spec)}) {objection} in the "
        "final check, "
        "so a safer one replaced it."
        for entry, objection in verdict.failures
    ]
    models = [verdict.entry.model, *([verdict.entry.scout.model] if verdict.entry.scout else [])]
    if any(gates.attention for model in models for gates in model.spec.gates):
        notes.append("Only PyTorch skips single heads: model.onnx, on any runtime, computes and masks them.")
    if unchecked:
        names = some(name.split(",")[0] if job.classes.wordnet else name for name in unchecked)
        notes.append(f"Too few inputs to check these classes one by one: {names}.")
    notes += job.use.notes(job.original.preprocessing)
    if not job.encoder.spec.named_outputs:
        notes.append(
            "The budget was put on searching the original's vectors, so an index of them can stay."
            if job.metric.measure == "recall"
            else "This is a new model: embed stored items again, and do not mix old and new vectors."
        )
    if len(job.classes) < len(job.original.classes):
        notes.append(
            f"The model knows only these {len(job.classes)} classes, and gives one of them for any input."
        )
    return notes
