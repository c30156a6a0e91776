"""Explaining a finished model: what each lever bought, what is left, and what changed."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from lissom.compress.compressor import Compressor
from lissom.compress.token_reduction import skip_unused, without_unused
from lissom.data.labels import UNLABELLED
from lissom.metrics.margins import margin
from lissom.nn import Encoder, EncoderSpec
from lissom.results import Adaptation, Attempt, Change, Effort, Gain, LayerUse
from lissom.runtime.backends import run_all
from lissom.runtime.cascade import Cascade
from lissom.search.budget import Goal
from lissom.search.candidate import Candidate
from lissom.search.clock import Clock
from lissom.search.final_evaluation import Verdict
from lissom.search.job import Job
from lissom.search.plan import Shape, describe_stages

_NAME_LENGTH = 500
_EFFORTS = (0, 0.5, 1, 2, 4)


def _one_lever_more(compressor: Compressor, final: Encoder) -> Iterator[tuple[str, Encoder]]:
    original, spec = compressor.original.model, final.spec
    shape = Shape.of(spec)
    yield "Unneeded work", skip_unused(original)
    yield "Resolution", skip_unused(compressor.lowered(original, shape.grid, shape.patch))
    plain = [
        replace(now, tokens=None, merge=False, pooled=before.pooled)
        for now, before in zip(spec.layers, original.spec.layers, strict=True)
    ]
    all_tokens = without_unused(replace(spec, layers=tuple(plain)))
    yield "Heads and neurons", compressor.cut(original, replace(shape, layers=all_tokens))
    yield "Tokens", compressor.cut(original, shape)


def gains(
    compressor: Compressor, chosen: Candidate, candidates: list[Candidate], runtime: str, clock: Clock
) -> list[Gain]:
    """The levers added one at a time, each model really run. Empty if the clock does not allow it."""
    job = compressor.job
    if chosen.scout:
        alone = next(one for one in candidates if one.model is chosen.model and not one.scout)
        rows = gains(compressor, alone, candidates, runtime, clock)
        return rows and [*rows, Gain("Escalation", chosen.ms, chosen.quality.agreement.value)]

    def measured(lever: str, model: Encoder) -> Gain:
        runner = compressor.start(model, job.baseline.runtime)
        outputs = run_all(runner, job.search.pool.batches(job.workload.batch_size))
        agreement = job.metric.assess(outputs, job.search.outputs, None).agreement
        return Gain(lever, compressor.milliseconds(runner)[0], agreement.value)

    rows = [
        Gain("Original, PyTorch fp32", job.baseline.upstream_ms, None),
        Gain(job.baseline.runtime.title(), job.baseline.teacher_ms, None),
    ]
    step_seconds = job.baseline.seconds + len(job.search.pool) * job.baseline.teacher_ms / 1000
    last = job.encoder.spec
    for lever, model in _one_lever_more(compressor, chosen.model):
        if clock.left < 3 * step_seconds:
            return []
        if model.spec != last:
            rows.append(measured(lever, model))
        last = model.spec
    if chosen.plan.compute:
        rows.append(Gain("Gates" + ", in int8" * chosen.plan.int8, chosen.ms, chosen.quality.agreement.value))
        return rows
    if any(step.taken for step in chosen.plan.rounds):
        rows.append(replace(measured("Recovery", chosen.model.dequantised()), ms=rows[-1].ms))
    if chosen.plan.int8:
        rows.append(Gain(runtime, chosen.ms, chosen.quality.agreement.value))
    return rows


def attempts(job: Job, goal: Goal, candidates: list[Candidate], verdict: Verdict) -> list[Attempt]:
    failed = [entry.plan for entry, _ in verdict.failures]
    return [
        Attempt(
            describe_stages(c.model, c.scout, job.encoder.spec),
            c.ms,
            c.quality.score,
            c.quality.agreement.value,
            c.divergence,
            None if goal.allowed is None else c.budget_used,
            "chosen"
            if c.plan is verdict.entry.plan
            else "failed the final check"
            if any(c.plan is plan for plan in failed)
            else "tried",
        )
        for c in candidates
    ]


def layers(spec: EncoderSpec, original: EncoderSpec) -> list[LayerUse]:
    return [
        LayerUse(
            (now.heads, before.heads),
            (now.neurons, before.neurons),
            (spec.flow[index][1], original.flow[index][1]),
            [name.removeprefix(prefix) for name in spec.int8 if name.startswith(prefix)],
        )
        for index, (now, before) in enumerate(zip(spec.layers, original.layers, strict=True))
        for prefix in [f"blocks.{index}."]
    ]


def changes(job: Job, verdict: Verdict) -> dict[int, Change]:
    """By row of the final check."""
    pool = job.check.pool
    labels = [None if label == UNLABELLED else job.classes.names[label] for label in pool.labels]
    return {
        row: Change(pool.names[row][:_NAME_LENGTH], labels[row], before, now)
        for row, before, now in job.metric.differences(verdict.outputs, job.check.outputs)
    }


def adaptation(job: Job, goal: Goal, verdict: Verdict) -> Adaptation | None:
    model, pool, size = verdict.model, job.check.pool, job.workload.batch_size
    if (compute := verdict.compute) is None:
        return None
    if not isinstance(runner := model.runner, Cascade):
        return Adaptation(compute, None, [])
    first, last = (run_all(stage, pool.batches(size)) for stage in runner.runners)
    efforts = {}
    for effort in _EFFORTS:
        unsure = margin(runner.task, first) < effort * runner.thresholds[0]
        score = goal.assess(torch.where(unsure[:, None], last, first), job.check).score
        efforts[effort] = Effort(effort, 100 * float(unsure.float().mean()), score)
    return Adaptation(compute, efforts[1].escalated, list(efforts.values()))
