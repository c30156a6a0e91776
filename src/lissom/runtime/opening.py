"""Starts a saved model on the fastest runtime that answers rightly."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lissom.errors import OptionError
from lissom.runtime import backends, folder
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.cascade import Cascade, later_workload
from lissom.runtime.guarded import Lazy
from lissom.runtime.probe import Probe
from lissom.runtime.saved import SavedModel, SavedStage, read_model
from lissom.runtime.selection import BackendSelection, select_backend
from lissom.runtime.serving import ServedModel
from lissom.runtime.workload import Workload, machine, return_free_memory


def _own_workload(stage: SavedStage, workload: Workload) -> Workload:
    """A stage that is only a graph runs on the CPU."""
    return workload if stage.runs_in_pytorch else replace(workload, device="cpu")


def _choices(stage: SavedStage, workload: Workload) -> list[Runtime]:
    """Another back end's, if the user's cannot run it."""
    wanted = stage.able_to_run(backends.available(workload, compiling="input_ids" not in stage.example))
    return wanted or stage.able_to_run(backends.available(replace(workload, runtime=None)))


def _on_one(stage: SavedStage, workload: Workload, runtime: Runtime | None, probe: Probe) -> BackendSelection:
    """With no runner, if it is not allowed or does not answer rightly. No other back end is imported."""
    if not runtime or workload.runtime not in (None, runtime.backend):
        return BackendSelection()
    usable = runtime in _choices(stage, replace(workload, runtime=runtime.backend))
    return select_backend(stage, [runtime] * usable, workload, probe)


def _or_fastest(selection: BackendSelection, stage: SavedStage, workload: Workload) -> BackendSelection:
    return (
        selection
        if selection.runners
        else select_backend(stage, _choices(stage, workload), workload, stage.probe)
    )


def _started(
    stages: Sequence[SavedStage], workloads: Sequence[Workload], tuned: Sequence[Runtime]
) -> list[BackendSelection]:
    """Each stage on its `tuned` runtime if that answers rightly, or else on the fastest that does."""
    runtimes = [[*tuned[at:], *tuned, None][0] for at in range(len(stages))]
    # It passed the whole probe on this machine when it was tuned.
    probes = [one.probe.first(max(2, own.batch_size)) for one, own in zip(stages, workloads, strict=False)]
    # Most of a load is compiling, on one core. A runtime that has no rival is not timed.
    with ThreadPoolExecutor() as pool:
        each: Any = pool.map if all(one.backend != "pytorch" for one in tuned) else map
        selections = list(each(_on_one, stages, workloads, runtimes, probes))
    return [*map(_or_fastest, selections, stages, workloads, strict=False)]


def _start_deferred(stage: SavedStage, workload: Workload, preferred: Runtime) -> Runner:
    # Read now, or an overwritten file would pass for a runtime's failure.
    stage.completed()
    selection = _or_fastest(_on_one(stage, workload, preferred, stage.probe), stage, workload)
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
    if here and not device and backend in (None, "pytorch"):
        device = here.workload.device
    workload = Workload.of(batch_size, threads, device, backend)
    if here:
        workload = replace(workload, threads=threads or min(here.workload.threads, workload.threads))
    workloads = [
        _own_workload(one, later_workload(workload) if at else workload)
        for at, one in enumerate(saved.stages)
    ]
    if backend and not any(
        one.backend == backend for own in map(_choices, stages, workloads, strict=False) for one in own
    ):
        names = dict.fromkeys(runtime.backend for runtime in _choices(stages[0], workloads[0]))
        raise OptionError(
            f"--runtime {backend} is not available on {workload.device}; use {' or '.join(names)}"
        )
    tuned = (here.runtime, *here.later) if here and here.workload.device == workload.device else ()
    result, *selections = _started(stages, workloads, tuned)
    runner, later = result.runners[result.winner], [own.runners[own.winner] for own in selections]
    for stage, started in zip(stages[1:], later, strict=True):
        # An odd input out has a graph of its own, which no caller should have to wait for.
        started(stage.probe.batches(1)[0])
    if saved.defers:
        later.append(Lazy(partial(_start_deferred, saved.stages[-1], workloads[-1], result.winner)))
    if later or saved.detector:
        runner = Cascade(saved.signature, [runner, *later], saved.thresholds, saved.detector)
    engines = tuple(own.winner for own in selections)
    return_free_memory()
    if retune:
        folder.write_tuning(path, folder.Tuning(machine(workload.device), workload, result.winner, engines))
    return ServedModel(saved, runner, result.winner, workload, engines), result
