"""`run`: a model's answers for some inputs."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import batched, compress, islice
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from lissom.api.load import PathLike, load
from lissom.api.outputs import Inputs, checked_file
from lissom.api.tables import TABLE_SUFFIXES, write_csv, write_lines
from lissom.data.sources import Example, TableOptions, is_literal_text, source_for
from lissom.data.tables import names_in
from lissom.errors import OptionError, legible
from lissom.metrics.probabilities import sigmoid, softmax
from lissom.report.text import for_terminal
from lissom.results import Task
from lissom.runtime import atomic
from lissom.runtime.entities import Found
from lissom.runtime.serving import Answer, ServedModel

_ROWS_A_PART, _VALUES_A_PART = 4096, 4_000_000


def run(
    model: object,
    *inputs: object,
    out: PathLike | None = None,
    top: int = 1,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each photo or text in `inputs`: the `input`, its answer, and an `error` if it is unreadable.

    A classifier's answer is a `label` and its `probability`; with `top` above 1, `label_2` and so on
    follow. A token classifier's is its `entities`. A table's other columns come last.
    `out` is a .csv or .jsonl file for the table, or a .npy file for the raw outputs (inputs, ...),
    NaN where an input failed. `options` are as for `load`.
    """
    parts = run_in_parts(
        model,
        *inputs,
        out=out,
        top=top,
        text_column=text_column,
        pair_column=pair_column,
        image_column=image_column,
        encoding=encoding,
        **options,
    )
    return pd.concat(list(parts), ignore_index=True)


