"""The rows of a table file, in any format."""

import csv
import io
import json
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from lissom.data import conll, delimited, text_files
from lissom.data.columns import Columns, Layout
from lissom.errors import DataError, UnreadableError, first_line, some

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx"})


class Number(str):
    """A number in JSON, as it was spelt."""


class Table(NamedTuple):
    rows: Sequence[Any]  # mappings, or bare inputs if there is no layout
    layout: Layout | None = None
    class_names: Mapping[Any, list[str]] = {}  # what the indices in a column mean, if the file says


def read(path: Path, columns: Columns, encoding: str | None = None) -> Table:
    """The rows of a table, or the lines of a text file."""
    suffix = text_files.suffix_of(path)
    is_conll = columns.entities and suffix in conll.SUFFIXES
    if not is_conll and suffix not in text_files.TEXT_SUFFIXES | TABLE_SUFFIXES:
        raise DataError(
            f"the model takes text, and {path} is not a .txt, .csv, .tsv, .json, .jsonl, .xlsx or "
            ".parquet file"
        )
    try:
        if suffix == ".parquet":
            return _parquet(path, columns)
        if suffix == ".xlsx":
            return _workbook(path, columns)
        if isinstance(content := text_files.read_text(path, encoding), UnreadableError):
            raise DataError(f"cannot read {path}: {content}")
        if not content.strip():
            raise DataError(f"{path} is empty; give at least one input")
        if suffix in (".json", ".jsonl", ".ndjson"):
            return _json(content, suffix == ".json", columns)
        if columns.entities and suffix != ".csv" and (sentences := conll.sentences(content, is_conll)):
            return Table(sentences, Columns(is_text=True, entities=True).among(sentences[0]))
        if suffix in TABLE_SUFFIXES or (suffix == ".txt" and delimited.is_table(content, columns)):
            return _of_cells(delimited.read(content, "," if suffix == ".csv" else "\t", columns), columns)
        return Table([line for line in content.split("\n") if line.strip()])
    except (*text_files.READ_ERRORS, csv.Error, RecursionError) as error:
        raise DataError(
            f"cannot read {path} as {suffix} ({first_line(error)}); mend it, or save it again"
        ) from error


def names_in(records: Iterable[Mapping[Any, Any]]) -> list[Any]:
    return list({key: None for record in records for key in record})


def _of_cells(rows: Mapping[int, Sequence[Any]], columns: Columns) -> Table:
    """From a header and the rows below it, by line number. Empty rows are left out."""
    (_, header), *body = rows.items()
    layout, records = columns.among(header), []
    for number, cells in body:
        if delimited.filled(cells[len(header) :]):
            raise ValueError(f"line {number} has more cells than the header; quote the texts")
        if delimited.filled(cells):
            records.append(dict(zip(header, cells, strict=False)))
    return Table(records, layout)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left alone, `json` keeps only the last value of a repeated key."""
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in found if keys.count(key) > 1)!r} is repeated")
    return found


def _json(content: str, may_be_array: bool, columns: Columns) -> Table:
    # A number that is a text keeps its spelling.
    decode = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=Number).decode
    if may_be_array and content.lstrip().startswith("["):
        records = decode(content)
        if all(isinstance(record, str) for record in records):
            return Table(records)
        if not all(isinstance(record, dict) for record in records):
            raise ValueError('its items must be all objects, such as {"text": ...}, or all strings')
    else:
        records = []
        for number, line in enumerate(content.split("\n"), 1):
            try:
                records += [decode(line)] if line.strip() else []
                if records and not isinstance(records[-1], dict):
                    raise ValueError("give an object for each row")
            except ValueError as error:
                cause = "give one a line, or an array in .json" if hasattr(error, "lineno") else error
                raise ValueError(f"line {number} is not one JSON object: {cause}") from error
    return Table(records, columns.among(names_in(records)))


def _parquet(path: Path, columns: Columns) -> Table:
    if not find_spec("pyarrow"):
        raise DataError(f"reading {path} needs a library; install it with `pip install pyarrow`")
    from pyarrow import parquet, types

    source = io.BytesIO(text_files.read_bytes(path)) if text_files.is_gzipped(path) else path
    with parquet.ParquetFile(source) as file:
        layout = columns.among(file.schema_arrow.names)
        bulky = (types.is_nested, types.is_binary, types.is_large_binary)
        unwanted = {one.name for one in file.schema_arrow if any(test(one.type) for test in bulky)}
        layout = layout._replace(kept=tuple(name for name in layout.kept if name not in unwanted))
        # The `datasets` library stores the names of its classes here.
        stated = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = stated.get("info", {}).get("features", {})
        features = {name: own.get("feature", own) for name, own in features.items() if isinstance(own, dict)}
        names = {name: own["names"] for name, own in features.items() if "names" in own}
        return Table(file.read(layout.names).to_pylist(), layout, names)


def _sheets(content: io.BytesIO) -> dict[str, list[Sequence[Any]]]:
    import openpyxl  # type: ignore[import-untyped]

    with zipfile.ZipFile(content) as archive:
        text_files.check_size(sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and the like
        with closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers state too few rows
            return {sheet.title: list(sheet.values) for sheet in book.worksheets}


def _workbook(path: Path, columns: Columns) -> Table:
    content = io.BytesIO(text_files.read_bytes(path))
    try:
        sheets = _sheets(content)
    except MemoryError:
        raise
    except Exception as error:  # a damaged workbook can fail in any of its parsers
        raise ValueError(first_line(error)) from error
    sheets = {name: rows for name, rows in sheets.items() if any(map(delimited.filled, rows))}
    if not sheets:
        raise DataError(f"{path} is empty; give at least one input")
    headers = {name: delimited.find_header(rows, columns) for name, rows in sheets.items()}
    if len(found := [name for name in sheets if headers[name][0]]) > 1:
        raise DataError(f"{path} has inputs on the sheets {some(found)}; put them on one, or save one alone")
    name = next(iter(found or sheets))
    rows = {
        number: cells
        for number, cells in enumerate(sheets[name], 1)
        if number > headers[name][1] and delimited.filled(cells)
    }
    # Unlike a delimiter in a text, a note beside the table shifts no cell.
    width = len(next(iter(rows.values())))
    return _of_cells({number: cells[:width] for number, cells in rows.items()}, columns)
