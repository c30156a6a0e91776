"""`inspect`: what the heads and experts of a model do."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from lissom.analysis.records import PROBE, Finding, Tables
from lissom.analysis.subject import Subject
from lissom.api.inspection import KIND, Inspection, own_files
from lissom.api.load import Overrides, PathLike, open_original
from lissom.api.result import new_files
from lissom.api.subjects import Reading, encoder_subject, find_language_model, refuse_given
from lissom.api.tables import write_table
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.errors import OptionError, some
from lissom.families.language import is_offloaded
from lissom.inspection import experts, views
from lissom.inspection.dataset import Dataset, Observation
from lissom.inspection.findings import findings
from lissom.inspection.study import Study
from lissom.inspection.views import Numbers
from lissom.report import figures as report_figures
from lissom.report import packing
from lissom.report import text as report_text
from lissom.report.inspect_page import Shown, inspect_page, main_figures
from lissom.report.progress import showing_progress
from lissom.runtime import atomic, folder
from lissom.runtime.backends import precision_name
from lissom.runtime.model import source_for
from lissom.runtime.workload import Workload, torch_threads, versions
from lissom.training.crew import joined

_FINDINGS_PRINTED = 12


def inspect(
    model: object,
    *data: object,
    out: PathLike | None = None,
    text: str | Sequence[str] | None = None,
    layers: Numbers = None,
    heads: Numbers = None,
    figures: str | None = None,
    sample: int = 32,
    exact: bool = False,
    no_attention: bool = False,
    text_column: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = 8,
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    max_memory: str | None = None,
    no_special_tokens: bool = False,
    chat_template: bool = False,
    quiet: bool = False,
    **overrides: Any,
) -> Inspection:
    """Statistics of every head and expert on each data set, with a report.

    Each of `data` is one data set, or a dict of them by name; `text` stands in for one. `overrides` are as
    for `load`; docs/inspecting.md describes every option. Of several processes, all but the first return
    None.
    """
    named, workload = _named(data, text), Workload.of(batch_size, threads, device)
    reading, options = Reading(precision, no_special_tokens, chat_template), Overrides.of(overrides)
    if (limit is not None and limit < 1) or min(seed, sample) < 0 or (exact and not sample):
        raise OptionError(
            "--limit must be above zero, as must --sample for --exact; --seed must not be negative"
        )
    if figures not in (None, "svg", "pdf"):
        raise OptionError(f"--figures is svg or pdf, not {figures!r}")
    if out is not None:
        atomic.check_replaceable(Path(out).expanduser(), own_files)

    def read(preprocessing: Preprocessing) -> list[Dataset]:
        if text and not isinstance(preprocessing, TextPreprocessing):
            raise OptionError("--text is for models of text, and this one takes photos")
        source = source_for(preprocessing, text_column, None)
        return [Dataset.drawn(name, source.read(one), limit, seed) for name, one in named.items()]

    with (
        joined(workload.device) as crew,
        showing_progress(crew.leads and not quiet) as announce,
        torch_threads(workload.threads),
    ):
        workload = replace(workload, device=crew.device(workload.device))
        announce("Loading the model")
        if language := find_language_model(model, options):
            datasets = read(documents := reading.documents(language, options))
            decoder = language.open(
                reading.dtype(language.dtype, workload.device), workload.device, True, max_memory
            )
            subject, name, revision = Subject.of_decoder(decoder, documents), language.name, language.revision
        else:
            reading.refuse_for_encoder()
            refuse_given("an encoder", max_memory=max_memory)
            original = open_original(model, options, any_head=True)
            datasets, name, revision = read(original.preprocessing), original.name, original.revision
            dtype = reading.dtype(torch.float32, workload.device)
            subject = encoder_subject(original, datasets[0].examples[0], dtype, workload.device)
        if not subject.mixtures and (no_attention or not subject.layers):
            raise OptionError("the model has no experts, so without attention there is nothing to inspect")
        numbers = {number for one in subject.layers.values() for number in one.numbers}
        narrowed = views.chosen("layers", layers, subject.layers), views.chosen("heads", heads, numbers)
        study = Study(subject, workload, not no_attention, sample, exact, seed, announce)
        observations = study.observe(datasets, crew)
        if not crew.leads:
            return None  # type: ignore[return-value]
        tables = study.tables(observations)

        announce("Writing the report")
        found = findings(tables, {seen.dataset.name: seen.inputs for seen in observations}, subject.is_text)
        summary: dict[str, Any] = {
            "model": name,
            "revision": revision,
            "precision": precision_name(subject.dtype),
            "preprocessing": str(subject.preprocessing),
            "special_tokens": not no_special_tokens,
            "chat_template": chat_template,
            "max_length": getattr(subject.preprocessing, "max_length", None),
            "seed": seed,
            "options": {
                "limit": limit,
                "sample": sample,
                "exact": exact,
                "text_column": text_column,
                **asdict(workload),
            },
            "versions": versions(),
            "datasets": [_about(seen) for seen in observations],
            "notes": _notes(subject, observations),
            "findings": [asdict(finding) for finding in found],
        }
        inputs = views.shown_inputs(subject, observations, every=not data)
        probe = [views.shown_probe(subject, seed)] if subject.is_text and not no_attention else []
        page = _page(subject, summary, found, tables, datasets, inputs + probe, narrowed)
        with new_files() as (files, place):
            (place / folder.REPORT).write_text(page, "utf-8")
            for title, table in tables.items():
                write_table(table, place / f"{title}.csv")
            for title, figure in main_figures(tables).items() if figures else ():
                report_figures.write(figure, place / f"{title}.{figures}", str(figures))
            summary = folder.write_listing(place, KIND, summary)
    result = Inspection(summary, _printed(summary, found), files, tables, subject, inputs[0][1])
    if out is not None:
        result.save(out)
    return result


def _named(data: Sequence[object], text: str | Sequence[str] | None) -> dict[str, object]:
    """A path is named by its last part, or in full if another's is the same."""
    paths = [Path(one) for one in data if isinstance(one, str | os.PathLike)]
    pairs: list[tuple[str, object]] = []
    for one in data:
        if isinstance(one, Mapping):
            pairs += [(str(name), own) for name, own in one.items()]
        elif isinstance(one, str | os.PathLike):
            short = Path(one).name if os.path.isdir(one) else Path(one).stem  # noqa: PTH112 - any length
            pairs.append(
                (
                    short
                    if short and sum(Path(one).stem == path.stem for path in paths) == 1
                    else os.fspath(one),
                    one,
                )
            )
        else:
            pairs.append(("data", one))
    pairs += [("text", [text] if isinstance(text, str) else list(text))] if text else []
    if not pairs:
        raise OptionError("there is nothing to look at; give DATA, or --text")
    named: dict[str, object] = {}
    for number, (name, one) in enumerate(pairs, 1):
        name = name.encode(errors="replace").decode()
        named[f"{name} {number}" if name in (*named, PROBE) else name] = one
    return named


