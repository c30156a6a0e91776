"""A student's final evaluation: it is saved, loaded again, and what was loaded is scored and timed."""

import copy
import warnings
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
from lissom.models import language
from lissom.models.adapted import Adapted
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.results import Contender, Perplexity, Quality
from lissom.runtime import folder
from lissom.runtime.backends import Runner
from lissom.runtime.graph import parameter_count
from lissom.runtime.in_pytorch import precision_name
from lissom.runtime.probe import relative_error
from lissom.runtime.saving import save_and_load, serialised
from lissom.runtime.timing import on_device, time_in_turns
from lissom.runtime.workload import Workload
from lissom.training.distill.running import finished, placed
from lissom.training.distill.session import Trained
from lissom.training.distill.splits import DistillSplits

_TURNS, _TOLERANCE = 3, 0.02


class Exported(NamedTuple):
    model: Any  # lissom's; transformers' for a language model; the module itself if it has no graph
    runner: Runner
    runtime: str
    takes: Preprocessing
    notes: list[str]


def _runner(model: Model, device: str) -> Runner:
    @torch.no_grad()
    def run(batch: Batch) -> Tensor:
        batch = placed(batch, device)
        return finished(model, batch, model.module(**batch)).float()

    return run


def _in_pytorch(model: Model) -> str:
    return f"PyTorch {precision_name(next(model.module.parameters(), torch.zeros(0)).dtype)}"


def _takes(student: Model, teacher: Model, batch: Batch) -> Preprocessing:
    """The stated preprocessing, if it makes what the student was really given."""
    stated = student.preprocessing or teacher.preprocessing
    if "input_ids" in batch and not stated:
        rows = [len(part.weight) for part in student.module.modules() if isinstance(part, nn.Embedding)]
        length = batch["input_ids"].shape[1]
        return TextPreprocessing(
            length, max([*rows[1:2], length]), max(rows[:1] or [int(batch["input_ids"].max()) + 1]), 0
        )
    try:
        stated.arguments(**batch)
    except DataError, TypeError:
        return TensorPreprocessing.like(batch["pixel_values"])
    return stated


def export_student(
    student: Model, teacher: Model, batch: Batch, place: Path, workload: Workload, provenance: dict[str, Any]
) -> Exported:
    """Writes the student to `place`. `batch` is one that it was not traced with."""
    if student.decoder:
        language.save(student.decoder, student.tokenizer, place, dtype := student.decoder.model.dtype)
        decoder = language.reopened(place, dtype, workload.device)
        saved = replace(student, module=Adapted(decoder.model, language.last_hidden_state), decoder=decoder)
        return Exported(
            decoder.model, _runner(saved, workload.device), _in_pytorch(saved), student.preprocessing, []
        )
    module, takes, live = student.module, _takes(student, teacher, batch), _runner(student, workload.device)
    expected = live(batch).cpu()
    signature = student.signature.giving(expected)
    student = replace(student, preprocessing=takes, signature=signature, earlier=(), detector=None)
    if isinstance(module, Encoder):
        model = save_and_load(place, student, workload, provenance)
        return Exported(model, model.runner, model.runtime, takes, [])
    assert isinstance(module, Adapted)
    weights = (module if isinstance(module.head, nn.Linear) else module.model).state_dict()
    try:
        portable = student.with_module(copy.deepcopy(module).to("cpu", torch.float32))
        # Half precision can pass the probe's noise, and still be off on real inputs.
        for exact in (False, True):
            model = save_and_load(place, portable, workload, provenance, None, exact, weights)
            if relative_error(model.runner(batch), expected) <= _TOLERANCE:
                return Exported(model, model.runner, model.runtime, takes, [])
        reason = "its graph gives other answers, as one with branches on its data would"
    except OSError, OutputError:
        raise
    except Exception as error:  # an exporter or runtime can raise anything, and the training must not be lost
        reason = first_line(error)
    for file in place.iterdir():
        file.unlink()
    (place / folder.WEIGHTS).write_bytes(serialised(weights))
    # Another library's words may name a file of the user's, so they stay out of the folder.
    warnings.warn(f"the student could not be saved as ONNX: {reason}", stacklevel=2)
    note = (
        "The student could not be saved as ONNX, so only its weights were saved, for its own class to load."
    )
    return Exported(module, live, "PyTorch fp32", takes, [note])


def evaluate_exported(
    trained: Trained, teacher: Model, saved: Exported, splits: DistillSplits, workload: Workload
) -> tuple[Quality | Perplexity, list[Contender]]:
    """The quality; and the teacher, the saved student, and the student in PyTorch, timed in turns."""
    student, size = trained.student, splits.batch_size
    runners = [_runner(teacher, workload.device), saved.runner, _runner(student, workload.device)]
    quality = trained.scorer.assess(
        (step, saved.runner(step.student), runners[0](step.teacher)) for step in splits.check.steps(size)
    )
    steps = [*splits.select.steps(size)]
    middle = steps[len(steps) // 2]

    def milliseconds(count: int) -> list[float]:
        rows = np.arange(count) % batch_size(middle.student)
        sides = (middle.teacher, middle.student, middle.student)
        batches = {
            at: on_device([{name: x[rows] for name, x in side.items()}], workload)
            for at, side in enumerate(sides)
        }
        return [
            float(np.median(ms)) for ms in time_in_turns(dict(enumerate(runners)), batches, _TURNS).values()
        ]

    def size_of(module: nn.Module) -> tuple[int, int]:
        return parameter_count(module), sum(x.nbytes for x in (*module.parameters(), *module.buffers()))

    rows = zip(
        (teacher, student, student),
        (quality.original, quality.score, quality.score),
        (_in_pytorch(teacher), saved.runtime, _in_pytorch(student)),
        milliseconds(1),
        milliseconds(workload.batch_size),
        strict=True,
    )
    return quality, [
        Contender(model.name, model.revision, score, *size_of(model.module), runtime, alone, 1000 / ms)
        for model, score, runtime, alone, ms in rows
    ]
