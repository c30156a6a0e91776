"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lissom.errors import OutputError, first_line, some

# The files that an earlier result of the same kind put in a folder.
OwnFiles = Callable[[Path], Collection[str]]

_LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini"})


@contextmanager
def _scratch(target: Path, parent: Path) -> Iterator[Path]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lissom-", dir=parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise OutputError(
            f"cannot write {target}: {error.strerror or first_line(error)}; choose another place"
        ) from error


def check_writable(target: Path) -> None:
    """Fails now, and not after the long work. Creates nothing."""
    with _scratch(target, next(parent for parent in target.resolve().parents if parent.exists())):
        pass


def check_replaceable(target: Path, own_files: OwnFiles) -> None:
    """Refuses a place where writing would destroy anything but an earlier result of the same kind."""
    check_writable(target)
    if not target.exists():
        return
    if not target.is_dir():
        raise OutputError(f"{target} is a file; give a folder for the output")
    if target.resolve() == Path.cwd() or target.is_mount():
        raise OutputError(f"{target} is the working folder or a mount point; give a new folder inside it")
    if foreign := sorted({path.name for path in target.iterdir()} - _LITTER - set(own_files(target))):
        raise OutputError(
            f"{target} holds {some(foreign, 3)}, which lissom did not write for such a result; "
            "give another folder"
        )


def _flush(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` if no error is raised."""
    target = target.resolve()
    with _scratch(target, target.parent) as scratch:
        yield (file := scratch / target.name)
        _flush(file)
        file.replace(target)


@contextmanager
def new_folder(target: Path, own_files: OwnFiles) -> Iterator[Path]:
    """An empty folder to fill, which becomes `target` if no error is raised."""
    target = target.resolve()
    check_replaceable(target, own_files)
    with _scratch(target, target.parent) as scratch:
        (folder := scratch / "new").mkdir()
        yield folder
        for file in folder.iterdir():
            _flush(file)
        check_replaceable(target, own_files)
        if not target.exists():
            folder.rename(target)
            return
        # Outside the scratch folder, so that no failure from here on can delete the earlier result.
        earlier = target.rename(target.with_name(f"{target.name}{scratch.name}.earlier"))
        try:
            folder.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        shutil.rmtree(earlier)
