"""`compare`: the quality and speed of several models, side by side."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from lissom.api.load import PathLike, is_lissoms, load
from lissom.api.outputs import Inputs, checked_file
from lissom.api.tables import TABLE_SUFFIXES, write_table
from lissom.data.batch import Batch
from lissom.data.entities import trimmed
from lissom.data.labels import UNLABELLED, Classes, present
from lissom.data.pool import Reader, nothing_readable
from lissom.data.sources import Example, TableOptions, drawn, queries_of, source_for
from lissom.errors import ModelError, OptionError, UnreadableError, some
from lissom.metrics.classification import assess_answers
from lissom.metrics.entities import assess_spans
from lissom.metrics.metric import Truth
from lissom.metrics.spans import Span
from lissom.models.adapted import Adapted
from lissom.models.model import Model
from lissom.report import pages, text
from lissom.report.progress import showing_progress
from lissom.results import Estimate, Quality
from lissom.runtime import atomic
from lissom.runtime.backends import Runner, Startable
from lissom.runtime.entities import Found
from lissom.runtime.program import Program
from lissom.runtime.saved import SavedModel
from lissom.runtime.serving import ServedModel
from lissom.runtime.timing import MOST_TIMED, quick_time, summarise, time_in_turns, timing_batches
from lissom.runtime.workload import Workload
from lissom.search.labelling import Tagged, labelling_of

_TIMING_SECONDS = 40
_COLUMNS = {"nDCG@10": "ndcg_at_10", "ranking kept": "ranking_kept", "entity F1": "entity_f1"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """`table` has a row for each model, and `classes` one for each class. In a notebook it shows both."""

    table: pd.DataFrame
    classes: pd.DataFrame
    notes: list[str]

    @property
    def html(self) -> str:
        return pages.compare_page(self.table, self.classes, self.notes)

    def __repr__(self) -> str:
        # A column for each model fits a terminal better.
        sideways = self.table.map(
            lambda cell: f"{cell:.2f}" if isinstance(cell, float) else text.printable(cell)
        )
        return "\n".join([sideways.T.to_string(header=False), *map(text.printable, self.notes)])

    def _repr_html_(self) -> str:
        return pages.in_frame(self.html)


def compare(
    *models: object,
    data: object,
    out: PathLike | None = None,
    only_classes: bool = False,
    no_labels: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    label_column: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = 8,
    device: str | None = None,
    threads: int | None = None,
    quiet: bool = False,
    **overrides: Any,
) -> Comparison:
    """Scores and times each model against the first, on the same inputs and in the same run.

    Slimmed models run on their tuned runtime, and others in PyTorch. `overrides`, as for `load`, apply to
    those others. `out` is a .csv or .jsonl file for the table, or an .html file for the report.
    """
    if len(models) == 1 and isinstance(models[0], list | tuple):
        models = tuple(models[0])
    if len(models) < 2:
        raise OptionError("give at least two models to compare")
    if (limit is not None and limit < 1) or seed < 0:
        raise OptionError("--limit must be above zero, and --seed must not be negative")
    read = Inputs.of([*models, *overrides.values()], [data])
    target = None if out is None else checked_file(out, (*TABLE_SUFFIXES, ".html"), read)
    workload = Workload.of(batch_size, threads, device)
    with showing_progress(not quiet, chatty=False) as announce:
        loaded = []
        for number, model in enumerate(models, 1):
            announce(f"Loading the models ({number} of {len(models)})")
            own = {} if is_lissoms(model) else overrides
            loaded.append(load(model, batch_size=batch_size, device=device, threads=threads, **own))
    names = [
        os.fspath(m) if isinstance(m, str | os.PathLike) else own.source.name
        for m, own in zip(models, loaded, strict=True)
    ]
    first, task = loaded[0], loaded[0].task
    for model, name in zip(loaded, names, strict=True):
        same_shape = task in ("classes", "entities") or model.output_shape == loaded[0].output_shape
        if (model.task, model.is_text, same_shape) != (task, first.is_text, True):
            raise ModelError(
                f"{name} does not take and give what {names[0]} does; compare models of one task"
            )

    reading = TableOptions(text_column, image_column, label_column, encoding, pair_column)
    source = source_for(first.preprocessing, reading, task=task, classes=first.classes, labels=not no_labels)
    examples = source.read(data)
    labelling = labelling_of(first.source, examples)
    classes, labels = labelling.classes, labelling.labels
    allowed = present(task, labels) if only_classes else None
    for model in loaded[1:]:
        source_for(model.preprocessing).check_pairs(examples)
    rows = np.sort(drawn(examples, labelling.strata(labels), limit, seed))
    examples, labels = [examples[row] for row in rows], labels[rows]
    with showing_progress(not quiet) as announce:
        passes = [
            _Pass(model, name, examples, classes, allowed, announce)
            for model, name in zip(loaded, names, strict=True)
        ]
    readable = np.all([one.readable for one in passes], axis=0)
    if not readable.any():
        raise nothing_readable({name: reason for one in passes for name, reason in one.unreadable.items()})
    outputs, labels = [one.outputs[readable] for one in passes], labels[readable]
    truth = labels if (labels != UNLABELLED).sum() > (task != "classes") else None
    good = [example for example, ok in zip(examples, readable, strict=True) if ok]
    if task == "classes":
        scores = [assess_answers(answers, outputs[0], truth, classes.names) for answers in outputs]
    elif task == "entities":
        gold = [cast(Tagged, labelling).gold.spans[row] for row in rows[readable]]
        scores = [assess_spans(spans.tolist(), outputs[0].tolist(), gold) for spans in outputs]
    else:
        tensors = [*map(torch.from_numpy, outputs)]
        metric = labelling.metric(whole := Truth(tensors[0], labels, None, queries_of(good)))
        scores = [metric.assess(own, whole._replace(labels=truth)) for own in tensors]

    table = pd.DataFrame({"model": names, "inputs": len(good)}).join(_qualities(scores))
    if any(model.source.detector for model in loaded):
        table["unfamiliar"] = [
            one.unfamiliar if model.source.detector else np.nan
            for one, model in zip(passes, loaded, strict=True)
        ]
    with showing_progress(not quiet) as announce:
        table = table.join(_speeds(loaded, good, workload, announce))
    by_class = pd.DataFrame({"class": row.name, "inputs": row.inputs} for row in scores[0].classes)
    for name, score in zip(names, scores, strict=True):
        by_class.insert(
            len(by_class.columns), name, [row.slimmed for row in score.classes], allow_duplicates=True
        )
    notes = [
        f"Times are for batches of {batch_size} on {workload.hardware}, with {workload.threads} threads."
    ]
    if not readable.all():
        broken = [example.name for example, ok in zip(examples, readable, strict=True) if not ok]
        notes.append(f"Left out {len(broken)} that could not be read: {some(broken, 3)}.")
    if truncated := max(one.truncated for one in passes):
        notes.append(f"{truncated} input(s) were truncated.")
    if not only_classes and len({len(model.classes) for model in loaded}) > 1:
        notes.append(
            "The models choose among different numbers of classes; --only-classes limits them alike."
        )
    result = Comparison(table, by_class, notes)
    if target:
        with atomic.new_file(target) as file:
            if target.suffix.lower() == ".html":
                file.write_text(result.html, "utf-8")
            else:
                write_table(table, file)
    return result


class _Pass:
    """One model's outputs. Of a classifier, only its answer among the first model's `classes`, or -1.

    Of a token classifier, its spans.
    """

    def __init__(
        self,
        model: ServedModel,
        name: str,
        examples: list[Example],
        classes: Classes,
        allowed: list[int] | None,
        announce: Callable[[str], None],
    ) -> None:
        decides, places = model.task == "classes", model.classes.places_in(classes)
        eligible = np.flatnonzero(np.ones(len(places)) if allowed is None else np.isin(places, allowed))
        if decides and not (places[eligible] >= 0).any():
            raise ModelError(f"{name} has none of the first model's classes; name them alike with --labels")
        self.readable, self.truncated, self.unfamiliar = np.zeros(len(examples), bool), 0, 0
        self.unreadable: dict[str, str] = {}
        tags = model.task == "entities"
        self.outputs = np.zeros(
            (len(examples), *(() if decides or tags else model.output_shape)),
            object if tags else int if decides else np.float32,
        )
        announce(f"Running {name}")
        for row, answer in enumerate(model.find_entities(examples) if tags else model.answer(examples)):
            announce(f"Running {name} ({row + 1:,} of {len(examples):,} inputs)")
            if isinstance(answer, UnreadableError):
                self.unreadable[examples[row].name] = str(answer)
                continue
            self.readable[row] = True
            self.unfamiliar += answer.unfamiliar
            if isinstance(answer, Found):
                spans = (Span(one["start"], one["end"], one["label"]) for one in answer.entities)
                self.outputs[row] = {trimmed(str(examples[row].fetch()), span) for span in spans}
            else:
                self.outputs[row] = (
                    places[eligible[answer.output[eligible].argmax()]] if decides else answer.output
                )
                self.truncated += answer.truncated


def _qualities(scores: list[Quality]) -> pd.DataFrame:
    rows = []
    for score in scores:
        row = {}
        if score.by_labels or score.measure == "ranking kept":
            name = _COLUMNS.get(score.measure, "accuracy")
            loss = Estimate(0.0, 0.0, 0.0) if score is scores[0] else score.loss
            row = {name: score.score, "lost": loss.value, "lost_low": loss.low, "lost_high": loss.high}
        row[score.agreement_measure.replace(" ", "_")] = score.agreement.value
        if score.recall and score.neighbours:
            row |= {"recall_at_10": score.recall.value, "neighbours_kept": score.neighbours.value}
        rows.append(row)
    return pd.DataFrame(rows)


def _program(model: object, example: Batch) -> Startable:
    if isinstance(model, SavedModel):
        return model.stages[0]
    from lissom.models.loading import compressible

    assert isinstance(model, Model)
    return Program(compressible(model)[1] if isinstance(model.module, Adapted) else model.module, example)


def _speeds(
    models: Sequence[ServedModel],
    examples: list[Example],
    workload: Workload,
    announce: Callable[[str], None],
) -> pd.DataFrame:
    """The first model is also timed on each other's runtime, so that the runtime's share of a gain shows."""
    first = models[0]
    announce("Timing the models")
    most = 30 if first.is_text else 7
    # Files are often in order of class, and an adaptive model's time depends on the class.
    sample = [examples[row] for row in np.random.default_rng(0).permutation(len(examples))[:MOST_TIMED]]
    runners: dict[object, Runner] = {index: model.runner for index, model in enumerate(models)}
    batches: dict[object, list[Batch]] = {}
    sweeps: dict[object, list[Batch]] = {}
    varies = [model.is_adaptive or bool(model.counts["escalated"]) for model in models]
    for index, model in enumerate(models):
        own = sample if varies[index] else sample[: most * workload.batch_size]
        pool = Reader(model.preprocessing, workload.threads).read(own, np.zeros(len(own)))
        batches[index] = timing_batches(pool, workload)
        sweeps |= {index: batches[index]} if varies[index] else {}
    if not first.is_adaptive and (engines := {model.engine for model in models} - {first.engine}):
        engines = set((program := _program(first.source, batches[0][0])).able_to_run(engines))
        runners |= {engine: program.start(engine, workload) for engine in engines}
        batches |= dict.fromkeys(engines, batches[0])
    turn_ms = workload.batch_size * sum(
        quick_time(runner, batches[key][0]) for key, runner in runners.items()
    )
    turns = int(np.clip(_TIMING_SECONDS * 1000 / turn_ms, 5, most))
    swept = time_in_turns(
        runners,
        batches,
        turns,
        sweeps,
        lambda turn: announce(f"Timing the models (turn {turn + 1} of {turns})"),
    )
    times = {key: summarise("", ms, key in sweeps) for key, ms in swept.items()}
    return pd.DataFrame(
        {
            "runtime": model.runtime,
            "ms": times[index].ms,
            "ms_low": times[index].low,
            "ms_high": times[index].high,
            "speedup": times[0].ms / times[index].ms,
            "speedup_same_runtime": times[0 if model.engine == first.engine else model.engine].ms
            / times[index].ms
            if model.engine in (first.engine, *times)
            else np.nan,
        }
        for index, model in enumerate(models)
    )
