"""Texts and their labels in text files, tables and folders."""

import csv
import io
import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lissom.errors import DataError, UnreadableError, first_line, some

TEXT_SUFFIXES = frozenset({".txt", ".text", ".md", ".rst"})
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"})
MAX_FILE_BYTES = 1_000_000_000
_MOST_ROWS_ABOVE = 20


@dataclass(frozen=True)
class Columns:
    """Where a table has its texts and labels. A label column need only exist if the user names it."""

    text: str | None = None
    label: str | None = None

    def among(self, names: list[Any]) -> tuple[Any, Any]:
        """The two columns' own names, whatever their case; None for no labels."""

        def find(wanted: str) -> Any:
            alike = [name for name in names if _same(name, wanted)]
            if len(alike) > 1 and alike.count(wanted) != 1:
                raise DataError(f"the table has several columns called {wanted!r}; rename all but one")
            return wanted if wanted in alike else next(iter(alike), None)

        text, label = find(self.text or "text"), find(self.label or "label")
        for found, wanted, option in ((text, self.text or "text", "text"), (label, self.label, "label")):
            if wanted and found is None:
                raise DataError(
                    f"there is no column {wanted!r}, only {some(names)}; name one with --{option}-column"
                )
        return text, label


def _same(name: object, wanted: str) -> bool:
    return str(name).strip().casefold() == wanted.strip().casefold()


def decoded(path: Path) -> str:
    """Raises OSError or ValueError."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}; split it, or use Parquet"
        )
    content = path.read_bytes()
    with suppress(UnicodeError):
        # A guess among code pages would be a silent misreading, so only Unicode is taken.
        if "\0" not in (text := content.decode(json.detect_encoding(content))):
            return io.StringIO(text, newline=None).read()
    raise ValueError(
        "it is not UTF-8 or UTF-16 text, but perhaps Windows-1252; save it as UTF-8 (Excel's CSV UTF-8)"
    )


def read_text(path: Path) -> str | UnreadableError:
    try:
        return decoded(path)
    except (OSError, ValueError) as error:
        return UnreadableError(first_line(error))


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
            raise DataError(f"cannot read {path}: {content}")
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


def _header(content: str, delimiter: str, wanted: str) -> tuple[int, int]:
    """The cells in the first row that names the `wanted` column, and the rows above it; or zeros.

    A title has fewer cells than a header. Below a row that has as many, the word is only data.
    """
    fullest = 0
    for above, cells in enumerate(
        islice(csv.reader(io.StringIO(content), delimiter=delimiter), _MOST_ROWS_ABOVE)
    ):
        filled = sum(bool(cell.strip()) for cell in cells)
        if any(_same(cell, wanted) for cell in cells) and fullest < max(filled, 2):
            return filled, above
        fullest = max(fullest, filled)
    return 0, 0


def _delimited(content: str, usual: str, columns: Columns) -> list[tuple[Any, Any]]:
    lines = content.lstrip("\n")
    csv.field_size_limit(max(csv.field_size_limit(), len(lines)))
    headers = {one: _header(lines, one, columns.text or "text") for one in (usual, *",;\t")}
    delimiter = max(headers, key=lambda one: headers[one][0])
    # Tab-separated files are mostly written with no quoting, so a quotation mark in one may be just text.
    quoted = delimiter != "\t" or _parses(lines)
    reader = csv.reader(
        io.StringIO(lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    header = next(islice(reader, headers[delimiter][1], None), [])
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
