"""Writing a table in the format that a file's name asks for."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from lissom.api.load import PathLike
from lissom.errors import OptionError, OutputError
from lissom.report.text import for_spreadsheet
from lissom.runtime import atomic

TABLE_SUFFIXES = (".csv", ".jsonl")


def checked_target(output: PathLike, suffixes: Collection[str]) -> Path:
    """The path to write, once it is known that it can be written."""
    target = Path(output).expanduser()
    if target.suffix.lower() not in suffixes:
        raise OptionError(f"cannot tell the format of {target}; end its name with {' or '.join(suffixes)}")
    if target.is_dir():
        raise OutputError(f"{target} is a folder; give a file for the output")
    atomic.check_writable(target)
    return target


def write_table(table: pd.DataFrame, file: Path) -> None:
    if file.suffix.lower() == ".csv":
        for_spreadsheet(table).to_csv(file, index=False, errors="replace")
    else:
        table.to_json(file, orient="records", lines=True)
