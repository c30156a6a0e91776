"""How long a shape will take on this machine, from a few shapes that were really timed."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from lissom.nn import Encoder, EncoderSpec
from lissom.runtime.backends import Runtime
from lissom.slimming import precision, width
from lissom.slimming.resolution import coarser_grids, lower_resolution
from lissom.slimming.tokens import Schedule, reduce_tokens, skip_unused
from lissom.slimming.workshop import Workshop


def _work(spec: EncoderSpec) -> tuple[np.ndarray, np.ndarray]:
    """Of each kind of work: what no cut in width saves (5,), and what one unit adds (sublayers, 5).

    The kinds are a call, linear multiply-adds, attention multiply-adds, tokens ranked and tokens merged.
    """
    fixed = np.array([1, spec.stem.patches * spec.stem.patch_values * spec.width, 0, 0, 0], float)
    per_unit = []
    for layer, (entering, leaving) in zip(spec.layers, spec.flow, strict=True):
        fixed[3:] += [entering * bool(layer.tokens), entering * layer.merge]
        head = [
            (3 * entering + leaving) * spec.width * spec.head_width,
            2 * entering * leaving * spec.head_width,
        ]
        per_unit += [[0, *head, 0, 0], [0, 2 * leaving * spec.width, 0, 0, 0]]
    return fixed, np.array(per_unit, float)


def units_of(spec: EncoderSpec) -> np.ndarray:
    return np.array(list(width.widths(spec.layers).values()))


@dataclass(frozen=True)
class Tariff:
    """A cost that is linear in the units of each sublayer."""

    fixed: float
    per_unit: np.ndarray  # (sublayers,)

    def __call__(self, units: np.ndarray) -> np.ndarray:
        """(..., sublayers) -> (...)."""
        return self.fixed + units @ self.per_unit


def parameters(spec: EncoderSpec) -> Tariff:
    """An upper bound on the parameter count: a sublayer that is removed whole also loses its norm."""
    stem = spec.stem
    vectors = stem.patch_values + 1 + stem.patches + stem.prefix + 2 * stem.norm + 2 + 6 * len(spec.layers)
    per_unit = [spec.head_width * (4 * spec.width + 3), 2 * spec.width + 1] * len(spec.layers)
    return Tariff(vectors * spec.width + (spec.features + 1) * spec.outputs, np.array(per_unit, float))


@dataclass(frozen=True)
class TimeModel:
    """Steers the search. No figure that is reported comes from it."""

    rates: np.ndarray  # (5,) milliseconds for each kind of work

    @classmethod
    def fit(cls, specs: list[EncoderSpec], ms: list[float]) -> "TimeModel":
        totals = np.array([fixed + units_of(spec) @ each for spec in specs for fixed, each in [_work(spec)]])
        scale = totals.max(0) + 1e-9
        rates, _ = nnls(totals / scale / np.array(ms)[:, None], np.ones(len(ms)))
        # Less arithmetic is never slower, even where noise hides the gain.
        rates[1] = max(rates[1], 0.05 * min(ms))
        return cls(rates / scale)

    def __call__(self, spec: EncoderSpec) -> Tariff:
        fixed, per_unit = _work(spec)
        return Tariff(float(fixed @ self.rates), per_unit @ self.rates)


def measure(workshop: Workshop, runtime: Runtime, int8: bool, uncut_ms: float) -> TimeModel:
    """Times models that each stress another kind of work."""
    model = workshop.original.model
    grids = coarser_grids(model.spec.stem)
    small = lower_resolution(model, grids[len(grids) // 2])
    counts = Schedule(2.0).counts(small.spec.stem.patches, len(model.spec.layers))
    halved = {
        name: range(-(-units // 2))
        for name, units in width.widths(model.spec.layers).items()
        if "mlp" in name and units
    }
    samples: list[Encoder] = [
        lower_resolution(model, grids[-1]),
        width.cut(small, halved),
        reduce_tokens(small, counts, merge=True),
        reduce_tokens(small, counts, merge=False),
    ]
    specs, runners = [skip_unused(model).spec], []
    for sample in map(skip_unused, samples):
        specs.append(sample.spec)
        runners.append(workshop.start(precision.quantise_for_timing(sample) if int8 else sample, runtime))
    return TimeModel.fit(specs, [uncut_ms, *workshop.milliseconds(*runners, turns=6)])
