"""Predicts a shape's time on this machine, from a few that were really timed, as ZipLM does; and its size."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from lissom.compress import pruning
from lissom.compress.resolution import coarser_grids, with_grid
from lissom.compress.shape import PruneForTiming, Shape
from lissom.compress.token_reduction import Schedule, methods, without_unused
from lissom.nn import Encoder, EncoderSpec, PatchSpec
from lissom.nn.work import embedding_work, merging_weights, unit_weights
from lissom.search.stage_evaluator import StageEvaluator


def _work(spec: EncoderSpec) -> tuple[np.ndarray, np.ndarray]:
    """Of each kind of work: what no cut in width saves (kinds,), and what one unit adds (sublayers, kinds).

    The kinds are a call, linear multiply-adds, attention multiply-adds, tokens ranked, tokens merged, and
    sublayers run, which `LinearCost` counts.
    """
    stem, (entering, leaving) = spec.stem, np.array(spec.flow, float).T
    ranked, merged = (
        [bool(getattr(layer, kind)) for layer in spec.layers] @ entering for kind in ("tokens", "merge")
    )
    fixed = np.array([1, embedding_work(spec) + merging_weights(spec) @ entering, 0, ranked, merged, 0])
    per_unit, weights = np.zeros((len(spec.layers), 2, len(fixed))), unit_weights(spec)
    per_unit[:, 0, 1] = weights[:, 0, 0] * entering + weights[:, 0, 1] * leaving
    per_unit[:, 1, 1] = weights[:, 1].sum(1) * leaving
    per_unit[:, 0, 2] = (
        2 * leaving * (stem.window**2 or entering) * [layer.group * layer.head_width for layer in spec.layers]
    )
    return fixed, per_unit.reshape(-1, len(fixed))


def units_of(spec: EncoderSpec) -> np.ndarray:
    return np.array(list(pruning.widths(spec.layers).values()))


@dataclass(frozen=True)
class LinearCost:
    """A cost that is linear in the units of each sublayer, and in the sublayers that have any."""

    fixed: float
    per_unit: np.ndarray  # (sublayers,)
    per_sublayer: float = 0.0

    def __call__(self, units: np.ndarray) -> np.ndarray:
        """(..., sublayers) -> (...)."""
        return self.fixed + units @ self.per_unit + self.per_sublayer * (units > 0).sum(-1)


class SizeModel:
    """An upper bound on the parameters of a cut of `original`: some norms and position biases go too."""

    def __init__(self, original: Encoder) -> None:
        spec = original.spec
        biases = [[(layer.group + 2) * layer.head_width, 1 + spec.glu] for layer in spec.layers]
        self._per_unit = (unit_weights(spec).sum(2) + biases).flatten().astype(float)
        self._rest = original.parameter_count - units_of(spec) @ self._per_unit - self._reshaped(spec)

    @staticmethod
    def _reshaped(spec: EncoderSpec) -> int:
        stem = spec.stem
        if not isinstance(stem, PatchSpec):
            return 0
        width = spec.layers[0].width
        position = 0 if stem.window else spec.layers[0].head_width // 2 if stem.rotary else width
        return stem.patch_values * width + stem.patches * position + sum(merging_weights(spec))

    def __call__(self, spec: EncoderSpec) -> LinearCost:
        return LinearCost(self._rest + self._reshaped(spec), self._per_unit)


@dataclass(frozen=True)
class LatencyModel:
    """Steers the search. No figure that is reported comes from it."""

    rates: np.ndarray  # (kinds,) milliseconds for each kind of work

    @classmethod
    def fit(cls, specs: list[EncoderSpec], ms: list[float]) -> LatencyModel:
        totals = np.array([fixed + units_of(spec) @ each for spec in specs for fixed, each in [_work(spec)]])
        totals[:, -1] = [np.count_nonzero(units_of(spec)) for spec in specs]
        scale = totals.max(0) + 1e-9
        rates, _ = nnls(totals / scale / np.array(ms)[:, None], np.ones(len(ms)))
        # Less arithmetic is never slower, even where noise hides the gain.
        rates[1] = max(rates[1], 0.05 * min(ms))
        return cls(rates / scale)

    def __call__(self, spec: EncoderSpec) -> LinearCost:
        fixed, per_unit = _work(spec)
        return LinearCost(float(fixed @ self.rates), per_unit @ self.rates, float(self.rates[-1]))


def measure(evaluator: StageEvaluator, int8: bool, uncut_ms: float) -> LatencyModel:
    """Times shapes that each stress another kind of work."""
    original = evaluator.compressor.original
    uncut = original.encoder.spec
    grids = coarser_grids(uncut.stem)
    small = with_grid(uncut, grids[len(grids) // 2])
    units = {name: count for name, count in pruning.widths(uncut.layers).items() if count}

    def narrowed(kind: str) -> EncoderSpec:
        return pruning.with_units(
            small, {name: -(-count // 3) for name, count in units.items() if kind in name}
        )

    samples = [
        uncut,
        with_grid(uncut, grids[-1]) if len(grids) > 1 else narrowed("attention"),
        narrowed("mlp"),
        pruning.with_units(small, {name: 0 for name in list(units)[1:-2] if int(name.split(".")[1]) % 3}),
        *(replace(small, layers=Schedule(2.0, way).layers(small)) for way in methods(small) if way != "grid"),
    ]
    specs = [replace(spec, layers=without_unused(spec)) for spec in samples]
    with evaluator.traced("Timing the levers") as measured:
        models = [evaluator.apply(original, PruneForTiming(Shape.of(spec), int8)) for spec in specs[1:]]
        ms = [uncut_ms, *evaluator.time(models)]
        model = LatencyModel.fit(specs, ms)
        errors = [model(spec)(units_of(spec)) / own - 1 for spec, own in zip(specs, ms, strict=True)]
        measured["worst error of the fit"] = float(np.abs(errors).max())
    return model
