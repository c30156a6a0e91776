"""What `slim`, `inspect` and `distill` return: a finished folder, waiting to be saved."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lissom.api.export import export
from lissom.api.load import PathLike
from lissom.api.outputs import Inputs, checked_folder, report_beside
from lissom.errors import OutputError, first_line
from lissom.report import pages, text
from lissom.results import Summary
from lissom.runtime import atomic, folder
from lissom.runtime.interrupts import Interrupts


class Result:
    """A folder that lasts as long as this object, unless it is saved. In a notebook it shows its report."""

    def __init__(
        self, place: Path, kind: folder.Kind, inputs: Inputs, summary: dict[str, Any], printed: str, html: str
    ) -> None:
        self.summary, self.html = folder.write_summary(place, kind, summary), html
        self.report: Path | None = None  # once it is saved
        self._place, self._kind, self._inputs, self._printed = place, kind, inputs, printed
        self._cleanup = weakref.finalize(self, _remove, place, os.getpid())

    def save(self, directory: PathLike) -> Path:
        """Writes the output folder, whole or not at all."""
        target = checked_folder(directory, self._kind, self._inputs)
        self._copy_to(target)
        self.report = target / folder.REPORT
        return target

    def _copy_to(self, target: Path) -> None:
        with atomic.new_folder(target, lambda place: folder.own_files(self._kind, place)) as staging:
            for file in self._place.iterdir():
                shutil.copyfile(file, staging / file.name)

    def deliver(self, target: Path | None, interrupts: Interrupts) -> None:
        """Saves to any `target`. If that fails, or the process is about to end, says where the result is."""
        try:
            if target:
                self.save(target)
        except OutputError as error:
            raise OutputError(f"{error}. The finished result is kept in {self._kept(target)}") from error
        except KeyboardInterrupt:
            print(f"lissom: the finished result is kept in {self._kept(None)}", file=sys.stderr)
            raise
        if interrupts.ends_process:
            print(
                f"lissom: the finished result is in {target or self._kept(None)}", file=sys.stderr, flush=True
            )

    def _kept(self, target: Path | None) -> Path:
        """Beside the `target` if there is room, since temporary folders may not outlast a container."""
        if target:
            with suppress(OutputError):
                self._copy_to(
                    beside := target.resolve().with_name(f"{target.resolve().name}-{self._place.name}")
                )
                return beside
        self._cleanup.detach()
        return self._place

    def __repr__(self) -> str:
        return self._printed

    def _repr_html_(self) -> str:
        return pages.in_frame(self.html)


class ModelResult(Result):
    """A `model` that was saved, reloaded and checked. A language model also has its `tokenizer`.

    Its folder and `summary` hold none of the user's inputs or paths. `examples` and `html` do.
    """

    def __init__(
        self,
        place: Path,
        kind: folder.Kind,
        inputs: Inputs,
        summary: Summary,
        model: Any,
        tokenizer: Any = None,
        pictures: pages.Pictures | None = None,
    ) -> None:
        public = summary.without_examples()
        (place / folder.REPORT).write_text(pages.summary_page(public, None), "utf-8")
        html = pages.summary_page(summary, pictures or pages.Pictures())
        super().__init__(place, kind, inputs, asdict(public), text.summary_text(summary), html)
        self.model, self.tokenizer = model, tokenizer
        whole = asdict(summary)
        self.examples = {"unreadable": summary.data.unreadable} | {
            name: whole[name] for name in ("changes", "generations") if name in whole
        }

    def export(self, out: PathLike) -> Path:
        """Writes a folder that the ecosystem's own loaders open. See `lissom.export`."""
        return export(self._place, checked_folder(out, "export", self._inputs))

    def save(self, directory: PathLike) -> Path:
        """Writes the output folder, whole or not at all, and beside it the report with examples."""
        target = super().save(directory)
        try:
            with atomic.new_file(beside := report_beside(target)) as file:
                file.write_text(self.html, "utf-8")
            self.report = beside
        except OutputError as error:
            print(
                f"lissom: the model is saved, without its examples: {text.printable(error)}", file=sys.stderr
            )
        return target


def in_new_folder[Made: Result](make: Callable[[Path], Made], target: Path | None) -> Made:
    """Has `make` fill a temporary folder; one beside the `target`, if the usual place has no room."""
    parents = [None, *([target.resolve().parent] if target else [])]
    for parent in parents:
        place = None
        try:
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            place = Path(tempfile.mkdtemp(prefix="lissom-", dir=parent))
            made, place = make(place), None
            return made
        except (OSError, OutputError) as error:
            failure = error
        finally:
            if place:
                _remove(place, os.getpid())
    reason = getattr(failure, "strerror", None) or first_line(failure)
    raise OutputError(
        f"cannot write to the temporary folder ({reason}); free space or set TMPDIR"
    ) from failure


def _remove(place: Path, owner: int) -> None:
    # A forked worker that exits must not take its parent's result with it.
    if os.getpid() == owner:
        shutil.rmtree(place, ignore_errors=True)
