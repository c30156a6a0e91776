"""Finished models, and how each one did on the search split."""

from dataclasses import dataclass

from lissom.nn import Encoder
from lissom.results import Quality
from lissom.runtime.backends import Runner, run_all
from lissom.slimming.goal import Goal
from lissom.slimming.plan import Plan
from lissom.slimming.workshop import Workshop


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Encoder
    plan: Plan
    ms: float
    speedup: float
    size: float
    quality: Quality
    divergence: float
    strain: float
    keeps_classes: bool


def evaluate(workshop: Workshop, goal: Goal, model: Encoder, plan: Plan, runner: Runner) -> Candidate:
    """Scores and times `model`, as `runner` runs it."""
    job, split = workshop.job, workshop.job.search
    outputs = run_all(runner, split.pool.batches(job.workload.batch_size))
    quality = goal.assess(outputs, split)
    strain = goal.strain(outputs, split)
    keeps_classes = not goal.lost_classes(quality)
    safe = keeps_classes and not any(
        job.judge.fades(runner(views).cpu(), wanted) for views, wanted in workshop.rare_views
    )
    (ms,) = workshop.milliseconds(runner)
    return Candidate(
        model=model,
        plan=plan,
        ms=ms,
        speedup=job.baseline.upstream_ms / ms,
        size=model.parameter_count / job.encoder.parameter_count,
        quality=quality,
        divergence=max(float(job.judge.divergence(outputs, split.outputs)), 1e-9),
        # A lost class sends the search back to milder cuts, whatever the average says.
        strain=strain if safe else max(strain, 1.3),
        keeps_classes=keeps_classes,
    )


def shortlist(candidates: list[Candidate], goal: Goal) -> list[Candidate]:
    """The best that is expected to meet the goal and, if there is one, a safer fallback."""

    def pressure(candidate: Candidate) -> float:
        return float(goal.pressure(candidate.speedup, candidate.size, candidate.strain))

    sound = [candidate for candidate in candidates if candidate.keeps_classes and candidate.speedup >= 1]
    ranked = sorted(sound, key=lambda candidate: float(goal.cost(candidate.speedup, candidate.divergence)))
    fitting = [candidate for candidate in ranked if pressure(candidate) <= 1]
    if not fitting:
        # It lacks the margin, but the final check has the last word.
        return [c for c in sorted(sound, key=pressure)[:1] if goal.allowed is None and pressure(c) < 1.1]
    best, *others = fitting
    # Divergence is the quieter sign of which of two models keeps more quality.
    if goal.allowed is not None:
        safer = [other for other in others if other.divergence <= goal.fallback_pressure * best.divergence]
    else:
        safer = [other for other in others if pressure(other) < pressure(best)]
    return [best, *safer[:1]]
