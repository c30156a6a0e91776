"""From a model in PyTorch to its folder, and back."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lissom.data.batch import as_array, as_tensors
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, first_line
from lissom.models.interface import Interface
from lissom.models.model import Model, Stage
from lissom.nn import Encoder
from lissom.runtime import backends, folder, onnx_graph, onnx_runtime, writing
from lissom.runtime.cascade import composed
from lissom.runtime.folder import Familiar, Manifest, StageRecord
from lissom.runtime.graph import is_int8, multiply_adds
from lissom.runtime.opening import start_saved
from lissom.runtime.probe import inputs_from_seeds, relative_error
from lissom.runtime.program import Program, probe_of
from lissom.runtime.saved import SavedModel, read_model
from lissom.runtime.serving import ServedModel
from lissom.runtime.workload import Workload
from lissom.runtime.writing import Home


def probe_seeds(takes: Preprocessing) -> torch.Tensor:
    """Noise, so that no user's input is stored."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(takes, TextPreprocessing):
        return torch.randint(takes.vocabulary, (8, min(32, takes.positions)), generator=generator)
    if isinstance(takes, ImagePreprocessing):
        return torch.randint(256, (4, 8, takes.channels, 32, 32), generator=generator, dtype=torch.uint8)
    return (2 * torch.rand(8, *takes.shape, generator=generator)).to(getattr(torch, takes.dtype))


def serialised(tensors: dict[str, torch.Tensor]) -> bytes:
    """As safetensors. Each is copied, since tied weights would be refused."""
    return safetensors.torch.save(
        {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    )


def _record(stage: Stage, program: Program, tolerance: float, counted: bool) -> StageRecord:
    record = StageRecord(tolerance, stage.threshold, int8=is_int8(module := stage.module))
    if isinstance(module, Encoder):
        return replace(record, spec=module.spec, kept=module.kept)
    return replace(record, multiply_adds=multiply_adds(module, program.example)) if counted else record


def write_model(
    place: Path,
    model: Model,
    provenance: dict[str, Any] | None = None,
    plan: dict[str, Any] | None = None,
    exact: bool = False,
    own_weights: dict[str, torch.Tensor] | None = None,
    ends_in_original: bool = False,
) -> None:
    """Writes the manifest, weights and graph. An `exact` model will never be run in half precision.

    `own_weights` are for the model's own class to load, and then have the weights file to themselves.
    """
    if isinstance(takes := model.preprocessing, TextPreprocessing) and takes.pairs == "allowed":
        # It was made and checked on single texts.
        takes = replace(takes, pairs="refused")
    seeds, detector, stages = probe_seeds(takes).numpy(), model.detector, model.stages
    inputs = as_tensors(inputs_from_seeds(seeds, takes))
    programs = [Program(stage.module, inputs) for stage in stages]
    probes = [probe_of(stage.module, inputs, exact) for stage in stages]
    records = [
        _record(stage, program, probe.tolerance, bool(model.uncut))
        for stage, program, probe in zip(stages, programs, probes, strict=True)
    ]
    familiar = Familiar(detector.limit, detector.lengths) if detector else None
    manifest = Manifest(
        folder.FORMAT, model.signature, records, takes, model.classes, plan or {}, {}, provenance or {}
    )
    manifest = replace(manifest, original=model.uncut, familiar=familiar, sigmoid=model.sigmoid)

    file = folder.WEIGHTS if own_weights is None else folder.PROBE
    files = {file: writing.small_tensors(seeds, probes, (one.pieces for one in programs), detector)}
    homes = [Home(file, f"stages.{at}.") for at in range(len(stages))]
    # An earlier model here may have had one, and may still hold either open.
    for name in (folder.ORIGINAL, folder.WEIGHTS):
        (place / name).unlink(missing_ok=True)
    if ends_in_original:
        homes[-1], files[folder.ORIGINAL] = Home(folder.ORIGINAL, folder.MODULE), {}
    for stage, home in zip(stages, homes, strict=True):
        weights = stage.module.state_dict() if isinstance(stage.module, Encoder) else {}
        files[home.file] |= {home.prefix + name: as_array(x) for name, x in weights.items()}
    inside = sum(one.onnx.nbytes for one, home in zip(programs, homes, strict=True) if home.file == file)
    fits = inside < onnx_graph.MAX_INLINE_BYTES
    graphs = [
        (one.onnx, None if fits and home.file == file else home)
        for one, home in zip(programs, homes, strict=True)
    ]
    writing.write_graph(place, folder.GRAPH, manifest, detector, graphs, files)
    if own_weights is not None:
        (place / folder.WEIGHTS).write_bytes(serialised(own_weights))
    writing.write_manifest(place, manifest, dict.fromkeys([folder.GRAPH, folder.WEIGHTS, *files]))


def in_pytorch(saved: SavedModel) -> Model:
    """With any deferred original as its last stage, if that is what has an anatomy."""
    *earlier, last = saved.stages if saved.uncut and not saved.spec else saved.usual_stages
    model = Model(**{one.name: getattr(saved, one.name) for one in fields(Interface)}, module=last.module)
    stages = tuple(Stage(one.module, one.record.threshold) for one in earlier)
    return replace(model.with_module(last.module), earlier=stages)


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
    write_model(place, model, provenance, plan, exact, own_weights, ends_in_original)
    saved = read_model(place)
    device = workload.device if all(isinstance(one.module, Encoder) for one in model.stages) else "cpu"
    if model.earlier:
        _check_graph(saved, place, workload.threads)
    served, selection = start_saved(
        saved, None, place, workload.batch_size, workload.threads, device, workload.runtime, True
    )
    if not model.earlier and backends.ONNX_RUNTIME not in selection.ms:
        _check_graph(saved, place, workload.threads)
    return served


def _check_graph(saved: SavedModel, place: Path, threads: int) -> None:
    """Users run model.onnx as it is, whole and on a CPU, whichever runtime lissom chose.

    The probe's noise may count as unfamiliar or not, so the last stage's answers are right too.
    """
    probes = [stage.probe for stage in saved.stages]
    try:
        session = onnx_runtime.Session(os.fspath(place / folder.GRAPH), threads)
        outputs = torch.from_numpy(session(probes[0].inputs)[0])
    except Exception as failure:  # ONNX Runtime has errors of its own
        raise ModelError(f"ONNX Runtime fails on the exported model ({first_line(failure)})") from failure
    stages = [torch.from_numpy(probe.outputs) for probe in probes]
    familiar = composed(saved.task, stages, [*saved.thresholds, 0])
    each = torch.stack([familiar, stages[-1] if saved.detector else familiar])
    nearest = (each - outputs).flatten(2).norm(dim=2).argmin(0)
    error = relative_error(outputs, each[nearest, torch.arange(len(outputs))])
    if not error <= max(probe.tolerance for probe in probes):
        raise ModelError(f"on the exported model, ONNX Runtime is off by {error:.1%}; please report this")
