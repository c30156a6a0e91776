"""Outputs that appear whole or not at all."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lissom.errors import OutputError, first_line, some

# The files that an earlier result of the same kind put in a folder.
OwnFiles = Callable[[Path], Collection[str]]

_LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini"})
_SWAP = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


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


def files_in(folder: Path) -> list[str]:
    """Its files and folders, at any depth, as paths from it. Links are not followed."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def check_replaceable(target: Path, own_files: OwnFiles) -> None:
    """Refuses a place where writing would destroy anything but an earlier result of the same kind."""
    check_writable(target)
    if not target.exists():
        return
    if not target.is_dir():
        raise OutputError(f"{target} is a file; give a folder for the output")
    if target.resolve() == Path.cwd() or target.is_mount():
        raise OutputError(f"{target} is the working folder or a mount point; give a new folder inside it")
    own = set(own_files(target))
    # Another's folder may be huge, so only those of an earlier result are entered.
    entered = [target, *(target / name for name in own if (target / name).is_dir())]
    held = {
        path.relative_to(target).as_posix()
        for one in entered
        for path in one.iterdir()
        if path.name not in _LITTER
    }
    if foreign := sorted(held - own):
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
        for file in filter(Path.is_file, folder.rglob("*")):
            _flush(file)
        try:
            folder.rename(target)
        except OSError:
            # It may be another run's result, which has just arrived.
            check_replaceable(target, own_files)
            if not _exchanged(folder, target):
                _replace_in_steps(folder, target, target.with_name(f"{target.name}{scratch.name}.earlier"))


def _exchanged(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    if sys.platform == "win32":
        return False
    system, (first, second) = ctypes.CDLL(None), map(os.fsencode, (one, other))
    if hasattr(system, "renameat2"):
        return system.renameat2(0, first, 0, second, _SWAP) == 0
    return hasattr(system, "renamex_np") and system.renamex_np(first, second, _SWAP) == 0


def _replace_in_steps(folder: Path, target: Path, aside: Path) -> None:
    """`aside` is outside the scratch folder, so that no failure can delete the earlier result."""
    target.rename(aside)
    try:
        folder.rename(target)
    except BaseException:
        aside.rename(target)
        raise
    shutil.rmtree(aside)
