"""Every combination of the levers, with its expected time, size and divergence."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lissom.compress.pruning import with_widths
from lissom.compress.resolution import coarser_grids, patch_for, with_grid
from lissom.compress.shape import Shape
from lissom.compress.token_reduction import MAX_STRENGTH, Schedule, methods, without_unused
from lissom.nn import EncoderSpec
from lissom.search import constants
from lissom.search.shapes import latency
from lissom.search.shapes.sensitivity import Sensitivity

_STRENGTHS = np.linspace(0.2, MAX_STRENGTH, 30)
# From a price of time at which nothing is cut to one at which nearly everything is.
_PRICES = np.concatenate([[0], np.geomspace(1e-4, 0.008, 14), np.geomspace(0.01, 100, 93), [1e3, 1e6]])
# Kernels work in tiles, and a width that does not fill them can be slower than a wider one.
_TILE = 64


def compounded(divergences: Iterable[np.ndarray]) -> np.ndarray:
    """Of levers that are used together, from the divergence of each alone."""
    return np.asarray(sum(one**constants.COMPOUNDING for one in divergences) ** (1 / constants.COMPOUNDING))


class LeverWeights(NamedTuple):
    """How much of each lever's divergence is taken to outlast distillation, beside the others'."""

    resolution: float = 1
    tokens: float = 1
    heads: float = 1
    neurons: float = 1

    def divergence(self, by_lever: np.ndarray) -> np.ndarray:
        """Of levers that are used together, from the divergence (..., 4) of each alone."""
        resolution, tokens, heads, neurons = np.moveaxis(by_lever * self, -1, 0)
        return compounded((resolution, tokens, heads + neurons))


@dataclass(frozen=True)
class Config:
    """One combination."""

    shape: Shape
    ms: float
    by_lever: np.ndarray  # (4,) the divergence of each alone, as in `LeverWeights`


@dataclass(frozen=True)
class LeverModel:
    """What each lever is expected to save and to cost, before any distillation."""

    original: EncoderSpec
    sensitivity: Sensitivity
    time: latency.LatencyModel
    size: latency.SizeModel
    by_size: bool
    levers: Collection[str]


class SearchSpace:
    """The shapes that a model of the `parent` shape can be cut to. Token counts are free to rise again."""

    def __init__(self, model: LeverModel, parent: Shape, weights: LeverWeights) -> None:
        original, sensitivity = model.original, model.sensitivity
        most, everything = latency.units_of(parent.applied_to(original)), latency.units_of(original)
        curves = [
            curve * (weights.heads, weights.neurons)[place % 2]
            for place, curve in enumerate(sensitivity.units)
        ]
        prices = _PRICES * (sum(curve[len(curve) // 2] for curve in curves if len(curve) > 1) + 1e-30)
        self._settings, rows = list(_settings(model, parent)), []
        cuttable = np.resize([name in model.levers for name in ("heads", "neurons")], len(most))
        for lowered, schedule in self._settings:
            spec = _spec(lowered, schedule, most)
            ms, parameters = model.time(spec), model.size(spec)
            cost_of = parameters if model.by_size else ms
            units = np.where(cuttable, _allocate(curves, most, cost_of, prices / cost_of(everything)), most)
            by_lever = np.zeros((len(prices), 4))
            by_lever[:, 0] = sensitivity.resolution(math.log(original.stem.patches / spec.stem.patches))
            if schedule.strength:
                by_lever[:, 1] = sensitivity.tokens[schedule.method, schedule.stride](schedule.strength)
            for place, (curve, counts) in enumerate(zip(sensitivity.units, units.T, strict=True)):
                by_lever[:, 2 + place % 2] += curve[counts]
            # Other token counts need no new training; anything else does.
            pooled = [layer.pooled for layer in spec.layers] == [layer.pooled for layer in parent.layers]
            same = (units == most).all(1) & (spec.stem.grid == parent.grid and pooled)
            rows.append((units, ms(units), parameters(units), by_lever, same))
        self._units, self.ms, self.parameters, self._by_lever, self.same_weights = map(
            np.concatenate, zip(*rows, strict=True)
        )
        self.weights, self.divergence = weights, weights.divergence(self._by_lever)

    def config(self, index: int) -> Config:
        shape = Shape.of(_spec(*self._settings[index // len(_PRICES)], self._units[index]))
        return Config(shape, float(self.ms[index]), self._by_lever[index])


def _allocate(
    curves: list[np.ndarray], most: np.ndarray, cost_of: latency.LinearCost, prices: np.ndarray
) -> np.ndarray:
    """The units (prices, sublayers) that are worth their cost at each price."""
    kept = []
    for curve, limit, each in zip(curves, most, cost_of.per_unit, strict=True):
        step = _TILE if len(curve) > 6 * _TILE else 8 if len(curve) > 33 else 1
        # The largest comes first, so that a tie keeps more.
        counts = np.array([limit, *reversed(range(0, limit, step))])
        charges = prices[:, None] * (each * counts + cost_of.per_sublayer * (counts > 0))
        kept.append(counts[(curve[counts] + charges).argmin(1)])
    return np.stack(kept, axis=1)


def _settings(model: LeverModel, parent: Shape) -> Iterator[tuple[EncoderSpec, Schedule]]:
    """The original at each resolution, with each token schedule that it can take."""
    original, levers = model.original, model.levers
    for grid in coarser_grids(original.stem)[: None if "resolution" in levers else 1]:
        if grid <= parent.grid:
            lowered = with_grid(original, grid, patch_for(original.stem, grid, model.sensitivity.view))
            yield lowered, Schedule()
            for style in model.sensitivity.tokens if "tokens" in levers else ():
                if style[0] in methods(lowered):
                    # Pooling costs as much however late it comes, so none is milder than the mildest tried.
                    least = model.sensitivity.tokens[style].strengths[0] if style[0] == "grid" else 0
                    strengths = _STRENGTHS[least <= _STRENGTHS].tolist()
                    yield from ((lowered, Schedule(strength, *style)) for strength in strengths)


def _spec(lowered: EncoderSpec, schedule: Schedule, units: np.ndarray) -> EncoderSpec:
    spec = replace(lowered, layers=with_widths(lowered.layers, units.tolist()))
    spec = replace(spec, layers=schedule.layers(spec))
    return replace(spec, layers=without_unused(spec))


def differ(one: Shape, other: Shape) -> bool:
    """Whether a short trial could tell two shapes apart."""

    def totals(shape: Shape) -> np.ndarray:
        layers = shape.layers
        depth = sum(index for index, layer in enumerate(layers) if layer.pooled)
        fewest = min((layer.tokens for layer in layers if layer.tokens), default=math.prod(shape.grid))
        return np.array(
            [depth, fewest, sum(layer.heads for layer in layers), sum(layer.neurons for layer in layers)]
        )

    return one.grid != other.grid or not np.allclose(totals(one), totals(other), rtol=[0, 0.3, 0.1, 0.1])
