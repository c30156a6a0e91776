"""`inspect`: what the heads and experts of a model do."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lissom.api.decisions import Decisions
from lissom.api.inspect_report import dataset_record, notes_on, page_of, printed
from lissom.api.inspection import Inspection
from lissom.api.language_options import LanguageOptions, refuse_given
from lissom.api.load import Overrides, PathLike, find_language_model, load, open_model
from lissom.api.outputs import Inputs, checked_folder
from lissom.api.result import in_new_folder
from lissom.api.tables import write_table
from lissom.data import hub
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.sources import Example, TableOptions, source_for
from lissom.data.texts import TextPreprocessing
from lissom.errors import OptionError
from lissom.inspection import views
from lissom.inspection.dataset import Dataset
from lissom.inspection.findings import findings
from lissom.inspection.records import REPEATED_TOKENS, Tables
from lissom.inspection.study import Study
from lissom.inspection.subject import Subject
from lissom.inspection.views import Numbers
from lissom.models.convert import anatomy_of
from lissom.models.model import Model
from lissom.nn import Encoder, PatchSpec
from lissom.report import figures as report_figures
from lissom.report.inspect_page import main_figures
from lissom.report.progress import showing_progress
from lissom.results import Task
from lissom.runtime.in_pytorch import precision_name
from lissom.runtime.interrupts import Interrupts
from lissom.runtime.workload import Workload, torch_threads, versions
from lissom.training.processes import joined

_OPEN_GATES = "The heads are those of the last stage, with any gates open."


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
    pair_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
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
    reading, options = LanguageOptions(precision, no_special_tokens, chat_template), Overrides.of(overrides)
    if (limit is not None and limit < 1) or min(seed, sample) < 0 or (exact and not sample):
        raise OptionError(
            "--limit must be above zero, as must --sample for --exact; --seed must not be negative"
        )
    if figures not in (None, "svg", "pdf"):
        raise OptionError(f"--figures is svg or pdf, not {figures!r}")
    sources = Inputs.of([model, *overrides.values()], data)
    target = None if out is None else checked_folder(out, "inspect", sources)

    def read(preprocessing: Preprocessing, task: Task | None = None) -> list[Dataset]:
        if text and not isinstance(preprocessing, TextPreprocessing):
            raise OptionError("--text is for models of text, and this one takes photos")
        table = TableOptions(text_column, image_column, None, encoding, pair_column)
        source = source_for(preprocessing, table, task=task)
        return [Dataset.drawn(name, source.read(one), limit, seed) for name, one in named.items()]

    with (
        joined(workload.device) as processes,
        showing_progress(processes.is_main and not quiet) as announce,
        torch_threads(workload.threads),
    ):
        workload = replace(workload, device=processes.device(workload.device))
        announce("Loading the model")
        if language := find_language_model(model, options):
            datasets = read(documents := reading.documents(language, options))
            decoder = language.open(
                reading.dtype(language.dtype, workload.device), workload.device, True, max_memory
            )
            opened = language.as_model(decoder, documents)
        else:
            reading.refuse_for_encoder()
            refuse_given("an encoder", max_memory=max_memory)
            opened = open_model(model, options, any_head=True, needs_anatomy=True)
            takes_pairs = getattr(opened.preprocessing, "pairs", "refused") != "refused"
            has_own_columns = takes_pairs or opened.task in ("embedding", "entities")
            datasets = read(opened.preprocessing, opened.task if has_own_columns else None)
        adaptive, name, revision = opened.is_adaptive, opened.name, opened.revision
        if not language:
            dtype = reading.dtype(torch.float32, workload.device)
            opened = _ready(opened, datasets[0].examples[0], dtype, workload.device)
        subject = Subject.of(opened)
        if not subject.mixtures and (no_attention or not subject.layers):
            raise OptionError("the model has no experts, so without attention there is nothing to inspect")
        numbers = {number for one in subject.layers.values() for number in one.numbers}
        narrowed = views.chosen("layers", layers, subject.layers), views.chosen("heads", heads, numbers)
        study = Study(subject, workload, not no_attention, sample, exact, seed, announce)
        observations = study.observe(datasets, processes)
        if not processes.is_main:
            return None  # type: ignore[return-value]
        tables = study.tables(observations)

        decided = _decisions(model, options, workload, datasets, announce) if adaptive else {}
        tables |= _decision_tables(decided)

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
            "datasets": [dataset_record(seen) for seen in observations],
            "decisions": {title: one.headline for title, one in decided.items()},
            "notes": [*opened.notes, *notes_on(subject, observations)] + [_OPEN_GATES] * adaptive,
            "findings": [asdict(finding) for finding in found],
        }
        inputs = views.shown_inputs(subject, observations, every=not data)
        repeats = [views.shown_repeats(subject, seed)] if subject.is_text and not no_attention else []
        page = page_of(
            subject,
            summary,
            found,
            tables,
            datasets,
            inputs + repeats,
            narrowed,
            [one.section(title) for title, one in decided.items()],
        )

        def finish(place: Path) -> Inspection:
            for title, table in tables.items():
                write_table(table, place / f"{title}.csv")
            for title, figure in main_figures(tables).items() if figures else ():
                report_figures.write(figure, place / f"{title}.{figures}", str(figures))
            return Inspection(
                place, sources, summary, printed(summary, found), page, tables, subject, inputs[0][1]
            )

    with Interrupts() as interrupts:
        (result := in_new_folder(finish, target)).deliver(target, interrupts)
    return result


def _ready(model: Model, first: Example, dtype: torch.dtype, device: str) -> Model:
    """The model with any gates open and, if it takes any size, at that of the `first` ready tensor."""
    anatomy, takes = model.anatomy, model.preprocessing
    if isinstance(model.module, Encoder):
        model = model.with_module(copy.deepcopy(model.module.dequantised().changed(gates=())))
    elif (
        anatomy
        and isinstance(takes, ImagePreprocessing)
        and "float" in str(getattr(item := first.fetch(), "dtype", ""))
    ):
        size = tuple(item.shape[-2:])  # type: ignore[attr-defined]
        resized = anatomy_of(anatomy.model, size)
        if size != takes.size and isinstance(stem := resized.spec.stem, PatchSpec) and stem.image == size:
            model = model.with_anatomy(resized.giving_tokens() if model.task == "tokens" else resized)
            model = replace(model, preprocessing=replace(takes, size=size, resize=size))
    model.module.to(device, dtype)
    return model


def _decisions(
    model: object,
    options: Overrides,
    workload: Workload,
    datasets: list[Dataset],
    announce: Callable[[str], None],
) -> dict[str, Decisions]:
    loaded, decided = load(model, **asdict(workload), **vars(options)), {}
    for dataset in datasets:
        examples = [dataset.examples[row] for row in sorted(dataset.order)]
        announce(f"Following the decisions on {dataset.name}")
        decided[dataset.name] = Decisions(loaded, examples)
    return decided


def _decision_tables(decided: dict[str, Decisions]) -> Tables:
    parts = (
        {"decisions": "table", "costs": "inputs", "usage": "usage", "class_costs": "classes"}
        if decided
        else {}
    )
    return {
        title: pd.concat({name: getattr(one, part) for name, one in decided.items()}, names=["dataset", None])
        .reset_index("dataset")
        .reset_index(drop=True)
        for title, part in parts.items()
    }


def _named(data: Sequence[object], text: str | Sequence[str] | None) -> dict[str, object]:
    """A path is named by its last part, or in full if another's is the same."""
    stems = [Path(one).stem for one in data if isinstance(one, str | os.PathLike)]
    pairs: list[tuple[str, object]] = []
    for one in data:
        if isinstance(one, Mapping):
            pairs += [(str(name), own) for name, own in one.items()]
        elif hub.is_hub(one):
            pairs.append((str(one).removeprefix(hub.PREFIX), one))
        elif isinstance(one, str | os.PathLike):
            short = Path(one).name if os.path.isdir(one) else Path(one).stem  # noqa: PTH112 - any length
            unique = short and stems.count(Path(one).stem) == 1
            pairs.append((short if unique else os.fspath(one), one))
        else:
            pairs.append(("data", one))
    pairs += [("text", [text] if isinstance(text, str) else list(text))] if text else []
    if not pairs:
        raise OptionError("there is nothing to look at; give DATA, or --text")
    named: dict[str, object] = {}
    for number, (name, one) in enumerate(pairs, 1):
        name = name.encode(errors="replace").decode()
        named[f"{name} {number}" if name in (*named, REPEATED_TOKENS) else name] = one
    return named
