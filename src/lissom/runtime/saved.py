"""Reads a model's folder, without running anything in it."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from lissom.data.batch import as_tensors
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, first_line
from lissom.metrics.novelty import Detector, has_hidden_features
from lissom.models.interface import Interface
from lissom.runtime import cascade_graph, folder, stock_graph
from lissom.runtime.backends import Startable
from lissom.runtime.folder import Manifest, StageRecord
from lissom.runtime.migrations import migrated
from lissom.runtime.onnx_graph import OnnxGraph
from lissom.runtime.probe import Probe, inputs_from_seeds
from lissom.runtime.tensor_files import HeldTensors, Tensors
from lissom.spec import EncoderSpec

if TYPE_CHECKING:
    from torch import nn

_GRAPHS = folder.EXPORTED_GRAPH, folder.GRAPH
# The first that a folder has holds its probe.
_TENSORS = folder.EXPORTED_WEIGHTS, folder.PROBE, folder.WEIGHTS
_FILES = {*_GRAPHS, *_TENSORS, folder.ORIGINAL, folder.TOKENIZER}


@dataclass(eq=False)
class SavedStage(Startable):
    """Weights that its `graph` lacks, and its module's, are read when first needed."""

    record: StageRecord
    probe: Probe
    graph: OnnxGraph
    file: Tensors
    prefix: str  # of its tensors there
    piece_structures: list[bytes]
    exported: bool
    hidden: bool = False

    def __post_init__(self) -> None:
        self.example, self.spec = self.probe.inputs, self.record.spec

    def _tensors(self, checked: bool = False) -> dict[str, np.ndarray]:
        read = self.file.read(self.prefix, checked)
        return {name.removeprefix(folder.MODULE): x for name, x in read.items()}

    def completed(self, checked: bool = False) -> OnnxGraph:
        if names := self.graph.missing:
            tensors = self._tensors(checked)
            found = {name: tensors[name.removeprefix(folder.MODULE)] for name in names}
            self.graph = OnnxGraph(self.graph.structure, {**self.graph.weights, **found})
        return self.graph

    @property
    def onnx(self) -> OnnxGraph:
        return self.completed()

    @property
    def pieces(self) -> list[OnnxGraph]:
        return [OnnxGraph(structure, self.onnx.weights) for structure in self.piece_structures]

    @property
    def runs_in_pytorch(self) -> bool:
        return bool(self.spec) and not self.exported

    @cached_property
    def module(self) -> nn.Module:
        from lissom.nn import Encoder
        from lissom.runtime.graph import Graph

        if self.exported:
            raise ModelError("an export can only be run and compared; give the folder that it was made from")
        if self.spec:
            return Encoder(self.spec, as_tensors(self._tensors()), self.record.kept)
        return Graph(self.onnx, self.record.int8, None, self.record.multiply_adds)


@dataclass(frozen=True, kw_only=True)
class SavedModel(Interface):
    """A folder as it was read. It may since have been removed."""

    manifest: Manifest
    stages: tuple[SavedStage, ...]
    seeds: np.ndarray  # of the probe
    defers: bool  # whether only unfamiliar inputs reach the last stage, so that it starts when one does

    @property
    def usual_stages(self) -> tuple[SavedStage, ...]:
        """Those that familiar inputs can reach."""
        return self.stages[: len(self.stages) - self.defers]

    @property
    def thresholds(self) -> list[float]:
        return [stage.record.threshold or 0 for stage in self.stages[:-1]]

    @property
    def spec(self) -> EncoderSpec | None:
        return self.usual_stages[-1].spec

    @property
    def is_cascade(self) -> bool:
        return len(self.usual_stages) > 1

    @property
    def int8_stages(self) -> list[bool]:
        return [one.record.int8 or bool(one.spec and one.spec.int8) for one in self.usual_stages]


