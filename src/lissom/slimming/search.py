"""The search: which levers, and how far, by measured time against quality after recovery.

1. Time the uncut model in float and in int8, and a few cut ones for a model of time.
2. Survey the harm of each lever alone.
3. Briefly recover shapes of equal cost that lean on different levers, and keep the mix that did best.
4. In rounds: recover, measure, and move to the shape that the measurement says the goal allows.
"""

import math
from dataclasses import dataclass

import numpy as np

from lissom.errors import BudgetError
from lissom.nn import Encoder
from lissom.runtime import backends
from lissom.runtime.selection import Probe, race
from lissom.slimming import cost, survey
from lissom.slimming.candidate import Candidate, evaluate
from lissom.slimming.clock import Clock
from lissom.slimming.goal import Goal
from lissom.slimming.menu import Dish, Menu, combined
from lissom.slimming.plan import Shape, describe
from lissom.slimming.tokens import skip_unused
from lissom.slimming.workshop import Draft, Workshop

# How much of each lever's harm is taken to outlast recovery, in the mixes that are tried.
_MIXES = np.array([[1, 1, 1], [0.3, 1, 1], [1, 0.3, 1], [1, 1, 0.3]])
_LASTING = 0.45
# Near a budget, a hundredth off the time costs about this many hundredths more divergence.
_ELASTICITY = 2.5


@dataclass(frozen=True)
class Stint:
    """One round of recovery. More passes over the same inputs than these stop helping."""

    epochs: float
    fallback: bool = False


_TRIAL = Stint(1.25)
_STINTS = (Stint(3), Stint(4), Stint(2, fallback=True), Stint(4), Stint(0), Stint(0))


@dataclass(frozen=True)
class Foothold:
    """A recovered model, with how the menu's guesses about it compare with what was measured."""

    draft: Draft
    dish: Dish
    candidate: Candidate


