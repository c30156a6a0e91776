"""Writing a table in the format that a file's name asks for."""

import csv
import io
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson
import pandas as pd

from lissom.report.text import for_spreadsheet

TABLE_SUFFIXES = (".csv", ".jsonl")


def write_csv(
    table: pd.DataFrame, stream: BinaryIO, header: bool = True, vectors: np.ndarray | None = None
) -> None:
    """The `vectors` (rows, width) take the place of the table's embeddings, over many columns."""
    if vectors is None:
        for_spreadsheet(table).to_csv(stream, index=False, header=header, errors="replace")
        return
    # pandas would take longer to write a vector than a model takes to make it.
    cells = for_spreadsheet(table.drop(columns="embedding")).astype("string").fillna("")
    if header:
        stream.write(
            _line([*cells.columns, *(f"embedding_{place}" for place in range(vectors.shape[1]))]) + b"\n"
        )
    for row, vector in zip(cells.to_numpy().tolist(), vectors, strict=True):
        values = orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].replace(b"null", b"")
        stream.write(b"%b,%b\n" % (_line(row), values))


def _line(cells: list[str]) -> bytes:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().removesuffix("\r\n").encode(errors="replace")


def write_lines(table: pd.DataFrame, stream: BinaryIO) -> None:
    stream.write(table.to_json(orient="records", lines=True, date_format="iso", default_handler=str).encode())


def write_table(table: pd.DataFrame, file: Path) -> None:
    with file.open("wb") as stream:
        (write_csv if file.suffix.lower() == ".csv" else write_lines)(table, stream)
