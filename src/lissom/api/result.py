"""What `slim`, `inspect` and `distill` return: a finished folder, waiting to be saved."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lissom.api.load import PathLike
from lissom.errors import OutputError
from lissom.report import pages
from lissom.runtime import atomic, folder

Files = tempfile.TemporaryDirectory[str]


@contextmanager
def new_files() -> Iterator[tuple[Files, Path]]:
    """A temporary folder that lasts as long as the result that is given it, and its path."""
    try:
        files = tempfile.TemporaryDirectory(prefix="lissom-")
        yield files, Path(files.name)
    except OSError as error:
        raise OutputError(
            f"cannot write to the temporary folder ({error.strerror}); free space or set TMPDIR"
        ) from error


class Result:
    """In a notebook it shows its report."""

    def __init__(self, summary: dict[str, Any], text: str, files: Files, own_files: atomic.OwnFiles) -> None:
        self.summary = summary
        self._text, self._files, self._own_files = text, files, own_files

    @property
    def html(self) -> str:
        return (Path(self._files.name) / folder.REPORT).read_text("utf-8")

    def save(self, directory: PathLike) -> Path:
        """Writes the output folder, whole or not at all."""
        target = Path(directory).expanduser()
        with atomic.new_folder(target, self._own_files) as staging:
            for file in Path(self._files.name).iterdir():
                shutil.copyfile(file, staging / file.name)
        return target

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return pages.in_frame(self.html)
