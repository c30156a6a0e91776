"""Every kind of DATA, as one list of examples that are not yet decoded."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset

from lissom.data import folders, hub, text_files
from lissom.data.labels import NO_CLASS, Classes
from lissom.data.tensors import TensorPreprocessing
from lissom.data.text_files import Columns
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, OptionError, UnreadableError, legible, some
from lissom.results import Task

Label = str | int | None

# Inputs from a stream cannot be read again, so they are held in memory, up to this many photos.
MAX_STREAMED = 4000
_IMAGE_KEYS = ("pixel_values", "image", "img")
_LABEL_KEYS = ("label", "labels")


class Example(NamedTuple):
    name: str
    fetch: Callable[[], object]  # gives a path, a picture, a text or a tensor; or why there is none
    label: Label


@dataclass(frozen=True)
class TableOptions:
    """What the user says about the tables and text files in DATA."""

    text_column: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Source:
    """Reads DATA for a model of photos or, given its `columns`, for a model of text.

    Unless the `whole` is asked for, a long stream is thinned, and a folder of splits is refused.
    """

    columns: Columns | None = None
    whole: bool = False
    labels: bool = True
    tensors: bool = False  # whether an input is a tensor of any shape

    def read(self, data: object) -> list[Example]:
        """The examples in a folder, file, sequence, `(inputs, labels)` pair, table, data set or loader."""
        if isinstance(data, Image.Image) or (not self.tensors and _is_one_image(data)):
            data = [data]
        if hub.is_hub(data):
            examples = self._from_hub(hub.HubData.of(str(data)))
        elif isinstance(data, str | os.PathLike):
            examples = self._from_path(Path(data).expanduser())
        elif isinstance(data, DataLoader):
            examples = self._from_stream(self._unbatched(data) if data.batch_sampler else data, data.dataset)
        elif self.is_pair(data):
            examples = _from_pair(*data)  # type: ignore[misc]
        elif hasattr(data, "iloc"):
            rows: Any = data
            examples = self._from_rows(rows.tolist() if rows.ndim == 1 else rows.to_dict("records"))
        elif isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise DataError(
                f"cannot read data from a {type(data).__name__}; give a folder, sequence or data set"
            )
        elif (
            hasattr(data, "__getitem__")
            and hasattr(data, "__len__")
            and not isinstance(data, IterableDataset)
        ):
            examples = self._from_rows(data)
        else:
            examples = self._from_stream(data, data)
        if not examples:
            raise DataError("the data is empty; give at least one input")
        return examples if self.labels else [example._replace(label=None) for example in examples]

    def read_with_check(
        self, data: object, eval_data: object | None
    ) -> tuple[list[Example], list[Example] | None]:
        """The examples to learn from, and those that the user set aside for the final check."""
        data, eval_data = folders.with_check(data, eval_data)
        return self.read(data), None if eval_data is None else self.read(eval_data)

    def _from_path(self, path: Path) -> list[Example]:
        if not path.exists():
            raise DataError(f"{path} does not exist; check its spelling")
        if not path.is_dir():
            if not self.columns:
                return [_held(path, 0, None)]
            rows = text_files.read_rows(path, self.columns)
            return [_held(_text(text), index, label_of(label)) for index, (text, label) in enumerate(rows)]
        if not self.whole and (splits := folders.train_and_check(path)):
            raise DataError(
                f"{path} holds splits, not classes; name one of them, such as {splits[1] or splits[0]}"
            )
        files = folders.labelled_files(
            path, text_files.TEXT_SUFFIXES if self.columns else folders.PHOTO_SUFFIXES
        )
        if not files:
            kind = "text files" if self.columns else "photos"
            raise DataError(
                f"no {kind} in {path}; give a folder of them, with a subfolder for each class or none"
            )
        fetch = text_files.read_text if self.columns else Path
        return [
            Example(legible(file), partial(fetch, file), label and legible(label)) for file, label in files
        ]

    def _from_hub(self, data: hub.HubData) -> list[Example]:
        rows = data.load()
        if own := self.columns:
            return replace(self, columns=Columns(data.text or own.text, data.label or own.label))._from_rows(
                rows
            )
        for column, usual in ((data.image, _IMAGE_KEYS), (data.label, _LABEL_KEYS)):
            if column and column not in rows.column_names:
                raise DataError(
                    f"there is no column {column!r}, only {some(rows.column_names)}; name one of those"
                )
            if column and column != usual[0]:
                rivals = [name for name in usual if name in rows.column_names and name != column]
                rows = rows.remove_columns(rivals).rename_column(column, usual[0])
        return self._from_rows(rows)

    def is_pair(self, data: object) -> bool:
        """Whether this is `(inputs, labels)`, and not two inputs or two labelled rows."""
        if not isinstance(data, tuple | list) or len(data) != 2:
            return False
        inputs, labels = data
        if isinstance(inputs, torch.Tensor | np.ndarray):
            is_many = inputs.ndim > (1 if self.columns or self.tensors else 2) or str(
                inputs.dtype
            ).startswith(("<U", "object"))
            return is_many and np.ndim(labels) == 1
        if not (isinstance(inputs, list) or hasattr(inputs, "iloc")) or isinstance(labels, str):
            return False
        if not isinstance(labels, Iterable) or any(np.ndim(label) for label in labels):
            return False
        return len({type(label) for label in labels if label is not None and label == label}) <= 1

    def _from_rows(self, rows: Any) -> list[Example]:
        def fetch(index: int) -> object:
            return self.parts(rows[index])[0]

        examples, names = [], self.class_names(rows)
        for index in range(len(rows)):
            item, label = self.parts(rows[index])
            own = partial(str, item) if isinstance(item, str) else partial(fetch, index)
            examples.append(Example(_name(item, index), own, label_of(label, names)))
        return examples

    def _from_stream(self, rows: Any, dataset: object) -> list[Example]:
        """Past the limit, each class is thinned alike, except that small ones stay whole."""
        kept: dict[Label, list[tuple[int, Example]]] = defaultdict(list)
        seen: dict[Label, int] = defaultdict(int)
        names, most = self.class_names(dataset), MAX_STREAMED * (50 if self.columns else 1)
        stride, small, held = 1, 16, 0
        for index, row in enumerate(rows):
            item, raw_label = self.parts(row)
            label = label_of(raw_label, names)
            if seen[label] % stride == 0 or len(kept[label]) < small:
                # A row of a batch would keep the whole batch alive.
                item = item.clone() if isinstance(item, torch.Tensor) else item
                kept[label].append((index, _held(item, index, label)))
                held += 1
            seen[label] += 1
            if held > most and not self.whole:
                stride, small = stride * 2, max(1, min(small, most // (4 * len(kept))))
                kept.update({key: group[::2] for key, group in kept.items() if len(group) > small})
                held = sum(map(len, kept.values()))
        return [example for _, example in sorted(pair for group in kept.values() for pair in group)]

    def _unbatched(self, loader: DataLoader) -> Iterator[object]:
        for batch in loader:
            if isinstance(batch, list) and isinstance(batch[0], str):
                batch = (batch,)
            items, labels = self.parts(batch)
            yield from items if labels is None else zip(items, labels, strict=True)

    def _keys(self, row: Mapping[str, Any]) -> tuple[Any, Any]:
        ready = next((key for key in _LABEL_KEYS if key in row), None)
        if self.columns:
            if "input_ids" in row and not self.columns.text:
                return "input_ids", self.columns.label or ready
            return self.columns.among(list(row))
        key = next((key for key in _IMAGE_KEYS if key in row), None)
        if key is None:
            raise DataError(f"rows have {some(row)} but none of {some(_IMAGE_KEYS)}; rename the input column")
        return key, ready

    def parts(self, row: Any) -> tuple[Any, Any]:
        """The input and the label of a row, or of a batch of rows."""
        if isinstance(row, Mapping):
            key, label = self._keys(row)
            item = row[key]
            if isinstance(item, Mapping) and "bytes" in item:  # a Hugging Face photo that is not decoded
                item = io.BytesIO(item["bytes"]) if item["bytes"] else item["path"]
            return _text(item) if self.columns and np.ndim(item) == 0 else item, row.get(label)
        if isinstance(row, tuple | list) and row:
            return row[0], row[1] if len(row) > 1 else None
        return row, None

    def class_names(self, dataset: Any) -> list[str] | None:
        """What a data set's own class indices mean, since they need not be the model's."""
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            return getattr(features.get(self._keys(features)[1]), "names", None)
        classes = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
        return (
            None if classes is None or getattr(dataset, "target_transform", None) else list(map(str, classes))
        )


def source_for(
    preprocessing: object,
    table: TableOptions | None = None,
    *,
    task: Task | None = None,
    classes: Classes | None = None,
    whole: bool = False,
    labels: bool = True,
) -> Source:
    """A reader of DATA for a model with this preprocessing and, if they are known, this task and classes."""
    is_text, table = isinstance(preprocessing, TextPreprocessing), table or TableOptions()
    if not is_text and (table.text_column or table.label_column):
        raise OptionError(
            "--text-column and --label-column are for models of text, and this one takes photos"
        )
    columns = Columns(table.text_column, table.label_column) if is_text else None
    return Source(columns, whole, labels, isinstance(preprocessing, TensorPreprocessing))


def is_literal_text(data: object) -> bool:
    """Whether this is a text itself. One that looks like a file's name is taken for one, even if mistyped."""
    if not isinstance(data, str) or (hub.is_hub(data) and " " not in data) or os.path.exists(data):  # noqa: PTH110 - Path.exists fails on a long text
        return False
    return (
        " " in data or Path(data).suffix.lower() not in text_files.TEXT_SUFFIXES | text_files.TABLE_SUFFIXES
    )


