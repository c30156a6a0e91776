"""`distill`: train a student of the user's choice."""

# So that `inspect.signature` works without the imports that only type checkers make.
from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lissom.api.distill_models import check_compatible, open_student, open_teacher, reading_as
from lissom.api.load import Overrides, PathLike
from lissom.api.outputs import Inputs, checked_folder
from lissom.data.sources import TableOptions
from lissom.errors import OptionError
from lissom.report.progress import log_epoch, showing_progress
from lissom.results import Epoch
from lissom.runtime.interrupts import Interrupts
from lissom.runtime.workload import Workload, torch_threads
from lissom.training import checkpoint
from lissom.training.distill.config import DistillConfig
from lissom.training.distill.epochs import own_randomness
from lissom.training.distill.session import Session
from lissom.training.distill.splits import DistillReader
from lissom.training.processes import joined

if TYPE_CHECKING:
    from lissom.api.result import ModelResult


class DistillResult:
    """`student` is the trained module. All else is a `ModelResult`'s, made when it is first asked for."""

    def __init__(self, student: nn.Module, finish: Callable[[], ModelResult]) -> None:
        self.student, self._finish = student, cache(finish)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "_repr_html_":
            raise AttributeError(name)
        return getattr(self._finish(), name)

    def __repr__(self) -> str:
        return repr(self._finish())


def distill(
    teacher: object,
    student: object,
    data: object,
    *,
    out: PathLike | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    optimizer: str | Callable[..., torch.optim.Optimizer] | None = None,
    temperature: float | None = None,
    label_weight: float = 0.0,
    match: str | None = None,
    hidden: Mapping[str, str] | Sequence[str] | None = None,
    eval_data: object | None = None,
    no_labels: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    label_column: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    quiet: bool = False,
    **overrides: Any,
) -> DistillResult:
    """Trains `student` to give the outputs of `teacher` on `data`. A loaded student is trained in place.

    `overrides`, as for `load`, are the teacher's; docs/distilling.md describes every option. Of several
    processes, all but the first return None.
    """
    config = DistillConfig(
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
    inputs = Inputs.of([teacher, student, *overrides.values()], [data, eval_data])
    target = None if out is None else checked_folder(out, "student", inputs)
    home = next(student.parameters(), torch.zeros(0)).device if isinstance(student, nn.Module) else None

    with Interrupts() as interrupts, joined(workload.device) as processes, torch_threads(workload.threads):
        workload = replace(workload, device=processes.device(workload.device))
        loud = processes.is_main and not quiet

        def report(epoch: Epoch, seconds_left: float) -> None:
            if loud:
                log_epoch(epoch, seconds_left)

        with showing_progress(loud, chatty=False) as announce, own_randomness(seed, workload.device):
            with interrupts.allowed():
                announce("Loading the models")
                opened_teacher = open_teacher(teacher, stated, workload.device)
                opened_student = open_student(student, stated.tokenizer, workload.device)
                check_compatible(opened_teacher, opened_student)
                announce("Reading the data")
                # Two language models must read the very same tokens.
                sides = (
                    opened_teacher.preprocessing,
                    opened_teacher.preprocessing if opened_student.decoder else opened_student.preprocessing,
                )
                table = TableOptions(text_column, image_column, label_column, encoding, pair_column)
                splits = DistillReader(
                    sides[0] or None,
                    sides[1] or None,
                    table,
                    not no_labels,
                    limit,
                    batch_size,
                    seed,
                    workload.threads,
                    opened_teacher.task if opened_teacher.preprocessing else None,
                    opened_teacher.classes,
                ).read(data, eval_data)
                opened_student = reading_as(opened_student, opened_teacher, splits.has_pairs)
            session = Session(
                opened_teacher,
                opened_student,
                isinstance(student, nn.Module),
                splits,
                config,
                not no_labels,
                processes,
                seed,
                workload.device,
                announce,
            )
            trained = session.run(
                target and checkpoint.path_for(target), report, lambda: bool(interrupts.received)
            )
            if not processes.is_main:
                return None  # type: ignore[return-value]
        own, seconds = trained.student, time.monotonic() - started
        module = own.root if opened_student.module is own.module else own.module
        if isinstance(student, nn.Module):
            # The user may change their module before asking for the saved one.
            trained = replace(trained, student=copy.deepcopy(own))
            student.to(home)

        def finish() -> ModelResult:
            # The exporter, runtimes and charts take seconds to import.
            from lissom.api.result import in_new_folder
            from lissom.api.student import packaged

            with torch_threads(workload.threads), own_randomness(seed, workload.device):
                return in_new_folder(
                    partial(packaged, trained, opened_teacher, splits, workload, seconds, inputs), target
                )

        result = DistillResult(module, finish)
        if target or interrupts.ends_process:
            result.deliver(target, interrupts)
        if target and not trained.progress.interrupted:
            checkpoint.path_for(target).unlink(missing_ok=True)
    return result
