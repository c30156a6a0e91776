"""Rows of cells from CSV and TSV text, and finding the header among rows."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from lissom.data.columns import Columns

_MOST_ROWS_ABOVE = 20
Rows = dict[int, list[str]]  # the cells of each row, by its first line's number


def filled(cells: Iterable[Any]) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def find_header(rows: Iterable[Sequence[Any]], columns: Columns) -> tuple[int, int]:
    """The number of cells in the first row that names the input column, and of rows above it; or zeros.

    A title has fewer cells than a header. Below a row that has as many, the word is only data.
    """
    fullest = 0
    for above, cells in enumerate(islice(rows, _MOST_ROWS_ABOVE)):
        if columns.is_header(cells) and fullest < max(filled(cells), 2):
            return filled(cells), above
        fullest = max(fullest, filled(cells))
    return 0, 0


def _reader(content: str, delimiter: str, strict: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    return csv.reader(io.StringIO(content), delimiter=delimiter, strict=strict)


def is_table(content: str, columns: Columns) -> bool:
    """Whether a text file is a table, such as Excel's "Unicode Text", and not one text a line."""
    first = [cells for cells in islice(_reader(content, "\t"), _MOST_ROWS_ABOVE) if filled(cells)]
    if find_header(first, columns)[0] > 1 or (first and columns.is_header(first[0])):
        return True
    if len(first) > 1 and filled(first[0]) > 1 and len({*map(len, first)}) == 1:
        return True
    # Prose has a space after each comma.
    line = content.lstrip().partition("\n")[0]
    return any(columns.is_header(line.split(mark)) and f"{mark} " not in line for mark in ",;")


def read(content: str, usual: str, columns: Columns) -> Rows:
    """The header and the rows below it. Raises ValueError or csv.Error."""
    text = content.lstrip("\n")
    headers = {one: find_header(_reader(text, one), columns) for one in (usual, *",;\t")}
    delimiter = max(headers, key=lambda one: headers[one][0])
    above = _reader(text, delimiter)
    list(islice(above, headers[delimiter][1]))
    skipped = len(content) - len(text) + above.line_num
    lines = dict(islice(enumerate(content.split("\n"), 1), skipped, None))
    if delimiter == "\t":
        return _tab_separated(lines)
    rows = _quoted(lines, delimiter)
    for span in _spans(rows):
        split = [lines[number].split(delimiter) for number in span if lines[number]]
        # Each line would be a whole row, and none has the space that prose has after a comma.
        if _width(rows) > 1 and all(
            len(cells) == _width(rows) and not any(cell.startswith(" ") for cell in cells[1:])
            for cells in split
        ):
            raise _ambiguous(span)
    return rows


def _quoted(lines: dict[int, str], delimiter: str) -> Rows:
    reader, first = _reader("\n".join(lines.values()), delimiter, strict=True), min(lines)
    rows, number = Rows(), first
    try:
        for cells in reader:
            rows[number], number = cells, first + reader.line_num
    except csv.Error as error:
        raise csv.Error(f"the row at line {number} has a stray quotation mark: {error}") from error
    return rows


def _width(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def _spans(rows: Rows) -> Iterator[range]:
    """The line numbers of each row that takes several lines."""
    for number, cells in rows.items():
        if breaks := sum(cell.count("\n") for cell in cells):
            yield range(number, number + breaks + 1)


def _ambiguous(span: range) -> ValueError:
    return ValueError(
        f"quotation marks make lines {span[0]} to {span[-1]} one row, but they may be several; "
        "double the marks within a quoted text, or use .xlsx or .jsonl"
    )


def _tab_separated(lines: dict[int, str]) -> Rows:
    """Many such files are written with no quoting, so a quotation mark in one may be just text."""
    plain = {number: line.split("\t") for number, line in lines.items() if line}
    width = _width(plain)
    marked = [cell for cells in plain.values() for cell in cells if '"' in cell]
    try:
        quoted = _quoted(lines, "\t")
    except csv.Error:
        # A short line that leaves a quotation open is the start of a quoted text.
        if any(len(c) < width and c[-1].startswith('"') and c[-1].count('"') % 2 for c in plain.values()):
            raise
        return plain
    is_regular = all(len(cells) == width for cells in plain.values())
    is_escaped = any('""' in cell for cell in marked)
    for span in _spans(quoted):
        if len(plain[span[0]]) < width or len(plain[span[-1]]) < width or (width == 1 and is_escaped):
            continue
        if width == 1 or is_escaped or not is_regular:
            raise _ambiguous(span)
        return plain
    # A writer that quotes would have doubled a mark such as that of 12".
    is_bare = any(not cell.startswith('"') for cell in marked) and not any(_spans(quoted))
    return plain if is_regular and is_bare and not is_escaped else quoted