def read_model(place: Path) -> SavedModel:
    if not folder.holds_model(place):
        raise ModelError(
            f"{place} has no {folder.MANIFEST}; give a folder that `lissom slim` or `distill` wrote"
        )
    try:
        manifest = _manifest(place)
        with ThreadPoolExecutor() as pool:
            names = sorted(manifest.sha256.keys() & _FILES)
            files = dict(zip(names, pool.map(lambda one: _opened(place, one, manifest), names), strict=True))
        if isinstance(text := manifest.preprocessing, TextPreprocessing) and folder.TOKENIZER in files:
            text = replace(text, tokenizer=files[folder.TOKENIZER].decode())
        return _assembled(replace(manifest, preprocessing=text), files, os.fspath(place))
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ModelError(
            f"{place} is damaged ({first_line(error)}); copy it again, or make it again"
        ) from error


def _manifest(place: Path) -> Manifest:
    content = json.loads((place / folder.MANIFEST).read_bytes())
    if content["format"] > folder.FORMAT:
        raise ModelError(
            f"{place} has format {content['format']}, and this lissom reads {folder.FORMAT}; upgrade lissom"
        )
    manifest = folder.parse(Manifest, migrated(content))
    # An older digest covers the model's path, which users may rightly have taken out.
    checkable = content["format"] >= 4 or manifest.provenance.get("model")
    if checkable and manifest.sha256.get(folder.MANIFEST) not in (None, folder.digest_of(content)):
        raise ValueError(f"{folder.MANIFEST} was edited; options such as --labels change a model as it loads")
    if not len(manifest.labels) == len(manifest.labels.indices) == manifest.signature.named_outputs:
        raise ValueError(f"{folder.MANIFEST} does not name each of the model's outputs")
    if [one.threshold is None for one in manifest.stages] != [*[False] * (len(manifest.stages) - 1), True]:
        raise ValueError(f"{folder.MANIFEST} does not give a threshold to each stage but the last")
    if any(manifest.sha256.keys().isdisjoint(names) for names in (_GRAPHS, _TENSORS)):
        raise ValueError(f"{folder.MANIFEST} does not list the model's files")
    return manifest


def _opened(place: Path, name: str, manifest: Manifest) -> Any:
    """A file of tensors, a graph or some bytes, once its digest has been checked."""
    if name not in (*_GRAPHS, folder.TOKENIZER):
        return HeldTensors(place / name, manifest.sha256[name])
    if hashlib.sha256(content := (place / name).read_bytes()).hexdigest() != manifest.sha256[name]:
        raise ValueError(f"{name} was cut short or changed")
    if name == folder.TOKENIZER:
        return content
    model = onnx.load_from_string(content)
    del content
    return OnnxGraph.of(model)


def _assembled(manifest: Manifest, files: dict[str, Any], name: str) -> SavedModel:
    graph, file = (next(files[one] for one in names if one in files) for names in (_GRAPHS, _TENSORS))
    exported, records, detector = folder.EXPORTED_GRAPH in files, manifest.stages, None
    graph = stock_graph.undone(graph) if exported else graph
    probes, pieces = file.read("probe.", checked=True), file.read("pieces.", checked=True)
    inputs = inputs_from_seeds(probes["seeds"], manifest.preprocessing)
    stages = [
        SavedStage(
            record,
            Probe(inputs, probes[folder.probe_key(at).removeprefix("probe.")], record.probe_tolerance),
            own,
            file,
            f"stages.{at}.",
            [x.tobytes() for key, x in sorted(pieces.items()) if key.startswith(f"{at}.")],
            exported,
        )
        for at, (record, own) in enumerate(
            zip(records, cascade_graph.parted(graph) if records[1:] else [graph], strict=True)
        )
    ]
    if original := files.get(folder.ORIGINAL):
        stages[-1].file, stages[-1].prefix = original, ""
    if familiar := manifest.familiar:
        mean, scale, directions = map(file.read("detector.", checked=True).__getitem__, folder.DETECTOR)
        detector = Detector(mean, scale, directions, familiar.limit, familiar.lengths)
        stages[0].hidden = has_hidden_features(manifest.signature.task)
    model = SavedModel(
        name,
        None,
        manifest.preprocessing,
        manifest.signature,
        manifest.labels,
        detector,
        manifest.original,
        manifest.sigmoid,
        manifest=manifest,
        stages=tuple(stages),
        seeds=probes["seeds"],
        defers=bool((original or exported) and records[1:] and not records[-2].threshold),
    )
    for stage in model.usual_stages:
        stage.completed(checked=True)
    return model
