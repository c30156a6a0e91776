"""A model's folder: its files, and the records in them."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.models.interface import Signature
from lissom.runtime import atomic
from lissom.runtime.backends import Runtime
from lissom.runtime.workload import Workload
from lissom.spec import EncoderSpec

FORMAT = 6
MANIFEST, WEIGHTS, GRAPH = "lissom.json", "model.safetensors", "model.onnx"
TUNING, SUMMARY, REPORT = "runtime.json", "summary.json", "report.html"
TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
PROBE, ORIGINAL = "probe.safetensors", "original.safetensors"
EXPORTED_GRAPH, EXPORTED_WEIGHTS = "onnx/model.onnx", "onnx/model.onnx_data"
DETECTOR = ("mean", "scale", "directions")
# What the exporter puts before the name of each of a module's tensors.
MODULE = "module."
Kind = Literal["slimmed model", "language model", "student", "inspect", "export"]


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


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def probe_key(stage: int) -> str:
    return f"probe.outputs.{stage}" if stage else "probe.outputs"


def digest_of(manifest: dict[str, Any]) -> str:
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
    summary = {"kind": kind, **summary, "files": sorted({SUMMARY, *atomic.files_in(folder)})}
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
