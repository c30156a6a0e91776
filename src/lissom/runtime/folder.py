"""The output folder: writing it, and reading it back without running anything in it."""

import hashlib
import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError

from lissom.data.batch import Batch
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, first_line
from lissom.metrics.novelty import Detector, has_hidden_features
from lissom.models.model import Model, Signature, Stage
from lissom.nn import Encoder, EncoderSpec
from lissom.runtime import atomic, cascade_graph, fallback
from lissom.runtime.backends import Program, Runtime
from lissom.runtime.graph import Graph, is_int8, multiply_adds
from lissom.runtime.migrations import migrated
from lissom.runtime.probe import Probe, inputs_from_seeds, probe_seeds
from lissom.runtime.workload import Workload

FORMAT = 5
MANIFEST, WEIGHTS, GRAPH = "lissom.json", "model.safetensors", "model.onnx"
TUNING, SUMMARY, REPORT = "runtime.json", "summary.json", "report.html"
TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
PROBE = "probe.safetensors"
_DETECTOR = ("mean", "scale", "directions")
Kind = Literal["slimmed model", "language model", "student", "inspect"]


@dataclass(frozen=True)
class StageRecord:
    probe_tolerance: float
    threshold: float | None = None  # an answer whose margin is less goes on to the next stage
    spec: EncoderSpec | None = None  # with none, the stage is only a graph
    kept: dict[str, list[int]] = field(default_factory=dict)
    int8: bool = False
    multiply_adds: float = 0  # of a stage that is only a graph, for each photo or token


@dataclass(frozen=True)
class Familiar:
    """The limits of a detector, whose tensors are with the weights."""

    limit: float
    lengths: tuple[int, int] | None


@dataclass(frozen=True)
class Manifest:
    format: int
    signature: Signature
    stages: list[StageRecord]
    preprocessing: Preprocessing
    labels: Classes
    plan: dict[str, Any]
    sha256: dict[str, str]
    provenance: dict[str, Any] = field(default_factory=dict)
    original: EncoderSpec | None = None  # what compute is counted against
    familiar: Familiar | None = None
    sigmoid: bool = False  # whether `predict` gives that of the outputs


@dataclass(frozen=True)
class Tuning:
    """The runtimes that won on one machine."""

    machine: dict[str, Any]
    workload: Workload
    runtime: Runtime
    later: tuple[Runtime, ...] = ()  # for the stages after the first


