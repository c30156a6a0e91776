"""Every combination of the levers, with its expected time, size and harm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lissom.nn import EncoderSpec
from lissom.slimming import cost
from lissom.slimming.plan import Shape
from lissom.slimming.resolution import coarser_grids, with_grid
from lissom.slimming.survey import Survey
from lissom.slimming.tokens import MAX_STRENGTH, Schedule, methods, without_unused
from lissom.slimming.width import with_widths

RESOLUTION, TOKENS, WIDTH = range(3)

_STRENGTHS = np.linspace(0.2, MAX_STRENGTH, 30)
_PRICES = 64
# Kernels work in tiles, and a width that does not fill them can be slower than a wider one.
_TILE = 64
# Harms compound: together they are worse than their sum, if not as bad as errors that all point one way.
_COMPOUNDING = 0.75


def combined(harms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The divergence (...) of levers used together, from the harm of each (..., 3) and how much of it lasts."""
    return ((harms * weights) ** _COMPOUNDING).sum(-1) ** (1 / _COMPOUNDING)


@dataclass(frozen=True)
class Dish:
    """One combination."""

    shape: Shape
    ms: float
    harms: np.ndarray  # (3,) by lever


class Menu:
    """The shapes that a model of the `parent` shape can be cut to. Token counts are free to rise again."""

    def __init__(
        self,
        original: EncoderSpec,
        parent: Shape,
        survey: Survey,
        time: cost.TimeModel,
        size: cost.SizeModel,
        by_size: bool,
    ) -> None:
        most = cost.units_of(parent.applied_to(original))
        self._settings = list(_settings(original, parent, survey))
        choices = [self._choices(harm, units) for harm, units in zip(survey.units, most, strict=True)]
        prices, everything, rows = self._prices(survey), cost.units_of(original), []
        for lowered, schedule in self._settings:
            spec = _spec(lowered, schedule, most)
            ms, parameters = time(spec), size(spec)
            tariff = parameters if by_size else ms
            # At each price, every sublayer keeps the units whose worth covers their share of the cost.
            rates, kept = prices[:, None] / tariff(everything), []
            for harm, counts, each in zip(survey.units, choices, tariff.per_unit, strict=True):
                kept.append(
                    counts[
                        (harm[counts] + rates * (each * counts + tariff.per_sublayer * (counts > 0))).argmin(
                            1
                        )
                    ]
                )
            units, harms = np.stack(kept, axis=1), np.zeros((len(prices), 3))
            harms[:, RESOLUTION] = survey.resolution(math.log(original.stem.patches / spec.stem.patches))
            if schedule.strength:
                harms[:, TOKENS] = survey.tokens[schedule.method, schedule.stride](schedule.strength)
            harms[:, WIDTH] = sum(harm[counts] for harm, counts in zip(survey.units, kept, strict=True))
            # Other token counts need no new training; anything else does.
            pooled = [layer.pooled for layer in spec.layers] == [layer.pooled for layer in parent.layers]
            same = (units == most).all(1) & (spec.stem.grid == parent.grid and pooled)
            rows.append((units, ms(units), parameters(units), harms, same))
        self._units, self.ms, self.parameters, self.harms, self.same_weights = map(
            np.concatenate, zip(*rows, strict=True)
        )

    @staticmethod
    def _choices(harm: np.ndarray, most: int) -> np.ndarray:
        """Unit counts, the largest first so that a tie keeps more."""
        full = len(harm) - 1
        step = _TILE if full >= 6 * _TILE else 1 if full <= 32 else 8
        return np.array([most, *reversed(range(0, most, step))])

    @staticmethod
    def _prices(survey: Survey) -> np.ndarray:
        """From one at which nothing is cut to one at which nearly everything is."""
        typical = sum(harm[len(harm) // 2] for harm in survey.units if len(harm) > 1) + 1e-30
        return typical * np.concatenate([[0], np.geomspace(0.02, 100, _PRICES - 3), [1e3, 1e6]])

    def dish(self, index: int) -> Dish:
        shape = Shape.of(_spec(*self._settings[index // _PRICES], self._units[index]))
        return Dish(shape, float(self.ms[index]), self.harms[index])


def _settings(original: EncoderSpec, parent: Shape, survey: Survey) -> Iterator[tuple[EncoderSpec, Schedule]]:
    """The original at each resolution, with each token schedule that it can take."""
    for grid in coarser_grids(original.stem):
        if grid <= parent.grid:
            lowered = with_grid(original, grid)
            yield lowered, Schedule()
            for style in survey.tokens:
                if style[0] in methods(lowered):
                    yield from ((lowered, Schedule(strength, *style)) for strength in _STRENGTHS.tolist())


def _spec(lowered: EncoderSpec, schedule: Schedule, units: np.ndarray) -> EncoderSpec:
    spec = replace(lowered, layers=with_widths(lowered.layers, units.tolist()))
    spec = replace(spec, layers=schedule.layers(spec))
    return replace(spec, layers=without_unused(spec))
