"""The search: which levers, and how far, by measured time against quality after recovery.

1. Time the uncut model in float and in int8, and a few cut ones for a model of time.
2. Sensitivity the harm of each lever alone.
3. Briefly recover shapes of equal cost that lean on different levers, and keep the mix that did best.
4. In rounds: recover, measure, and move to the shape that the measurement says the goal allows.
5. Try gates on that model, and a far cheaper one that can escalate to it.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lissom.compress.compressor import Draft
from lissom.compress.token_reduction import skip_unused
from lissom.data import splits
from lissom.runtime import backends
from lissom.runtime.selection import Probe, select_backend
from lissom.search import cascades
from lissom.search.candidate import Candidate
from lissom.search.levers import Levers
from lissom.search.plan import Shape
from lissom.search.shapes import cost, sensitivity
from lissom.search.shapes.chooser import Calibration, Chooser, at_most
from lissom.search.shapes.space import Config, Knowledge, LeverWeights, SearchSpace
from lissom.search.state import Bench, Stint
from lissom.search.strategies.gate import search_gates

_RIVAL_MIXES = (
    LeverWeights(resolution=0.3),
    LeverWeights(neurons=0.3),
    LeverWeights(heads=0.3),
    LeverWeights(tokens=0.3),
)
# Until it is measured, recovery is expected to leave this share of a cut's divergence.
_LASTING = 0.65
# Near a budget, a hundredth off the time costs about this many hundredths more divergence.
_ELASTICITY = 2.5


_TRIAL = Stint(1)
_STINTS = (Stint(1.5), Stint(2), Stint(1.25, fallback=True), Stint(3), Stint(0), Stint(0))
_FEW_STINTS = (Stint(3), Stint(0.75, fallback=True), Stint(0), Stint(0))
# To train one scout, and to choose among several, in units of the time to export and race the original.
_ONE_SCOUT_TIME, _SCOUTING_TIME = 11, 30
# A scout's time, as a share of the best model's that needs no help. With little training it must be milder.
_SCOUT_SHARES, _MILD_SCOUT_SHARE = (0.32, 0.45), 0.5


@dataclass(frozen=True)
class Foothold:
    """The recovered model that the next round starts from."""

    draft: Draft
    known: Calibration
    divergence: float
    learning: bool = True  # whether its last round did clearly better than the cut alone explains


class Search:
    def __init__(self, bench: Bench, levers: Levers) -> None:
        self.bench, self.levers, self.job = bench, levers, bench.job
        self.compressor, self.goal, self.clock = bench.compressor, bench.goal, bench.clock
        self._chooser, self._mix = Chooser(self.job, self.goal), LeverWeights()

    def run(self) -> None:
        """Adds to the bench's candidates as it goes, so that it can be interrupted at any point."""
        bench, levers, uncut = self.bench, self.levers, self._measure_uncut()
        met = self.goal.allowed is None and any(bench.pressure(one) <= 1 for one in bench.candidates)
        if (met and not self.goal.compute) or bench.left < 3 * self.job.baseline.seconds:
            return
        # Where a scout would get only a few steps of training, one model makes better use of the time.
        spare = math.inf if levers.named else bench.left / self.job.baseline.seconds
        scouting = "escalation" in levers and levers.cut and spare > _ONE_SCOUT_TIME
        gating = "gates" in levers
        parent = self.compressor.original
        if levers.cut:
            held = bench.left * (1 - 1 / (1 + 0.7 * scouting + 1.2 * gating))
            bench.reserve += held
            parent = self._cut(uncut)
            bench.reserve -= held
        if gating:
            search_gates(bench, parent, bench.left * (0.55 if scouting else 1))
        if scouting:
            cascades.train_scout(
                bench, self._scouts if spare > _SCOUTING_TIME else self._mild_scout, levers.named
            )
        if "escalation" in levers and bench.left > 0:
            cascades.pair_up(bench, levers.named)

    def _cut(self, uncut: Candidate) -> Draft:
        job, bench = self.job, self.bench
        self.clock.announce("Timing the levers")
        time = cost.measure(self.compressor, bench.runtime, bench.int8, uncut.ms)
        self.clock.announce("Measuring what each lever costs in quality")
        affordable = 1000 * 0.08 * bench.left / sensitivity.EVALUATIONS / job.baseline.teacher_ms
        harms = sensitivity.survey(
            self.compressor, int(np.clip(affordable, 16, 128 * self.compressor.lightness))
        )
        knowledge = Knowledge(
            job.encoder.spec, harms, time, cost.SizeModel(job.encoder), bool(self.goal.size), self.levers
        )
        self._menus = cache(lambda shape, mix: SearchSpace(knowledge, shape, mix))
        if "gates" not in self.levers:
            self._chooser.refuse_out_of_reach(self._menu(self.compressor.original, LeverWeights()))
        foothold = self._try_mixes(self._first_guess(uncut))
        stints = _STINTS if bench.left > 12 * bench.candidate_seconds else _FEW_STINTS
        for place, stint in enumerate(stints):
            if bench.left < bench.candidate_seconds:
                break
            foothold = self._advance(foothold, stint, stints[place:])
        return foothold.draft

    def _scouts(self, to_beat: float) -> list[Config]:
        """So deep a cut leaves few tokens to merge, and recovery mends pixels and neurons best."""
        mixes = LeverWeights(resolution=0.3), LeverWeights(resolution=0.3, neurons=0.1)
        menus = [self._menu(self.compressor.original, mix) for mix in mixes]
        return [at_most(space, share * to_beat) for share in _SCOUT_SHARES for space in menus]

    def _mild_scout(self, to_beat: float) -> list[Config]:
        return [at_most(self._menu(self.compressor.original, LeverWeights()), _MILD_SCOUT_SHARE * to_beat)]

    def _measure_uncut(self) -> Candidate:
        """The original with nothing cut, in float and, if that is faster here, in int8."""
        self.clock.announce("Trying lower precision")
        compressor, job, bench = self.compressor, self.job, self.bench
        model = skip_unused(job.encoder)
        uncut = bench.add(model, job.plan(), bench.start(model), job.search.outputs)
        runtimes = [runtime for runtime in backends.available(job.workload) if runtime.backend != "pytorch"]
        # A size is a count of parameters, which int8 does not change; it would only cost quality.
        wanted = "int8" in self.levers and not (self.goal.size and not self.goal.speedup)
        if not runtimes or not wanted or bench.left < 2 * job.baseline.seconds:
            return uncut
        quantised = compressor.quantise(model)
        probe = Probe.of(quantised, job.search.pool.batch(range(min(8, len(job.search.pool)))))
        result = select_backend(compressor.program(quantised), runtimes, job.workload, probe)
        if not result.runners:
            return uncut
        int8 = bench.add(quantised, job.plan(int8=True), result.runners[result.winner])
        if int8.ms > 0.9 * uncut.ms or int8.budget_used > 1:
            return uncut
        bench.runtime, bench.int8 = result.winner, True
        return int8

    def _menu(self, parent: Draft, mix: LeverWeights) -> SearchSpace:
        return self._menus(Shape.of(parent.model.spec), mix)

    def _first_guess(self, uncut: Candidate) -> Config:
        """Where to start, by how combined cuts do before any recovery."""
        compressor, whole = self.compressor, self.job.search
        split = whole.subset(splits.draw(whole.strata, max(100, int(len(whole.pool) * compressor.thrift)), 0))
        space = self._menu(compressor.original, LeverWeights())
        option = at_most(space, uncut.ms / 2)
        if self.goal.allowed is None:
            return self._chooser.rival(space, option)
        for _ in range(2):
            outputs = compressor.outputs(compressor.cut(compressor.original.model, option.shape), split.pool)
            budget_used = self.goal.budget_used(outputs, split) * _LASTING**self.job.metric.power
            option, _ = self._chooser.choose(space, Calibration(option, option.ms, budget_used), 1)
        return option

    def _try_mixes(self, first: Config) -> Foothold:
        """Recovery changes which levers are best, so a few mixes are each given a little of it."""
        original = self.compressor.original
        trials = {LeverWeights(): first}
        for mix in _RIVAL_MIXES if self.bench.left > 12 * self.bench.candidate_seconds else ():
            rival = self._chooser.rival(self._menu(original, mix), first)
            if all(_differ(rival.shape, other.shape) for other in trials.values()):
                trials[mix] = rival
        steps = self.bench.steps(_TRIAL, first.ms, 0.05 * self.bench.left)
        if len(trials) == 1:
            return self._finish(self.bench.recover(original, first.shape, first.ms, steps), first)
        best: tuple[float, Draft, LeverWeights] | None = None
        lasting: dict[LeverWeights, float] = {}
        for mix, option in trials.items():
            if best and self.bench.left < 4 * self.bench.candidate_seconds:
                break
            draft = self.bench.recover(original, option.shape, option.ms, steps)
            divergence = self.compressor.divergence(draft.model)
            lasting[mix] = divergence / (float(LeverWeights().divergence(option.harms)) + 1e-12) + 1e-12
            score = divergence * option.ms ** (0 if self.goal.allowed is None else _ELASTICITY)
            if best is None or score < best[0]:
                best = score, draft, mix
        assert best
        _, draft, mix = best
        # The lever that the winner leant on is discounted only as far as the trials bore out.
        self._mix = LeverWeights(*np.maximum(mix, min(lasting[mix] / lasting[LeverWeights()], 1)).tolist())
        return self._finish(draft, trials[mix])

    def _advance(self, foothold: Foothold, stint: Stint, remaining: tuple[Stint, ...]) -> Foothold:
        limit = self.goal.fallback_pressure if stint.fallback else self._aim()
        parent, known = foothold.draft, foothold.known
        space = self._menu(parent, self._mix)
        option, price = self._chooser.choose(
            space, known, limit, True if stint.epochs else space.same_weights
        )
        if stint.epochs:
            # Pixels and units that were cut cannot be had back, except by starting again.
            fresh, fresh_price = self._chooser.choose(
                self._menu(self.compressor.original, self._mix), known, limit
            )
            if fresh_price < 0.9 * price or price == math.inf:
                option, price, parent = fresh, fresh_price, self.compressor.original
        optional = stint.fallback or not stint.epochs or not foothold.learning
        if optional and (
            option.shape == known.option.shape or self._served(price, limit if stint.fallback else 1)
        ):
            return foothold
        spare = self.bench.left - self.bench.candidate_seconds * sum(
            bool(later.epochs) for later in remaining
        )
        seconds = spare * stint.epochs / (sum(later.epochs for later in remaining) or 1)
        if not foothold.learning and stint.epochs:
            stint = replace(stint, epochs=_TRIAL.epochs)
        steps = self.bench.steps(stint, option.ms, seconds)
        advanced = self._finish(self.bench.recover(parent, option.shape, option.ms, steps), option)
        if stint.fallback or self._backs_off(known, advanced.known):
            return foothold
        now, before = self._mix.divergence(np.stack([option.harms, known.option.harms]))
        expected = foothold.divergence * float(now / (before + 1e-12))
        return replace(advanced, learning=advanced.divergence < 0.87 * expected)

    def _aim(self) -> float:
        """Half of the tries at the budget's edge end just outside it, which a last try cannot afford."""
        bench = self.bench
        settled = self.goal.allowed is None or any(
            one.plan.rounds and one.budget_used <= 1 for one in bench.candidates
        )
        return 0.98 if settled or bench.left > 12 * bench.candidate_seconds else 0.9

    def _backs_off(self, before: Calibration, now: Calibration) -> bool:
        """If a turn to another lever broke the budget, that lever's harm is weighed up to what it proved."""
        harms = np.stack([before.option.harms, now.option.harms])
        old, new = (harms * self._mix).argmax(1)
        if old == new or not before.budget_used <= 1 < now.budget_used:
            return False
        for factor in np.geomspace(1, 100, 40):
            mix = LeverWeights(*(weight * factor ** (lever == new) for lever, weight in enumerate(self._mix)))
            anchor, divergence = mix.divergence(harms)
            if (
                before.budget_used * (divergence / (anchor + 1e-12)) ** self.job.metric.power
                >= now.budget_used
            ):
                break
        self._mix = mix
        return True

    def _served(self, price: float, limit: float) -> bool:
        """Whether a candidate within this pressure is already about as good as one of this cost."""
        serving = [
            candidate for candidate in self.bench.candidates if self.bench.pressure(candidate) <= limit
        ]
        return any(self.goal.allowed is None or 0.96 / candidate.speedup < price for candidate in serving)

    def _finish(self, draft: Draft, option: Config) -> Foothold:
        candidate = self.bench.finish(draft)
        return Foothold(draft, Calibration(option, candidate.ms, candidate.budget_used), candidate.divergence)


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