def _about(seen: Observation) -> dict[str, Any]:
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


def _notes(subject: Subject, observations: Sequence[Observation]) -> list[str]:
    notes = []
    for about in map(_about, observations):
        if broken := about["unreadable"]:
            notes.append(
                f"Left out {len(broken)} of {about['name']} that could not be read: {some(broken, 3)}."
            )
        if about["truncated"]:
            notes.append(
                f"{about['truncated']} of {about['name']} were truncated; --max-length sets the limit."
            )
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


def _printed(summary: dict[str, Any], found: Sequence[Finding]) -> str:
    several = len(summary["datasets"]) > 1
    sentences = [
        f"{one.dataset}: " * (several and one.dataset not in (None, PROBE)) + one.text for one in found
    ]
    if (rest := len(sentences) - _FINDINGS_PRINTED) > 0:
        sentences[_FINDINGS_PRINTED:] = [f"The report has {rest} more."]
    rows = [("Findings" * (place == 0), sentence) for place, sentence in enumerate(sentences)]
    return report_text.aligned([*_headline(summary), *rows, *(("Note", note) for note in summary["notes"])])


def _page(
    subject: Subject,
    summary: dict[str, Any],
    found: Sequence[Finding],
    tables: Tables,
    datasets: Sequence[Dataset],
    inputs: Sequence[tuple[str, Example]],
    narrowed: tuple[set[int], set[int]],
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
        if subject.mixtures and dataset != PROBE and isinstance(own, TextPreprocessing):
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
        _headline(summary), summary["notes"], found, tables, shown, kept, pictures, subject.class_token
    )
