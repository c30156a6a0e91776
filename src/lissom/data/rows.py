"""The input and the label cells of one row, whatever holds it."""

import io
import numbers
from collections.abc import Iterator, Mapping
from datetime import date, time
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from lissom.data import entities, pairs
from lissom.data.batch import as_array, is_array, is_tensor
from lissom.data.columns import Columns, Layout
from lissom.data.labels import is_missing
from lissom.data.pair_template import Pair
from lissom.data.tables import Number
from lissom.errors import DataError, UnreadableError

# These stand for the columns of a row's second and third items, which have no names.
SECOND, THIRD = object(), object()
Cells = dict[Any, Any]  # what may be a row's label, by column


def split(row: Any, columns: Columns, layout: Layout | None = None) -> tuple[Any, Cells]:
    """A row's input, or an UnreadableError if it has none; and its label cells."""
    if isinstance(row, Pair):
        return row, {}
    if isinstance(row, Mapping):
        return _split_record(row, columns, layout or _layout(columns, tuple(row)))
    if isinstance(row, np.ndarray) and row.dtype.kind in "UO" and row.ndim == 1:
        row = row.tolist()
    if not isinstance(row, tuple | list) or not row:
        return (_text(row) if columns.is_text and is_missing(row) and not isinstance(row, str) else row), {}
    item, cells = split(row[0], columns) if isinstance(row[0], Mapping) else (row[0], {})
    if columns.is_text:
        _check_unnamed(item, row[1:])
        item = item if isinstance(item, str | UnreadableError) else _text(item)
    return item, dict(zip((SECOND, THIRD)[: 1 + columns.is_text], row[1:], strict=False)) or cells


@lru_cache(maxsize=16)
def _layout(columns: Columns, names: tuple[Any, ...]) -> Layout:
    return columns.among(names, prefer_ids=True)


def _check_unnamed(item: Any, rest: Any) -> None:
    """Refuses a row's further items that would change the answer."""
    if any(isinstance(other, str) and " " in other.strip() for other in rest[1:]):
        raise DataError(
            'a row has a text after its second item; give rows such as {"text": ..., "label": ...}'
        )
    for other in rest if is_array(item) else ():
        if item.ndim and getattr(other, "shape", None) == item.shape and {*other.tolist()} <= {0, 1}:
            raise DataError(
                "a row has an attention_mask or token_type_ids with no name; "
                'give rows such as {"input_ids": ..., "attention_mask": ..., "label": ...}'
            )


def _split_record(row: Mapping[Any, Any], columns: Columns, layout: Layout) -> tuple[Any, Cells]:
    names = layout.label_like if layout.label is None else (layout.label,)
    item, cells = row.get(layout.input), {name: row.get(name) for name in names}
    if not columns.is_text:
        return _image(item), cells
    if layout.words:
        return _text(entities.text_of_words(item)), cells
    if layout.second_text is not None and not is_missing(row.get(layout.second_text)):
        return paired(item, row[layout.second_text]), cells
    tensors = {name: as_array(row[name]) for name in layout.tensors if not is_missing(row.get(name))}
    if "token_type_ids" in tensors:
        pairs.check_token_types(tensors["token_type_ids"])
    if isinstance(item := _text(item), str | Pair | UnreadableError) or "attention_mask" not in tensors:
        return item, cells
    return _attended(as_array(item), tensors["attention_mask"]), cells


def kept(row: Mapping[Any, Any], layout: Layout) -> dict[Any, Any]:
    """The row's other cells that each hold one value."""
    cells = ((name, row.get(name)) for name in layout.kept)
    return {
        name: float(cell) if isinstance(cell, Number) else cell
        for name, cell in cells
        if isinstance(cell, str | numbers.Number | np.generic | date | time | UUID)
    }


def paired(first: Any, second: Any) -> Pair | UnreadableError:
    texts = [one if isinstance(one, str | UnreadableError) else _text(one) for one in (first, second)]
    if any(isinstance(one, UnreadableError) for one in texts):
        return UnreadableError("its row lacks one of its two texts")
    if not all(isinstance(one, str) for one in texts):
        raise DataError("a pair of texts is two strings; give no token ids or lists with a second text")
    return Pair._make(texts)


def _attended(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The token ids (length,) that `mask` (length,) keeps."""
    kept = np.flatnonzero(mask)
    # Closing a gap would move the later tokens to other positions.
    if mask.shape != ids.shape or ids.ndim != 1 or (np.diff(kept) > 1).any():
        raise DataError("an attention_mask must be as long as its input_ids, with zeros only at the ends")
    return ids[kept]


def _text(cell: Any) -> Any:
    """A cell as a text or as token ids."""
    if is_missing(cell):
        return UnreadableError("its row has no text")
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if not isinstance(cell, Mapping | list | tuple) and not getattr(cell, "ndim", 0):
        return str(cell)
    if not isinstance(cell, Mapping):
        if is_tensor(cell) or all(isinstance(one, int | np.integer) for one in cell):
            return cell
        if len(cell) == 2 and all(isinstance(one, str) for one in cell):
            return Pair(*cell)
    raise DataError(f"a text is a {type(cell).__name__} of other values; give one string a row")


def _image(cell: Any) -> Any:
    if isinstance(cell, Mapping) and "bytes" in cell:  # a Hugging Face photo that is not decoded
        cell = cell["bytes"] or cell.get("path")
    if is_missing(cell):
        return UnreadableError("its row has no photo")
    return io.BytesIO(cell) if isinstance(cell, bytes) else cell


def beside(folder: Path, item: Any) -> Any:
    """A table's path to a photo, as seen from the table's folder. It may have been written on Windows."""
    return folder / item.strip().replace("\\", "/") if isinstance(item, str) else item


def unbatched(batch: Any, columns: Columns) -> Iterator[Any]:
    """The rows of a loader's batch."""
    if isinstance(batch, Mapping):
        names = _layout(columns, tuple(batch)).names
        return (dict(zip(names, row, strict=True)) for row in zip(*map(batch.get, names), strict=True))
    if not isinstance(batch, tuple | list) or isinstance(batch[0], str):
        return iter(batch)
    if all(isinstance(row, Mapping) for row in batch):
        return iter(batch)
    inputs = unbatched(batch[0], columns) if isinstance(batch[0], Mapping) else batch[0]
    # A third item may be a second text or a mask, which must not be passed over.
    further = [part for part in batch[2:] if columns.is_text and not isinstance(part, Mapping)]
    return zip(inputs, *batch[1:2], *further, strict=True)
