"""Results for a terminal or a spreadsheet, where a user's text must stay text."""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from lissom.results import (
    Contender,
    DataUse,
    DistillSummary,
    EncoderSummary,
    Estimate,
    LanguageSummary,
    Measure,
    Perplexity,
    Quality,
    Summary,
)

if TYPE_CHECKING:
    import pandas as pd

# By this a later run knows a report beside a folder as its own to replace.
EXAMPLES_MARK = "lissom report with examples"
_MEANINGS: dict[Measure, tuple[str, str]] = {
    "agreement": ("Agreement", "% of answers unchanged"),
    "equal label sets": ("Agreement", "% of label sets unchanged"),
    "correlation": ("Correlation", " with the original, x100"),
    "cosine": ("Cosine", " to the original, x100"),
    "neighbours kept": ("Neighbours", " for the original's nearest ones kept, where a constant vector has 0"),
    "same first result": ("First result", "% of queries unchanged"),
    "same entities": ("Entities", " F1 against the original's"),
    "recall": ("Recall at 10", "% for new queries against the original's vectors"),
}
# A negative number, which may be an id, runs nothing.
_FORMULA = re.compile(r"(?!-[0-9.]+\Z)[=+\-@\t\r]")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With escape sequences and line breaks spelt out, so that a terminal does not act on them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def _mapped(table: pd.DataFrame, change: Callable[[Any], Any]) -> pd.DataFrame:
    # `map` would turn a column of long whole numbers with a gap into floats.
    changed = table.copy()
    for place, (_, column) in enumerate(table.items()):
        if column.dtype.kind == "O":
            changed.isetitem(place, np.fromiter(map(change, column), object, len(column)))
    return changed.rename(columns=change)


def for_terminal(table: pd.DataFrame) -> pd.DataFrame:
    return _mapped(table, lambda cell: printable(cell) if isinstance(cell, str) else cell)


