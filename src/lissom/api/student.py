"""The folder of a distilled student, with its summary and report."""

from pathlib import Path

from lissom.api.outputs import Inputs
from lissom.api.result import ModelResult
from lissom.models.model import Model
from lissom.results import DistillSummary, public_name
from lissom.runtime.workload import Workload, versions
from lissom.training.distill.export import evaluate_exported, export_student
from lissom.training.distill.session import Trained
from lissom.training.distill.splits import DistillSplits


def packaged(
    trained: Trained,
    teacher: Model,
    splits: DistillSplits,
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
        "data_fingerprint": splits.fingerprint,
        "seed": trained.settings["seed"],
        "versions": versions(),
    }
    sample = next(splits.check.steps(splits.batch_size)).student
    saved = export_student(student, teacher, sample, place, workload, provenance)
    quality, (first, second, third) = evaluate_exported(trained, teacher, saved, splits, workload)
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
        data=splits.use,
        notes=[
            *teacher.notes,
            *student.notes,
            *trained.notes,
            *splits.notes,
            *saved.notes,
            *splits.use.notes(saved.takes),
        ],
        options=trained.settings | {"threads": workload.threads, "device": workload.device},
        seconds=seconds,
    )
    return ModelResult(place, "student", inputs, summary, saved.model, student.tokenizer)
