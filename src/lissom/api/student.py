"""The folder of a distilled student, with its summary and report."""

from pathlib import Path

from lissom.api.outputs import Inputs
from lissom.api.result import ModelResult
from lissom.results import DistillSummary, public_name
from lissom.runtime.workload import Workload, versions
from lissom.training.distill.export import export_student, final_check
from lissom.training.distill.heads import Party
from lissom.training.distill.session import Trained
from lissom.training.distill.splits import DistillSplits


def packaged(
    trained: Trained,
    teacher: Party,
    data_splits: DistillSplits,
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
        "data_fingerprint": data_splits.fingerprint,
        "seed": trained.settings["seed"],
        "versions": versions(),
    }
    sample = next(data_splits.check.steps(data_splits.batch_size)).student
    saved = export_student(student, teacher, sample, place, workload, provenance)
    quality, (first, second, third) = final_check(trained, teacher, saved, data_splits, workload)
    summary = DistillSummary(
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
        data=data_splits.use,
        notes=[*trained.notes, *data_splits.notes, *saved.notes, *data_splits.use.notes(saved.takes)],
        options=trained.settings | {"threads": workload.threads, "device": workload.device},
        seconds=seconds,
    )
    return ModelResult(place, "student", inputs, summary, saved.model, student.tokenizer)
