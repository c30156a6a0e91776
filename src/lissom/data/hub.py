"""Data sets on the Hub, named as `hf:NAME` with options between commas."""

import io
import re
from dataclasses import dataclass, fields
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from lissom.data.images import as_unreadable
from lissom.errors import DataError, first_line, some

PREFIX = "hf:"
# A file in an archive that is on this machine, and at no other address.
_IN_ARCHIVE = re.compile(r"(zip|tar)://(?!.*://).+::.+")


def is_hub(data: object) -> bool:
    return isinstance(data, str) and data.startswith(PREFIX)


@dataclass(frozen=True)
class HubData:
    """Such as "hf:stanfordnlp/sst2,split=validation,text=sentence". The last three name columns."""

    name: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    text: str | None = None
    image: str | None = None
    label: str | None = None

    @classmethod
    def of(cls, data: str) -> HubData:
        name, *options = data.removeprefix(PREFIX).split(",")
        given = {key.strip(): value.strip() for key, _, value in (one.partition("=") for one in options)}
        known = [field.name for field in fields(cls)[1:]]
        if not name or not given.keys() <= set(known) or not all(given.values()):
            raise DataError(f"cannot read {data!r}; write hf:NAME,split=..., with any of {some(known, 6)}")
        return cls(name, **given)

    def load(self) -> Any:
        """The split that is named, or else "train", or else the only one."""
        try:
            import datasets
        except ImportError as error:
            raise DataError("hf: data needs the datasets library; run `pip install datasets`") from error
        try:
            rows = self._loaded(datasets)
        except Exception as error:  # a data set's files can fail in any of their readers
            raise DataError(
                f"cannot load {PREFIX}{self.name} ({first_line(error.__cause__ or error)}); "
                "check its name, options and the network"
            ) from error
        if isinstance(rows, dict):
            if "train" not in rows and len(rows) > 1:
                raise DataError(f"{PREFIX}{self.name} has the splits {some(rows)}; name one with ,split=")
            rows = rows["train" if "train" in rows else next(iter(rows))]
        return rows

    def _loaded(self, datasets: Any) -> Any:
        load = partial(
            datasets.load_dataset, self.name, self.config, split=self.split, revision=self.revision
        )
        try:
            return load()
        except datasets.exceptions.DatasetGenerationError as error:
            # For class folders within an archive, the library takes the archive's own folder for the class.
            if "Invalid string class label" not in str(error.__cause__):
                raise
        rows = load(drop_labels=True)
        if isinstance(rows, dict):
            return {name: _labelled_by_folder(split) for name, split in rows.items()}
        return _labelled_by_folder(rows)


def _labelled_by_folder(rows: Any) -> Any:
    paths = (photo["path"].partition("::")[0] for photo in undecoded(rows)["image"])
    return rows.add_column("label", [PurePosixPath(path.split("://")[-1]).parent.name for path in paths])


def undecoded(rows: Any) -> Any:
    """A Hugging Face data set with its photos left as files, so that a damaged one can be left out."""
    features = getattr(rows, "features", None)
    # A format or transform of the user's own needs the decoded photo.
    if not hasattr(rows, "cast_column") or not features or getattr(rows, "format", {}).get("type"):
        return rows
    for name, feature in features.items():
        if type(feature).__name__ == "Image":
            rows = rows.cast_column(name, type(feature)(decode=False))
    return rows


def opened(item: Any) -> Any:
    """A data set's photo. One within an archive has a path such as "zip://cat/1.png::/data/train.zip"."""
    if not (isinstance(item, str) and _IN_ARCHIVE.fullmatch(item)):
        return item
    from datasets.utils.file_utils import xopen

    try:
        with xopen(item, "rb") as file:
            return io.BytesIO(file.read())
    except Exception as error:  # each kind of archive has its own errors
        return as_unreadable(error)
