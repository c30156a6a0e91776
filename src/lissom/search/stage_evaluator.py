"""The evaluator for classifiers and embedders: it trains, runs and times their stages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lissom.compress.compressor import Compressed, Compressor, Split, Step, Stop, TrainingStep
from lissom.data.augment import augment
from lissom.data.batch import Batch
from lissom.data.tensors import TensorPreprocessing
from lissom.errors import BudgetError
from lissom.metrics.guards import MIN_CLASS_INPUTS
from lissom.metrics.novelty import Detector, has_hidden_features, parted
from lissom.runtime.backends import Runner, Runtime, run_pool
from lissom.runtime.cascade import Cascade
from lissom.runtime.graph import body_and_head, has_gates, parameter_count
from lissom.runtime.program import Program, probe_of
from lissom.runtime.selection import select_backend
from lissom.runtime.timing import MOST_TIMED, affordable_turns, time_in_turns, timing_batches
from lissom.runtime.workload import return_free_memory
from lissom.search import constants
from lissom.search.candidate import Candidate, Finalist, describe_model
from lissom.search.evaluator import Clock, Evaluator
from lissom.search.job import Job
from lissom.search.row_cache import RowCache, on_checks
from lissom.search.stage_budget import StageBudget


class StageEvaluator(Evaluator):
    """Times are milliseconds an input on `runtime`, each scaled by the teacher's in the same turns."""

    def __init__(self, job: Job, budget: StageBudget, clock: Clock) -> None:
        super().__init__(clock)
        self.job, self.budget, baseline = job, budget, job.baseline
        self.compressor = Compressor(
            job.module, baseline.teacher, job.train, job.metric, job.workload, job.seed, job.processes
        )
        self.runtime, self.candidate_seconds = baseline.teacher.runtime, baseline.seconds
        self._step_seconds_per_ms, self._turns = (
            0.0,
            affordable_turns(
                12 if job.original.is_text else 5, job.workload.batch_size * baseline.teacher_ms
            ),
        )
        # The training steps that strategies wanted, and those that there was time for.
        self.steps_wanted, self.steps_afforded = 0, 0
        compiles = job.workload.device != "cpu" and not job.original.is_text
        self._checked_inputs, self._for_result = len(job.checks) * len(job.check.pool), 0.0
        self._reserve = (
            constants.FINAL_UNITS * baseline.seconds
            + constants.FINAL_SHARE * clock.seconds
            + compiles * min(constants.COMPILING_SECONDS, 0.5 * clock.seconds)
            + constants.CERTIFYING_PASSES * self._checked_inputs * baseline.teacher_ms / 1000
        )

    def expect(self, ms: float) -> None:
        """Holds back the time to check and to time a result that takes this long.

        Until this is called, the result is taken to be fast. Else a slow original would leave no time to try.
        """
        sweeps = 2 * min(
            min(len(self.job.check.pool), MOST_TIMED) * ms / 1000, constants.SWEEP_SHARE * self._clock.seconds
        )
        seconds = constants.FINAL_PASSES * self._checked_inputs * ms / 1000 + sweeps
        self._reserve, self._for_result = self._reserve + seconds - self._for_result, seconds

    @property
    def units_left(self) -> float:
        """The time left, in that which it took to export the original and select its runtime."""
        return self.seconds_left / self.job.baseline.seconds

    @property
    def candidates_left(self) -> float:
        """How many there is time to measure, if none were trained."""
        return self.seconds_left / self.candidate_seconds

    def apply(self, parent: Compressed, *steps: Step) -> Compressed:
        return self.compressor.apply(parent, *steps)

    def affordable_steps(self, epochs: float, ms: float, seconds: float) -> int:
        """The steps in these `epochs`, or as many as fit the `seconds`, for a model that takes `ms`."""
        wanted = epochs * max(len(self.job.train.pool), 400) / self.compressor.training_batch
        affordable = seconds / self._step_seconds(ms)
        return self.afforded(wanted, affordable * (affordable >= constants.LEAST_STEPS))

    def afforded(self, wanted: float, affordable: float) -> int:
        """The fewer of two counts of steps. The summary says how far the time fell short."""
        steps = max(0, math.floor(min(wanted, affordable)))
        self.steps_wanted, self.steps_afforded = self.steps_wanted + int(wanted), self.steps_afforded + steps
        return steps

    def training_ms(self, ms: float) -> float:
        """A guess at the time to train on an input, for a model that answers one in `ms`."""
        return constants.STEP_COST * ms * self.job.baseline.upstream_ms / self.job.baseline.teacher_ms

    def _step_seconds(self, ms: float) -> float:
        # Before any step has been timed: the teacher's pass, and the student's own.
        guess = self.compressor.training_batch * (self.job.baseline.teacher_ms + self.training_ms(ms)) / 1000
        return self._step_seconds_per_ms * ms or guess

    def train(self, parent: Compressed, step: TrainingStep, ms: float = 0) -> Compressed:
        """Stops early rather than leave no time to measure the model. A pruned one should take `ms`."""
        description = step.describe() if step.replaces else describe_model(parent, self.job.module)
        starts: list[float] = []

        def stop(done: int) -> bool:
            starts.append(self._clock.elapsed)
            self.announce(f"Training: {description} (step {done + 1} of {step.steps})")
            return self.candidates_left < 1

        with self.traced(
            "Training", description, steps=step.steps, step_seconds=self._step_seconds(ms) if ms else None
        ) as measured:
            trained = self._train(parent, step, stop)
            measured["steps"] = getattr(trained.steps[-1], "taken", 0)
            if len(starts) > 2:
                # The first step also prepares kernels.
                measured["step_seconds"] = (starts[-1] - starts[1]) / (len(starts) - 2)
                self._step_seconds_per_ms = measured["step_seconds"] / ms if ms else self._step_seconds_per_ms
        return trained

    def retrain(self, parent: Compressed, step: TrainingStep) -> Compressed:
        """For exactly the steps that were taken before."""

        def stop(done: int) -> bool:
            self.announce(f"Replaying the plan (training step {done + 1} of {step.taken})")
            if self._clock.left < 2 * self.job.baseline.seconds:
                raise BudgetError("this --plan cannot be replayed in time; give more --minutes")
            return done >= step.taken

        return self._train(parent, step, stop)

    def outputs(self, model: Compressed, split: Split) -> Tensor:
        """(N, ...) in PyTorch, which needs no export."""
        return self.compressor.outputs(model.module, split.pool)

    def divergence(self, model: Compressed, split: Split) -> float:
        return self._divergence(self.outputs(model, split), split)

    def time(self, models: Sequence[Compressed]) -> list[float]:
        return self._milliseconds([self._start(model, self.runtime) for model in models])

    def evaluate(
        self,
        parent: Compressed,
        steps: Sequence[Step] = (),
        predicted: Mapping[str, float] | None = None,
        *,
        runtime: Runtime | None = None,
        runtimes: Sequence[Runtime] = (),
        outputs: Tensor | None = None,
        activity: str = "Measuring",
    ) -> Candidate:
        """Finishes a model with `steps`, and scores and times it, on a `runtime` or the best of `runtimes`.

        Its `outputs` for the search split may be known already. If no runtime runs it rightly: ModelError.
        """
        description = describe_model(Compressed(parent.module, (*parent.steps, *steps)), self.job.module)
        with self.traced(activity, description, **predicted or {}) as measured:
            model = self.apply(parent, *steps)
            runtime, runner = self._select(model, runtimes) if runtimes else (runtime or self.runtime, None)
            one = self._measure(model, runtime, runner or self._start(model, runtime), outputs)
            measured |= {"ms": one.ms, "budget_used": one.budget_used, "divergence": one.divergence}
        self.trace[-1] = entry = replace(self.trace[-1], model=describe_model(model, self.job.module))
        if model.is_cut and not model.is_student:
            self.candidate_seconds = entry.seconds
        return one

    def _measure(
        self, model: Compressed, runtime: Runtime, runner: Runner, outputs: Tensor | None
    ) -> Candidate:
        job, budget = self.job, self.budget
        split = job.unaltered_search if job.unaltered_search and budget.is_independent(model) else job.search
        outputs = self._run(runner, split) if outputs is None else outputs
        quality, divergence = budget.assess(outputs, split), self._divergence(outputs, split)
        used, keeps_classes = budget.used_by(outputs, split), not budget.lost_classes(quality)
        rare = tuple(runner(views).cpu() for views, _ in self._rare_views)
        if not keeps_classes or any(map(job.metric.fades, rare, self.rare_answers, strict=True)):
            used = max(used, constants.LOST_CLASS_USE)
        ms = self._mean_milliseconds(runner) if has_gates(model.module) else self._milliseconds([runner])[0]
        speedup, size = job.baseline.upstream_ms / ms, parameter_count(model.module) / job.parameters
        return Candidate(
            model, runtime, ms, speedup, size, quality, divergence, used, keeps_classes, outputs, split, rare
        )

    def check_answers(self, uncut: Candidate) -> Callable[[Finalist], list[tuple[Tensor, Split]]]:
        """Gives a finalist's outputs for each check, with its split. Only certification may ask.

        The `uncut` one's are the teacher's, which are known.
        """
        job = self.job
        start = lru_cache(constants.MOST_STAGES)(lambda one: self._start(one.model, one.runtime))
        caches = [RowCache(split, lambda one, part: self._run(start(one), part)) for split in job.checks]
        for cache, outputs in zip(caches, job.checks_by_teacher, strict=False):
            cache.add(uncut, outputs)

        def answers(finalist: Finalist) -> list[tuple[Tensor, Split]]:
            cascade = Cascade(job.original.signature, cast(Any, finalist.stages), finalist.thresholds)
            description = finalist.proposal.describe(job.module)
            with self.traced("Certifying", description, ms=finalist.ms, risk=finalist.risk):
                return on_checks(
                    cascade, caches, [*map(self.budget.is_independent, finalist.proposal.models)]
                )[1]

        return answers

    def detector(self, model: Compressed) -> Detector | None:
        """Of inputs that are unlike the data, by this first stage's features; if there is data to fit it."""
        job, task = self.job, self.job.original.task
        if min(len(job.train.pool), len(job.search.pool)) < constants.MIN_INPUTS / 4:
            return None
        program = Program(
            model.module, job.baseline.teacher.program.example, hidden=has_hidden_features(task)
        )
        runner = program.start(job.baseline.teacher.runtime, job.workload)
        seen, held_out = (
            parted(task, job.search.outputs.shape[-1], self._run(runner, split).numpy())[1]
            for split in (job.train.sample(constants.HELD_OUT, job.seed), job.unaltered_search or job.search)
        )
        return Detector.fit(seen, held_out, job.train.pool.lengths)

    def _divergence(self, outputs: Tensor, split: Split) -> float:
        return max(float(self.job.metric.divergence(outputs, split.outputs)), 1e-9)

    # The rest really trains and runs models. A simulated evaluator replaces these methods, and `outputs`.

    def _train(self, parent: Compressed, step: TrainingStep, stop: Stop) -> Compressed:
        return self.compressor.train(parent, step, stop)

    def _program(self, model: Compressed) -> Program:
        return_free_memory()
        return Program(model.module, self.job.baseline.teacher.program.example)

    def _start(self, model: Compressed, runtime: Runtime) -> Runner:
        return self._program(model).start(runtime, self.job.workload)

    def _select(self, model: Compressed, runtimes: Sequence[Runtime]) -> tuple[Runtime, Runner]:
        pool = self.job.search.pool
        probe = probe_of(model.module, pool.batch(range(min(8, len(pool)))))
        selection = select_backend(self._program(model), runtimes, self.job.workload, probe)
        return selection.winner, selection.runners[selection.winner]

    def _run(self, runner: Runner, split: Split) -> Tensor:
        return run_pool(runner, split.pool, self.job.workload.batch_size)

    @cached_property
    def _timing_batches(self) -> list[Batch]:
        return timing_batches(self.job.search.pool, self.job.workload, self._turns)

    def _milliseconds(self, runners: Sequence[Runner]) -> list[float]:
        everyone = dict(enumerate((self.job.baseline.teacher.run, *runners)))
        anchor, *times = time_in_turns(everyone, self._timing_batches, self._turns).values()
        return [self.job.baseline.teacher_ms * float(np.median(ms / anchor)) for ms in times]

    def _mean_milliseconds(self, runner: Runner) -> float:
        """Over many inputs, for a model whose time depends on them."""
        baseline, sweep = self.job.baseline, timing_batches(self.job.search.pool, self.job.workload)
        times = time_in_turns(
            {0: baseline.teacher.run, 1: runner}, self._timing_batches, self._turns, {1: sweep}
        )
        return baseline.teacher_ms * float(times[1].mean() / np.median(times[0]))

    @property
    def rare_answers(self) -> list[Tensor]:
        return [wanted for _, wanted in self._rare_views]

    @cached_property
    def _rare_views(self) -> list[tuple[Batch, Tensor]]:
        """For each rare class, random views of its inputs in the search split, and the original's outputs."""
        job, random, found = self.job, np.random.default_rng(self.job.seed), list[tuple[Batch, Tensor]]()
        if isinstance(job.original.preprocessing, TensorPreprocessing) or job.original.task == "regression":
            return found
        strata, counts = np.unique(job.search.strata, return_counts=True)
        rare = (counts >= MIN_CLASS_INPUTS) & (counts < constants.RARE_INPUTS) & (counts < counts.max() / 4)
        for stratum in strata[rare][np.argsort(counts[rare])][: constants.MOST_RARE_CLASSES]:
            rows = np.resize(np.flatnonzero(job.search.strata == stratum), constants.RARE_VIEWS)
            views = augment(job.search.pool.batch(rows), job.search.pool.preprocessing, random)
            with torch.no_grad():
                features = job.baseline.teacher.run(views).to(job.workload.device)
                found.append((views, body_and_head(job.module)[1](features).cpu()))
        return found
