"""The search: which levers, and how far, by measured time against quality after recovery.

1. Time the uncut model in float and in int8, and a few cut ones for a model of time.
2. Survey the harm of each lever alone.
3. Briefly recover shapes of equal cost that lean on different levers, and keep the mix that did best.
4. In rounds: recover, measure, and move to the shape that the measurement says the goal allows.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lissom.runtime import backends
from lissom.runtime.selection import Probe, race
from lissom.slimming import cost, survey
from lissom.slimming.candidate import Candidate, evaluate
from lissom.slimming.chooser import Calibration, Chooser, at_most
from lissom.slimming.clock import Clock
from lissom.slimming.goal import Goal
from lissom.slimming.menu import Knowledge, Menu, Mix, Option
from lissom.slimming.plan import Shape, describe
from lissom.slimming.tokens import skip_unused
from lissom.slimming.workshop import Draft, Workshop

_RIVAL_MIXES = (Mix(resolution=0.3), Mix(neurons=0.3), Mix(heads=0.3), Mix(tokens=0.3))
# Until it is measured, recovery is expected to leave this share of a cut's divergence.
_LASTING = 0.65
# Near a budget, a hundredth off the time costs about this many hundredths more divergence.
_ELASTICITY = 2.5


@dataclass(frozen=True)
class Stint:
    """One round of recovery. More passes over the same inputs than these stop helping."""

    epochs: float
    fallback: bool = False


_TRIAL = Stint(1)
_STINTS = (Stint(1.5), Stint(2), Stint(1.25, fallback=True), Stint(3), Stint(0), Stint(0))


@dataclass(frozen=True)
class Foothold:
    """The recovered model that the next round starts from."""

    draft: Draft
    known: Calibration
    divergence: float
    learning: bool = True  # whether its last round did clearly better than the cut alone explains


class Search:
    def __init__(self, workshop: Workshop, goal: Goal, clock: Clock, reserve: float) -> None:
        """`reserve` seconds of the clock are left for checking and saving the result."""
        self.workshop, self.goal, self.clock, self.job = workshop, goal, clock, workshop.job
        self.candidates: list[Candidate] = []
        self._chooser, self._reserve, self._mix = Chooser(self.job, goal), reserve, Mix()
        self._runtime, self._int8 = self.job.baseline.runtime, False
        self._candidate_seconds, self._step_seconds_per_ms = self.job.baseline.seconds, 0.0

    @property
    def _left(self) -> float:
        return self.clock.left - self._reserve

    def run(self) -> None:
        """Adds to `candidates` as it goes, so that it can be interrupted at any point."""
        job, uncut = self.job, self._measure_uncut()
        if self.goal.allowed is None and any(self._pressure(candidate) <= 1 for candidate in self.candidates):
            return
        if self._left < 3 * job.baseline.seconds:
            return
        self.clock.announce("Timing the levers")
        time = cost.measure(self.workshop, self._runtime, self._int8, uncut.ms)
        self.clock.announce("Measuring what each lever costs in quality")
        affordable = 1000 * 0.08 * self._left / survey.EVALUATIONS / job.baseline.teacher_ms
        harms = survey.survey(self.workshop, int(np.clip(affordable, 16, 128 * self.workshop.lightness)))
        knowledge = Knowledge(
            job.encoder.spec, harms, time, cost.SizeModel(job.encoder), bool(self.goal.size)
        )
        self._menus = cache(lambda shape, mix: Menu(knowledge, shape, mix))
        self._chooser.refuse_out_of_reach(self._menu(self.workshop.original, Mix()))
        foothold = self._try_mixes(self._first_guess(uncut))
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
        runtimes = [runtime for runtime in backends.available(job.workload) if runtime.backend != "pytorch"]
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

    def _menu(self, parent: Draft, mix: Mix) -> Menu:
        return self._menus(Shape.of(parent.model.spec), mix)

    def _first_guess(self, uncut: Candidate) -> Option:
        """Where to start, by how combined cuts do before any recovery."""
        workshop, split = self.workshop, self.job.search
        menu = self._menu(workshop.original, Mix())
        option = at_most(menu, uncut.ms / 2)
        if self.goal.allowed is None:
            return self._chooser.rival(menu, option)
        for _ in range(2):
            outputs = workshop.outputs(workshop.cut(workshop.original.model, option.shape), split.pool)
            strain = self.goal.strain(outputs, split) * _LASTING**self.job.judge.power
            option, _ = self._chooser.choose(menu, Calibration(option, option.ms, strain), 1)
        return option

    def _recover(self, parent: Draft, option: Option, steps: int) -> Draft:
        def stop(step: int) -> bool:
            self.clock.announce(f"Recovering: {self._describe(option)} (step {step + 1} of {steps})")
            return self._left < self._candidate_seconds

        started = self.clock.elapsed
        draft = self.workshop.advance(parent, option.shape, steps, stop)
        if taken := draft.rounds[-1].taken:
            self._step_seconds_per_ms = (self.clock.elapsed - started) / taken / option.ms
        return draft

    def _steps(self, stint: Stint, option: Option, seconds: float) -> int:
        # Before any step has been timed: the teacher's pass, and three of the student's in PyTorch.
        guess = self.workshop.step_inputs * (self.job.baseline.teacher_ms + 10 * option.ms) / 1000
        step_seconds = self._step_seconds_per_ms * option.ms or guess
        wanted = stint.epochs * max(len(self.job.train.pool), 400) / self.workshop.step_inputs
        return max(0, math.floor(min(wanted, seconds / step_seconds)))

    def _describe(self, option: Option) -> str:
        return describe(option.shape.applied_to(self.job.encoder.spec), self.job.encoder.spec)

    def _try_mixes(self, first: Option) -> Foothold:
        """Recovery changes which levers are best, so a few mixes are each given a little of it."""
        original = self.workshop.original
        trials = {Mix(): first}
        for mix in _RIVAL_MIXES if self._left > 12 * self._candidate_seconds else ():
            rival = self._chooser.rival(self._menu(original, mix), first)
            if all(_differ(rival.shape, other.shape) for other in trials.values()):
                trials[mix] = rival
        steps = self._steps(_TRIAL, first, 0.05 * self._left)
        best: tuple[float, Draft, Mix] | None = None
        lasting: dict[Mix, float] = {}
        for mix, option in trials.items():
            if best and self._left < 4 * self._candidate_seconds:
                break
            draft = self._recover(original, option, steps)
            divergence = self.workshop.divergence(draft.model)
            lasting[mix] = divergence / (float(Mix().divergence(option.harms)) + 1e-12) + 1e-12
            score = divergence * option.ms ** (0 if self.goal.allowed is None else _ELASTICITY)
            if best is None or score < best[0]:
                best = score, draft, mix
        assert best
        _, draft, mix = best
        # The lever that the winner leant on is discounted only as far as the trials bore out.
        self._mix = Mix(*np.maximum(mix, min(lasting[mix] / lasting[Mix()], 1)).tolist())
        return self._finish(draft, trials[mix])

    def _advance(self, foothold: Foothold, stint: Stint, remaining: tuple[Stint, ...]) -> Foothold:
        limit = self.goal.fallback_pressure if stint.fallback else 0.98
        parent, known = foothold.draft, foothold.known
        menu = self._menu(parent, self._mix)
        option, price = self._chooser.choose(menu, known, limit, True if stint.epochs else menu.same_weights)
        if stint.epochs:
            # Pixels and units that were cut cannot be had back, except by starting again.
            fresh, fresh_price = self._chooser.choose(
                self._menu(self.workshop.original, self._mix), known, limit
            )
            if fresh_price < 0.9 * price or price == math.inf:
                option, price, parent = fresh, fresh_price, self.workshop.original
        optional = stint.fallback or not stint.epochs or not foothold.learning
        if optional and (
            option.shape == known.option.shape or self._served(price, limit if stint.fallback else 1)
        ):
            return foothold
        spare = self._left - self._candidate_seconds * sum(bool(later.epochs) for later in remaining)
        seconds = spare * stint.epochs / (sum(later.epochs for later in remaining) or 1)
        if not foothold.learning and stint.epochs:
            stint = replace(stint, epochs=_TRIAL.epochs)
        advanced = self._finish(self._recover(parent, option, self._steps(stint, option, seconds)), option)
        if stint.fallback or self._backs_off(known, advanced.known):
            return foothold
        now, before = self._mix.divergence(np.stack([option.harms, known.option.harms]))
        expected = foothold.divergence * float(now / (before + 1e-12))
        return replace(advanced, learning=advanced.divergence < 0.87 * expected)

    def _backs_off(self, before: Calibration, now: Calibration) -> bool:
        """If a turn to another lever broke the budget, that lever's harm is weighed up to what it proved."""
        harms = np.stack([before.option.harms, now.option.harms])
        old, new = (harms * self._mix).argmax(1)
        if old == new or not before.strain <= 1 < now.strain:
            return False
        for factor in np.geomspace(1, 100, 40):
            mix = Mix(*(weight * factor ** (lever == new) for lever, weight in enumerate(self._mix)))
            anchor, divergence = mix.divergence(harms)
            if before.strain * (divergence / (anchor + 1e-12)) ** self.job.judge.power >= now.strain:
                break
        self._mix = mix
        return True

    def _served(self, price: float, limit: float) -> bool:
        """Whether a candidate within this pressure is already about as good as one of this cost."""
        serving = [candidate for candidate in self.candidates if self._pressure(candidate) <= limit]
        return any(self.goal.allowed is None or 0.96 / candidate.speedup < price for candidate in serving)

    def _finish(self, draft: Draft, option: Option) -> Foothold:
        self.clock.announce(f"Measuring: {self._describe(option)}")
        started = self.clock.elapsed
        model = self.workshop.quantise(draft.model) if self._int8 else draft.model
        plan = self.job.plan(draft.rounds, self._int8)
        candidate = evaluate(self.workshop, self.goal, model, plan, self.workshop.start(model, self._runtime))
        self.candidates.append(candidate)
        self._candidate_seconds = self.clock.elapsed - started
        return Foothold(draft, Calibration(option, candidate.ms, candidate.strain), candidate.divergence)


def _differ(one: Shape, other: Shape) -> bool:
    """By enough that a short trial could tell them apart."""

    def totals(shape: Shape) -> np.ndarray:
        layers = shape.layers
        depth = sum(index for index, layer in enumerate(layers) if layer.pooled)
        fewest = min((layer.tokens for layer in layers if layer.tokens), default=math.prod(shape.grid))
        return np.array(
            [depth, fewest, sum(layer.heads for layer in layers), sum(layer.neurons for layer in layers)]
        )

    return one.grid != other.grid or not np.allclose(totals(one), totals(other), rtol=[0, 0.3, 0.1, 0.1])