def for_spreadsheet(table: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before any text that would run as a formula, in a cell or a heading."""

    def safe(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    return _mapped(table, safe)


def interval(estimate: Estimate) -> str:
    return f"95% interval {estimate.low:.1f} to {estimate.high:.1f}"


def _measured(measure: Measure, estimate: Estimate) -> tuple[str, str]:
    title, meaning = _MEANINGS[measure]
    return title, f"{estimate.value:.1f}{meaning} ({interval(estimate)})"


def _quality(quality: Quality | Perplexity) -> list[tuple[str, str]]:
    if isinstance(quality, Perplexity):
        change = f"{quality.loss.value:+.1f}% ({interval(quality.loss)})"
        return [
            ("Perplexity", f"{quality.original:.4g} -> {quality.score:.4g}, {change}"),
            ("Divergence", f"{quality.divergence:.3f} nats a token from the original"),
        ]
    rows = []
    if quality.measure in ("nDCG@10", "ranking kept", "entity F1"):
        title, by = (quality.heading, "") if quality.by_labels else ("nDCG@10", " by the original's scores")
        change = f"{quality.loss.value:.1f} points lost ({interval(quality.loss)})"
        rows.append((title, f"{quality.original:.1f} -> {quality.score:.1f}{by}, {change}"))
    elif quality.by_labels:
        by = " by 10 neighbours" if quality.measure != "accuracy" else ""
        change = f"{quality.loss.value:.1f} points lost ({interval(quality.loss)})"
        rows.append(("Accuracy", f"{quality.original:.1f}% -> {quality.score:.1f}%{by}, {change}"))
    rows.append(_measured(quality.agreement_measure, quality.agreement))
    if quality.recall and quality.neighbours:
        rows += [_measured("neighbours kept", quality.neighbours), _measured("recall", quality.recall)]
    return rows


def _contenders(summary: DistillSummary) -> list[tuple[str, str]]:
    def about(one: Contender) -> str:
        speed = f"{one.latency_ms:.3g} ms for one input, {one.inputs_a_second:,.0f} a second in batches"
        return f"{one.name}: {one.parameters / 1e6:.3g}M parameters; on {one.runtime}, {speed}"

    return [("Teacher", about(summary.teacher)), ("Student", about(summary.student))]


def headline(summary: Summary) -> list[tuple[str, str]]:
    """The facts that both the terminal and the report lead with."""
    if isinstance(summary, EncoderSummary):
        return _encoder_headline(summary)
    if isinstance(summary, LanguageSummary):
        return _language_headline(summary)
    return [*_quality(summary.quality), _inputs(summary.data), ("Preprocessing", summary.preprocessing)]


def _encoder_headline(summary: EncoderSummary) -> list[tuple[str, str]]:
    speed, data = summary.speed, summary.data
    rows = [
        ("Verdict", summary.verdict),
        ("Model", f"{summary.model}: {summary.description}"),
        ("Goal", summary.goal),
        *_quality(summary.quality),
    ]
    same = speed.original_on_runtime
    workload = f"batch {speed.batch_size}, {speed.threads} threads"
    return [
        *rows,
        ("Time", f"{speed.slimmed.ms:.3g} ms an input on {speed.slimmed.runtime}, {workload}"),
        ("Speed-up", f"{speed.over_pytorch:.1f}x the original in PyTorch fp32 ({speed.original.ms:.3g} ms)"),
        ("", f"{speed.over_same_runtime:.1f}x the original on {same.runtime} ({same.ms:.3g} ms)"),
        *(("Exported", f"{own.ms:.3g} ms an input on {own.runtime}") for own in [speed.exported] if own),
        *_adaptation(summary),
        *_unfamiliar(summary),
        *(("Student", credit) for credit in summary.students),
        *(("" if place else "Limited by", limit) for place, limit in enumerate(summary.limits)),
        _parameters(*summary.parameters),
        _inputs(data),
        ("Preprocessing", summary.preprocessing),
    ]


def _unfamiliar(summary: EncoderSummary) -> list[tuple[str, str]]:
    if summary.unfamiliar is None:
        return []
    fate = (
        f"go to the last stage ({summary.stages[-1].description})"
        if summary.stages[1:]
        else "are only counted"
    )
    return [("Unfamiliar", f"inputs unlike the data {fate}; {summary.unfamiliar:.1f}% of this check did")]


def _adaptation(summary: EncoderSummary) -> list[tuple[str, str]]:
    if not (own := summary.adaptation):
        return []
    latency = summary.speed.latency
    shares = [
        own.compute is not None and f"{own.compute:.1%} of the original's multiply-adds on average",
        own.escalated is not None and f"{own.escalated:.0f}% of the inputs escalate",
    ]
    return [
        (
            "Latency",
            f"a batch takes {latency.mean:.3g} ms on average, "
            f"and {latency.p95:.3g} ms at the 95th percentile",
        ),
        ("Compute", "; ".join(share for share in shares if share)),
    ]


def _inputs(data: DataUse) -> tuple[str, str]:
    parts = f"{data.check:,} for this check, {data.search:,} for the search, {data.train:,} for training"
    return "Inputs", f"{parts}, of {data.found:,}"


def _parameters(now: int, before: int) -> tuple[str, str]:
    return "Parameters", f"{before / 1e6:.4g}M -> {now / 1e6:.4g}M"


def _language_headline(summary: LanguageSummary) -> list[tuple[str, str]]:
    speed = summary.speed
    before, now = speed.original, speed.slimmed

    def rates(old: float, new: float) -> str:
        return f"{old:,.0f} -> {new:,.0f} tokens a second ({new / old:.2f}x)"

    return [
        ("Verdict", summary.verdict),
        ("Model", f"{summary.model}: {summary.description}"),
        ("Goal", summary.goal),
        *_quality(summary.quality),
        _parameters(*summary.parameters),
        ("Memory", f"{before.weight_bytes / 1e6:,.0f} MB -> {now.weight_bytes / 1e6:,.0f} MB of weights"),
        ("Prompts", rates(before.prompt_tokens_a_second, now.prompt_tokens_a_second)),
        ("Generation", rates(before.generated_tokens_a_second, now.generated_tokens_a_second)),
        ("", f"both on {speed.runtime}, batch {speed.batch_size}, {speed.threads} threads"),
        _inputs(summary.data),
        ("Preprocessing", summary.preprocessing),
    ]


def aligned(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{title:<14}{printable(value)}" for title, value in rows)


def with_report(result: Any) -> str:
    """A saved result, and where its report is."""
    return f"{result}\n{aligned([('Report', str(result.report))])}"


def summary_text(summary: Summary) -> str:
    models = _contenders(summary) if isinstance(summary, DistillSummary) else []
    return aligned([*models, *headline(summary), *(("Note", note) for note in summary.notes)])
