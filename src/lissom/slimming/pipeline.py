"""One run of `slim`, from a prepared job to a checked folder and its summary."""

from pathlib import Path
from typing import Any

from lissom.errors import BudgetError, some
from lissom.results import Summary
from lissom.runtime.workload import versions
from lissom.slimming import account
from lissom.slimming.baseline import MIN_INPUTS
from lissom.slimming.candidate import Candidate, shortlist
from lissom.slimming.clock import Clock
from lissom.slimming.goal import Goal
from lissom.slimming.job import Job
from lissom.slimming.plan import Plan, describe
from lissom.slimming.search import Search
from lissom.slimming.tokens import skip_unused
from lissom.slimming.verdict import Entry, Verdict, judge
from lissom.slimming.workshop import Workshop


def _reserve(job: Job, clock: Clock) -> float:
    """Seconds for two final checks and the report."""
    return (
        2.5 * job.baseline.seconds
        + 2 * len(job.check.pool) * job.baseline.teacher_ms / 1000
        + 0.08 * clock.seconds
    )


def _replay(job: Job, plan: Plan, clock: Clock) -> Entry:
    if not plan.rounds and not plan.int8:
        return Entry(skip_unused(job.encoder), plan)
    if not len(job.search.pool):
        raise BudgetError(
            "there are too few inputs to replay this --plan; give the data that it was made with"
        )
    workshop = Workshop(job)
    draft = workshop.original
    for number, step in enumerate(plan.rounds, 1):

        def stop(done: int, number: int = number, taken: int = step.taken) -> bool:
            clock.announce(f"Replaying round {number} of {len(plan.rounds)} (step {done + 1} of {taken})")
            if clock.left < 2 * job.baseline.seconds:
                raise BudgetError("this --plan cannot be replayed in time; give more --minutes")
            return done >= taken

        draft = workshop.advance(draft, step.shape, step.steps, stop)
    model = draft.model if plan.rounds else skip_unused(draft.model)
    return Entry(workshop.quantise(model) if plan.int8 else model, plan)


def slim(
    job: Job, goal: Goal, plan: Plan | None, place: Path, clock: Clock, options: dict[str, Any]
) -> tuple[Summary, Verdict]:
    """Searches, or replays `plan`, and leaves the model that passes the final check in `place`."""
    notes: list[str] = []
    candidates: list[Candidate] = []
    workshop, interrupted = None, False
    if plan:
        entries = [_replay(job, plan, clock)]
    elif min(len(job.search.pool), len(job.check.pool)) < MIN_INPUTS / 4:
        entries = []
        notes.append(
            f"Nothing was cut: it takes {MIN_INPUTS} inputs to check a cut, and hundreds to cut much."
        )
    else:
        workshop = Workshop(job)
        search = Search(workshop, goal, clock, _reserve(job, clock))
        try:
            search.run()
        except KeyboardInterrupt:
            interrupted = True
            notes.append("The search was interrupted, so this is the best model that it had by then.")
        candidates = search.candidates
        entries = [Entry(candidate.model, candidate.plan) for candidate in shortlist(candidates, goal)]
        if (
            not interrupted
            and not any(candidate.plan.rounds for candidate in candidates)
            and goal.allowed is not None
        ):
            notes.append("There was no time to try any cut; give more --minutes.")

    # The last resort is no cut at all, which is no gamble on the final check.
    uncut = skip_unused(job.encoder)
    if goal.allowed is not None and not (plan and (plan.rounds or plan.int8)):
        if not any(entry.model.spec == uncut.spec for entry in entries):
            entries.append(Entry(uncut, job.plan()))
        entries.append(Entry(uncut, job.plan(), exact=True))
    provenance = {
        "model": job.original.name,
        "revision": job.original.revision,
        "data_fingerprint": job.fingerprint,
        "seed": job.seed,
        "versions": versions(),
    }
    verdict = judge(job, goal, entries, place, provenance, clock)
    final = verdict.entry.model

    chosen = next((candidate for candidate in candidates if candidate.model is final), None)
    clock.announce("Measuring what each lever bought")
    gains = (
        account.gains(workshop, chosen, verdict.model.runtime, clock)
        if workshop and chosen and not interrupted
        else []
    )
    unchecked = goal.unchecked(job)
    summary = Summary(
        model=job.original.name,
        revision=job.original.revision,
        task=final.spec.head.task,
        text=final.spec.is_text,
        goal=str(goal),
        description=describe(final.spec, job.encoder.spec),
        quality=verdict.quality,
        speed=verdict.speed,
        parameters=(final.parameter_count, job.encoder.parameter_count),
        preprocessing=str(job.original.preprocessing),
        data=job.use,
        unchecked_classes=unchecked,
        notes=[*notes, *_cautions(job, verdict, unchecked)],
        layers=account.layers(final.spec, job.encoder.spec),
        gains=gains,
        attempts=account.attempts(job, goal, candidates, verdict),
        changes=list(account.changes(job, verdict).values()),
        options=options,
        seconds=clock.elapsed,
    )
    return summary, verdict


def _cautions(job: Job, verdict: Verdict, unchecked: list[str]) -> list[str]:
    notes = [
        f"A model ({describe(entry.model.spec, job.encoder.spec)}) {objection} in the final check, "
        "so a safer one replaced it."
        for entry, objection in verdict.failures
    ]
    if unchecked:
        names = some(name.split(",")[0] for name in unchecked)
        notes.append(f"Too few inputs to check these classes one by one: {names}.")
    notes += job.use.notes(job.original.preprocessing)
    if not job.encoder.spec.named_outputs:
        notes.append(
            "The budget was put on searching the original's vectors, so an index of them can stay."
            if job.judge.measure == "recall"
            else "This is a new model: embed stored items again, and do not mix old and new vectors."
        )
    if len(job.classes) < len(job.original.classes):
        notes.append(
            f"The model knows only these {len(job.classes)} classes, and gives one of them for any input."
        )
    return notes
