"""Checks, before any long work, that an output can be written and would destroy nothing."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lissom.api.load import PathLike
from lissom.data import hub
from lissom.errors import OptionError, OutputError
from lissom.report.text import EXAMPLES_MARK
from lissom.runtime import atomic, folder


def _paths(given: Iterable[object]) -> Iterator[Path]:
    """The existing files and folders that these arguments name, or that a loaded model came from."""
    for one in given:
        if isinstance(one, Mapping):
            yield from _paths(one.values())
        elif isinstance(one, list | tuple):
            # A string in a list is a text or a photo, which no output is named like.
            yield from _paths(item for item in one if isinstance(item, os.PathLike))
        elif hub.is_hub(one):
            yield from _paths([str(one).removeprefix(hub.PREFIX).partition(",")[0]])
        elif not isinstance(one, str | os.PathLike):
            name = getattr(getattr(one, "source", None), "name", None) or getattr(one, "name_or_path", None)
            yield from _paths([name] if isinstance(name, str) else [])
        elif os.path.exists(path := os.path.expanduser(one)):  # noqa: PTH110, PTH111 - Path fails on a long text
            yield Path(path).absolute()


def _within(path: Path, place: Path) -> bool:
    """Whether `path` is `place` or lies in it, by whatever links or spelling either is reached."""
    own = {path, *path.parents, *path.resolve().parents}
    return place.exists() and any(one.exists() and one.samefile(place) for one in own)


@dataclass(frozen=True)
class Inputs:
    """What a call reads. Any file of a model's folder may be read, but only some of a folder of data."""

    models: tuple[Path, ...] = ()
    data: tuple[Path, ...] = ()

    @classmethod
    def of(cls, models: Iterable[object], data: Collection[object]) -> Inputs:
        return cls(tuple(_paths([*models, *filter(hub.is_hub, data)])), tuple(_paths(data)))

    def refuse_replacing(self, target: Path) -> None:
        held = [path for path in (*self.models, *self.data) if _within(path, target)]
        held += [path for path in self.models if target.is_file() and _within(target, path)]
        if held:
            raise OutputError(f"writing {target} would replace the input {held[0]}; choose another output")


def checked_file(output: PathLike, suffixes: Collection[str], inputs: Inputs) -> Path:
    target = Path(output).expanduser()
    if target.suffix.lower() not in suffixes:
        raise OptionError(f"cannot tell the format of {target}; end its name with {' or '.join(suffixes)}")
    if target.is_dir():
        raise OutputError(f"{target} is a folder; give a file for the output")
    inputs.refuse_replacing(target)
    atomic.check_writable(target)
    return target


def checked_folder(output: PathLike, kind: folder.Kind, inputs: Inputs) -> Path:
    target = Path(output).expanduser()
    inputs.refuse_replacing(target)
    atomic.check_replaceable(target, lambda place: folder.own_files(kind, place))
    return target


def report_beside(target: Path) -> Path:
    """Where the report with examples goes: outside the folder, and never over a file of the user's."""
    target = target.resolve()
    names = (f"{target.name}-report{f'-{number}' * (number > 1)}.html" for number in range(1, 1000))
    return next(
        path for path in map(target.with_name, names) if not os.path.lexists(path) or _is_report(path)
    )


def _is_report(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and EXAMPLES_MARK.encode() in path.read_bytes()[:1000]
