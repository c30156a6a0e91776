"""`slim`: make a model faster, within a budget."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lissom.api.load import Overrides, PathLike, open_original
from lissom.data.images import ImagePreprocessing
from lissom.errors import OptionError, OutputError
from lissom.nn import PatchSpec
from lissom.report import figures, pages, text
from lissom.report.progress import showing_progress
from lissom.results import Summary
from lissom.runtime import atomic, folder
from lissom.runtime.model import Model, source_for
from lissom.runtime.workload import Workload, torch_threads
from lissom.slimming import account, pipeline
from lissom.slimming.clock import Clock
from lissom.slimming.goal import Goal, Request
from lissom.slimming.job import Job, prepare
from lissom.slimming.plan import read_plan
from lissom.slimming.verdict import Verdict

_SAMPLE_PHOTOS = 4
# Starting Python and importing PyTorch come before this module can look at a clock.
_START_UP_SECONDS = 6


class SlimResult:
    """A slimmed model that was saved, reloaded and checked. In a notebook it shows its report."""

    def __init__(self, model: Model, summary: Summary, files: tempfile.TemporaryDirectory[str]) -> None:
        self.model = model
        self.summary: dict[str, Any] = asdict(summary)
        self._text, self._files = text.summary_text(summary), files

    def save(self, directory: PathLike) -> Path:
        """Writes the output folder, whole or not at all."""
        target = Path(directory).expanduser()
        with atomic.new_folder(target, folder.check_replaceable) as staging:
            for file in Path(self._files.name).iterdir():
                shutil.copyfile(file, staging / file.name)
        return target

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return pages.in_frame((Path(self._files.name) / folder.REPORT).read_text("utf-8"))


def slim(
    model: object,
    data: object,
    *,
    out: PathLike | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    speedup: float | None = None,
    size: float | None = None,
    protect: Sequence[str | int] | str = (),
    keep_index: bool = False,
    only_classes: bool = False,
    no_labels: bool = False,
    text_column: str | None = None,
    label_column: str | None = None,
    eval_data: object | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    device: str | None = None,
    threads: int | None = None,
    minutes: float = 15,
    seed: int | None = None,
    plan: PathLike | None = None,
    quiet: bool = False,
    **overrides: Any,
) -> SlimResult:
    """The fastest version of `model` that stays within a quality budget on `data`.

    The budget is `max_drop` points of accuracy (1 by default) or, without labels, `min_agreement` percent
    of answers unchanged (95). `speedup` or `size` asks for the best quality that reaches that instead.
    `overrides` are as for `load`; docs/slimming.md describes every option.
    """
    request = Request(
        max_drop,
        min_agreement,
        speedup,
        size,
        [protect] if isinstance(protect, str) else list(protect or ()),
        keep_index,
    )
    workload = Workload.of(batch_size, threads, device)
    if not 0 < minutes < math.inf or (limit is not None and limit < 1) or (seed or 0) < 0:
        raise OptionError("--minutes and --limit must be above zero, and --seed must not be negative")
    if only_classes and no_labels:
        raise OptionError("--only-classes reads the classes from the labels; drop it or --no-labels")
    if out is not None:
        folder.check_replaceable(Path(out).expanduser())

    clock = Clock(60 * minutes - _START_UP_SECONDS)
    with showing_progress(not quiet, lambda: clock.left) as clock.announce, torch_threads(workload.threads):
        clock.announce("Loading the model")
        original = open_original(model, Overrides.of(overrides))
        source = source_for(original, text_column, label_column, labels=not no_labels)
        examples, set_aside = source.read_with_check(data, eval_data)
        for name in request.protect if original.classes else ():
            original.classes.find(name)
        replayed = None if plan is None else read_plan(Path(plan).expanduser(), original.spec)
        if seed is None:
            seed = replayed.seed if replayed else 0
        job = prepare(
            original,
            examples,
            set_aside,
            only_classes=only_classes,
            keep_index=keep_index,
            limit=limit,
            seed=seed,
            workload=workload,
            clock=clock,
            plan=replayed,
        )
        options = asdict(request) | asdict(workload) | {"only_classes": only_classes, "no_labels": no_labels}
        options |= {"limit": limit, "minutes": minutes, "seed": seed}
        try:
            files = tempfile.TemporaryDirectory(prefix="lissom-")
            place = Path(files.name)
            summary, verdict = pipeline.slim(job, Goal.of(request, job), replayed, place, clock, options)
            folder.write_json(place / folder.SUMMARY, asdict(summary))
            (place / folder.REPORT).write_text(_page(job, verdict, summary), "utf-8")
        except OSError as error:
            raise OutputError(
                f"cannot write to the temporary folder ({error.strerror}); free space or set TMPDIR"
            ) from error
    result = SlimResult(verdict.model, summary, files)
    if out is not None:
        result.save(out)
    return result


def _page(job: Job, verdict: Verdict, summary: Summary) -> str:
    pool, model = job.check.pool, verdict.entry.model
    stem, photos = model.spec.stem, pool.preprocessing
    if not (isinstance(stem, PatchSpec) and isinstance(photos, ImagePreprocessing)):
        return pages.slim_page(summary, [], [])
    samples = range(min(_SAMPLE_PHOTOS, len(pool)))
    masks = account.surviving_patches(model, pool.batch(samples, model.device))
    views = [
        figures.token_views(
            photos.picture(pool.inputs[row]), {layer: mask[row] for layer, mask in masks.items()}, stem
        )
        for row in (samples if masks else ())
    ]
    changed = list(account.changes(job, verdict))[: pages.MAX_CHANGES_SHOWN]
    return pages.slim_page(
        summary, views, [figures.thumbnail(photos.picture(pool.inputs[row])) for row in changed]
    )