def run_in_parts(
    model: object,
    *inputs: object,
    out: PathLike | None = None,
    top: int = 1,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    terminal: BinaryIO | None = None,
    **options: Any,
) -> Iterator[pd.DataFrame]:
    """The table of `run`, some rows at a time. With no `out`, they are shown on any `terminal`, as CSV."""
    if not inputs or top < 1:
        raise OptionError("give at least one input, and a --top of at least 1")
    read = Inputs.of([model, *options.values()], inputs)
    target = None if out is None else checked_file(out, (*TABLE_SUFFIXES, ".npy"), read)
    loaded, suffix = load(model, **options), target.suffix.lower() if target else ".csv"
    if loaded.task == "tokens" and suffix != ".npy":
        raise OptionError("patch features do not fit in a table; write them with -o FILE.npy")
    if loaded.task == "entities" and suffix == ".npy":
        raise OptionError("entities do not fit in an array; write them with -o FILE.jsonl or FILE.csv")
    reading = TableOptions(text_column, image_column, None, encoding, pair_column)
    source = source_for(
        loaded.preprocessing,
        reading,
        task=loaded.task,
        classes=loaded.classes,
        whole=True,
        answers=True,
        keeps_columns=True,
    )
    examples = [
        example
        for data in inputs
        for example in source.read([data] if loaded.is_text and is_literal_text(data) else data)
    ]
    parts = _tagged(loaded, examples) if loaded.task == "entities" else _answered(loaded, examples, top)
    parts = _with_kept_columns(parts, examples)
    with ExitStack() as stack:
        stream = terminal
        if target:
            stream = stack.enter_context(stack.enter_context(atomic.new_file(target)).open("wb"))
        if stream and suffix == ".npy":
            shape = (len(examples), *loaded.output_shape)
            np.lib.format.write_array_header_1_0(
                stream, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
        for number, (table, outputs) in enumerate(parts):
            if stream and suffix == ".npy":
                stream.write(outputs.astype("<f4", copy=False).data)
            elif stream and suffix == ".jsonl":
                write_lines(table, stream)
            elif stream:
                vectors = outputs if loaded.task == "embedding" else None
                cells = table.assign(entities=_as_json) if loaded.task == "entities" else table
                write_csv(cells if target else for_terminal(cells), stream, not number, vectors)
            yield table


def _with_kept_columns(
    parts: Iterator[tuple[pd.DataFrame, np.ndarray]], examples: list[Example]
) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """One that is named as an answer is, such as `label`, becomes `input_label`."""
    names, remaining = names_in(one.cells for one in examples), iter(examples)
    for table, outputs in parts:
        rows, columns = [*islice(remaining, len(table))], dict[str, pd.Series]()
        for name in names:
            title, taken = legible(name).strip(), {own.casefold() for own in (*table, *columns)}
            while title.casefold() in taken or ("embedding" in table and title.startswith("embedding_")):
                title = f"input_{title}"
            # As objects, so that a gap does not turn long ids into floats.
            columns[title] = pd.Series([one.cells.get(name) for one in rows], dtype=object)
        yield table.join(pd.DataFrame(columns)) if names else table, outputs


def _answered(
    model: ServedModel, examples: list[Example], top: int
) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """Rows of the table, and their raw outputs (rows, ...), NaN where an input failed."""
    size = int(np.clip(_VALUES_A_PART // math.prod(model.output_shape), 1, _ROWS_A_PART))
    answers, of_pairs = model.answer(examples), any(example.pair for example in examples)
    for start in range(0, len(examples), size):
        own = examples[start : start + size]
        names = [legible(example.pair.first) if example.pair else example.name for example in own]
        outputs = np.full((len(names), *model.output_shape), np.nan, np.float32)
        errors, (truncated, unfamiliar) = dict[int, str](), np.zeros((2, len(names)), bool)
        for row, answer in enumerate(islice(answers, size)):
            if isinstance(answer, Answer):
                outputs[row], truncated[row], unfamiliar[row] = answer
            else:
                errors[row] = str(answer)
        columns: dict[str, Any] = (
            {"text_pair": [one.pair and legible(one.pair.second) for one in own]} if of_pairs else {}
        )
        scores = model.activated(outputs)
        columns |= _columns(model.task, scores if model.task == "regression" else outputs, model.labels, top)
        columns |= {"truncated": truncated} if model.is_text else {}
        columns |= {"unfamiliar": unfamiliar} if model.source.detector else {}
        table = pd.DataFrame(columns, range(len(names)))
        table = table.drop(list(errors)).reindex(table.index)
        table.insert(0, "input", names)
        yield table.assign(error=pd.Series(errors, dtype="str")), scores


def _tagged(model: ServedModel, examples: list[Example]) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """As `_answered`, with no raw outputs."""
    columns = ["input", "entities", *["unfamiliar"] * bool(model.source.detector), "error"]
    for part in batched(
        zip(examples, model.find_entities(examples), strict=True), _ROWS_A_PART, strict=False
    ):
        rows = [
            {"input": one.name} | (found._asdict() if isinstance(found, Found) else {"error": str(found)})
            for one, found in part
        ]
        yield pd.DataFrame(rows, columns=columns).astype({"error": "str"}), np.empty(0)


def _as_json(table: pd.DataFrame) -> pd.Series:
    return table["entities"].map(json.dumps, na_action="ignore")


def _columns(task: Task, outputs: np.ndarray, names: list[str], top: int) -> dict[str, Any]:
    if task == "classes":
        shares, columns = softmax(outputs.astype(float)).round(6), dict[str, Any]()
        for rank, places in enumerate(np.argsort(-outputs, kind="stable")[:, :top].T, 1):
            suffix = f"_{rank}" if rank > 1 else ""
            columns[f"label{suffix}"] = [names[place] for place in places]
            columns[f"probability{suffix}"] = shares[np.arange(len(shares)), places]
        return columns
    if task == "multi-label":
        given = ["; ".join(compress(names, row > 0)) for row in outputs]
        each = zip(names, sigmoid(outputs.astype(float)).round(6).T, strict=True)
        return {"labels": given, **{f"probability_{name}": shares for name, shares in each}}
    if task == "regression":
        each = zip(names, outputs.astype(float).T, strict=True)
        return {f"value_{name}" if len(names) > 1 else "value": values for name, values in each}
    return {"embedding": list(outputs)} if task == "embedding" else {}
