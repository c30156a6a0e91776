"""A classifier or embedder in the final evaluation."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from lissom.metrics.margins import margin
from lissom.nn import Encoder
from lissom.results import Adaptation, Effort, Latency, Speed
from lissom.runtime.backends import run_all
from lissom.runtime.cascade import Cascade
from lissom.runtime.opening import save_and_load
from lissom.runtime.timing import summarise, time_in_turns, timing_batches
from lissom.runtime.workload import return_free_memory
from lissom.search.budget import StageBudget
from lissom.search.candidate import Proposal
from lissom.search.job import Job
from lissom.search.plan import Plan

_EFFORTS = (0, 0.5, 1, 2, 4)


class StageCheck:
    """Saves a proposal in `place` and loads it again. Timing may take about `seconds`."""

    def __init__(
        self, job: Job, budget: StageBudget, place: Path, seconds: float, proposal: Proposal
    ) -> None:
        self._job, self._budget, self._seconds = job, budget, seconds
        steps, teacher = tuple(model.steps for model in proposal.models), job.baseline.teacher.runtime
        plan = Plan(steps, proposal.thresholds, job.seed, job.drawn, teacher).to_json()
        return_free_memory()
        self.model = save_and_load(
            place, job.result_of(proposal.stages), job.workload, job.provenance, plan, proposal.exact
        )
        self.outputs = run_all(self.model.runner, job.check.pool.batches(job.workload.batch_size))
        self.quality, self.size = budget.assess(self.outputs, job.check), proposal.parameters / job.parameters

    @property
    def speedup(self) -> float:
        return self.speed.over_pytorch

    @cached_property
    def speed(self) -> Speed:
        job, model, baseline = self._job, self.model, self._job.baseline
        workload, pool, teacher = job.workload, job.check.pool, baseline.teacher
        turn_seconds = 0.2 + 2 * workload.batch_size * baseline.upstream_ms / 1000
        turns = int(np.clip(self._seconds / turn_seconds, 3, 25 if job.original.is_text else 15))
        return_free_memory()
        # An encoder's teacher stops short of its head, which can only understate the gain.
        uncut = (
            teacher.run if model.engine == teacher.runtime else teacher.program.start(model.engine, workload)
        )
        runners = {"PyTorch fp32": baseline.upstream, "uncut": uncut, "slimmed": model.runner}
        sweeps = {"slimmed": timing_batches(pool, workload)} if model.is_adaptive else {}
        times = time_in_turns(runners, timing_batches(pool, workload, turns), turns, sweeps)
        titles = "PyTorch fp32", model.engine.title(), model.runtime
        original, on_runtime, slimmed = map(
            summarise, titles, times.values(), (False, False, model.is_adaptive)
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

    @cached_property
    def compute(self) -> float | None:
        """If inputs decide it, their mean share of an encoder's multiply-adds."""
        if not (self.model.is_adaptive and isinstance(self._job.module, Encoder)):
            return None
        batches = self._job.check.pool.batches(self._job.workload.batch_size)
        return float(torch.cat([self.model.decide(batch).compute for batch in batches]).mean())

    def adaptation(self) -> Adaptation | None:
        split, size = self._job.check, self._job.workload.batch_size
        if not isinstance(cascade := self.model.runner, Cascade):
            return Adaptation(self.compute, None, []) if self.model.is_adaptive else None
        each, efforts = [run_all(stage, split.pool.batches(size)) for stage in cascade.runners], {}
        for effort in _EFFORTS:
            outputs = each[-1]
            for own, threshold in reversed([*zip(each, cascade.thresholds, strict=False)]):
                unsure = margin(cascade.task, own) < effort * threshold
                outputs = torch.where(unsure[:, None], outputs, own)
            score = self._budget.assess(outputs, split).score
            efforts[effort] = Effort(effort, 100 * float(unsure.float().mean()), score)
        return Adaptation(self.compute, efforts[1].escalated, list(efforts.values()))
