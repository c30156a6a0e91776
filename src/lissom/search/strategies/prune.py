"""Searches an encoder's shapes, by measured time against quality after distillation.

1. Time a few shapes for a latency model, and measure the divergence of each lever alone.
2. Briefly distil shapes of equal time that lean on different levers, and weigh the levers by how those did.
3. In rounds: distil, measure, and move to the shape that the measurement says the budget allows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lissom.compress.compressor import Compressed
from lissom.compress.distillation import Distill
from lissom.compress.resolution import with_grid
from lissom.compress.shape import Prune, Shape
from lissom.compress.token_reduction import methods, without_unused
from lissom.models.model import Model
from lissom.runtime.graph import has_gates, in_float
from lissom.search import constants
from lissom.search.cascades import Composer
from lissom.search.constants import RoundConfig
from lissom.search.shapes import latency, sensitivity
from lissom.search.shapes.chooser import Chooser, Observation, at_most, reweighted
from lissom.search.shapes.space import Config, LeverModel, LeverWeights, SearchSpace, differ
from lissom.search.state import SearchState, Strategy


@dataclass(frozen=True)
class Incumbent:
    """The distilled model that the next round starts from."""

    model: Compressed
    observed: Observation
    divergence: float
    learning: bool = True  # whether its last round did clearly better than the cut alone explains


class Pruning(Strategy):
    levers = ("resolution", "tokens", "heads", "neurons")
    shrinks = True

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._chooser, self._weights = Chooser(self.job, self.budget), LeverWeights()
        self._spaces: dict[tuple[Shape, LeverWeights], SearchSpace] = {}

    @classmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        if not model.anatomy:
            return dict.fromkeys(cls.levers, "a family whose anatomy lissom knows")
        spec = model.anatomy.spec
        needs = {
            "resolution": spec.is_text and "a model of photos",
            "tokens": not methods(spec) and "attention over all tokens",
        }
        return {lever: need for lever, need in needs.items() if need}

    def propose(self) -> None:
        state, evaluator, original = self.state, self.evaluator, self.state.original.encoder
        self._in_the_middle = self.budget.backed and not self.trains_first_stage
        time = latency.measure(evaluator, bool(state.finishing), state.finished_uncut.ms)
        self._levers = LeverModel(
            original.spec,
            sensitivity.measure(evaluator),
            time,
            latency.SizeModel(original),
            bool(self.budget.size),
            state.levers,
        )
        if "gates" not in state.levers:
            self._chooser.refuse_out_of_reach(self._space(state.original, LeverWeights()))
        incumbent = self._try_rivals(self._first_guess())
        rounds = constants.ROUNDS if self._has_ample_time else constants.FEW_ROUNDS
        # Behind a cascade there is always the original.
        rounds = tuple(one for one in rounds if not (one.safer and self.budget.backed))
        for place in range(len(rounds)):
            if evaluator.candidates_left < 1:
                break
            incumbent = self._advance(incumbent, rounds[place:])
        state.best = incumbent.model

    @property
    def trains_first_stage(self) -> bool:
        """Not if a student is about as fast as one would be."""
        usual = 2 * constants.FIRST_STAGE_SHARES[0] * self.state.ms_to_beat
        return self.state.named or Composer(self.state).best_ms() >= usual

    def propose_first_stage(self, thorough: bool) -> None:
        """Briefly distils a few very cheap shapes. The best trains on, if it may pay or was asked for."""
        evaluator, original, to_beat = self.evaluator, self.state.original, self.state.ms_to_beat
        composer, split = Composer(self.state), self.job.search
        # So deep a cut leaves few tokens to merge, and distillation mends pixels and neurons best.
        deep = LeverWeights(resolution=0.3), LeverWeights(resolution=0.3, neurons=0.1)
        wanted = [(share, weights) for share in constants.FIRST_STAGE_SHARES for weights in deep]
        wanted = wanted if thorough else [(constants.MILD_FIRST_STAGE_SHARE, LeverWeights())]
        configs = (at_most(self._space(original, weights), share * to_beat) for share, weights in wanted)
        trials, results = list({config.shape: config for config in configs}.values()), []
        seconds = 0.3 * evaluator.seconds_left / len(trials)
        steps = evaluator.affordable_steps(constants.FIRST_STAGE_TRIAL_EPOCHS, trials[0].ms, seconds)
        for config in trials:
            if evaluator.candidates_left < 2 + (config is not trials[0]):
                break
            model = self._distilled(original, config, steps)
            results.append(
                (composer.best_ms((evaluator.outputs(model, split), split, config.ms)), model, config)
            )
        if not results:
            return
        ms, model, config = min(results, key=lambda result: result[0])
        if self.state.named or ms < 1.2 * composer.best_ms():
            seconds = evaluator.seconds_left - 2.5 * evaluator.candidate_seconds
            steps = evaluator.affordable_steps(constants.FIRST_STAGE_EPOCHS, config.ms, seconds)
            self.state.add(self._distilled(model, config, steps), ms=config.ms)

    def ablation(self, final: Compressed) -> Iterator[tuple[str, Compressed]]:
        original, spec = self.state.original.encoder.spec, final.encoder.spec
        shape = Shape.of(spec)
        plain = [
            replace(now, tokens=None, merge=False, pooled=before.pooled)
            for now, before in zip(spec.layers, original.layers, strict=True)
        ]
        shapes = {
            "Unneeded work": Shape.of(self.state.uncut.encoder.spec),
            "Resolution": replace(shape, layers=without_unused(with_grid(original, shape.grid, shape.patch))),
            "Heads and neurons": replace(shape, layers=without_unused(replace(spec, layers=tuple(plain)))),
            "Tokens": shape,
        }
        last = Shape.of(original)
        for title, own in shapes.items():
            if own != last:
                yield title, self.evaluator.apply(self.state.original, Prune(last := own))
        if not has_gates(final.module) and any(getattr(step, "taken", 0) for step in final.steps):
            yield "Distillation", Compressed(in_float(final.module), final.steps)

    @property
    def _has_ample_time(self) -> bool:
        return self.evaluator.candidates_left > constants.AMPLE_CANDIDATES

    def _space(self, parent: Compressed, weights: LeverWeights) -> SearchSpace:
        if (key := (Shape.of(parent.encoder.spec), weights)) not in self._spaces:
            self._spaces[key] = SearchSpace(self._levers, *key)
        return self._spaces[key]

    def _distilled(self, parent: Compressed, config: Config, steps: int) -> Compressed:
        return self.evaluator.train(
            self.evaluator.apply(parent, Prune(config.shape)), Distill(steps), config.ms
        )

    def _measured(self, model: Compressed, config: Config, **predicted: float) -> Incumbent:
        candidate = self.state.add(model, **({"ms": config.ms} | predicted))
        return Incumbent(
            model, Observation(config, candidate.ms, candidate.budget_used), candidate.divergence
        )

    def _first_guess(self) -> Config:
        """Where to start, by how combined cuts do before any distillation."""
        evaluator, original, whole = self.evaluator, self.state.original, self.job.search
        split = whole.sample(max(100, int(len(whole.pool) * evaluator.compressor.sample_scale)), 0)
        space = self._space(original, LeverWeights())
        config = at_most(space, self.state.finished_uncut.ms / 2)
        if self.budget.allowed is None:
            return self._chooser.rival(space, config)
        limit = constants.MIDDLE_AIM if self._in_the_middle else 1
        for _ in range(2):
            with evaluator.traced("Trying a cut with no distillation", ms=config.ms) as measured:
                outputs = evaluator.outputs(evaluator.apply(original, Prune(config.shape)), split)
                measured["budget_used"] = self.budget.used_by(outputs, split)
            used = measured["budget_used"] * constants.LASTING**self.job.metric.power
            # The uncut model would say nothing of what any cut costs.
            cuts = space.ms < space.ms.max()
            config, _ = self._chooser.choose(space, Observation(config, config.ms, used, False), limit, cuts)
        return config

    def _try_rivals(self, first: Config) -> Incumbent:
        evaluator, original, even = self.evaluator, self.state.original, LeverWeights()
        trials = {even: first}
        for lever in ("resolution", "neurons", "heads", "tokens") if self._has_ample_time else ():
            weights = LeverWeights(**{lever: constants.RIVAL_DISCOUNT})
            rival = self._chooser.rival(self._space(original, weights), first)
            if all(differ(rival.shape, other.shape) for other in trials.values()):
                trials[weights] = rival
        steps = evaluator.affordable_steps(constants.TRIAL_EPOCHS, first.ms, 0.05 * evaluator.seconds_left)
        if len(trials) == 1:
            return self._measured(self._distilled(original, first, steps), first)
        best: tuple[float, Compressed, LeverWeights] | None = None
        lasting: dict[LeverWeights, float] = {}
        for weights, config in trials.items():
            if best and evaluator.candidates_left < 4:
                break
            model, before = self._distilled(original, config, steps), float(even.divergence(config.by_lever))
            with evaluator.traced("Comparing levers", divergence=constants.LASTING * before) as measured:
                measured["divergence"] = divergence = evaluator.divergence(model, self.job.search)
            lasting[weights] = divergence / (before + 1e-12) + 1e-12
            score = divergence * config.ms ** (0 if self.budget.allowed is None else constants.ELASTICITY)
            if best is None or score < best[0]:
                best = score, model, weights
        assert best
        _, model, weights = best
        # The lever that the winner leant on is discounted only as far as the trials bore out.
        self._weights = LeverWeights(*np.maximum(weights, min(lasting[weights] / lasting[even], 1)).tolist())
        return self._measured(model, trials[weights])

    def _advance(self, incumbent: Incumbent, rounds: tuple[RoundConfig, ...]) -> Incumbent:
        """Takes the first of the `rounds` that are left, unless it has nothing to add."""
        (epochs, safer), evaluator, observed = rounds[0], self.evaluator, incumbent.observed
        limit = self.budget.safer_ratio if safer else self._aim()
        parent, space = incumbent.model, self._space(incumbent.model, self._weights)
        config, cost = self._chooser.choose(space, observed, limit, True if epochs else space.same_weights)
        if epochs:
            # Pixels and units that were cut cannot be had back, except by starting again.
            fresh, fresh_cost = self._chooser.choose(
                self._space(self.state.original, self._weights), observed, limit
            )
            if fresh_cost < 0.9 * cost or cost == math.inf:
                config, cost, parent = fresh, fresh_cost, self.state.original
        optional = safer or not epochs or not incumbent.learning
        is_known = config.shape == observed.config.shape or self._served(
            cost, limit if safer else max(limit, 1)
        )
        # The uncut model loses nothing, and forecasts from it would say the same of every cut.
        if (optional and is_known) or not config.by_lever.any():
            evaluator.note("Skipped a round that had nothing to add")
            return incumbent
        spare = evaluator.seconds_left - evaluator.candidate_seconds * sum(
            bool(later.epochs) for later in rounds
        )
        seconds = spare * epochs / (sum(later.epochs for later in rounds) or 1)
        if epochs and not incumbent.learning:
            evaluator.note("Shortened a round, since the last one learnt little")
            epochs = constants.TRIAL_EPOCHS
        model = self._distilled(parent, config, evaluator.affordable_steps(epochs, config.ms, seconds))
        now, before = self._weights.divergence(np.stack([config.by_lever, observed.config.by_lever]))
        expected = incumbent.divergence * float(now / (before + 1e-12))
        used = float(self._chooser.budget_used(self._weights, observed, now))
        advanced = self._measured(
            model,
            config,
            ms=config.ms * observed.ms / observed.config.ms,
            budget_used=used,
            divergence=expected,
        )
        if safer:
            return incumbent
        if weights := reweighted(self._weights, observed, advanced.observed, self.job.metric.power):
            evaluator.note("Went back from a lever that broke the budget")
            self._weights = weights
            return incumbent
        return replace(advanced, learning=advanced.divergence < constants.STILL_LEARNING * expected)

    def _aim(self) -> float:
        if self._in_the_middle:
            return constants.MIDDLE_AIM
        settled = any(one.model.is_cut and one.budget_used <= 1 for one in self.state.candidates)
        return (
            constants.AIM
            if self.budget.allowed is None or settled or self._has_ample_time
            else constants.LAST_AIM
        )

    def _served(self, cost: float, limit: float) -> bool:
        """Whether a candidate within this constraint ratio is already about as good as one of this cost."""
        serving = [one for one in self.state.candidates if self.state.constraint_ratio(one) <= limit]
        return any(self.budget.allowed is None or 0.96 / one.speedup < cost for one in serving)
