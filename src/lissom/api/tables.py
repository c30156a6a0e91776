"""Writing a table in the format that a file's name asks for."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import csv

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
    cells = for_spreadsheet(table.drop(columns="embedding")).astype("string")
    columns = {name: pyarrow.array(own) for name, own in cells.items()}
    columns |= {
        f"embedding_{place}": pyarrow.array(own, from_pandas=True) for place, own in enumerate(vectors.T)
    }
    csv.write_csv(
        pyarrow.table(columns), stream, csv.WriteOptions(include_header=header, quoting_header="none")
    )


def write_lines(table: pd.DataFrame, stream: BinaryIO) -> None:
    stream.write(table.to_json(orient="records", lines=True).encode())


def write_table(table: pd.DataFrame, file: Path) -> None:
    with file.open("wb") as stream:
        (write_csv if file.suffix.lower() == ".csv" else write_lines)(table, stream)
