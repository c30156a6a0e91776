"""What the parts of the search share: the clock, the runtime, and the candidates so far."""

import math
from dataclasses import dataclass

from torch import Tensor

from lissom.compress.compressor import Compressor, Draft
from lissom.nn import Encoder
from lissom.runtime.backends import Runner
from lissom.search.budget import Goal
from lissom.search.candidate import Candidate, evaluate
from lissom.search.clock import Clock
from lissom.search.plan import Plan, Shape, describe


@dataclass(frozen=True)
class Stint:
    """One round of recovery. More passes over the same inputs than these stop helping."""

    epochs: float
    fallback: bool = False


class Bench:
    def __init__(self, compressor: Compressor, goal: Goal, clock: Clock, reserve: float) -> None:
        """`reserve` seconds of the clock are left for what comes after."""
        self.compressor, self.goal, self.clock, self.job = compressor, goal, clock, compressor.job
        self.candidates: list[Candidate] = []
        self.reserve, self.runtime, self.int8 = reserve, self.job.baseline.runtime, False
        self.candidate_seconds, self._step_seconds_per_ms = self.job.baseline.seconds, 0.0

    @property
    def left(self) -> float:
        return self.clock.left - self.reserve

    def pressure(self, candidate: Candidate) -> float:
        return float(self.goal.pressure(candidate.speedup, candidate.size, candidate.budget_used))

    def steps(self, stint: Stint, ms: float, seconds: float) -> int:
        """For a model that takes `ms` an input."""
        # Before any step has been timed: the teacher's pass, and three of the student's in PyTorch.
        guess = self.compressor.step_inputs * (self.job.baseline.teacher_ms + 10 * ms) / 1000
        step_seconds = self._step_seconds_per_ms * ms or guess
        wanted = stint.epochs * max(len(self.job.train.pool), 400) / self.compressor.step_inputs
        return max(0, math.floor(min(wanted, seconds / step_seconds)))

    def recover(
        self, parent: Draft, shape: Shape, ms: float, steps: int, compute: float | None = None
    ) -> Draft:
        original = self.job.encoder.spec
        activity = (
            "Training the gates"
            if compute
            else f"Recovering: {describe(shape.applied_to(original), original)}"
        )

        starts: list[float] = []

        def stop(step: int) -> bool:
            starts.append(self.clock.elapsed)
            self.clock.announce(f"{activity} (step {step + 1} of {steps})")
            return self.left < self.candidate_seconds

        draft = self.compressor.advance(parent, shape, steps, stop, compute)
        if len(starts) > 2:
            # The first step also prepares kernels.
            self._step_seconds_per_ms = (starts[-1] - starts[1]) / (len(starts) - 2) / ms
        return draft

    def start(self, model: Encoder) -> Runner:
        return self.compressor.start(model, self.runtime)

    def add(self, model: Encoder, plan: Plan, runner: Runner, outputs: Tensor | None = None) -> Candidate:
        self.candidates.append(evaluate(self.compressor, self.goal, model, plan, runner, outputs=outputs))
        return self.candidates[-1]

    def finish(self, draft: Draft, compute: float | None = None) -> Candidate:
        """Any gates are held to `compute`."""
        self.clock.announce(f"Measuring: {describe(draft.model.spec, self.job.encoder.spec)}")
        started, plan = self.clock.elapsed, self.job.plan(draft.rounds, self.int8, compute)
        model = self.compressor.finish(draft, plan)
        candidate = self.add(model, plan, self.start(model))
        self.candidate_seconds = self.clock.elapsed - started
        return candidate
