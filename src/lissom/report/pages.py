"""The HTML pages. They fetch nothing."""

import base64
import hashlib
import html
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import jinja2
import pandas as pd

from lissom.report import figures, text
from lissom.results import DistillSummary, EncoderSummary, Summary

MAX_CHANGES_SHOWN = 60
MAX_CLASSES_SHOWN = 200

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("lissom.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: object) -> str:
    # A file name that is not valid Unicode could not be written out.
    return _templates.get_template(template).render(values).encode(errors="replace").decode()


def script(*names: str) -> tuple[str, str]:
    """These files as one script, and the digest by which a page allows it and no other."""
    assert _templates.loader
    source = "\n".join(_templates.loader.get_source(_templates, name)[0] for name in names)
    return source, base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


@dataclass(frozen=True)
class Pictures:
    """Of the user's photos, as data URLs."""

    views: Sequence[Sequence[tuple[str, str]]] = ()  # rows of captions and pictures of the kept tokens
    changed: Sequence[str] = ()  # one for each change that is shown


def summary_page(summary: Summary, examples: Pictures | None) -> str:
    """The report of a run that made a model. With no `examples`, it is the one for the model's folder."""
    shared = {
        "summary": summary,
        "headline": text.headline(summary),
        "examples": examples,
        "mark": text.EXAMPLES_MARK,
    }
    if isinstance(summary, DistillSummary):
        return render(
            "distill.html", chart=summary.epochs and figures.learning_curves(summary.epochs), **shared
        )
    if not isinstance(summary, EncoderSummary):
        return render("language.html", **shared)
    classes = sorted(
        summary.quality.classes, key=lambda row: ((row.slimmed - row.original) / row.inputs, -row.inputs)
    )
    return render(
        "slim.html",
        chart=summary.attempts and figures.quality_against_time(summary),
        classes=classes[:MAX_CLASSES_SHOWN],
        changes=list(zip_longest(summary.changes[:MAX_CHANGES_SHOWN], examples.changed)) if examples else [],
        **shared,
    )


def compare_page(table: pd.DataFrame, classes: pd.DataFrame, notes: Sequence[str]) -> str:
    return render("compare.html", table=table, classes=classes, notes=notes)


def in_frame(page: str) -> str:
    """For a notebook, where the page's styles must not leak."""
    frame = 'sandbox="allow-scripts" title="lissom report" width="100%" height="720" style="border:0"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'
