"""The HTML pages. They hold no script and fetch nothing."""

import html
from collections.abc import Mapping, Sequence

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from lissom.nn import PatchSpec
from lissom.report import figures, text
from lissom.results import Summary

MAX_CHANGES_SHOWN = 60
MAX_CLASSES_SHOWN = 200

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("lissom.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _render(template: str, **values: object) -> str:
    # A file name that is not valid Unicode could not be written out.
    return _templates.get_template(template).render(values).encode(errors="replace").decode()


def slim_page(
    summary: Summary,
    stem: PatchSpec,
    samples: Sequence[Image.Image],
    masks: Mapping[int, np.ndarray],
    changed: Sequence[Image.Image],
) -> str:
    """`masks` holds, by layer, the patches (samples, rows, columns) that survive it."""
    classes = sorted(
        summary.quality.classes, key=lambda row: ((row.slimmed - row.original) / row.inputs, -row.inputs)
    )
    return _render(
        "slim.html",
        summary=summary,
        headline=text.headline(summary),
        chart=figures.quality_against_time(summary) if summary.attempts else None,
        views=[
            figures.token_views(sample, {layer: mask[row] for layer, mask in masks.items()}, stem)
            for row, sample in enumerate(samples if masks else ())
        ],
        classes=classes[:MAX_CLASSES_SHOWN],
        changes=list(zip(summary.changes, map(figures.thumbnail, changed), strict=False)),
    )


def compare_page(table: pd.DataFrame, classes: pd.DataFrame, notes: Sequence[str]) -> str:
    return _render("compare.html", table=table, classes=classes, notes=notes)


def in_frame(page: str) -> str:
    """For a notebook, where the page's styles must not leak."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" title="lissom report" width="100%" height="720" style="border:0"></iframe>'
