"""Every kind of DATA, as one list of examples that are not yet decoded."""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from lissom.data import entities, folders, hub, pairs, retrieval, rows, splits, tables, text_files
from lissom.data.batch import is_array, is_tensor, is_torch
from lissom.data.columns import Columns, Layout
from lissom.data.images import as_unreadable
from lissom.data.label_columns import chosen_labels
from lissom.data.labels import Classes, Label, is_missing, label_of, relevance
from lissom.data.literal import is_literal_text
from lissom.data.pair_template import Pair
from lissom.data.tensors import TensorPreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, OptionError, UnreadableError, legible
from lissom.results import Task

__all__ = [
    "Example",
    "Label",
    "Source",
    "TableOptions",
    "drawn",
    "is_literal_text",
    "label_of",
    "queries_of",
    "source_for",
]

# Inputs from a stream cannot be read again, so they are held in memory, up to this many photos.
MAX_STREAMED = 4000


class Example(NamedTuple):
    name: str
    fetch: Callable[[], object]  # gives a path, a picture, a text or a tensor; or why there is none
    label: Label
    pair: Pair | None = None  # what `fetch` gives, if that is two texts
    entities: entities.Labelled | None = None  # in the place of a label
    anchor: str | None = None  # of a query or a document
    cells: Mapping[Any, Any] = {}  # the rest of its row, if that was asked for


@dataclass(frozen=True)
class TableOptions:
    """What the user says about the tables and text files in DATA."""

    text_column: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    pair_column: str | None = None


