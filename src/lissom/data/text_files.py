"""Texts and their labels in text files, tables and folders."""

import csv
import io
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lissom.errors import DataError, UnreadableError, first_line, some

TEXT_SUFFIXES = frozenset({".txt", ".text", ".md", ".rst"})
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"})


@dataclass(frozen=True)
class Columns:
    """Where a table has its texts and labels. A label column need only exist if the user names it."""

    text: str | None = None
    label: str | None = None

    def among(self, names: list[Any]) -> tuple[Any, Any]:
        """The two columns' own names, whatever their case; None for no labels."""

        def find(wanted: str) -> Any:
            alike = [name for name in names if str(name).strip().casefold() == wanted.strip().casefold()]
            if len(alike) > 1 and alike.count(wanted) != 1:
                raise DataError(f"the table has several columns called {wanted!r}; rename all but one")
            return wanted if wanted in alike else next(iter(alike), None)

        text, label = find(self.text or "text"), find(self.label or "label")
        for found, wanted, option in ((text, self.text or "text", "text"), (label, self.label, "label")):
            if wanted and found is None:
                raise DataError(
                    f"there is no column {wanted!r}, only {some(names)}; "
                    f"name one with --{option}-column, and remove any rows above the header"
                )
        return text, label


def read_text(path: Path) -> str | UnreadableError:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        return UnreadableError(first_line(error))
    except UnicodeError:
        text = "\0"
    return UnreadableError("it is not UTF-8 text") if "\0" in text else text


def read_rows(path: Path, columns: Columns) -> list[tuple[Any, Any]]:
    """The text and label of each row of a table, or each line of a text file. Empty rows are left out."""
    suffix = path.suffix.lower()
    if suffix not in TEXT_SUFFIXES | TABLE_SUFFIXES:
        raise DataError(
            f"the model takes text, and {path} is not a .txt, .csv, .tsv, .jsonl or .parquet file"
        )
    try:
        if suffix == ".parquet":
            from pyarrow import parquet

            wanted = columns.among(parquet.read_schema(path).names)
            records = parquet.read_table(
                path, columns=[name for name in dict.fromkeys(wanted) if name]
            ).to_pylist()
            return _picked(records, wanted)
        if isinstance(content := read_text(path), UnreadableError):
            raise DataError(f"cannot read {path}: {content}; save it as UTF-8, which Excel calls CSV UTF-8")
        if not content.strip():
            raise DataError(f"{path} is empty; give at least one text")
        if suffix in (".csv", ".tsv"):
            return _delimited(content, "\t" if suffix == ".tsv" else ",", columns)
        lines = {number: line for number, line in enumerate(content.split("\n"), 1) if line.strip()}
        if suffix in TEXT_SUFFIXES:
            return [(line, None) for line in lines.values()]
        records = [_record(line, number) for number, line in lines.items()]
        return _picked(records, columns.among(list({key: None for record in records for key in record})))
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(
            f"cannot read {path} as {suffix} ({first_line(error)}); mend it, or save it again"
        ) from error


def _record(line: str, number: int) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise ValueError(f"line {number} is not one JSON object")


def _picked(records: list[dict[str, Any]], columns: tuple[Any, Any]) -> list[tuple[Any, Any]]:
    return [(record.get(columns[0]), record.get(columns[1])) for record in records]


def _delimited(content: str, usual: str, columns: Columns) -> list[tuple[Any, Any]]:
    lines = content.lstrip("\n")
    csv.field_size_limit(max(csv.field_size_limit(), len(lines)))
    try:
        delimiter = csv.Sniffer().sniff(lines.partition("\n")[0], ",;\t").delimiter
    except csv.Error:  # a header of one column has none
        delimiter = usual
    # Tab-separated files are mostly written with no quoting, so a quotation mark in one may be just text.
    quoted = delimiter != "\t" or _parses(lines)
    reader = csv.reader(
        io.StringIO(lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    header = next(reader, [])
    wanted, records = columns.among(header), []
    for cells in reader:
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {reader.line_num} has more cells than the header; quote texts that hold {delimiter!r}"
            )
        if any(cell.strip() for cell in cells):
            records.append(dict(zip(header, cells, strict=False)))
    return [(text, (label or "").strip() or None) for text, label in _picked(records, wanted)]


def _parses(lines: str) -> bool:
    try:
        return all(True for _ in csv.reader(io.StringIO(lines), delimiter="\t", strict=True))
    except csv.Error:
        return False
