"""Finished models, and how each one did on the search split."""

from dataclasses import dataclass

from torch import Tensor

from lissom.compress.compressor import Compressor
from lissom.nn import Encoder
from lissom.results import Quality
from lissom.runtime.backends import Runner, run_all
from lissom.runtime.cascade import Scout
from lissom.search.budget import Goal
from lissom.search.levers import Levers
from lissom.search.plan import Plan


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Encoder
    plan: Plan
    ms: float
    speedup: float
    size: float
    quality: Quality
    divergence: float
    budget_used: float
    keeps_classes: bool
    outputs: Tensor  # for the search split
    scout: Scout | None = None

    @property
    def adaptive_levers(self) -> set[str]:
        specs = [self.model.spec, *([self.scout.model.spec] if self.scout else [])]
        used = {"gates": any(spec.gates for spec in specs), "escalation": self.scout}
        return {name for name, own in used.items() if own}


def parameters(model: Encoder, scout: Scout | None) -> int:
    return model.parameter_count + (scout.model.parameter_count if scout else 0)


def evaluate(
    compressor: Compressor,
    goal: Goal,
    model: Encoder,
    plan: Plan,
    runner: Runner,
    scout: Scout | None = None,
    budget_used: float | None = None,
    outputs: Tensor | None = None,
) -> Candidate:
    """Scores and times `model`, as `runner` runs it. Its `budget_used` and `outputs` may be known already."""
    job, split = compressor.job, compressor.job.search
    outputs = run_all(runner, split.pool.batches(job.workload.batch_size)) if outputs is None else outputs
    quality = goal.assess(outputs, split)
    budget_used = goal.budget_used(outputs, split) if budget_used is None else budget_used
    keeps_classes = not goal.lost_classes(quality)
    safe = keeps_classes and not any(
        job.metric.fades(runner(views).cpu(), wanted) for views, wanted in compressor.rare_views
    )
    ms = (
        compressor.mean_milliseconds(runner)
        if scout or model.spec.gates
        else compressor.milliseconds(runner)[0]
    )
    return Candidate(
        model=model,
        plan=plan,
        ms=ms,
        speedup=job.baseline.upstream_ms / ms,
        size=parameters(model, scout) / job.encoder.parameter_count,
        quality=quality,
        divergence=max(float(job.metric.divergence(outputs, split.outputs)), 1e-9),
        # A lost class sends the search back to milder cuts, whatever the average says.
        budget_used=budget_used if safe else max(budget_used, 1.3),
        keeps_classes=keeps_classes,
        outputs=outputs,
        scout=scout,
    )


def shortlist(candidates: list[Candidate], goal: Goal, levers: Levers) -> list[Candidate]:
    """The best that is expected to meet the goal and, if there is one, a safer fallback."""

    def pressure(candidate: Candidate) -> float:
        return float(goal.pressure(candidate.speedup, candidate.size, candidate.budget_used))

    if goal.compute:
        return [candidate for candidate in candidates if candidate.plan.compute]
    sound = [candidate for candidate in candidates if candidate.keeps_classes and candidate.speedup >= 1]
    ranked = sorted(sound, key=lambda candidate: float(goal.cost(candidate.speedup, candidate.divergence)))
    if levers.named:
        ranked.sort(key=lambda candidate: -len(candidate.adaptive_levers))
    fitting = [candidate for candidate in ranked if pressure(candidate) <= 1]
    if not fitting:
        # It lacks the margin, but the final check has the last word.
        return [c for c in sorted(sound, key=pressure)[:1] if goal.allowed is None and pressure(c) < 1.1]
    best, *others = fitting
    # Divergence is the quieter sign of which of two models keeps more quality.
    if best.scout:
        safer = [other for other in others if other.budget_used <= 0.75 * best.budget_used]
    elif goal.allowed is not None:
        safer = [other for other in others if other.divergence <= goal.fallback_pressure * best.divergence]
    else:
        safer = [other for other in others if pressure(other) < pressure(best)]
    return [best, *safer[:1]]
