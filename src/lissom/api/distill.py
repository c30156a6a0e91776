"""`distill`: train a student of the user's choice."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lissom.api.load import Overrides, PathLike
from lissom.api.parties import check_compatible, open_student, open_teacher
from lissom.api.result import Files, Result, new_files
from lissom.distilling import checkpoint
from lissom.distilling.course import Intake
from lissom.distilling.graduation import final_check, graduate
from lissom.distilling.plan import Wishes
from lissom.distilling.schooling import own_randomness
from lissom.distilling.session import Session
from lissom.errors import OptionError
from lissom.report import pages, text
from lissom.report.progress import log, showing_progress
from lissom.results import DistilSummary, Epoch
from lissom.runtime import atomic, folder
from lissom.runtime.workload import Workload, torch_threads, versions
from lissom.training.crew import joined

KIND = "student"
own_files = partial(folder.listed_files, KIND)


class DistilResult(Result):
    """`student` is the trained module, and `model` the same once saved and loaded, on its fastest runtime."""

    def __init__(
        self, model: Any, student: nn.Module, summary: dict[str, Any], printed: str, files: Files
    ) -> None:
        super().__init__(summary, printed, files, own_files)
        self.model, self.student = model, student


def distill(
    teacher: object,
    student: object,
    data: object,
    *,
    out: PathLike | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    optimizer: str | Callable[..., torch.optim.Optimizer] = "adamw",
    temperature: float | None = None,
    label_weight: float = 0.0,
    match: str | None = None,
    hidden: Mapping[str, str] | Sequence[str] | None = None,
    eval_data: object | None = None,
    no_labels: bool = False,
    text_column: str | None = None,
    label_column: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    quiet: bool = False,
    **overrides: Any,
) -> DistilResult:
    """Trains `student` to give the outputs of `teacher` on `data`. A loaded student is trained in place.

    `overrides`, as for `load`, are the teacher's; docs/distilling.md describes every option. Of several
    processes, all but the first return None.
    """
    wishes = Wishes(
        epochs,
        learning_rate,
        optimizer,
        temperature,
        label_weight,
        match,
        [hidden] if isinstance(hidden, str) else hidden or (),
    )
    stated, workload, started = Overrides.of(overrides), Workload.of(None, threads, device), time.monotonic()
    if min(1 if limit is None else limit, 1 if batch_size is None else batch_size) < 1 or seed < 0:
        raise OptionError("--limit and --batch-size must be above zero, and --seed must not be negative")
    if target := None if out is None else Path(out).expanduser():
        atomic.check_replaceable(target, own_files)
    home = next(student.parameters(), torch.zeros(0)).device if isinstance(student, nn.Module) else None

    with joined(workload.device) as crew, torch_threads(workload.threads):
        workload, loud = replace(workload, device=crew.device(workload.device)), crew.leads and not quiet

        def report(epoch: Epoch, seconds_left: float) -> None:
            if loud:
                log(text.epoch_line(epoch, seconds_left))

        with showing_progress(loud, chatty=False) as announce, own_randomness(seed, workload.device):
            announce("Loading the models")
            master = open_teacher(teacher, stated, workload.device)
            pupil = open_student(student, stated.tokenizer, workload.device)
            check_compatible(master, pupil)
            announce("Reading the data")
            # Two language models must read the very same tokens.
            sides = master.preprocessing, master.preprocessing if pupil.decoder else pupil.preprocessing
            course = Intake(
                *sides, text_column, label_column, not no_labels, limit, batch_size, seed, workload.threads
            ).course(data, eval_data)
            session = Session(
                master, pupil, course, wishes, not no_labels, crew, seed, workload.device, announce
            )
            trained = session.run(target and checkpoint.path_for(target), report)
            if not crew.leads:
                return None  # type: ignore[return-value]

            announce("Saving, reloading and checking")
            provenance: dict[str, Any] = {
                "teacher": master.name,
                "model": pupil.name,
                "revision": pupil.revision,
                "seed": seed,
            }
            provenance |= {
                "teacher_revision": master.revision,
                "data_fingerprint": course.fingerprint,
                "versions": versions(),
            }
            with new_files() as (files, place):
                sample = next(course.check.steps(course.batch_size)).student
                saved = graduate(trained.student, master, sample, place, workload, provenance)
                quality, (first, second, third) = final_check(trained, master, saved, course, workload)
                summary = DistilSummary(
                    teacher=first,
                    student=second,
                    student_in_pytorch=third,
                    quality=quality,
                    epochs=trained.progress.epochs,
                    best_epoch=trained.progress.best_epoch,
                    machine=workload.hardware,
                    preprocessing=str(saved.takes),
                    data=course.use,
                    notes=[*trained.notes, *course.notes, *saved.notes, *course.use.notes(saved.takes)],
                    options=trained.settings
                    | {"processes": crew.size, "threads": workload.threads, "device": workload.device},
                    seconds=time.monotonic() - started,
                )
                (place / folder.REPORT).write_text(pages.distil_page(summary), "utf-8")
                listed = folder.write_listing(place, KIND, asdict(summary))
    if isinstance(student, nn.Module):
        student.to(home)
    own = trained.student
    module = own.root if pupil.module is own.module else own.module
    result = DistilResult(saved.model, module, listed, text.distil_text(summary), files)
    if target:
        result.save(target)
        checkpoint.path_for(target).unlink(missing_ok=True)
    return result
