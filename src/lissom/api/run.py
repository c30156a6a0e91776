"""`run`: a model's answers for some inputs."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from lissom.api.load import PathLike, load
from lissom.api.tables import TABLE_SUFFIXES, checked_target, write_table
from lissom.data import sources
from lissom.errors import OptionError
from lissom.runtime import atomic


def run(
    model: object, *inputs: object, output: PathLike | None = None, top: int = 1, **options: Any
) -> pd.DataFrame:
    """A row for each photo in `inputs`: `input`, `label`, `probability` and `error`.

    With `top` above 1 the runners-up follow, as `label_2`, `probability_2` and so on. A photo that cannot
    be read keeps its row, with only the `error`. `output` is a .csv or .jsonl file for the table, or a
    .npy file for the logits (inputs, classes), NaN where one failed. `options` are as for `load`.
    """
    if not inputs or top < 1:
        raise OptionError("give at least one input, and a --top of at least 1")
    target = None if output is None else checked_target(output, (*TABLE_SUFFIXES, ".npy"))
    examples = [example for data in inputs for example in sources.read(data, whole=True)]
    loaded = load(model, **options)
    names, wants_logits = loaded.labels, target is not None and target.suffix.lower() == ".npy"
    logits = np.full((len(examples) if wants_logits else 0, len(names)), np.nan, np.float32)
    ranks = ["", *(f"_{rank}" for rank in range(2, min(top, len(names)) + 1))]

    rows = []
    for index, (example, answer) in enumerate(zip(examples, loaded.answer(examples), strict=True)):
        row: dict[str, object] = {"input": example.name}
        if isinstance(answer, np.ndarray):
            shares, places = torch.from_numpy(answer).softmax(0).topk(len(ranks))
            for rank, share, place in zip(ranks, shares.tolist(), places.tolist(), strict=True):
                row |= {f"label{rank}": names[place], f"probability{rank}": round(share, 6)}
            if wants_logits:
                logits[index] = answer
        else:
            row["error"] = str(answer)
        rows.append(row)
    columns = [
        "input",
        *(f"{column}{rank}" for rank in ranks for column in ("label", "probability")),
        "error",
    ]
    table = pd.DataFrame(rows, columns=columns)

    if target:
        with atomic.new_file(target) as file:
            if wants_logits:
                with file.open("wb") as handle:
                    np.save(handle, logits)
            else:
                write_table(table, file)
    return table
