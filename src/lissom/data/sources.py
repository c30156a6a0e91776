"""Every kind of DATA, as one list of examples that are not yet decoded."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset

from lissom.data import folders
from lissom.errors import DataError, some

Label = str | int | None

# Inputs from a stream cannot be read again, so they are held in memory, up to this many.
MAX_STREAMED = 4000
_INPUT_KEYS = ("pixel_values", "image", "img")
_LABEL_KEYS = ("label", "labels")


class Example(NamedTuple):
    name: str
    fetch: Callable[[], object]  # gives a path, a picture or a tensor
    label: Label


def read(data: object, whole: bool = False) -> list[Example]:
    """The examples in a folder, file, sequence, `(inputs, labels)` pair, data set or loader.

    Unless the `whole` is asked for, a long stream is thinned, and a folder of splits is refused.
    """
    if isinstance(data, str | os.PathLike):
        return _from_path(Path(data).expanduser(), whole)
    if isinstance(data, Image.Image) or (isinstance(data, torch.Tensor | np.ndarray) and _is_one_image(data)):
        data = [data]
    if isinstance(data, DataLoader):
        examples = _from_stream(
            _unbatched(data) if data.batch_sampler else data, _class_names(data.dataset), whole
        )
    elif _is_pair(data):
        examples = _from_pair(*data)  # type: ignore[misc]
    elif (
        hasattr(data, "__getitem__")
        and hasattr(data, "__len__")
        and not isinstance(data, IterableDataset | Mapping)
    ):
        examples = _from_rows(data)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        examples = _from_stream(data, _class_names(data), whole)
    else:
        raise DataError(f"cannot read data from a {type(data).__name__}; give a folder, sequence or data set")
    if not examples:
        raise DataError("the data is empty; give at least one input")
    return examples


def read_with_check(data: object, eval_data: object | None) -> tuple[list[Example], list[Example] | None]:
    """The examples to learn from, and those that the user set aside for the final check."""
    if isinstance(data, str | os.PathLike) and (folder := Path(data).expanduser()).is_dir():
        data, beside = folders.train_and_check(folder) or (folder, None)
        eval_data = beside if eval_data is None else eval_data
    return read(data), None if eval_data is None else read(eval_data)


def without_labels(examples: list[Example]) -> list[Example]:
    return [example._replace(label=None) for example in examples]


def _held(name: str, item: object, label: Label) -> Example:
    return Example(name, lambda: item, label)


def _from_path(path: Path, whole: bool) -> list[Example]:
    if path.is_dir():
        if not whole and (splits := folders.train_and_check(path)):
            raise DataError(
                f"{path} holds splits, not classes; name one of them, such as {splits[1] or splits[0]}"
            )
        return [_held(str(photo), photo, label) for photo, label in folders.labelled_photos(path)]
    if not path.exists():
        raise DataError(f"{path} does not exist; give a photo or a folder of photos")
    return [_held(str(path), path, None)]


def _is_one_image(array: torch.Tensor | np.ndarray) -> bool:
    return array.ndim == 3 and (array.shape[0] in (1, 3) or array.shape[2] in (1, 3, 4))


def _is_pair(data: object) -> bool:
    """Whether this is `(inputs, labels)`, and not two inputs or two labelled rows."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    inputs, labels = data
    if isinstance(inputs, torch.Tensor | np.ndarray):
        return inputs.ndim > 2 and np.ndim(labels) == 1
    return isinstance(inputs, list) and all(np.ndim(label) == 0 for label in labels) and _alike(labels)


def _alike(values: Iterable[object]) -> bool:
    return len({type(value) for value in values if value is not None}) <= 1


def _from_pair(inputs: Any, labels: Any) -> list[Example]:
    if len(inputs) != len(labels):
        raise DataError(f"there are {len(inputs)} inputs and {len(labels)} labels; give one label an input")
    return [
        _held(_name(item, i), item, _label(label))
        for i, (item, label) in enumerate(zip(inputs, labels, strict=True))
    ]


def _from_rows(rows: Any) -> list[Example]:
    names = _class_names(rows)

    def fetch(index: int) -> object:
        return _parts(rows[index])[0]

    examples = []
    for index in range(len(rows)):
        item, label = _parts(rows[index])
        examples.append(Example(_name(item, index), partial(fetch, index), _label(label, names)))
    return examples


def _from_stream(rows: Iterable[Any], names: list[str] | None, whole: bool) -> list[Example]:
    """Past the limit, each class is thinned alike, except that small ones stay whole."""
    kept: dict[Label, list[tuple[int, Example]]] = defaultdict(list)
    seen: dict[Label, int] = defaultdict(int)
    stride, small = 1, 16
    for index, row in enumerate(rows):
        item, raw_label = _parts(row)
        label = _label(raw_label, names)
        if seen[label] % stride == 0 or len(kept[label]) < small:
            # A row of a batch would keep the whole batch alive.
            item = item.clone() if isinstance(item, torch.Tensor) else item
            kept[label].append((index, _held(_name(item, index), item, label)))
        seen[label] += 1
        if not whole and sum(map(len, kept.values())) > MAX_STREAMED:
            stride, small = stride * 2, max(1, min(small, MAX_STREAMED // (4 * len(kept))))
            kept.update({key: group[::2] for key, group in kept.items() if len(group) > small})
    return [example for _, example in sorted(pair for group in kept.values() for pair in group)]


def _unbatched(loader: DataLoader) -> Iterator[object]:
    for batch in loader:
        items, labels = _parts(batch)
        yield from items if labels is None else zip(items, labels, strict=True)


def _parts(row: Any) -> tuple[Any, Any]:
    """The input and the label of a row, or of a batch of rows."""
    if isinstance(row, Mapping):
        key = next((key for key in _INPUT_KEYS if key in row), None)
        if key is None:
            raise DataError(f"rows have {some(row)} but none of {some(_INPUT_KEYS)}; rename the input column")
        return row[key], next((row[key] for key in _LABEL_KEYS if key in row), None)
    if isinstance(row, tuple | list) and row:
        return row[0], row[1] if len(row) > 1 else None
    return row, None


def _name(item: object, index: int) -> str:
    return str(item) if isinstance(item, str | os.PathLike) else f"#{index}"


def _label(label: Any, names: list[str] | None = None) -> Label:
    if label is None or isinstance(label, str):
        return label
    if np.ndim(label) or not float(label).is_integer():
        return "<not a name or an index>"  # refused when labels are matched, which --no-labels skips
    # Data sets mark unlabelled rows with a negative index.
    index = int(label)
    return None if index < 0 else names[index] if names and index < len(names) else index


def _class_names(dataset: Any) -> list[str] | None:
    """What a data set's own class indices mean, since they need not be the model's."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return next((features[key].names for key in _LABEL_KEYS if hasattr(features.get(key), "names")), None)
    classes = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    return None if classes is None or getattr(dataset, "target_transform", None) else list(map(str, classes))
