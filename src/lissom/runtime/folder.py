"""The output folder: writing it, and reading it back without running anything in it."""

import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, TypeVar

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from lissom.data.batch import Batch
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, first_line
from lissom.models.model import Signature
from lissom.nn import Encoder, EncoderSpec
from lissom.runtime import atomic, cascade_graph
from lissom.runtime.backends import Program, Runtime
from lissom.runtime.cascade import Scout
from lissom.runtime.selection import EXACT_TOLERANCE, HALF_TOLERANCE, Probe
from lissom.runtime.workload import Workload

# Format 2 adds a stage that is only a graph, and 3 adds gates and escalation. A folder states the oldest
# format that can hold it.
FORMAT = 3
MANIFEST, WEIGHTS, GRAPH = "lissom.json", "model.safetensors", "model.onnx"
TUNING, SUMMARY, REPORT = "runtime.json", "summary.json", "report.html"
TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
PROBE = "probe.safetensors"
Kind = Literal["slimmed model", "language model", "student", "inspect"]

Record = TypeVar("Record")


@dataclass(frozen=True)
class Stage:
    spec: EncoderSpec
    kept: dict[str, list[int]]
    probe_tolerance: float
    threshold: float | None = None  # an answer whose lead is less goes on to the next stage

    @property
    def signature(self) -> Signature:
        return Signature.of(self.spec)


@dataclass(frozen=True)
class GraphStage:
    signature: Signature
    probe_tolerance: float


@dataclass(frozen=True)
class Manifest:
    format: int
    stages: list[Stage | GraphStage]
    preprocessing: Preprocessing
    labels: Classes
    plan: dict[str, Any]
    provenance: dict[str, Any]
    sha256: dict[str, str]
    original: EncoderSpec | None = None  # what compute is counted against


@dataclass(frozen=True)
class Tuning:
    """The runtime that won on one machine."""

    machine: dict[str, Any]
    workload: Workload
    runtime: Runtime


@dataclass(frozen=True)
class SavedStage:
    encoder: Encoder | None
    program: Program
    probe: Probe


@dataclass(frozen=True)
class Saved:
    manifest: Manifest
    stages: list[SavedStage]

    @property
    def encoder(self) -> Encoder | None:
        """The strongest, unless the model is only a graph."""
        return self.stages[-1].encoder

    @property
    def scouts(self) -> list[Scout]:
        return [
            Scout(own.encoder, stated.threshold)
            for own, stated in zip(self.stages, self.manifest.stages, strict=True)
            if own.encoder and isinstance(stated, Stage) and stated.threshold is not None
        ]


