"""What `inspect` found, for the summary, the terminal and the page."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lissom.data.images import ImagePreprocessing
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.errors import some
from lissom.inspection import experts, views
from lissom.inspection.dataset import Dataset, Observation
from lissom.inspection.records import REPEATED_TOKENS, Finding, Tables
from lissom.inspection.subject import Subject
from lissom.models.language import is_offloaded
from lissom.report import figures as report_figures
from lissom.report import packing
from lissom.report import text as report_text
from lissom.report.inspect_page import Shown, inspect_page

_FINDINGS_PRINTED = 12


def dataset_record(seen: Observation) -> dict[str, Any]:
    dataset = seen.dataset
    return {
        "name": dataset.name,
        "found": len(dataset.examples),
        "inputs": seen.inputs,
        "tokens": seen.tokens,
        "truncated": seen.truncated,
        "unreadable": {dataset.examples[row].name: why for row, why in seen.unreadable.items()},
        "rows": sorted(dataset.order.tolist()) if len(dataset.order) < len(dataset.examples) else "all",
    }


def notes_on(subject: Subject, observations: Sequence[Observation]) -> list[str]:
    notes = []
    for about in map(dataset_record, observations):
        if broken := about["unreadable"]:
            notes.append(
                f"{about['name']}: left out {len(broken)} that could not be read: {some(broken, 3)}."
            )
        if about["truncated"]:
            notes.append(f"{about['name']}: {about['truncated']} input(s) were truncated at --max-length.")
    if is_offloaded(subject.model):
        notes.append("Part of the model was offloaded, so the heads' importance was not estimated.")
    return notes


def _headline(summary: dict[str, Any]) -> list[tuple[str, str]]:
    def size(one: dict[str, Any]) -> str:
        return (
            f"{one['name']}: {one['inputs']:,} of {one['found']:,} inputs"
            + f", {one['tokens']:,} tokens" * bool(one["tokens"])
        )

    return [
        ("Model", f"{summary['model']}, in {summary['precision']}"),
        *(("Data" * (place == 0), size(one)) for place, one in enumerate(summary["datasets"])),
        ("Preprocessing", summary["preprocessing"]),
    ]


def printed(summary: dict[str, Any], found: Sequence[Finding]) -> str:
    several = len(summary["datasets"]) > 1
    sentences = [
        f"{one.dataset}: " * (several and one.dataset not in (None, REPEATED_TOKENS)) + one.text
        for one in found
    ]
    if (rest := len(sentences) - _FINDINGS_PRINTED) > 0:
        sentences[_FINDINGS_PRINTED:] = [f"The report has {rest} more."]
    rows = [("Findings" * (place == 0), sentence) for place, sentence in enumerate(sentences)]
    rows += [("Decisions", f"{name}: " * several + line) for name, line in summary["decisions"].items()]
    return report_text.aligned([*_headline(summary), *rows, *(("Note", note) for note in summary["notes"])])


def page_of(
    subject: Subject,
    summary: dict[str, Any],
    found: Sequence[Finding],
    tables: Tables,
    datasets: Sequence[Dataset],
    inputs: Sequence[tuple[str, Example]],
    narrowed: tuple[set[int], set[int]],
    decisions: Sequence[dict[str, Any]],
) -> str:
    (layers, heads), own = narrowed, subject.preprocessing
    items = [example.fetch() for _, example in inputs]
    maps_each = {layer: len(heads.intersection(subject.layers[layer].numbers)) + 1 for layer in layers}
    if isinstance(own, TextPreprocessing):
        own = views.for_viewing(own)
        lengths = [len(own.pieces(item)) for item in items]
        rows = sum(lengths) * sum(maps_each.values())
    else:
        assert subject.spec
        lengths, grids = [0], subject.spec.grids
        rows = len(items) * sum(count * math.prod(grids[layer]) for layer, count in maps_each.items())
    kept = packing.strongest_kept(lengths, rows, subject.is_text)

    shown = []
    for (dataset, example), item in zip(inputs, items, strict=True):
        one = Shown(dataset, example.name, None, None)
        if "heads" in tables:
            maps = views.maps_of(
                subject, item, lambda at, maps: packing.layer(maps, heads, kept) if at in layers else None
            )
            one = replace(one, maps=maps)
        if subject.mixtures and dataset != REPEATED_TOKENS and isinstance(own, TextPreprocessing):
            one = replace(one, route=experts.trace(subject, item, own))
        shown.append(one)
    pictures: dict[tuple[str, int], str] = {}
    if isinstance(own, ImagePreprocessing):
        examples = {dataset.name: dataset.examples for dataset in datasets}
        for name, row in tables["drivers"][["dataset", "row"]].drop_duplicates().itertuples(index=False):
            pictures[name, row] = report_figures.thumbnail(
                own.picture(own.prepare(examples[name][row].fetch())), 96
            )
    return inspect_page(
        _headline(summary),
        summary["notes"],
        found,
        tables,
        shown,
        kept,
        pictures,
        subject.class_token,
        decisions,
    )
