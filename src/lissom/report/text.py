"""Results for a terminal or a spreadsheet, where a user's text must stay text."""

import re

import pandas as pd

from lissom.results import Estimate, Summary

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With escape sequences and line breaks spelt out, so that a terminal does not act on them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def for_terminal(table: pd.DataFrame) -> pd.DataFrame:
    return table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)


def for_spreadsheet(table: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""
    return table.map(
        lambda cell: f"'{cell}" if isinstance(cell, str) and cell[:1] in tuple("=+-@\t\r") else cell
    )


def interval(estimate: Estimate) -> str:
    return f"95% interval {estimate.low:.1f} to {estimate.high:.1f}"


def headline(summary: Summary) -> list[tuple[str, str]]:
    """The facts that both the terminal and the report lead with."""
    quality, speed, data = summary.quality, summary.speed, summary.data
    rows = [("Model", f"{summary.model}: {summary.description}"), ("Goal", summary.goal)]
    if quality.measure == "accuracy":
        change = f"{quality.loss.value:.1f} points lost ({interval(quality.loss)})"
        rows.append(("Accuracy", f"{quality.original:.1f}% -> {quality.score:.1f}%, {change}"))
    now, before = summary.parameters
    return [
        *rows,
        ("Agreement", f"{quality.agreement.value:.1f}% of answers unchanged ({interval(quality.agreement)})"),
        (
            "Time",
            f"{speed.slimmed.ms:.3g} ms an input on {speed.slimmed.runtime}, batch {speed.batch_size}, {speed.threads} threads",
        ),
        (
            "Speed-up",
            f"{speed.over_pytorch:.1f}x the original in {speed.original.runtime} ({speed.original.ms:.3g} ms)",
        ),
        (
            "",
            f"{speed.over_same_runtime:.1f}x the original on {speed.original_on_runtime.runtime} ({speed.original_on_runtime.ms:.3g} ms)",
        ),
        ("Parameters", f"{before / 1e6:.3g}M -> {now / 1e6:.3g}M"),
        (
            "Inputs",
            f"{data.check:,} for this check, {data.search:,} for the search, {data.train:,} for training, of {data.found:,}",
        ),
        ("Preprocessing", summary.preprocessing),
    ]


def summary_text(summary: Summary) -> str:
    rows = [*headline(summary), *(("Note", note) for note in summary.notes)]
    return "\n".join(f"{title:<14}{printable(value)}" for title, value in rows)