@dataclass(frozen=True)
class Source:
    """Reads DATA for a model of photos or of text, as its `columns` say.

    Unless the `whole` is asked for, a long stream is thinned, and a folder of splits is refused.
    """

    columns: Columns = field(default_factory=Columns)
    whole: bool = False
    labels: bool = True
    tensors: bool = False  # whether an input is a tensor of any shape
    encoding: str | None = None
    task: Task | None = None
    classes: Classes | None = None
    pairs: str = "refused"  # as the model's preprocessing says

    def read(self, data: object) -> list[Example]:
        """The examples in a folder, file, sequence, `(inputs, labels)` pair, table, data set or loader."""
        return self._settled(self.read_unsettled(data))

    def read_with_check(
        self, data: object, eval_data: object | None
    ) -> tuple[list[Example], list[Example] | None]:
        """The examples to learn from, and those that the user set aside for the final check."""
        data, eval_data = folders.with_check(data, eval_data)
        own = self.read_unsettled(data)
        both = self._settled(own if eval_data is None else own + self.read_unsettled(eval_data))
        return both[: len(own)], both[len(own) :] or None

    def _settled(self, examples: list[Example]) -> list[Example]:
        if not self.classes or self.task != "classes":
            return examples
        readings = self.classes.readings(example.label for example in examples)
        return [one._replace(label=readings[one.label]) if one.label in readings else one for one in examples]

    def read_unsettled(self, data: Any) -> list[Example]:
        """As `read`, before it is decided whether the labels that are numbers are names or indices."""
        if isinstance(data, Image.Image) or (not self.tensors and _is_one_image(data)):
            data = [data]
        is_two_texts = isinstance(data, tuple) and len(data) == 2 and all(isinstance(x, str) for x in data)
        if self.columns.is_text and is_two_texts and (self.task == "regression" or self.pairs == "expected"):
            data = [Pair(*data)]
        if isinstance(data, Mapping) and isinstance(data.get("text_pair"), str):
            data = [data]
        if hub.is_hub(data):
            examples = self._from_hub(hub.HubData.of(str(data)))
        elif isinstance(data, str | os.PathLike):
            examples = self._from_path(Path(data).expanduser())
        elif is_torch(data, "utils", "data", "DataLoader"):
            stream = (row for batch in data for row in rows.unbatched(batch, self.columns))
            examples = self._from_stream(stream if data.batch_sampler else data, data.dataset)
        elif self.is_pair(data):
            examples = self._from_pair(*data)
        elif hasattr(data, "iloc"):
            examples = self._from_frame(data)
        elif isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise DataError(
                f"cannot read data from a {type(data).__name__}; give a folder, sequence or data set"
            )
        elif (
            hasattr(data, "__getitem__")
            and hasattr(data, "__len__")
            and not is_torch(data, "utils", "data", "IterableDataset")
        ):
            examples = self._from_rows(hub.undecoded(data))
        else:
            examples = self._from_stream(hub.undecoded(data), data)
        if not examples:
            raise DataError("the data is empty; give at least one input")
        examples = examples if self.labels else [example._replace(label=None) for example in examples]
        if self.columns.retrieves and (paired := [one for one in examples if one.pair]):
            texts = retrieval.sides(
                (cast(Pair, one.pair) for one in paired), relevance([one.label for one in paired])
            )
            broken = [one._replace(label=None) for one in examples if not one.pair]
            return [*(_held(text, 0)._replace(anchor=text.anchor) for text in texts), *broken]
        self.check_pairs(examples)
        return examples

    def check_pairs(self, examples: list[Example]) -> None:
        """Refuses pairs of texts for a model of single ones, and the reverse."""
        pair = next((example.pair for example in examples if example.pair), None)
        if pair and self.pairs == "refused":
            raise DataError(
                f"{pair.second[:40]!r} looks like the second of a pair of texts, and this model takes single "
                'texts; if it is a label, give rows such as {"text": ..., "label": ...}'
            )
        if not pair and self.pairs == "expected" and any(isinstance(one.fetch(), str) for one in examples):
            raise DataError(
                "this model takes pairs of texts; give (query, document) rows, or a table with those columns"
            )

    def _from_path(self, path: Path) -> list[Example]:
        is_text = self.columns.is_text
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists fails on a long name
            hint = ", or put it in a .txt file if it is a text" if is_text else ""
            raise DataError(f"{path} does not exist; check its spelling{hint}")
        if not path.is_dir():
            if not is_text and text_files.suffix_of(path) not in tables.TABLE_SUFFIXES | {".txt"}:
                return [_held(path, 0)]
            table = tables.read(path, self.columns, self.encoding)
            return self._from_rows(table.rows, table.layout, table.class_names, path.parent)
        if not self.whole and (splits := folders.train_and_check(path)):
            raise DataError(
                f"{path} holds splits, not classes; name one of them, such as {splits[1] or splits[0]}"
            )
        files = folders.labelled_files(path, text_files.TEXT_SUFFIXES if is_text else folders.PHOTO_SUFFIXES)
        if not files:
            raise DataError(
                f"no {'text files' if is_text else 'photos'} in {path}; "
                "give a folder of them, with a subfolder for each class or none, or name a table"
            )
        fetch = partial(text_files.read_text, encoding=self.encoding) if is_text else Path
        return [
            Example(legible(file), partial(fetch, file), label and legible(label)) for file, label in files
        ]

    def _from_hub(self, data: hub.HubData) -> list[Example]:
        own = self.columns
        named = data.text if own.is_text else data.image
        columns = replace(own, input=named or own.input, label=data.label or own.label)
        return replace(self, columns=columns)._from_rows(hub.undecoded(data.load()))

    def _from_frame(self, frame: Any) -> list[Example]:
        if frame.ndim == 1:
            return self._from_rows(frame.tolist())
        layout = self.columns.among(list(frame.columns), prefer_ids=True)
        return self._from_rows(frame[layout.names].to_dict("records"), layout)

    def _from_pair(self, inputs: Any, labels: Any) -> list[Example]:
        if len(inputs) != len(labels):
            raise DataError(
                f"there are {len(inputs)} inputs and {len(labels)} labels; give one label an input"
            )
        examples = self._from_rows(list(zip(inputs, labels, strict=True)))
        if len(examples) == 2 and examples[0].pair and self.pairs != "refused":
            raise DataError(
                "two lists of two texts could be rows or columns; give a list of (query, document)"
            )
        return examples

    def is_pair(self, data: object) -> bool:
        """Whether this is `(inputs, labels)`, and not two inputs or two labelled rows."""
        if not isinstance(data, tuple | list) or len(data) != 2:
            return False
        inputs, labels = data
        if is_array(inputs):
            is_many = inputs.ndim > (1 if self.columns.is_text or self.tensors else 2) or str(
                inputs.dtype
            ).startswith(("<U", "object"))
            return is_many and np.ndim(labels) == 1
        if not (isinstance(inputs, list) or hasattr(inputs, "iloc")) or isinstance(labels, str):
            return False
        if isinstance(data, list) and all(_is_text_row(row) for row in data):
            return False
        if not isinstance(labels, Iterable) or any(np.ndim(label) for label in labels):
            return False
        return len({type(label) for label in labels if not is_missing(label)}) <= 1

    def _from_rows(
        self,
        data: Any,
        layout: Layout | None = None,
        class_names: Mapping[Any, list[str]] | None = None,
        folder: Path | None = None,
    ) -> list[Example]:
        """Photos are read again when they are needed. Their paths are relative to any `folder`."""
        if not layout and isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
            layout = self.columns.among(tables.names_in(data), prefer_ids=True)
        is_text, is_hub = self.columns.is_text, hasattr(data, "cast_column")

        def split(index: int) -> tuple[Any, rows.Cells]:
            try:
                row = data[index]
            except Exception as error:
                # A data set such as ImageFolder decodes its photos itself. Its other errors are not ours.
                if "PIL" not in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts:
                    raise
                return as_unreadable(error), {}
            item, cells = rows.split(row, self.columns, layout)
            return rows.beside(folder, item) if folder and not is_text else item, cells

        def fetch(index: int) -> object:
            item = split(index)[0]
            return hub.opened(item) if is_hub and not is_text else item

        examples, cells = [], []
        for index in range(len(data)):
            item, own = split(index)
            is_held = is_text and isinstance(item, str | Pair)
            examples.append(
                _held(item, index) if is_held else Example(_name(item, index), partial(fetch, index), None)
            )
            cells.append(own)
        examples = self._labelled(examples, cells, data, class_names or {})
        if self.columns.keeps and is_hub:
            layout = self.columns.among(data.column_names, prefer_ids=True)
        if layout and layout.kept:
            return [one._replace(cells=rows.kept(data[index], layout)) for index, one in enumerate(examples)]
        return examples

    def _from_stream(self, stream: Any, dataset: object) -> list[Example]:
        """Past the limit, each class is thinned alike, except that small ones stay whole."""
        kept: dict[Label, list[tuple[int, Example, rows.Cells]]] = defaultdict(list)
        seen: dict[Label, int] = defaultdict(int)
        most = MAX_STREAMED * (50 if self.columns.is_text else 1)
        stride, small, held = 1, 16, 0
        for index, row in enumerate(stream):
            item, cells = rows.split(row, self.columns)
            label = label_of(next(iter(cells.values()), None))
            if seen[label] % stride == 0 or len(kept[label]) < small:
                # A row of a batch would keep the whole batch alive.
                item = item.clone() if is_tensor(item) else item
                item = (
                    hub.opened(item) if hasattr(dataset, "cast_column") and not self.columns.is_text else item
                )
                kept[label].append((index, _held(item, index), cells))
                held += 1
            seen[label] += 1
            if held > most and not self.whole:
                stride, small = stride * 2, max(1, min(small, most // (4 * len(kept))))
                kept.update({key: group[::2] for key, group in kept.items() if len(group) > small})
                held = sum(map(len, kept.values()))
        ordered = sorted(entry for group in kept.values() for entry in group)
        return self._labelled([entry[1] for entry in ordered], [entry[2] for entry in ordered], dataset, {})

    def _labelled(
        self,
        examples: list[Example],
        cells: Sequence[rows.Cells],
        dataset: object,
        class_names: Mapping[Any, list[str]],
    ) -> list[Example]:
        """The examples, with the labels of whichever column holds them."""
        columns = {name: [own.get(name) for own in cells] for name in tables.names_in(cells)}
        if self.columns.entities:
            return self._with_entities(examples, columns, dataset, class_names)
        examples = self._with_pairs(examples, columns) if self.columns.is_text else examples
        if not self.labels or not columns:
            return examples
        for name, column in columns.items():
            names = class_names.get(name) or self.class_names(dataset, name)
            columns[name] = [label_of(cell, names, self.classes) for cell in column]
        # Only commands that measure quality draw a sample, so only they need to hear of a column left unused.
        labels = chosen_labels(columns, self.columns, self.task, self.classes, warn=not self.whole)
        return [example._replace(label=label) for example, label in zip(examples, labels, strict=True)]

    def _with_entities(
        self,
        examples: list[Example],
        columns: Mapping[Any, list[Any]],
        dataset: object,
        class_names: Mapping[Any, list[str]],
    ) -> list[Example]:
        name = next((one for one in columns if one is rows.SECOND or self.columns.is_label(one)), None)
        if name is None or not self.labels:
            return examples
        tags = (
            class_names.get(name)
            or self.class_names(dataset, name)
            or [*(self.classes or Classes.named(())).names]
        )
        return [
            one._replace(entities=partial(entities.spans_in, text, cell, tags))
            if isinstance(text := one.fetch(), str) and not is_missing(cell)
            else one
            for one, cell in zip(examples, columns[name], strict=True)
        ]

    def _with_pairs(self, examples: list[Example], columns: dict[Any, list[Any]]) -> list[Example]:
        """If the second items of the rows are texts, their third take their place among the `columns`."""
        thirds, seconds = columns.pop(rows.THIRD, [None] * len(examples)), columns.get(rows.SECOND)
        if seconds and not any(one.pair for one in examples):
            names = [example.name for example in examples]
            is_due = self.pairs == "expected" and any(isinstance(second, str) for second in seconds)
            if is_due or pairs.are_texts(names, seconds, self.task, self.classes):
                examples = [
                    _held(rows.paired(one.fetch(), second), index)
                    for index, (one, second) in enumerate(zip(examples, seconds, strict=True))
                ]
                columns[rows.SECOND] = thirds
        if not any(one.pair for one in examples):
            return examples
        lacking = UnreadableError("its row lacks one of its two texts")
        return [one if one.pair else one._replace(fetch=lambda: lacking) for one in examples]

    def parts(self, row: Mapping[Any, Any]) -> tuple[Any, Any]:
        """The inputs and the labels in a batch of named columns."""
        layout = self.columns.among(row, prefer_ids=True)
        return row[layout.input], row.get(layout.label)

    def class_names(self, dataset: Any, column: Any = rows.SECOND) -> list[str] | None:
        """What a data set's own class indices mean, since they need not be the model's."""
        while is_torch(dataset, "utils", "data", "Subset"):
            dataset = dataset.dataset
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            # A transform or a collator may have renamed the column.
            own = column if column in features else next(filter(self.columns.is_label, features), None)
            return getattr(getattr(features.get(own), "feature", features.get(own)), "names", None)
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
    answers: bool = False,
    keeps_columns: bool = False,
) -> Source:
    """A reader of DATA for a model with this preprocessing and, if they are known, this task and classes.

    Unless each row needs one of the model's `answers`, an embedder's pairs are queries and documents.
    """
    is_text, table = isinstance(preprocessing, TextPreprocessing), table or TableOptions()
    if table.image_column if is_text else table.text_column or table.pair_column:
        given, takes = ("image", "text") if is_text else ("text" if table.text_column else "pair", "photos")
        raise OptionError(f"--{given}-column does not apply to this model, which takes {takes}; drop it")
    try:
        "a".encode(table.encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise OptionError(
            f"--encoding {table.encoding!r} is not a known encoding; give one such as cp1252 or shift_jis"
        ) from error
    named, scores_pairs = (
        table.text_column or table.image_column,
        task in ("classes", "regression", "multi-label"),
    )
    retrieves = is_text and task == "embedding" and not answers
    columns = Columns(
        named,
        table.label_column,
        is_text,
        scores_pairs,
        table.pair_column,
        task == "entities",
        retrieves,
        keeps_columns,
    )
    tensors = isinstance(preprocessing, TensorPreprocessing)
    return Source(
        columns,
        whole,
        labels,
        tensors,
        table.encoding,
        task,
        classes,
        getattr(preprocessing, "pairs", "refused"),
    )


def queries_of(examples: Sequence[Example]) -> np.ndarray | None:
    """If they are pairs, a number (N,) for each that the others with its first text share."""
    if not any(one.pair for one in examples):
        return None
    return splits.strata_of(one.pair and one.pair.first for one in examples)


def drawn(examples: Sequence[Example], strata: np.ndarray, limit: int | None, seed: int) -> np.ndarray:
    """As `splits.draw`, but of pairs it takes each query's rows together; or a document and its queries."""
    anchored = any(one.anchor for one in examples)
    if (
        queries := splits.strata_of(one.anchor for one in examples) if anchored else queries_of(examples)
    ) is None:
        return splits.draw(strata, limit, seed)
    firsts = np.random.default_rng(seed).permutation(queries.max() + 1)
    return firsts[queries].argsort(kind="stable")[:limit]


def _is_text_row(row: object) -> bool:
    return isinstance(row, list) and len(row) in (2, 3) and isinstance(row[0], str)


def _held(item: object, index: int) -> Example:
    return Example(_name(item, index), lambda: item, None, item if isinstance(item, Pair) else None)


def _name(item: object, index: int) -> str:
    item = " | ".join(item) if isinstance(item, Pair) else item
    return legible(item) if isinstance(item, str | os.PathLike) else f"#{index}"


def _is_one_image(data: object) -> bool:
    return is_array(data) and data.ndim == 3 and (data.shape[0] in (1, 3) or data.shape[2] in (1, 3, 4))
