"""The folder of a distilled student, with its summary and report."""

from dataclasses import asdict
from functools import partial
from typing import Any

from lissom.api.result import Result, new_files
from lissom.distilling.course import Course
from lissom.distilling.graduation import final_check, graduate
from lissom.distilling.parties import Party
from lissom.distilling.session import Trained
from lissom.report import pages, text
from lissom.results import DistilSummary
from lissom.runtime import folder
from lissom.runtime.workload import Workload, versions


def packaged(
    trained: Trained, teacher: Party, course: Course, workload: Workload, seconds: float, kind: str
) -> tuple[Any, Result]:
    """The student as it loads from the folder, and the folder."""
    provenance = {
        "model": trained.student.name,
        "revision": trained.student.revision,
        "teacher": teacher.name,
        "teacher_revision": teacher.revision,
        "data_fingerprint": course.fingerprint,
        "seed": trained.settings["seed"],
        "versions": versions(),
    }
    with new_files() as (files, place):
        sample = next(course.check.steps(course.batch_size)).student
        saved = graduate(trained.student, teacher, sample, place, workload, provenance)
        quality, (first, second, third) = final_check(trained, teacher, saved, course, workload)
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
            options=trained.settings | {"threads": workload.threads, "device": workload.device},
            seconds=seconds,
        )
        (place / folder.REPORT).write_text(pages.distil_page(summary), "utf-8")
        listed = folder.write_listing(place, kind, asdict(summary))
    return saved.model, Result(listed, text.distil_text(summary), files, partial(folder.listed_files, kind))
