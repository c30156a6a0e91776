"""A classifier or embedder in the final evaluation."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from lissom.compress.students.pretrained import Pretrained
from lissom.data.batch import Batch, as_arrays
from lissom.models.model import Stage
from lissom.nn import Encoder
from lissom.results import Adaptation, Effort, Latency, Speed, StageShare, Timing
from lissom.runtime import folder, onnx_runtime
from lissom.runtime.backends import Runner, run_pool
from lissom.runtime.graph import parameter_count
from lissom.runtime.saving import save_and_load
from lissom.runtime.timing import quick_time, seconds_by_stage, summarise, time_in_turns, timing_batches
from lissom.runtime.workload import return_free_memory
from lissom.search import constants
from lissom.search.candidate import Proposal, describe_model
from lissom.search.plan import Plan
from lissom.search.row_cache import RowCache, on_checks
from lissom.search.state import SearchState

_EFFORTS = (0, 0.5, 1, 2, 4)


class StageCheck:
    """Saves a proposal in `place` and loads it again. The whole run has `seconds`.

    One that is specialised to the data gets a detector of unfamiliar inputs, and perhaps the `fallback`.
    """

    def __init__(
        self, state: SearchState, fallback: bool, place: Path, seconds: float, proposal: Proposal
    ) -> None:
        job, budget, models = state.job, state.budget, [*proposal.models]
        self._job, self._budget, self._seconds, self._place = job, budget, seconds, place
        steps, teacher = tuple(model.steps for model in models), job.baseline.teacher.runtime
        plan = Plan(steps, proposal.thresholds, job.seed, job.drawn, teacher).to_json()
        detector = state.evaluator.detector(models[0]) if proposal.is_cut else None
        models += [state.uncut] * bool(fallback and detector and not models[-1].is_original)
        thresholds = [*proposal.thresholds, 0][: len(models) - 1]
        stages = [Stage(one.module, own) for one, own in zip(models, (*thresholds, None), strict=True)]
        loaded = state.evaluator.compressor.students
        names = (step.name for own in steps for step in own if isinstance(step, Pretrained))
        self.students = [loaded[name].credit for name in dict.fromkeys(names)]
        return_free_memory()
        self.models, self.model = (
            models,
            save_and_load(
                place,
                replace(job.result_of(stages), detector=detector),
                job.workload,
                job.provenance | ({"students": self.students} if self.students else {}),
                plan,
                proposal.exact,
                ends_in_original=len(models) > 1 and models[-1].is_original,
            ),
        )
        self._caches = [
            RowCache(split, lambda runner, part: run_pool(runner, part.pool, job.workload.batch_size))
            for split in job.checks
        ]
        self.routed, checks = on_checks(
            self.model.cascade, self._caches, [*map(budget.is_independent, models)]
        )
        self.outputs, self.size = self.routed.outputs, proposal.parameters / job.parameters
        self.quality = budget.bounded(checks, proposal.exact)

    @property
    def main_stage(self) -> int:
        """The one that answers most."""
        return int(np.bincount(self.routed.stages).argmax())

    @property
    def speedup(self) -> float:
        return self.speed.over_pytorch

    @cached_property
    def _sweep(self) -> list[Batch]:
        """As many batches as there is time for, to time a model whose time depends on its inputs."""
        job = self._job
        batches, seconds = timing_batches(job.check.pool, job.workload), constants.SWEEP_SHARE * self._seconds
        ms = np.mean([quick_time(self.model.runner, batch) for batch in batches[:3]])
        return batches[: max(3, int(1000 * seconds / ms / job.workload.batch_size))]

    @cached_property
    def speed(self) -> Speed:
        job, model, baseline = self._job, self.model, self._job.baseline
        workload, pool, teacher = job.workload, job.check.pool, baseline.teacher
        turn_seconds = 0.2 + 2 * workload.batch_size * baseline.upstream_ms / 1000
        turns = int(
            np.clip(
                constants.TIMING_SHARE * self._seconds / turn_seconds, 3, 25 if job.original.is_text else 15
            )
        )
        return_free_memory()
        # An encoder's teacher stops short of its head, which can only understate the gain.
        uncut = (
            teacher.run if model.engine == teacher.runtime else teacher.program.start(model.engine, workload)
        )
        runners = {"PyTorch fp32": baseline.upstream, "uncut": uncut, "slimmed": model.runner}
        varies = model.is_adaptive or bool(self.routed.stages.any())
        sweeps = {"slimmed": self._sweep} if varies else {}
        times = time_in_turns(runners, timing_batches(pool, workload, turns), turns, sweeps)
        titles = "PyTorch fp32", model.engine.title(), model.runtime
        original, on_runtime, slimmed = map(
            summarise, titles, times.values(), (False, False, varies), strict=True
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

    def as_one_graph(self) -> Timing | None:
        """On ONNX Runtime, as most loaders run an export; if the model is for a CPU."""
        if (workload := self._job.workload).device != "cpu":
            return None
        return_free_memory()
        session = onnx_runtime.Session(str(self._place / folder.GRAPH), workload.threads)
        runners: dict[str, Runner] = {
            "graph": lambda batch: session(as_arrays(batch))[0],
            "own": self.model.runner,
        }
        batches = self._sweep[: max(3, len(self._sweep) // 4)]
        times = time_in_turns(runners, batches, 3, dict.fromkeys(runners, batches))
        # Scaled, since these are fewer inputs, at another moment.
        scale = self.speed.slimmed.ms / times["own"].mean()
        return summarise("ONNX Runtime", scale * times["graph"], adaptive=True)

    @cached_property
    def compute(self) -> float | None:
        """If inputs decide it, their mean share of an encoder's multiply-adds."""
        if not (self.model.is_adaptive and isinstance(self._job.module, Encoder)):
            return None
        batches = self._job.check.pool.batches(self._job.workload.batch_size)
        return float(torch.cat([self.model.decide(batch).compute for batch in batches]).mean())

    def adaptation(self, seconds: float) -> Adaptation | None:
        """The highest efforts run most inputs through every stage, so they need the `seconds` for that."""
        job, efforts = self._job, dict[float, Effort]()
        if not self.model.source.is_cascade:
            return Adaptation(self.compute, None, []) if self.model.is_adaptive else None
        affordable = 1000 * seconds > 2 * len(job.check.pool) * job.baseline.teacher_ms
        for effort in (one for one in _EFFORTS if one <= 1 or affordable):
            routed = self._caches[0].routed(replace(self.model.cascade, effort=effort))
            score = self._budget.assess(routed.outputs, job.check).score
            efforts[effort] = Effort(effort, 100 * float((routed.stages > 0).mean()), score)
        return Adaptation(self.compute, efforts[1].escalated, list(efforts.values()))

    def stages(self) -> list[StageShare]:
        job, routed = self._job, self.routed
        seconds = seconds_by_stage(self.model.cascade, self._sweep) if routed.stages.any() else [1, 0]
        return [
            StageShare(
                describe_model(model, job.module),
                parameter_count(model.module),
                100 * float(routed.reached[stage].mean()),
                100 * float((routed.stages == stage).mean()),
                100 * seconds[min(stage, len(seconds) - 1)] / sum(seconds),
            )
            for stage, model in enumerate(self.models)
        ]