def _held(item: object, index: int, label: Label) -> Example:
    return Example(_name(item, index), lambda: item, label)


def _name(item: object, index: int) -> str:
    return legible(item) if isinstance(item, str | os.PathLike) else f"#{index}"


def _text(cell: object) -> str | UnreadableError:
    return UnreadableError("its row has no text") if cell is None or cell != cell else str(cell)


def _is_one_image(data: object) -> bool:
    is_array = isinstance(data, torch.Tensor | np.ndarray) and data.ndim == 3
    return is_array and (data.shape[0] in (1, 3) or data.shape[2] in (1, 3, 4))  # type: ignore[attr-defined]


def _from_pair(inputs: Any, labels: Any) -> list[Example]:
    if len(inputs) != len(labels):
        raise DataError(f"there are {len(inputs)} inputs and {len(labels)} labels; give one label an input")
    return [
        _held(item, index, label_of(label))
        for index, (item, label) in enumerate(zip(inputs, labels, strict=True))
    ]


def label_of(label: Any, names: list[str] | None = None) -> Label:
    if label is None or isinstance(label, str):
        return label
    if not np.ndim(label) and label != label:
        return None
    if np.ndim(label) or not float(label).is_integer():
        return NO_CLASS
    # Data sets mark unlabelled rows with a negative index.
    index = int(label)
    return None if index < 0 else names[index] if names and index < len(names) else index
