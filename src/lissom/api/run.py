"""`run`: a model's answers for some inputs."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lissom.api.load import PathLike, load
from lissom.api.tables import TABLE_SUFFIXES, checked_target, write_table
from lissom.data import hub, text_files
from lissom.errors import OptionError
from lissom.results import Task
from lissom.runtime import atomic
from lissom.runtime.model import Answer, source_for


def run(
    model: object,
    *inputs: object,
    out: PathLike | None = None,
    top: int = 1,
    text_column: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each photo or text in `inputs`: the `input`, its answer, and an `error` if it is unreadable.

    A classifier's answer is a `label` and its `probability`; with `top` above 1, `label_2` and so on
    follow. `out` is a .csv or .jsonl file for the table, or a .npy file for the raw outputs (inputs, ...),
    NaN where an input failed. `options` are as for `load`.
    """
    if not inputs or top < 1:
        raise OptionError("give at least one input, and a --top of at least 1")
    target = None if out is None else checked_target(out, (*TABLE_SUFFIXES, ".npy"))
    loaded = load(model, **options)
    names, raw = loaded.labels, target is not None and target.suffix.lower() == ".npy"
    if loaded.task == "tokens" and not raw:
        raise OptionError("patch features do not fit in a table; write them with -o FILE.npy")
    source = source_for(loaded.preprocessing, text_column, None, whole=True)
    examples = [
        example
        for data in inputs
        for example in source.read([data] if loaded.is_text and _is_text(data) else data)
    ]
    outputs = np.full((len(examples) if raw else 0, *loaded.output_shape), np.nan, np.float32)

    rows = []
    for index, (example, answer) in enumerate(zip(examples, loaded.answer(examples), strict=True)):
        row: dict[str, object] = {"input": example.name}
        if isinstance(answer, Answer):
            row |= _cells(loaded.task, answer.output, names, top) | {"truncated": answer.truncated}
            if raw:
                outputs[index] = answer.output
        else:
            row["error"] = str(answer)
        rows.append(row)
    answers = _cells(loaded.task, np.zeros(loaded.output_shape, np.float32), names, top)
    table = pd.DataFrame(rows, columns=["input", *answers, *["truncated"] * loaded.is_text, "error"])

    if target:
        with atomic.new_file(target) as file:
            if raw:
                with file.open("wb") as handle:
                    np.save(handle, outputs)
            else:
                write_table(table, file)
    return table


def _is_text(data: object) -> bool:
    """Whether this is a text itself. One that looks like a file's name is taken for one, even if mistyped."""
    if not isinstance(data, str) or (hub.is_hub(data) and " " not in data) or os.path.exists(data):  # noqa: PTH110 - Path.exists fails on a long text
        return False
    return (
        " " in data or Path(data).suffix.lower() not in text_files.TEXT_SUFFIXES | text_files.TABLE_SUFFIXES
    )


def _cells(task: Task, output: np.ndarray, names: list[str], top: int) -> dict[str, object]:
    if task == "classes":
        shares, places = torch.from_numpy(output).softmax(0).topk(min(top, len(names)))
        cells: dict[str, object] = {}
        for rank, (share, place) in enumerate(zip(shares.tolist(), places.tolist(), strict=True), 1):
            suffix = f"_{rank}" if rank > 1 else ""
            cells |= {f"label{suffix}": names[place], f"probability{suffix}": round(share, 6)}
        return cells
    if task == "multi-label":
        given = "; ".join(name for name, logit in zip(names, output, strict=True) if logit > 0)
        each = zip(names, torch.from_numpy(output).sigmoid().tolist(), strict=True)
        return {"labels": given, **{f"probability_{name}": round(share, 6) for name, share in each}}
    if task == "regression":
        return {
            f"value_{name}" if len(names) > 1 else "value": x
            for name, x in zip(names, output.tolist(), strict=True)
        }
    return {"embedding": output} if task == "embedding" else {}
