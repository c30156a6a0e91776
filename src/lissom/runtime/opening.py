"""Starts a saved model on the fastest runtime that answers rightly."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from lissom.data.images import ImagePreprocessing
from lissom.errors import OptionError
from lissom.runtime import backends, folder
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.cascade import Cascade, later_workload
from lissom.runtime.guarded import Lazy
from lissom.runtime.saved import SavedModel, SavedStage, read_model
from lissom.runtime.selection import BackendSelection, select_backend
from lissom.runtime.serving import ServedModel
from lissom.runtime.workload import Workload, machine


def _choices(stage: SavedStage, workload: Workload, photos: bool) -> tuple[list[Runtime], Workload]:
    """A stage that is only a graph runs on the CPU, and on another back end if the user's cannot run it."""
    workload = workload if stage.runs_in_pytorch else replace(workload, device="cpu")
    wanted = stage.able_to_run(backends.available(workload, compiling=photos))
    return wanted or stage.able_to_run(backends.available(replace(workload, runtime=None))), workload


def _selected(
    stage: SavedStage, runtimes: Sequence[Runtime], workload: Workload, only: Runtime | None = None
) -> BackendSelection:
    return select_backend(stage, [one for one in runtimes if only in (None, one)], workload, stage.probe)


def _started(
    stages: Sequence[SavedStage], tuned: Sequence[Runtime], choices: list[tuple[list[Runtime], Workload]]
) -> list[BackendSelection]:
    """Each stage on its `tuned` runtime if that answers rightly, or else on the fastest that does."""

    def on_tuned(at: int) -> BackendSelection:
        return _selected(stages[at], *choices[at], [*tuned[at:], *tuned][0]) if tuned else BackendSelection()

    # Most of a load is OpenVINO's compiling, on one core. A runtime that has no rival is not timed.
    with ThreadPoolExecutor() as pool:
        each = pool.map if all(one.backend != "pytorch" for one in tuned) else map
        selections = list(each(on_tuned, range(len(stages))))
    return [own if own.runners else _selected(stages[at], *choices[at]) for at, own in enumerate(selections)]


def _start_deferred(stage: SavedStage, workload: Workload, photos: bool, preferred: Runtime) -> Runner:
    stage.completed()
    runtimes, workload = _choices(stage, workload, photos)
    if not (selection := _selected(stage, runtimes, workload, preferred)).runners:
        selection = _selected(stage, runtimes, workload)
    (runner := selection.runners[selection.winner])(stage.probe.batches(1)[0])
    return runner


def open_folder(
    path: Path,
    batch_size: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    backend: str | None = None,
    retune: bool = False,
) -> tuple[ServedModel, BackendSelection]:
    """Starts a saved model on the runtime that won on this machine, or finds the one that wins."""
    saved, tuning = read_model(path), folder.read_tuning(path)
    return start_saved(saved, tuning, path, batch_size, threads, device, backend, retune)


def start_saved(
    saved: SavedModel,
    tuning: folder.Tuning | None,
    path: Path,
    batch_size: int | None,
    threads: int | None,
    device: str | None,
    backend: str | None,
    retune: bool = False,
) -> tuple[ServedModel, BackendSelection]:
    """As `open_folder`, for one that has been read."""
    stages = saved.usual_stages
    if not any(stage.runs_in_pytorch for stage in stages):
        if device not in (None, "cpu"):
            raise OptionError(f"{path} runs only on a CPU; drop --device")
        device = "cpu"
    if batch_size is None and tuning:
        batch_size = tuning.workload.batch_size
    here = tuning if tuning and not retune and tuning.machine == machine(tuning.workload.device) else None
    if here and not (backend or device):
        device = here.workload.device
    workload = Workload.of(batch_size, threads, device, backend)
    if here:
        workload = replace(workload, threads=threads or min(here.workload.threads, workload.threads))
    photos, passed_on = isinstance(saved.preprocessing, ImagePreprocessing), later_workload(workload)
    choices = [_choices(one, passed_on if at else workload, photos) for at, one in enumerate(stages)]
    if backend and not any(one.backend == backend for runtimes, _ in choices for one in runtimes):
        names = dict.fromkeys(runtime.backend for runtime in choices[-1][0])
        raise OptionError(
            f"--runtime {backend} is not available on {workload.device}; use {' or '.join(names)}"
        )
    tuned = (here.runtime, *here.later) if here and here.workload.device == workload.device else ()
    result, *selections = _started(stages, tuned, choices)
    runner, later = result.runners[result.winner], [own.runners[own.winner] for own in selections]
    for stage, started in zip(stages[1:], later, strict=True):
        # An odd input out has a graph of its own, which no caller should have to wait for.
        started(stage.probe.batches(1)[0])
    if saved.defers:
        later.append(Lazy(partial(_start_deferred, saved.stages[-1], passed_on, photos, result.winner)))
    if later or saved.detector:
        runner = Cascade(saved.signature, [runner, *later], saved.thresholds, saved.detector)
    engines = tuple(own.winner for own in selections)
    if retune:
        folder.write_tuning(path, folder.Tuning(machine(workload.device), workload, result.winner, engines))
    return ServedModel(saved, runner, result.winner, workload, engines), result
