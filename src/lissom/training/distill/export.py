"""The final check: save the student, load it again, and score and time what was loaded."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch, batch_size
from lissom.data.pool import Preprocessing
from lissom.data.tensors import TensorPreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, OutputError, first_line
from lissom.models.foreign import Adapted
from lissom.models.model import Signature
from lissom.nn import Encoder
from lissom.results import Contender, Perplexity, Quality
from lissom.runtime import backends, folder
from lissom.runtime.backends import Runner
from lissom.runtime.model import open_folder
from lissom.runtime.selection import relative_error
from lissom.runtime.timing import on_device, time_in_turns
from lissom.runtime.workload import Workload
from lissom.training.distill.heads import Hidden, Party, finished, size_of
from lissom.training.distill.session import Trained
from lissom.training.distill.splits import DistillSplits
from lissom.training.teacher_cache import placed

_TURNS, _TOLERANCE = 3, 0.02


class Exported(NamedTuple):
    model: Any  # lissom's; transformers' for a language model; the module itself if it has no graph
    runner: Runner
    runtime: str
    takes: object
    notes: list[str]


def _runner(party: Party, device: str) -> Runner:
    @torch.no_grad()
    def run(batch: Batch) -> Tensor:
        batch = placed(batch, device)
        return finished(party, batch, party.module(**batch)).float()

    return run


def _takes(student: Party, teacher: Party, batch: Batch) -> Preprocessing:
    """The stated preprocessing, if it makes what the student was really given."""
    stated, pixels = student.preprocessing or teacher.preprocessing, batch.get("pixel_values")
    if pixels is None and stated is None:
        rows = [len(part.weight) for part in student.module.modules() if isinstance(part, nn.Embedding)]
        length = batch["input_ids"].shape[1]
        return TextPreprocessing(
            length, max([*rows[1:2], length]), max(rows[:1] or [int(batch["input_ids"].max()) + 1]), 0
        )
    try:
        return (
            stated
            if stated and stated.arguments(**batch)
            else TensorPreprocessing.like(batch["pixel_values"])
        )
    except (DataError, TypeError):
        return TensorPreprocessing.like(batch["pixel_values"])


def _language_model(student: Party, place: Path, workload: Workload) -> Exported:
    from lissom.models import language

    assert student.decoder
    dtype = student.decoder.model.dtype
    language.save(student.decoder, student.tokenizer, place, dtype)
    saved = language.LanguageModel.find(place)
    assert saved
    decoder = saved.open(dtype, workload.device)
    runner = _runner(replace(student, module=Hidden(decoder), decoder=decoder), workload.device)
    return Exported(
        decoder.model, runner, f"PyTorch {backends.precision_name(dtype)}", student.preprocessing, []
    )


def export_student(
    student: Party, teacher: Party, batch: Batch, place: Path, workload: Workload, provenance: dict[str, Any]
) -> Exported:
    """Writes the student to `place`. `batch` is one that it was not traced with."""
    if student.decoder:
        return _language_model(student, place, workload)
    assert student.task and student.classes is not None
    module, takes, live = student.module, _takes(student, teacher, batch), _runner(student, workload.device)
    if isinstance(module, Encoder):
        folder.write_model(place, module, takes, student.classes, {}, provenance)
        model, _ = open_folder(place, workload.batch_size, workload.threads, workload.device, retune=True)
        return Exported(model, model.runner, model.runtime, takes, [])
    assert isinstance(module, Adapted)
    weights = (module if isinstance(module.head, nn.Linear) else module.model).state_dict()
    expected, reason = live(batch).cpu(), ""
    try:
        signature = Signature(student.task, tuple(expected.shape[1:]))
        portable = copy.deepcopy(module).to("cpu", torch.float32)
        # Half precision can pass the probe's noise, and still be off on real inputs.
        for exact in (False, True):
            folder.write_graph(place, portable, weights, signature, takes, student.classes, provenance, exact)
            model, _ = open_folder(place, workload.batch_size, workload.threads, retune=True)
            if relative_error(model.runner(batch), expected) <= _TOLERANCE:
                return Exported(model, model.runner, model.runtime, takes, [])
        reason = "its graph gives other answers, as one with branches on its data would"
    except (OSError, OutputError):
        raise
    except Exception as error:  # an exporter or runtime can raise anything, and the training must not be lost
        reason = first_line(error)
    for file in place.iterdir():
        file.unlink()
    (place / folder.WEIGHTS).write_bytes(folder.serialised(weights))
    # Another library's words may name a file of the user's, so they stay out of the folder.
    warnings.warn(f"the student could not be saved as ONNX: {reason}", stacklevel=2)
    note = (
        "The student could not be saved as ONNX, so only its weights were saved, for its own class to load."
    )
    return Exported(module, live, "PyTorch fp32", takes, [note])


def final_check(
    trained: Trained, teacher: Party, saved: Exported, data_splits: DistillSplits, workload: Workload
) -> tuple[Quality | Perplexity, list[Contender]]:
    """The quality; and the teacher, the saved student, and the student in PyTorch, timed in turns."""
    student, size = trained.student, data_splits.batch_size
    runners: list[Callable[[Batch], Tensor]] = [
        _runner(teacher, workload.device),
        saved.runner,
        _runner(student, workload.device),
    ]
    quality = trained.scorer.assess(
        (step, saved.runner(step.student), runners[0](step.teacher)) for step in data_splits.check.steps(size)
    )
    steps = [*data_splits.select.steps(size)]
    middle = steps[len(steps) // 2]

    def milliseconds(count: int) -> list[float]:
        rows = np.arange(count) % batch_size(middle.student)
        sides = (middle.teacher, middle.student, middle.student)
        batches = {
            at: on_device([{name: x[rows] for name, x in side.items()}], workload)
            for at, side in enumerate(sides)
        }
        return [
            float(np.median(times))
            for times in time_in_turns(dict(enumerate(runners)), batches, _TURNS).values()
        ]

    def in_pytorch(party: Party) -> str:
        weight = next(party.module.parameters(), torch.zeros(0))
        return f"PyTorch {backends.precision_name(weight.dtype)}"

    rows = zip(
        (teacher, student, student),
        (quality.original, quality.score, quality.score),
        (in_pytorch(teacher), saved.runtime, in_pytorch(student)),
        milliseconds(1),
        milliseconds(workload.batch_size),
        strict=True,
    )
    return quality, [
        Contender(party.name, party.revision, score, *size_of(party.module), runtime, alone, 1000 / ms)
        for party, score, runtime, alone, ms in rows
    ]
