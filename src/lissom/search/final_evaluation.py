"""The final check: save a model, load it again, and metric what was loaded on inputs that steered nothing."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lissom.errors import BudgetError, ModelError
from lissom.nn import Encoder
from lissom.results import Latency, Quality, Speed
from lissom.runtime import folder
from lissom.runtime.backends import ONNX_RUNTIME, run_all
from lissom.runtime.cascade import Scout
from lissom.runtime.model import Model, open_folder
from lissom.runtime.timing import summarise, time_in_turns, timing_batches
from lissom.runtime.workload import return_free_memory
from lissom.search.budget import Goal
from lissom.search.candidate import parameters
from lissom.search.clock import Clock
from lissom.search.job import Job
from lissom.search.plan import Plan, describe_stages


@dataclass(frozen=True)
class Entry:
    """A model that is put to the final check."""

    model: Encoder
    plan: Plan
    scout: Scout | None = None
    exact: bool = False  # in full precision only


@dataclass(frozen=True)
class Verdict:
    entry: Entry
    model: Model
    outputs: Tensor  # for the inputs of the final check
    quality: Quality
    speed: Speed
    compute: float | None  # if inputs decide it, their mean share of the original's multiply-adds
    failures: list[tuple[Entry, str]]


def metric(
    job: Job, goal: Goal, entries: list[Entry], place: Path, provenance: dict[str, Any], clock: Clock
) -> Verdict:
    """Leaves in `place` the first of `entries` that passes."""
    failures, workload = list[tuple[Entry, str]](), job.workload
    for entry in entries:
        clock.announce(
            f"Saving, reloading and checking: {describe_stages(entry.model, entry.scout, job.encoder.spec)}"
        )
        return_free_memory()
        preprocessing, plan = job.original.preprocessing, asdict(entry.plan)
        folder.write_model(
            place,
            entry.model,
            preprocessing,
            job.output_classes,
            plan,
            provenance,
            entry.exact,
            [entry.scout] if entry.scout else [],
            job.encoder.spec,
        )
        model, race = open_folder(place, workload.batch_size, workload.threads, workload.device, retune=True)
        if ONNX_RUNTIME in race.refused:
            raise ModelError(
                f"on the exported model, ONNX Runtime {race.refused[ONNX_RUNTIME]}; please report this"
            )
        race.runners.clear()
        outputs = run_all(model.runner, job.check.pool.batches(workload.batch_size))
        quality = goal.assess(outputs, job.check)
        if not (objection := goal.quality_objection(quality)):
            speed = _speed(job, model, clock)
            objection = goal.speed_objection(
                speed.over_pytorch, parameters(entry.model, entry.scout) / job.encoder.parameter_count
            )
        if not objection:
            compute = _compute(job, model)
            objection = goal.compute_objection(compute)
        if not objection:
            return Verdict(entry, model, outputs, quality, speed, compute, failures)
        failures.append((entry, objection))
    way_out = "ask for less" if goal.allowed is None else "loosen the budget"
    reason = f"the best one {failures[0][1]}" if failures else "none came close, or kept every class"
    raise BudgetError(f"no model was found with {goal}: {reason}; {way_out}, or give more data or --minutes")


def _compute(job: Job, model: Model) -> float | None:
    if not model.is_adaptive:
        return None
    batches = job.check.pool.batches(job.workload.batch_size)
    return float(torch.cat([model.decide(batch).compute for batch in batches]).mean())


def _speed(job: Job, model: Model, clock: Clock) -> Speed:
    workload, pool = job.workload, job.check.pool
    turn_seconds = 0.2 + 2 * workload.batch_size * job.baseline.upstream_ms / 1000
    turns = int(np.clip(0.015 * clock.seconds / turn_seconds, 3, 25 if job.encoder.spec.is_text else 15))
    return_free_memory()
    # It stops short of its head, which can only understate the gain.
    baseline = job.baseline
    unslimmed = (
        baseline.teacher
        if model.engine == baseline.runtime
        else baseline.program.start(model.engine, workload)
    )
    runners = {"PyTorch fp32": job.baseline.upstream, "unslimmed": unslimmed, "slimmed": model.runner}
    sweeps = {"slimmed": timing_batches(pool, workload)} if model.is_adaptive else {}
    times = time_in_turns(runners, timing_batches(pool, workload, turns), turns, sweeps)
    original, on_runtime, slimmed = map(
        summarise,
        ("PyTorch fp32", model.engine.title(), model.runtime),
        times.values(),
        (False, False, model.is_adaptive),
    )
    calls = times["slimmed"] * workload.batch_size
    return Speed(
        batch_size=workload.batch_size,
        threads=workload.threads,
        machine=workload.hardware,
        original=original,
        original_on_runtime=on_runtime,
        slimmed=slimmed,
        over_pytorch=original.ms / slimmed.ms,
        over_same_runtime=on_runtime.ms / slimmed.ms,
        latency=Latency(float(calls.mean()), float(np.percentile(calls, 95))),
    )
