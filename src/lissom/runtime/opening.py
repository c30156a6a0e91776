"""Starts a model on the fastest runtime that answers rightly, and checks one that has just been saved."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lissom.data.images import ImagePreprocessing
from lissom.errors import ModelError, OptionError, first_line
from lissom.models.model import Model, Stage
from lissom.nn import Encoder
from lissom.runtime import backends, fallback, folder, onnx_runtime
from lissom.runtime.backends import ONNX_RUNTIME, Program, Runner, Runtime
from lissom.runtime.cascade import Cascade, composed, later_workload
from lissom.runtime.probe import Probe, relative_error
from lissom.runtime.selection import BackendSelection, select_backend
from lissom.runtime.serving import ServedModel
from lissom.runtime.workload import Workload, machine


def in_pytorch(model: Model, workload: Workload) -> ServedModel:
    """An upstream model as it came."""
    return ServedModel(model, backends.pytorch(model.module, workload), backends.PYTORCH, workload)


def _started(
    saved: folder.Saved, tuned: Sequence[Runtime], choices: list[tuple[list[Runtime], Workload]]
) -> list[BackendSelection]:
    """Each stage on its `tuned` runtime if that answers rightly, or else on the fastest that does."""

    def on(number: int, wanted: Sequence[Runtime] | None = None) -> BackendSelection:
        runtimes, workload = choices[number]
        runtimes = [one for one in runtimes if wanted is None or one in wanted]
        return select_backend(saved.programs[number], runtimes, workload, saved.probes[number])

    numbers = range(len(saved.programs))
    # Most of a load is OpenVINO's compiling, on one core. A runtime that has no rival is not timed.
    with ThreadPoolExecutor() as pool:
        each = pool.map if all(one.backend != "pytorch" for one in tuned) else map
        selections = list(each(lambda at: on(at, tuned[at : at + 1] or tuned[:1]), numbers))
    return [own if own.runners else on(number) for number, own in enumerate(selections)]


def _choices(
    stage: Stage, workload: Workload, photos: bool, backend: str | None
) -> tuple[list[Runtime], Workload]:
    """A stage that is only a graph runs on the CPU, and on another back end if the user's cannot run it."""
    workload = workload if isinstance(stage.module, Encoder) else replace(workload, device="cpu")
    runtimes = backends.able_to_run(stage.module, backends.available(workload, compiling=photos))
    return [runtime for runtime in runtimes if runtime.backend == backend] or runtimes, workload


def _start_deferred(
    read: Callable[[], Program],
    probe: Probe,
    choose: Callable[[Stage], tuple[list[Runtime], Workload]],
    preferred: Runtime,
) -> Runner:
    runtimes, workload = choose(Stage((program := read()).module))
    selection = select_backend(program, [one for one in runtimes if one == preferred], workload, probe)
    if not selection.runners:
        selection = select_backend(program, runtimes, workload, probe)
    (runner := selection.runners[selection.winner])(probe.batches(1)[0])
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
    saved, tuning = folder.read_model(path), folder.read_tuning(path)
    return start_saved(saved, tuning, path, batch_size, threads, device, backend, retune)


