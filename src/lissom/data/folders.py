"""Finding the inputs in a folder, and their labels."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from lissom.errors import DataError, first_line, legible, some

# Those that Pillow cannot read are listed too, so that they are reported and not passed over.
PHOTO_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# What systems and publishers leave beside data, and notes that go with photos.
_LITTER = re.compile(r"(?i)thumbs\.db|desktop\.ini|(readme|licen[cs]e).*|.*\.(txt|md|xml|xmp|aae)")
_CHECK_FOLDERS = ("val", "valid", "validation")
_SPLIT_FOLDERS = frozenset({"train", "test", *_CHECK_FOLDERS})


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in os.scandir(folder))
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {first_line(error)}") from error
    return [
        folder / name for name in names if not name.startswith(".") and name not in ("__MACOSX", "@eaDir")
    ]


def _files(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file at any depth, in name order. Links are followed, except back to a parent."""
    real = folder.resolve()
    if real in parents:
        return
    for path in _entries(folder):
        yield from _files(path, parents | {real}) if path.is_dir() else [path]


def labelled_files(folder: Path, suffixes: frozenset[str]) -> list[tuple[Path, str | None]]:
    """Each file of these kinds, with the name of the subfolder of `folder` that holds it."""
    files = list(_files(folder))
    found = [(path, path.relative_to(folder).parts) for path in files if path.suffix.lower() in suffixes]
    others = [
        legible(path.relative_to(folder))
        for path in files
        if path.suffix.lower() not in suffixes and not _LITTER.fullmatch(path.name)
    ]
    if found and others:
        warnings.warn(
            f"{len(others)} file(s) of other kinds in {legible(folder)} are not read: {some(others, 3)}; "
            "to read a table, name it as the data",
            stacklevel=2,
        )
    return [(path, parts[0] if len(parts) > 1 else None) for path, parts in found]


def train_and_check(folder: Path) -> tuple[Path, Path | None] | None:
    """The `train` folder and the `val` folder beside it, if `folder` is laid out in splits."""
    inside = {path.name.casefold(): path for path in _entries(folder) if path.is_dir()}
    check = next((inside[name] for name in _CHECK_FOLDERS if name in inside), None)
    # "train" is also a fine name for a class, and so is "valid": it takes both, or nothing else.
    if "train" in inside and (check or inside.keys() <= _SPLIT_FOLDERS):
        return inside["train"], check
    return None


def with_check(data: object, eval_data: object | None) -> tuple[object, object | None]:
    """DATA and that of the final check, which a folder laid out in splits supplies unless it is given."""
    if isinstance(data, str | os.PathLike) and (folder := Path(data).expanduser()).is_dir():
        data, beside = train_and_check(folder) or (folder, None)
        eval_data = beside if eval_data is None else eval_data
    return data, eval_data