def _probe_seeds(takes: Preprocessing) -> torch.Tensor:
    """Noise, so that no user's input is stored."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(takes, TextPreprocessing):
        return torch.randint(takes.vocabulary, (8, min(32, takes.positions)), generator=generator)
    if isinstance(takes, ImagePreprocessing):
        return torch.randint(256, (4, 8, takes.channels, 32, 32), generator=generator, dtype=torch.uint8)
    return (2 * torch.rand(8, *takes.shape, generator=generator)).to(getattr(torch, takes.dtype))


def _probe_inputs(seeds: torch.Tensor, takes: Preprocessing) -> Batch:
    """Texts of several lengths, or blotches at several scales."""
    if isinstance(takes, TextPreprocessing):
        lengths = torch.linspace(seeds.shape[1], 3, len(seeds))
        return {
            "input_ids": seeds,
            "attention_mask": (torch.arange(seeds.shape[1]) < lengths[:, None]).long(),
        }
    if not isinstance(takes, ImagePreprocessing):
        return {"pixel_values": seeds}
    scales = (noise[..., : 4 << level, : 4 << level].float() / 64 - 2 for level, noise in enumerate(seeds))
    layers = [torch.nn.functional.interpolate(noise, takes.size, mode="bilinear") for noise in scales]
    return {"pixel_values": torch.stack(layers).sum(0) / 2}


def probe_inputs(takes: Preprocessing) -> Batch:
    return _probe_inputs(_probe_seeds(takes), takes)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def write_model(
    folder: Path,
    encoder: Encoder,
    preprocessing: Preprocessing,
    classes: Classes,
    plan: dict[str, Any],
    provenance: dict[str, Any],
    exact: bool = False,
    scouts: Sequence[Scout] = (),
    original: EncoderSpec | None = None,
) -> None:
    """Writes the manifest, weights and graph. An `exact` model will never be run in half precision."""
    seeds = _probe_seeds(preprocessing)
    inputs, tensors = _probe_inputs(seeds, preprocessing), {"probe.seeds": seeds}
    models, thresholds = [*(scout.model for scout in scouts), encoder], [scout.threshold for scout in scouts]
    stated: list[Stage | GraphStage] = []
    for number, (model, threshold) in enumerate(zip_longest(models, thresholds)):
        probe = Probe.of(model, inputs, exact)
        tensors |= {f"stages.{number}.{name}": tensor for name, tensor in model.state_dict().items()}
        tensors[_probe_key(number)] = probe.outputs
        stated.append(Stage(model.spec, model.kept, probe.tolerance, threshold))
    graphs = [Program(model, inputs).onnx for model in models]
    version = 3 if scouts or encoder.spec.gates else 1
    manifest = Manifest(version, stated, preprocessing, classes, plan, provenance, {}, original)
    graph = cascade_graph.joined(graphs, thresholds, encoder.spec.head.task) if scouts else graphs[0]
    _write(folder, manifest, graph, {WEIGHTS: tensors})


def _probe_key(stage: int) -> str:
    return f"probe.outputs.{stage}" if stage else "probe.outputs"


def write_graph(
    folder: Path,
    model: nn.Module,
    weights: dict[str, torch.Tensor],
    signature: Signature,
    preprocessing: Preprocessing,
    classes: Classes,
    provenance: dict[str, Any],
    exact: bool = False,
) -> None:
    """For a model of any other class, on the CPU. Its `weights` file holds only what that class can load."""
    inputs = _probe_inputs(seeds := _probe_seeds(preprocessing), preprocessing)
    with torch.no_grad():
        probe = Probe(inputs, model(**inputs), EXACT_TOLERANCE if exact else HALF_TOLERANCE)
    manifest = Manifest(
        2, [GraphStage(signature, probe.tolerance)], preprocessing, classes, {}, provenance, {}
    )
    _write(
        folder,
        manifest,
        Program(model, inputs).onnx,
        {WEIGHTS: weights, PROBE: {"probe.seeds": seeds, "probe.outputs": probe.outputs}},
    )


def serialised(tensors: dict[str, torch.Tensor]) -> bytes:
    """As safetensors. Each is copied, since tied weights would be refused."""
    return safetensors.torch.save(
        {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    )


def _write(
    folder: Path,
    manifest: Manifest,
    graph: bytes,
    files: dict[str, dict[str, torch.Tensor]],
) -> None:
    preprocessing = manifest.preprocessing
    contents = {GRAPH: graph} | {name: serialised(own) for name, own in files.items()}
    if isinstance(preprocessing, TextPreprocessing) and preprocessing.tokenizer:
        contents[TOKENIZER] = preprocessing.tokenizer_file().encode()
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": preprocessing.max_length,
            "truncation_side": preprocessing.truncation_side,
            "model_input_names": ["input_ids", "attention_mask"],
            "pad_token": json.loads(contents[TOKENIZER])["padding"]["pad_token"],
        }
        write_json(folder / TOKENIZER_SETTINGS, settings)
        preprocessing = replace(preprocessing, tokenizer="")
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    stated = asdict(replace(manifest, preprocessing=preprocessing, sha256=digests))
    write_json(folder / MANIFEST, stated | {"sha256": digests | {MANIFEST: _digest(stated)}})


def _digest(manifest: dict[str, Any]) -> str:
    """Of all that it says but its digests, however an editor or Git has spaced it."""
    said = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def parse(kind: type[Record], content: object) -> Record:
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
        manifest = parse(Manifest, content)
        if manifest.sha256.get(MANIFEST) not in (None, _digest(content)):
            raise ValueError(f"{MANIFEST} was edited; options such as --labels change a model as it loads")
        names = {WEIGHTS, GRAPH} | ({TOKENIZER, PROBE} & manifest.sha256.keys())
        files = {name: (folder / name).read_bytes() for name in sorted(names)}
        for name, file in files.items():
            if hashlib.sha256(file).hexdigest() != manifest.sha256[name]:
                raise ValueError(f"{name} was cut short or changed")
        if isinstance(text := manifest.preprocessing, TextPreprocessing) and TOKENIZER in files:
            manifest = replace(manifest, preprocessing=replace(text, tokenizer=files[TOKENIZER].decode()))
        return _assembled(manifest, files)
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ModelError(
            f"{folder} is damaged ({first_line(error)}); copy it again, or make it again"
        ) from error


def _assembled(manifest: Manifest, files: dict[str, bytes]) -> Saved:
    tensors = safetensors.torch.load(files[WEIGHTS if isinstance(manifest.stages[0], Stage) else PROBE])
    inputs, own = _probe_inputs(tensors["probe.seeds"], manifest.preprocessing), []
    graphs = cascade_graph.parted(files[GRAPH]) if len(manifest.stages) > 1 else [files[GRAPH]]
    for number, (stage, graph) in enumerate(zip(manifest.stages, graphs, strict=True)):
        weights = {name.removeprefix(f"stages.{number}."): x for name, x in tensors.items()}
        encoder = Encoder(stage.spec, weights, stage.kept) if isinstance(stage, Stage) else None
        if not len(manifest.labels) == len(manifest.labels.indices) == stage.signature.named_outputs:
            raise ValueError(f"{MANIFEST} does not name each of the model's outputs")
        probe = Probe(inputs, tensors[_probe_key(number)], stage.probe_tolerance)
        own.append(SavedStage(encoder, Program(encoder, inputs, graph), probe))
    if len((saved := Saved(manifest, own)).scouts) != len(own) - 1:
        raise ValueError(f"{MANIFEST} does not give a threshold to each stage but the last")
    return saved


def read_tuning(folder: Path) -> Tuning | None:
    """None if there is none to be had: it only saves the time of choosing again."""
    try:
        return parse(Tuning, json.loads((folder / TUNING).read_bytes()))
    except (OSError, ValueError):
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
