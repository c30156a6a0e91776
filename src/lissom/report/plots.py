"""The figures of `inspect`, for Matplotlib."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from lissom.inspection.differences import SIGNIFICANCE
from lissom.inspection.maps import LayerMaps, Maps
from lissom.report.text import printable

# Okabe and Ito's, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
_MARKERS = "os^Dv"
_MOST_TOKENS_NAMED = 64

# A user's text with two dollar signs is no formula.
_literal = rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False})


def panels(rows: int, columns: int, width: float, height: float, **shared: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(width, height), layout="constrained")
    frames = figure.subplots(rows, columns, squeeze=False, **shared)
    for axes in frames.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, frames


def _series(table: pd.DataFrame, by: str = "dataset") -> list[tuple[str, pd.DataFrame, str, str]]:
    groups = zip(table.groupby(by, sort=False), cycle(COLOURS), cycle(_MARKERS))
    return [(f" {printable(name)[:60]}", own, colour, marker) for (name, own), colour, marker in groups]


def counting(axes: Any, most: int = 16, **labels: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(most, integer=True))
    axes.set(**labels)


def _matrix(table: pd.DataFrame, rows: str, columns: str, values: str) -> Figure:
    grid = table.pivot(index=rows, columns=columns, values=values)
    figure, ((axes,),) = panels(1, 1, 6, 5)
    figure.colorbar(axes.imshow(grid, cmap="viridis", aspect="auto"), label=values.replace("_", " "))
    axes.set_xticks(range(grid.shape[1]), grid.columns, fontsize=8)
    axes.set_yticks(range(len(grid)), grid.index, fontsize=8)
    axes.set(xlabel=columns.capitalize(), ylabel=rows.capitalize())
    return figure


def heat_map(heads: pd.DataFrame, statistic: str) -> Figure:
    return _matrix(heads, "layer", "head", statistic)


def similarity(pairs: pd.DataFrame) -> Figure:
    return _matrix(pairs, "head", "other", "similarity")


@_literal
def entropy_by_depth(heads: pd.DataFrame) -> Figure:
    figure, ((axes,),) = panels(1, 1, 8, 3.2)
    for name, own, colour, marker in _series(heads):
        spread = own.groupby("layer")["entropy"].agg(["mean", "min", "max"])
        axes.plot(spread["mean"], color=colour, marker=marker, label=name)
        axes.fill_between(spread.index, spread["min"], spread["max"], color=colour, alpha=0.15, linewidth=0)
    counting(axes, xlabel="Layer", ylabel="Entropy in nats: mean and range")
    axes.legend()
    return figure


@_literal
def importance(heads: pd.DataFrame) -> Figure:
    rivals = [name for name in ("variance", "entropy", "ablation") if name in heads]
    figure, (frames,) = panels(1, len(rivals), 4.2 * len(rivals), 3.4, sharey=True)
    for axes, rival in zip(frames, rivals, strict=True):
        for name, own, colour, marker in _series(heads[heads["importance"] > 0]):
            axes.scatter(own[rival], own["importance"], 14, colour, marker=marker, alpha=0.75, label=name)
        wide = rival != "entropy" and (heads[rival] > 0).all()
        axes.set(xlabel=rival.capitalize(), yscale="log", xscale="log" if wide else "linear")
        for axis in (axes.yaxis, axes.xaxis):
            if axis.get_scale() == "log":
                axis.set_major_locator(LogLocator(numticks=5))
            axis.set_major_formatter("{x:.3g}")
            axis.set_minor_formatter("")
    frames[0].set(ylabel="Estimated importance")
    frames[0].legend()
    return figure


@_literal
def expert_shares(experts: pd.DataFrame, layers: Sequence[int]) -> Figure:
    figure, frames = panels(len(layers), 1, 10, 2.4 * len(layers))
    for (axes,), layer in zip(frames, layers, strict=True):
        series = _series(experts[experts["layer"] == layer])
        for place, (name, own, colour, _) in enumerate(series):
            width = 0.8 / len(series)
            axes.bar(
                own["expert"] - 0.4 + (place + 0.5) * width,
                100 * own["share"],
                width,
                color=colour,
                label=name,
            )
        axes.axhline(100 / len(own), color="black", linestyle="--", linewidth=1, label=" An even share")
        counting(axes, xlabel="Expert", ylabel="Share of the tokens, %", title=f"Layer {layer}")
    figure.legend(*frames[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


@_literal
def divergence(differences: pd.DataFrame) -> Figure:
    figure, ((axes,),) = panels(1, 1, 10, 3.4)
    named = differences.assign(pair=differences["a"] + " and " + differences["b"])
    for name, own, colour, marker in _series(named, "pair"):
        axes.plot(
            own["layer"], own["divergence"], color=colour, marker=marker, markerfacecolor="white", label=name
        )
        real = own[own["p"] <= SIGNIFICANCE]
        axes.plot(real["layer"], real["divergence"], marker, color=colour)
    counting(
        axes,
        xlabel=f"Layer (filled: corrected p of {SIGNIFICANCE} or less)",
        ylabel="Jensen-Shannon divergence, bits",
    )
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside right upper")
    return figure


def _draw(axes: Any, maps: Maps[LayerMaps], values: np.ndarray) -> Any:
    axes.set(xticks=[], yticks=[])
    if maps.picture is None:
        return axes.imshow(values, cmap="viridis")
    frame = (0, maps.picture.width, maps.picture.height, 0)
    axes.imshow(maps.picture, extent=frame)
    return axes.imshow(values, cmap="viridis", alpha=0.6, extent=frame, vmin=0)


def _shown(layer: LayerMaps) -> np.ndarray:
    return layer.weights if layer.on_image is None else layer.on_image


def head_grid(maps: Maps[LayerMaps], heads: Sequence[int]) -> Figure:
    figure, frames = panels(
        len(maps.layers), len(heads), 1.1 * len(heads) + 0.4, 1.1 * len(maps.layers) + 0.3
    )
    for row, (number, layer) in zip(frames, maps.layers.items(), strict=True):
        for axes, head in zip(row, heads, strict=True):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if head in layer.heads:
                _draw(axes, maps, _shown(layer)[layer.heads.index(head)])
        row[0].set_ylabel(f"Layer {number}", fontsize=8)
    for axes, head in zip(frames[0], heads, strict=True):
        axes.set_title(f"Head {head}", fontsize=8)
    return figure


@_literal
def one_map(maps: Maps[LayerMaps], place: tuple[int, int] | None) -> Figure:
    """Of a layer and a head; with none, the rollout."""
    figure, ((axes,),) = panels(1, 1, 6.5, 5.5)
    values = maps.rollout
    if place:
        values = _shown(maps.layers[place[0]])[maps.layers[place[0]].heads.index(place[1])]
    figure.colorbar(_draw(axes, maps, values), label="Weight")
    axes.set_title("Layer {}, head {}".format(*place) if place else "Rollout")
    if maps.tokens and len(maps.tokens) <= _MOST_TOKENS_NAMED:
        names = [*map(printable, maps.tokens)]
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7)
        axes.set_yticks(range(len(names)), names, fontsize=7)
    return figure
