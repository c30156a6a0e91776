"""Charts and pictures as data URLs, and those of `slim`."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from lissom.nn import PatchSpec
from lissom.results import EncoderSummary, Epoch

# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
_STYLES = {
    "tried": ("#0072B2", "o", 45),
    "failed the final check": ("#D55E00", "X", 80),
    "chosen": ("#009E73", "*", 240),
}
_THUMBNAIL = 160
_LAYERS_SHOWN = 4


def data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def write(figure: Figure, target: Path | io.BytesIO, kind: str) -> None:
    """As "svg" or "pdf". An SVG leaves its text to the viewer, which has fonts for any script."""
    unstamped = ("Creator", "Date", "Format", "Type") if kind == "svg" else ("Creator", "CreationDate")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lissom"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(target, format=kind, metadata=dict.fromkeys(unstamped))


def chart(figure: Figure) -> str:
    write(figure, content := io.BytesIO(), "svg")
    return data_url("svg+xml", content)


def thumbnail(picture: Image.Image, side: int = _THUMBNAIL) -> str:
    picture, content = picture.copy(), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(content, "JPEG", quality=80)
    return data_url("jpeg", content)


def token_views(
    picture: Image.Image, masks: Mapping[int, np.ndarray], stem: PatchSpec
) -> list[tuple[str, str]]:
    """Captions and pictures: a photo, then the same faded outside some of the `masks` (rows, columns)."""
    if stem.margin is None:
        picture = picture.resize(stem.covered[::-1])
    views, layers = [("Input", thumbnail(picture))], list(masks)
    for place in (
        np.unique(np.linspace(len(layers) - 1, 0, _LAYERS_SHOWN + 1)[:-1].round().astype(int))
        if layers
        else ()
    ):
        mask, (top, left) = masks[layers[place]], stem.margin or (0, 0)
        shown = Image.new("L", picture.size)
        shown.paste(Image.fromarray(np.kron(mask, np.full(stem.patch, 255)).astype(np.uint8)), (left, top))
        faded = Image.blend(picture, Image.new("RGB", picture.size, "white"), 0.8)
        views.append(
            (f"Layer {layers[place]}: {mask.sum()} kept", thumbnail(Image.composite(picture, faded, shown)))
        )
    return views


def quality_against_time(summary: EncoderSummary) -> str:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    measure = summary.quality.heading
    for axes, field, title in zip(
        figure.subplots(1, 2), ("score", "divergence"), (measure, "Divergence from the original"), strict=True
    ):
        for role, (colour, marker, size) in _STYLES.items():
            points = [(a.ms, getattr(a, field)) for a in summary.attempts if a.role == role]
            if points:
                axes.scatter(
                    [x for x, _ in points], [y for _, y in points], size, colour, marker=marker, label=role
                )
        axes.set(xscale="log", xlabel="Milliseconds an input", ylabel=title)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    axes.legend()
    return chart(figure)


def learning_curves(epochs: Sequence[Epoch]) -> str:
    figure, numbers = Figure(figsize=(9, 3.2)), [epoch.number for epoch in epochs]
    losses, scores = figure.subplots(
        1, 2, gridspec_kw={"left": 0.08, "right": 0.99, "bottom": 0.15, "top": 0.97, "wspace": 0.25}
    )
    losses.plot(numbers, [epoch.loss for epoch in epochs], "o-", color="#0072B2", label="training")
    losses.plot(numbers, [epoch.held_out_loss for epoch in epochs], "s--", color="#D55E00", label="held out")
    losses.legend()
    scores.plot(numbers, [epoch.score for epoch in epochs], "s--", color="#D55E00")
    for axes, title in ((losses, "Mean loss"), (scores, f"Held-out {epochs[0].measure}")):
        axes.set(xlabel="Epoch", ylabel=title)
        axes.locator_params("x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    return chart(figure)
