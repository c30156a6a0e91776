"""`compare`: the quality and speed of several models, side by side."""

import os
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from lissom import quality
from lissom.api.load import PathLike, is_lissoms, load
from lissom.api.tables import TABLE_SUFFIXES, checked_target, write_table
from lissom.data import sources, splits
from lissom.data.images import Batch
from lissom.data.labels import UNLABELLED, present
from lissom.data.pool import decode
from lissom.errors import DataError, ModelError, OptionError, some
from lissom.families.convert import anatomy_of, convert
from lissom.nn import Encoder
from lissom.report import pages, text
from lissom.runtime import atomic
from lissom.runtime.backends import Program, Runner
from lissom.runtime.model import Model
from lissom.runtime.selection import on_device
from lissom.runtime.timing import summarise, time_in_turns
from lissom.runtime.workload import Workload

_TURNS = 9
_FAILED = -2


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
    output: PathLike | None = None,
    only_classes: bool = False,
    no_labels: bool = False,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = 8,
    device: str | None = None,
    threads: int | None = None,
    **overrides: Any,
) -> Comparison:
    """Scores and times each model against the first, on the same inputs and in the same run.

    Slimmed models run on their tuned runtime, and others in PyTorch. `overrides`, as for `load`, apply to
    those others. `output` is a .csv or .jsonl file for the table, or an .html file for the report.
    """
    if len(models) == 1 and isinstance(models[0], list | tuple):
        models = tuple(models[0])
    if len(models) < 2:
        raise OptionError("give at least two models to compare")
    if (limit is not None and limit < 1) or seed < 0:
        raise OptionError("--limit must be above zero, and --seed must not be negative")
    target = None if output is None else checked_target(output, (*TABLE_SUFFIXES, ".html"))
    workload = Workload.of(batch_size, threads, device)
    examples = sources.without_labels(sources.read(data)) if no_labels else sources.read(data)
    loaded = [
        load(
            model,
            batch_size=batch_size,
            device=device,
            threads=threads,
            **({} if is_lissoms(model) else overrides),
        )
        for model in models
    ]
    names = [
        os.fspath(m) if isinstance(m, str | os.PathLike) else own.source.name
        for m, own in zip(models, loaded, strict=True)
    ]

    classes = loaded[0].classes
    labels = classes.match([example.label for example in examples])
    allowed = present(labels) if only_classes else None
    rows = np.sort(splits.draw(labels, limit, seed))
    examples, labels = [examples[row] for row in rows], labels[rows]
    outputs = [
        _answers(model, name, model.classes.places_in(classes), allowed, examples)
        for model, name in zip(loaded, names, strict=True)
    ]
    readable = np.all([answers != _FAILED for answers in outputs], axis=0)
    if not readable.any():
        raise DataError(
            f"none of the inputs can be read, such as {examples[0].name}; give JPEG, PNG or other photos"
        )
    truth = labels[readable] if (labels[readable] != UNLABELLED).any() else None
    scores = [
        quality.assess(answers[readable], outputs[0][readable], truth, classes.names) for answers in outputs
    ]

    good = [example for example, ok in zip(examples, readable, strict=True) if ok]
    table = pd.DataFrame({"model": names, "inputs": len(good)})
    if truth is not None:
        table["accuracy"] = [score.score for score in scores]
        table[["lost", "lost_low", "lost_high"]] = [
            (0, 0, 0),
            *((s.loss.value, s.loss.low, s.loss.high) for s in scores[1:]),
        ]
    table["agreement"] = [score.agreement.value for score in scores]
    table = table.join(_speeds(loaded, good, workload))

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


def _answers(
    model: Model, name: str, places: np.ndarray, allowed: list[int] | None, examples: list[sources.Example]
) -> np.ndarray:
    """Each answer (N,) as one of the first model's classes: -1 for a class that it lacks."""
    eligible = np.flatnonzero(np.ones(len(places)) if allowed is None else np.isin(places, allowed))
    if not (places[eligible] >= 0).any():
        raise ModelError(f"{name} has none of the first model's classes; name them alike with --labels")
    answers = (
        places[eligible[row[eligible].argmax()]] if isinstance(row, np.ndarray) else _FAILED
        for row in model.answer(examples)
    )
    return np.fromiter(answers, np.int64)


def _timing_batches(model: Model, examples: list[sources.Example], workload: Workload) -> list[Batch]:
    decoded = decode(islice(examples, 4 * workload.batch_size), model.preprocessing, workload.threads)
    inputs = [item for item in decoded if isinstance(item, np.ndarray)]
    rows = np.resize(
        np.arange(len(inputs)), (max(1, len(inputs) // workload.batch_size), workload.batch_size)
    )
    return on_device(
        (model.preprocessing.collate([inputs[row] for row in batch]) for batch in rows), workload
    )


def _speeds(models: list[Model], examples: list[sources.Example], workload: Workload) -> pd.DataFrame:
    """The first model is also timed on each other's runtime, so that the runtime's share of a gain shows."""
    first = models[0]
    runners: dict[object, Runner] = {index: model.runner for index, model in enumerate(models)}
    batches: dict[object, list[Batch]] = {
        index: _timing_batches(model, examples, workload) for index, model in enumerate(models)
    }
    if engines := {model.engine for model in models} - {first.engine}:
        source = first.source.model
        program = Program(
            source if isinstance(source, Encoder) else convert(anatomy_of(source)), batches[0][0]
        )
        runners |= {engine: program.start(engine, workload) for engine in engines}
        batches |= dict.fromkeys(engines, batches[0])
    times = {key: summarise("", ms) for key, ms in time_in_turns(runners, batches, _TURNS).items()}
    return pd.DataFrame(
        {
            "runtime": model.runtime,
            "ms": times[index].ms,
            "ms_low": times[index].low,
            "ms_high": times[index].high,
            "speedup": times[0].ms / times[index].ms,
            "speedup_same_runtime": times.get(model.engine, times[0]).ms / times[index].ms,
        }
        for index, model in enumerate(models)
    )