class Search:
    def __init__(self, workshop: Workshop, goal: Goal, clock: Clock, reserve: float) -> None:
        """`reserve` seconds of the clock are left for checking and saving the result."""
        self.workshop, self.goal, self.clock, self.job = workshop, goal, clock, workshop.job
        self.candidates: list[Candidate] = []
        self._reserve, self._runtime, self._int8 = reserve, workshop.job.baseline.runtime, False
        self._mix, self._size = _MIXES[0], cost.SizeModel(self.job.encoder)
        self._candidate_seconds = self.job.baseline.seconds
        self._step_seconds_per_ms = 0.0

    @property
    def _left(self) -> float:
        return self.clock.left - self._reserve

    def run(self) -> None:
        """Adds to `candidates` as it goes, so that it can be interrupted at any point."""
        uncut = self._measure_uncut()
        if self.goal.allowed is None and any(self._pressure(candidate) <= 1 for candidate in self.candidates):
            return
        if self._left < 3 * self.job.baseline.seconds:
            return
        self.clock.announce("Timing the levers")
        self._time = cost.measure(self.workshop, self._runtime, self._int8, uncut.ms)
        self.clock.announce("Measuring what each lever costs in quality")
        inputs = int(
            np.clip(
                1000 * 0.08 * self._left / survey.EVALUATIONS / self.job.baseline.teacher_ms,
                16,
                192 * self.workshop.lightness,
            )
        )
        self._survey = survey.survey(self.workshop, self.goal, inputs)
        self._full_menu = self._menu(self.workshop.original)
        self._refuse_out_of_reach()
        foothold = self._try_mixes()
        for place, stint in enumerate(_STINTS):
            if self._left < self._candidate_seconds:
                break
            foothold = self._advance(foothold, stint, _STINTS[place:])

    def _measure_uncut(self) -> Candidate:
        """The original with nothing cut, in float and, if that is faster here, in int8."""
        self.clock.announce("Trying lower precision")
        workshop, job = self.workshop, self.job
        model = skip_unused(job.encoder)
        uncut = evaluate(workshop, self.goal, model, job.plan(), workshop.start(model, self._runtime))
        self.candidates.append(uncut)
        runtimes = [
            runtime for runtime in backends.available(job.workload.device) if runtime.backend != "pytorch"
        ]
        # A size is a count of parameters, which int8 does not change; it would only cost quality.
        if (
            not runtimes
            or self._left < 2 * job.baseline.seconds
            or (self.goal.size and not self.goal.speedup)
        ):
            return uncut
        quantised = workshop.quantise(model)
        probe = Probe.of(quantised, job.search.pool.batch(range(min(8, len(job.search.pool)))))
        result = race(workshop.program(quantised), runtimes, job.workload, probe)
        if not result.runners:
            return uncut
        int8 = evaluate(workshop, self.goal, quantised, job.plan(int8=True), result.runners[result.winner])
        self.candidates.append(int8)
        if int8.ms > 0.9 * uncut.ms or int8.strain > 1:
            return uncut
        self._runtime, self._int8 = result.winner, True
        return int8

    def _pressure(self, candidate: Candidate) -> float:
        return float(self.goal.pressure(candidate.speedup, candidate.size, candidate.strain))

    def _menu(self, parent: Draft) -> Menu:
        by_size = bool(self.goal.size)
        return Menu(
            self.job.encoder.spec, Shape.of(parent.model.spec), self._survey, self._time, self._size, by_size
        )

    def _refuse_out_of_reach(self) -> None:
        menu, goal = self._full_menu, self.goal
        fastest = self.job.baseline.upstream_ms / menu.ms.min()
        smallest = menu.parameters.min() / self.job.encoder.parameter_count
        if goal.speedup and goal.speedup > fastest:
            raise BudgetError(
                f"--speedup {goal.speedup:g} is out of reach: cutting all it can would give about {fastest:.0f}x; ask for less"
            )
        if goal.size and goal.size < smallest:
            raise BudgetError(
                f"--size {goal.size:g} is out of reach: cutting all it can leaves {smallest:.3f}; ask for more"
            )

    def _choose(
        self,
        menu: Menu,
        mix: np.ndarray,
        limit: float,
        known: Foothold | None,
        among: np.ndarray | bool = True,
    ) -> tuple[Dish, float]:
        """The best dish whose expected pressure is within `limit`, and its cost; failing that, the nearest."""
        ms, divergence = menu.ms, combined(menu.harms, mix)
        strain = self._survey.strain_rate * (_LASTING * divergence) ** self.job.judge.power
        if known:
            floor = 0.05 * float(combined(known.dish.harms, mix)) + 1e-12
            relative = (divergence + floor) / (combined(known.dish.harms, mix) + floor)
            ms, strain = (
                ms * known.candidate.ms / known.dish.ms,
                known.candidate.strain * relative**self.job.judge.power,
            )
        speedup = self.job.baseline.upstream_ms / ms
        size = menu.parameters / self.job.encoder.parameter_count
        pressure = np.where(among, self.goal.pressure(speedup, size, strain), np.inf)
        costs = np.where(pressure <= limit, self.goal.cost(speedup, divergence), np.inf)
        index = int(costs.argmin() if np.isfinite(costs).any() else pressure.argmin())
        return menu.dish(index), float(costs[index])

    def _recover(self, parent: Draft, dish: Dish, steps: int) -> Draft:
        def stop(step: int) -> bool:
            self.clock.announce(f"Recovering: {self._describe(dish)} (step {step + 1} of {steps})")
            return self._left < self._candidate_seconds

        started = self.clock.elapsed
        draft = self.workshop.advance(parent, dish.shape, steps, stop)
        if taken := draft.rounds[-1].taken:
            self._step_seconds_per_ms = (self.clock.elapsed - started) / taken / dish.ms
        return draft

    def _steps(self, stint: Stint, dish: Dish, seconds: float) -> int:
        # Before any step has been timed: the teacher's pass, and three of the student's in PyTorch.
        guess = self.workshop.step_inputs * (self.job.baseline.teacher_ms + 10 * dish.ms) / 1000
        step_seconds = self._step_seconds_per_ms * dish.ms or guess
        wanted = stint.epochs * max(len(self.job.train.pool), 400) / self.workshop.step_inputs
        return max(0, math.floor(min(wanted, seconds / step_seconds)))

    def _describe(self, dish: Dish) -> str:
        return describe(dish.shape.applied_to(self.job.encoder.spec), self.job.encoder.spec)

    def _try_mixes(self) -> Foothold:
        menu, original = self._full_menu, self.workshop.original
        first, _ = self._choose(menu, _MIXES[0], 1, None)
        dishes = {first.shape: (first, _MIXES[0])}
        for mix in _MIXES[1:] if self._left > 12 * self._candidate_seconds else ():
            if self.goal.allowed is None:
                dish, _ = self._choose(menu, mix, 1, None)
            else:
                dish = menu.dish(
                    int(np.where(menu.ms <= first.ms, combined(menu.harms, mix), np.inf).argmin())
                )
            dishes.setdefault(dish.shape, (dish, mix))
        steps = self._steps(_TRIAL, first, 0.06 * self._left)
        best: tuple[float, Draft, Dish] | None = None
        for dish, mix in dishes.values():
            if best and self._left < 4 * self._candidate_seconds:
                break
            draft = self._recover(original, dish, steps)
            score = self.workshop.divergence(draft.model) * (
                dish.ms**_ELASTICITY if self.goal.allowed is not None else 1
            )
            if best is None or score < best[0]:
                best, self._mix = (score, draft, dish), mix
        assert best
        return self._finish(*best[1:])

    def _advance(self, foothold: Foothold, stint: Stint, remaining: tuple[Stint, ...]) -> Foothold:
        limit = self.goal.fallback_pressure if stint.fallback else 0.98
        menu, parent = self._menu(foothold.draft), foothold.draft
        among = True if stint.epochs else menu.same_weights
        dish, price = self._choose(menu, self._mix, limit, foothold, among)
        if stint.epochs:
            # Pixels and units that were cut cannot be had back, except by starting again.
            fresh, fresh_price = self._choose(self._full_menu, self._mix, limit, foothold)
            if fresh_price < 0.92 * price or price == math.inf:
                dish, price, parent = fresh, fresh_price, self.workshop.original
        if (stint.fallback or not stint.epochs) and not self._worth_making(dish, price, limit, foothold):
            return foothold
        spare = self._left - self._candidate_seconds * sum(bool(later.epochs) for later in remaining)
        seconds = spare * stint.epochs / (sum(later.epochs for later in remaining) or 1)
        advanced = self._finish(self._recover(parent, dish, self._steps(stint, dish, seconds)), dish)
        return foothold if stint.fallback else advanced

    def _worth_making(self, dish: Dish, price: float, limit: float, foothold: Foothold) -> bool:
        """Whether no candidate already serves as well as this one is expected to."""
        if dish.shape == foothold.dish.shape:
            return False
        serving = [c for c in self.candidates if self._pressure(c) <= max(limit, 1 if limit > 0.9 else 0)]
        if self.goal.allowed is None:
            return not serving
        return all(price < 0.96 / candidate.speedup for candidate in serving)

    def _finish(self, draft: Draft, dish: Dish) -> Foothold:
        self.clock.announce(f"Measuring: {self._describe(dish)}")
        started = self.clock.elapsed
        model: Encoder = self.workshop.quantise(draft.model) if self._int8 else draft.model
        plan = self.job.plan(draft.rounds, self._int8)
        candidate = evaluate(self.workshop, self.goal, model, plan, self.workshop.start(model, self._runtime))
        self.candidates.append(candidate)
        self._candidate_seconds = self.clock.elapsed - started
        return Foothold(draft, dish, candidate)
