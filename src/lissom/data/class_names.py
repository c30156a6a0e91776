"""Reading the names that `--labels` gives to a model's outputs."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lissom.data import text_files
from lissom.data.tables import unique_keys
from lissom.errors import OptionError, first_line

_HEADING = re.compile(r"(?i)(class|label|category)?[ _]?(e?s|names?|id|idx|index)?")
_NUMBERED = (
    re.compile(r'"?(?P<index>\d+)"?\s*(?:[,;\t]|[:=]\s|\.\s)\s*(?P<name>.*)'),
    re.compile(r'(?P<name>.*?)\s*(?:[,;\t]|[:=]\s)\s*"?(?P<index>\d+)"?'),
)


def read_names(labels: Any, outputs: int) -> list[str]:
    """The names in output order, from a sequence, a mapping, a file, or a string of names between commas."""
    if isinstance(labels, str) and "," in labels and not os.path.exists(labels):  # noqa: PTH110 - any length
        labels = labels.split(",")
    path = Path(labels).expanduser() if isinstance(labels, str | os.PathLike) else None
    try:
        if path is None:
            return _of_values(labels)
        content, suffix = text_files.decoded(path), text_files.suffix_of(path)
        if suffix == ".json" or content.lstrip().startswith(("{", '["', "[\n")):
            return _of_values(json.loads(content, object_pairs_hook=unique_keys))
        return _of_lines(content, outputs, suffix in (".csv", ".tsv"))
    except (*text_files.READ_ERRORS, csv.Error) as error:
        raise OptionError(
            f"cannot read --labels{f' {path}' if path else ''} ({first_line(error)}); give names between "
            "commas, a UTF-8 file with one name a line, or a JSON list"
        ) from error


def _ordered(pairs: Iterable[tuple[Any, Any]], first: int = 0) -> list[Any] | None:
    """The names of (index, name) pairs, if the indices count up from `first` with none missing."""
    pairs = list(pairs)
    names = {int(index): name for index, name in pairs if str(index).isdecimal()}
    wanted = range(first, first + len(pairs))
    return [names[index] for index in wanted] if names.keys() == set(wanted) else None


def _of_values(names: Any) -> list[str]:
    if isinstance(names, Mapping):
        names = names.get("id2label") or names.get("label2id") or names.get("label_names") or names
    if isinstance(names, Mapping):
        by_key, by_value = _ordered(names.items()), _ordered((v, k) for k, v in names.items())
        if by_key and by_value and [*map(str, by_key)] != [*map(str, by_value)]:
            raise ValueError("both its keys and its values could be the indices")
        if not (by_key or by_value):
            raise ValueError(
                f"it has no id2label, and neither its keys nor its values count from 0 to {len(names) - 1}"
            )
        names = by_key or by_value
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ValueError("it is neither a list nor a map")
    names = list(names)
    if odd := [name for name in names if name is None or isinstance(name, list | tuple | Mapping)]:
        raise ValueError(f"{odd[0]} is not a name")
    return [str(name).strip() for name in names]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _of_lines(content: str, outputs: int, is_table: bool) -> list[str]:
    lines = [line.strip() for line in content.split("\n") if line.strip(" \t,;")]
    if len(lines) == 1 < outputs:
        return _of_values(next(csv.reader(lines, skipinitialspace=True)))
    # "label" could be a class's name, unless there is a line too many or the file is a table.
    headings = re.split(r"[,;\t]", lines[0].replace('"', "")) if lines else ["?"]
    if (is_table or len(lines) > outputs) and all(_HEADING.fullmatch(cell.strip()) for cell in headings):
        lines = lines[1:]
    for pattern in _NUMBERED:
        found = [(match["index"], match["name"]) for line in lines if (match := pattern.fullmatch(line))]
        if 2 * len(found) <= len(lines):
            continue
        if len(found) < len(lines):
            raise ValueError(f"{next(line for line in lines if not pattern.fullmatch(line))!r} has no index")
        if not (names := _ordered(found) or _ordered(found, first=1)):
            raise ValueError("its indices must count up from 0 or 1, with none repeated or missing")
        return _cells(names, is_table)
    # "0 cat" has an index, but "0 stars" and "2 stars" are names.
    names = _ordered(line.partition(" ")[::2] for line in lines)
    return _cells(names if names and all(names) and len(set(names)) == len(names) else lines, is_table)


def _cells(names: list[str], is_table: bool) -> list[str]:
    """In a table, an unquoted delimiter starts another column."""
    names = [name.rstrip(",;\t" if is_table else "") for name in names]
    mark = r"\t|[,;]\S" if is_table else r"\t"
    if wide := [name for name in names if re.search(mark, name) and _unquoted(name) == name]:
        raise ValueError(f"{wide[0]!r} has several columns; keep the name, and at most an index")
    return [_unquoted(name).strip() for name in names]