@dataclass(frozen=True)
class Saved:
    """A folder as it was read: the model, and for each of its stages a program and a probe.

    A last stage that only unfamiliar inputs reach has a probe, and is otherwise left for `deferred` to read.
    """

    model: Model
    programs: list[Program]
    probes: list[Probe]
    deferred: Callable[[], Program] | None = None

    def with_anatomy(self) -> Model:
        """The model; with any deferred original as its last stage, if that is what has an anatomy."""
        if self.model.anatomy or not (self.deferred and self.model.uncut):
            return self.model
        earlier = *self.model.earlier, Stage(self.model.module, 0)
        return replace(self.model.with_module(self.deferred().module), earlier=earlier)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def write_model(
    folder: Path,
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
        model = replace(model, preprocessing=replace(takes, pairs="refused"))
    seeds, detector = probe_seeds(model.preprocessing), model.detector
    inputs, tensors = inputs_from_seeds(seeds, model.preprocessing), {"probe.seeds": seeds}
    records, graphs, files = [], [], {}
    for number, stage in enumerate(model.stages):
        probe = Probe.of(module := stage.module, inputs, exact)
        record, weights = StageRecord(probe.tolerance, stage.threshold, int8=is_int8(module)), {}
        if isinstance(module, Encoder):
            record, weights = replace(record, spec=module.spec, kept=module.kept), module.state_dict()
        elif model.uncut:
            record = replace(record, multiply_adds=multiply_adds(module, inputs))
        tensors[_probe_key(number)] = probe.outputs
        records.append(record)
        if ends_in_original and stage.threshold is None:
            graph = Program(module, inputs).exported(folded=not weights)
            graph, files[fallback.FILE] = fallback.with_weights_apart(graph, weights)
        else:
            tensors |= {f"stages.{number}.{name}": tensor for name, tensor in weights.items()}
            graph = Program(module, inputs).onnx
        graphs.append(graph)
    if detector:
        tensors |= {f"detector.{name}": torch.from_numpy(getattr(detector, name)) for name in _DETECTOR}
    manifest = Manifest(
        FORMAT,
        model.signature,
        records,
        model.preprocessing,
        model.classes,
        plan or {},
        {},
        provenance or {},
        model.uncut,
        Familiar(detector.limit, detector.lengths) if detector else None,
        model.sigmoid,
    )
    thresholds = [stage.threshold or 0 for stage in model.earlier]
    files[GRAPH] = cascade_graph.joined(graphs, thresholds, model.task, detector) if thresholds else graphs[0]
    stored = {WEIGHTS: tensors} if own_weights is None else {WEIGHTS: own_weights, PROBE: tensors}
    _write(folder, manifest, files | {name: serialised(own) for name, own in stored.items()})


def _probe_key(stage: int) -> str:
    return f"probe.outputs.{stage}" if stage else "probe.outputs"


def serialised(tensors: dict[str, torch.Tensor]) -> bytes:
    """As safetensors. Each is copied, since tied weights would be refused."""
    return safetensors.torch.save(
        {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    )


def _write(folder: Path, manifest: Manifest, contents: dict[str, bytes]) -> None:
    preprocessing = manifest.preprocessing
    if isinstance(preprocessing, TextPreprocessing) and preprocessing.tokenizer:
        contents[TOKENIZER] = preprocessing.tokenizer_file().encode()
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": preprocessing.max_length,
            "truncation_side": preprocessing.truncation_side,
            "model_input_names": preprocessing.input_names,
            "pad_token": json.loads(contents[TOKENIZER])["padding"]["pad_token"],
        }
        write_json(folder / TOKENIZER_SETTINGS, settings)
        preprocessing = replace(preprocessing, tokenizer="")
    # An earlier model here may have had one, and may still hold it open.
    (folder / fallback.FILE).unlink(missing_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    stated = asdict(replace(manifest, preprocessing=preprocessing, sha256=digests))
    write_json(folder / MANIFEST, stated | {"sha256": digests | {MANIFEST: _digest(stated)}})


def _digest(manifest: dict[str, Any]) -> str:
    """Of all that decides an answer, however an editor or Git has spaced it."""
    unchecked = ("sha256", "provenance") if manifest["format"] >= 4 else ("sha256",)
    said = {key: value for key, value in manifest.items() if key not in unchecked}
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def parse[Record](kind: type[Record], content: object) -> Record:
    """Plain JSON values as a dataclass. Raises ValueError, with one line, if they do not fit."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error


def read_model(folder: Path) -> Saved:
    if not holds_model(folder):
        raise ModelError(f"{folder} has no {MANIFEST}; give a folder that `lissom slim` or `distill` wrote")
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] > FORMAT:
            raise ModelError(
                f"{folder} has format {content['format']}, and this lissom reads {FORMAT}; upgrade lissom"
            )
        manifest = parse(Manifest, migrated(content))
        # An older digest covers the model's path, which users may rightly have taken out.
        checkable = content["format"] >= 4 or manifest.provenance.get("model")
        if checkable and manifest.sha256.get(MANIFEST) not in (None, _digest(content)):
            raise ValueError(f"{MANIFEST} was edited; options such as --labels change a model as it loads")
        names = {WEIGHTS, GRAPH} | ({TOKENIZER, PROBE} & manifest.sha256.keys())
        files = {name: (folder / name).read_bytes() for name in sorted(names)}
        for name, file in files.items():
            if hashlib.sha256(file).hexdigest() != manifest.sha256[name]:
                raise ValueError(f"{name} was cut short or changed")
        if isinstance(text := manifest.preprocessing, TextPreprocessing) and TOKENIZER in files:
            manifest = replace(manifest, preprocessing=replace(text, tokenizer=files[TOKENIZER].decode()))
        digest = manifest.sha256.get(fallback.FILE)
        original = fallback.HeldFile(folder / fallback.FILE, digest) if digest else None
        return _assembled(manifest, files, original, os.fspath(folder))
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ModelError(
            f"{folder} is damaged ({first_line(error)}); copy it again, or make it again"
        ) from error


def _program(
    record: StageRecord, graph: bytes, tensors: dict[str, torch.Tensor], prefix: str, inputs: Batch
) -> Program:
    weights = {name.removeprefix(prefix): x for name, x in tensors.items()}
    module = (
        Encoder(record.spec, weights, record.kept)
        if record.spec
        else Graph(graph, record.int8, None, record.multiply_adds)
    )
    return Program(module, inputs, graph)


def _original(record: StageRecord, graph: bytes, read: Callable[[], bytes], inputs: Batch) -> Program:
    tensors = safetensors.torch.load(file := read())
    return _program(record, fallback.with_weights_inside(graph, file), tensors, fallback.PREFIX, inputs)


def _assembled(
    manifest: Manifest, files: dict[str, bytes], original: Callable[[], bytes] | None, name: str
) -> Saved:
    if not len(manifest.labels) == len(manifest.labels.indices) == manifest.signature.named_outputs:
        raise ValueError(f"{MANIFEST} does not name each of the model's outputs")
    if [record.threshold is None for record in manifest.stages] != [
        *[False] * (len(manifest.stages) - 1),
        True,
    ]:
        raise ValueError(f"{MANIFEST} does not give a threshold to each stage but the last")
    tensors = safetensors.torch.load(files.get(PROBE) or files[WEIGHTS])
    inputs = inputs_from_seeds(tensors["probe.seeds"], manifest.preprocessing)
    graphs = cascade_graph.parted(files[GRAPH]) if len(manifest.stages) > 1 else [files[GRAPH]]
    records, detector = manifest.stages, None
    readers = [
        partial(_program, record, graph, tensors, f"stages.{number}.", inputs)
        for number, (record, graph) in enumerate(zip(records, graphs, strict=True))
    ]
    if original:
        readers[-1] = partial(_original, records[-1], graphs[-1], original, inputs)
    deferred = readers.pop() if original and not records[-2].threshold else None
    programs = [read() for read in readers]
    probes = [Probe(inputs, tensors[_probe_key(at)], one.probe_tolerance) for at, one in enumerate(records)]
    if familiar := manifest.familiar:
        mean, scale, directions = (tensors[f"detector.{part}"].numpy() for part in _DETECTOR)
        detector = Detector(mean, scale, directions, familiar.limit, familiar.lengths)
        programs[0].hidden = has_hidden_features(manifest.signature.task)
    *earlier, last = (
        Stage(one.module, record.threshold) for one, record in zip(programs, records, strict=False)
    )
    model = Model(last.module, name, None, manifest.preprocessing, manifest.signature, manifest.labels)
    model = replace(model.with_module(last.module), earlier=tuple(earlier), detector=detector)
    return Saved(
        replace(model, uncut=manifest.original, sigmoid=manifest.sigmoid), programs, probes, deferred
    )


def read_tuning(folder: Path) -> Tuning | None:
    """None if there is none to be had: it only saves the time of choosing again."""
    try:
        return parse(Tuning, json.loads((folder / TUNING).read_bytes()))
    except OSError, ValueError:
        return None


def write_tuning(folder: Path, tuning: Tuning) -> None:
    with atomic.new_file(folder / TUNING) as file:
        write_json(file, asdict(tuning))


def write_summary(folder: Path, kind: Kind, summary: dict[str, Any]) -> dict[str, Any]:
    """Writes the summary last of all, with the folder's kind and a list of its files."""
    summary = {"kind": kind, **summary, "files": sorted({SUMMARY, *(file.name for file in folder.iterdir())})}
    write_json(folder / SUMMARY, summary)
    return summary


def own_files(kind: Kind, folder: Path) -> Collection[str]:
    """The files that lissom wrote in `folder`, if it holds a result of this kind."""
    with suppress(OSError, ValueError, TypeError, LookupError):
        summary = json.loads((folder / SUMMARY).read_bytes())
        return set(summary["files"]) if summary["kind"] == kind else ()
    # A model's summary may have been deleted, or be from before summaries had a list.
    with suppress(OSError, ValueError, TypeError, LookupError):
        listed = set(json.loads((folder / MANIFEST).read_bytes())["sha256"])
        if kind == "slimmed model":
            return listed | {MANIFEST, TUNING, SUMMARY, REPORT, *[TOKENIZER_SETTINGS] * (TOKENIZER in listed)}
    return ()