def start_saved(
    saved: folder.Saved,
    tuning: folder.Tuning | None,
    path: Path,
    batch_size: int | None,
    threads: int | None,
    device: str | None,
    backend: str | None,
    retune: bool = False,
) -> tuple[ServedModel, BackendSelection]:
    """As `open_folder`, for one that has been read."""
    stages = saved.model.stages
    if not any(isinstance(stage.module, Encoder) for stage in stages):
        if device not in (None, "cpu"):
            raise OptionError(f"{path} runs only on a CPU; drop --device")
        device = "cpu"
    if backend in ("openvino", "onnxruntime"):
        device = device or "cpu"
    if batch_size is None and tuning:
        batch_size = tuning.workload.batch_size
    workload = Workload.of(batch_size, threads, device)
    here = tuning if tuning and not retune and tuning.machine == machine() else None
    if here:
        threads = threads or min(here.workload.threads, workload.threads)
        workload = replace(
            workload, threads=threads, device=workload.device if device else here.workload.device
        )
    photos, passed_on = isinstance(saved.model.preprocessing, ImagePreprocessing), later_workload(workload)
    choices = [_choices(one, passed_on if at else workload, photos, backend) for at, one in enumerate(stages)]
    if backend and not any(runtimes[0].backend == backend for runtimes, _ in choices):
        names = dict.fromkeys(runtime.backend for runtime in choices[-1][0])
        raise OptionError(
            f"--runtime {backend} is not available on {workload.device}; use {' or '.join(names)}"
        )
    tuned = (here.runtime, *here.later) if here and here.workload.device == workload.device else ()
    result, *selections = _started(saved, tuned, choices)
    runner, later = result.runners[result.winner], [own.runners[own.winner] for own in selections]
    for probe, started in zip(saved.probes[1:], later, strict=False):
        # An odd input out has a graph of its own, which no caller should have to wait for.
        started(probe.batches(1)[0])
    thresholds = [stage.threshold or 0 for stage in saved.model.earlier]
    if saved.deferred:
        choose = partial(_choices, workload=passed_on, photos=photos, backend=backend)
        start = partial(_start_deferred, saved.deferred, saved.probes[-1], choose, result.winner)
        later, thresholds = [*later, fallback.Lazy(start)], [*thresholds, 0]
    if later or saved.model.detector:
        runner = Cascade(saved.model.signature, [runner, *later], thresholds, saved.model.detector)
    engines = tuple(own.winner for own in selections)
    model = ServedModel(saved.model, runner, result.winner, workload, saved, engines)
    if retune:
        folder.write_tuning(path, folder.Tuning(machine(), workload, result.winner, engines))
    return model, result


def save_and_load(
    place: Path,
    model: Model,
    workload: Workload,
    provenance: dict[str, Any],
    plan: dict[str, Any] | None = None,
    exact: bool = False,
    own_weights: dict[str, torch.Tensor] | None = None,
    ends_in_original: bool = False,
) -> ServedModel:
    """Writes the model's folder, and starts what was written on its fastest runtime, which is recorded."""
    folder.write_model(place, model, provenance, plan, exact, own_weights, ends_in_original)
    saved = folder.read_model(place)
    device = workload.device if all(isinstance(one.module, Encoder) for one in model.stages) else "cpu"
    if model.earlier:
        _check_graph(saved, place, replace(workload, device="cpu"))
    served, selection = start_saved(
        saved, None, place, workload.batch_size, workload.threads, device, None, True
    )
    if not model.earlier and ONNX_RUNTIME not in selection.ms:
        _check_graph(saved, place, replace(workload, device="cpu"))
    return served


def _check_graph(saved: folder.Saved, place: Path, workload: Workload) -> None:
    """Users run model.onnx as it is, whole and on a CPU, whichever runtime lissom chose.

    The probe's noise may count as unfamiliar or not, so the last stage's answers are right too.
    """
    first, tolerance = saved.probes[0], max(probe.tolerance for probe in saved.probes)
    try:
        session = onnx_runtime.Session(os.fspath(place / folder.GRAPH), workload.threads)
        outputs = torch.from_numpy(session({name: x.numpy() for name, x in first.inputs.items()})[0])
    except Exception as failure:  # ONNX Runtime has errors of its own
        raise ModelError(f"ONNX Runtime fails on the exported model ({first_line(failure)})") from failure
    model, stages = saved.model, [probe.outputs for probe in saved.probes]
    familiar = composed(model.task, stages, [stage.threshold or 0 for stage in model.stages])
    each = torch.stack([familiar, stages[-1] if model.detector else familiar])
    nearest = (each - outputs).flatten(2).norm(dim=2).argmin(0)
    if not (error := relative_error(outputs, each[nearest, torch.arange(len(outputs))])) <= tolerance:
        raise ModelError(f"on the exported model, ONNX Runtime is off by {error:.1%}; please report this")
