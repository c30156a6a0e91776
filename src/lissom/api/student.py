"""The folder of a distilled student, with its summary and report."""

from pathlib import Path

from lissom.api.outputs import Inputs
from lissom.api.result import ModelResult
from lissom.distilling.course import Course
from lissom.distilling.graduation import final_check, graduate
from lissom.distilling.parties import Party
from lissom.distilling.session import Trained
from lissom.results import DistilSummary, public_name
from lissom.runtime.workload import Workload, versions


def packaged(
    trained: Trained,
    teacher: Party,
    course: Course,
    workload: Workload,
    seconds: float,
    inputs: Inputs,
    place: Path,
) -> ModelResult:
    """Saves the student in `place`, loads it again and checks it."""
    student = trained.student
    provenance = {
        "model": public_name(student.name, student.revision),
        "revision": student.revision,
        "teacher": public_name(teacher.name, teacher.revision),
        "teacher_revision": teacher.revision,
        "data_fingerprint": course.fingerprint,
        "seed": trained.settings["seed"],
        "versions": versions(),
    }
    sample = next(course.check.steps(course.batch_size)).student
    saved = graduate(student, teacher, sample, place, workload, provenance)
    quality, (first, second, third) = final_check(trained, teacher, saved, course, workload)
    summary = DistilSummary(
        model=student.name,
        revision=student.revision,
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
    return ModelResult(place, "student", inputs, summary, saved.model, student.tokenizer)
