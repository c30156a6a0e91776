"""How far each lever moves this model on this data, alone and before any distillation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lissom.compress import pruning
from lissom.compress.resolution import Grid, coarser_grids, patch_for, with_grid
from lissom.compress.shape import Importance, Prune, Shape, importance
from lissom.compress.token_reduction import (
    Method,
    Schedule,
    methods,
    without_unused,
)
from lissom.nn import EncoderSpec
from lissom.search import constants
from lissom.search.stage_evaluator import StageEvaluator

# Each method and stride, and the strengths at which it is tried.
_TOKEN_STYLES: dict[tuple[Method, int], tuple[float, ...]] = {
    ("merge", 1): (1.2, 2.0, 3.0, 4.5),
    ("merge", 2): (1.6, 3.0),
    ("drop", 2): (0.6, 1.4, 3.0),
    ("grid", 1): (1.0, 3.5),
}
EVALUATIONS = 25


@dataclass(frozen=True)
class Curve:
    """Divergence against the strength of a lever. It never falls, and is about quadratic between points."""

    strengths: list[float]
    divergences: list[float]

    def __call__(self, strength: np.ndarray | float) -> np.ndarray:
        x, y = np.array([0, *self.strengths]), np.maximum.accumulate(np.sqrt([0, *self.divergences]))
        return (np.interp(strength, x, y) * np.maximum(strength / (x[-1] + 1e-30), 1)) ** 2


@dataclass(frozen=True)
class Sensitivity:
    view: float  # the share of each side that smaller grids cover
    resolution: Curve  # by the log of the fall in patches
    tokens: dict[tuple[Method, int], Curve]  # by the schedule's strength
    units: list[np.ndarray]  # for each sublayer, the divergence with 0, 1, 2, ... units left


Trial = Callable[[EncoderSpec], float]  # the divergence of the original, pruned to this spec


def measure(evaluator: StageEvaluator) -> Sensitivity:
    """Runs about EVALUATIONS pruned models on a sample of the search split."""
    job, compressor = evaluator.job, evaluator.compressor
    affordable = 1000 * 0.08 * evaluator.seconds_left / EVALUATIONS / job.baseline.teacher_ms
    sample = job.search.sample(int(np.clip(affordable, 16, 128 * compressor.inputs_per_photo)), job.seed)
    model = compressor.original.encoder
    spec = model.spec

    def trial(cut: EncoderSpec) -> float:
        shape = Shape.of(replace(cut, layers=without_unused(cut)))
        return evaluator.divergence(evaluator.apply(compressor.original, Prune(shape)), sample)

    with evaluator.traced("Measuring what each lever costs in quality") as measured:
        view, resolution = _resolution(spec, trial)
        tokens = {
            style: Curve(
                [*strengths],
                [trial(replace(spec, layers=Schedule(s, *style).layers(spec))) for s in strengths],
            )
            for style, strengths in _TOKEN_STYLES.items()
            if style[0] in methods(spec)
        }
        spent = sum(len(curve.strengths) for curve in (resolution, *tokens.values()))
        units = _unit_curves(
            spec, importance(compressor, model), trial, removals=max(4, EVALUATIONS - spent - 4)
        )
        measured |= {"inputs": len(sample.pool), "view": view}
    return Sensitivity(view, resolution, tokens, units)


def _resolution(spec: EncoderSpec, trial: Trial) -> tuple[float, Curve]:
    stem = spec.stem
    coarser = coarser_grids(stem)[1:]
    grids = sorted({*coarser[:: 1 + len(coarser) // 5], *coarser[-1:]}, reverse=True)

    @cache
    def tried_at(grid: Grid, patch: Grid | None) -> float:
        return trial(with_grid(spec, grid, patch))

    view: float = 1
    # An output for each patch needs all of them.
    if grids and spec.head.task != "tokens":
        half = min(grids, key=lambda grid: abs(np.prod(grid) - stem.patches / 2))
        view = min(
            constants.VIEWS,
            key=lambda own: tried_at(half, patch_for(stem, half, own)) * constants.CROP_WEIGHT ** (own < 1),
        )
    return view, Curve(
        [float(np.log(stem.patches / np.prod(grid))) for grid in grids],
        [tried_at(grid, patch_for(stem, grid, view)) for grid in grids],
    )


def _unit_curves(spec: EncoderSpec, scores: Importance, trial: Trial, removals: int) -> list[np.ndarray]:
    """Fisher scores, scaled to what real cuts do: the refit repairs more of some kinds than of others."""
    usage, rankings = scores
    curves = {name: np.zeros(1) for name in pruning.widths(spec.layers)}
    for kind in ("attention", "mlp"):
        gains = {name: ranking.gains for name, ranking in rankings.items() if name.endswith(kind)}
        if not gains:
            continue

        def tried(share: float, gains: dict[str, np.ndarray] = gains) -> tuple[float, dict[str, np.ndarray]]:
            """The divergence from removing this share of the units, and their gains."""
            threshold = np.quantile(np.concatenate(list(gains.values())), share)
            counts = {name: max(1, int((gain > threshold).sum())) for name, gain in gains.items()}
            return trial(pruning.with_units(spec, counts)), {
                name: gains[name][n:] for name, n in counts.items()
            }

        # A unit that the sample never used may be the one that a rarer input needs. So every unit has a
        # least worth, a share of its sublayer's mean, set by what the idlest ones cost on other inputs.
        measured, removed = tried(0.1)
        floor = measured / (sum(len(gone) * gains[name].mean() for name, gone in removed.items()) or np.inf)
        measured, removed = tried(0.4)
        scale = measured / (sum(gone.sum() for gone in removed.values()) or measured)
        for name, gain in gains.items():
            worth = np.maximum(scale * gain, floor * gain.mean())
            curves[name] = np.append(worth[::-1].cumsum()[::-1], 0)
            curves[name][0] = np.inf
    # A gradient says little about a step as large as removing a sublayer, so the likeliest are tried.
    last = [name for name in usage if name.endswith("attention")][-1:]
    for name in sorted((name for name in usage if name not in last), key=lambda name: usage[name].whole)[
        :removals
    ]:
        curves[name][0] = max(trial(pruning.with_units(spec, {name: 0})), curves[name][1])
    return list(curves.values())
