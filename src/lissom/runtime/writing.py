"""Writes the files of a model's folder, or of its export."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lissom.data.batch import Arrays
from lissom.data.texts import TextPreprocessing
from lissom.metrics.novelty import Detector
from lissom.runtime import cascade_graph, folder, tensor_files
from lissom.runtime.folder import Manifest
from lissom.runtime.onnx_graph import OnnxGraph, initializers, point_to
from lissom.runtime.probe import Probe


class Home(NamedTuple):
    """Where a stage's graph finds its weights."""

    file: str
    prefix: str

    def key(self, name: str) -> str:
        return self.prefix + name.removeprefix(folder.MODULE)


def small_tensors(
    seeds: np.ndarray,
    probes: Iterable[Probe],
    pieces: Iterable[Sequence[OnnxGraph]],
    detector: Detector | None,
) -> Arrays:
    """All that is stored beside the stages' weights. `probes` and `pieces` are for each stage."""
    tensors = {"probe.seeds": seeds} | {folder.probe_key(at): one.outputs for at, one in enumerate(probes)}
    for at, own in enumerate(pieces):
        tensors |= {
            f"pieces.{at}.{n:03}": np.frombuffer(one.structure, np.uint8) for n, one in enumerate(own)
        }
    return tensors | {f"detector.{name}": getattr(detector, name) for name in folder.DETECTOR if detector}


def write_graph(
    place: Path,
    name: str,
    manifest: Manifest,
    detector: Detector | None,
    stages: Sequence[tuple[OnnxGraph, Home | None]],
    files: Mapping[str, Arrays],
    finish: Callable[[OnnxGraph], OnnxGraph] = lambda graph: graph,
) -> None:
    """The stages as one graph, and the `files` of tensors. A stage with no home has its weights inside."""
    graphs, homes, contents = (
        [graph for graph, _ in stages],
        {},
        {file: {**own} for file, own in files.items()},
    )
    for at, (graph, home) in enumerate(stages):
        for weight, x in graph.weights.items():
            if home:
                contents[home.file][home.key(weight)] = x
                homes[cascade_graph.prefix_of(at) * (len(stages) > 1) + weight] = home.file, home.key(weight)
    places = {file: tensor_files.write(place / file, own) for file, own in contents.items()}
    thresholds, task = [one.threshold or 0 for one in manifest.stages[:-1]], manifest.signature.task
    whole = finish(cascade_graph.joined(graphs, thresholds, task, detector) if thresholds else graphs[0])
    model = whole.whole(but=homes)
    for tensor in initializers(model.graph):
        if tensor.name in homes:
            file, key = homes[tensor.name]
            point_to(tensor, Path(file).name, *places[file][key][:2])
    (place / name).write_bytes(model.SerializeToString())


def tokenizer_settings(takes: TextPreprocessing) -> dict[str, object]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": takes.max_length,
        "truncation_side": takes.truncation_side,
        "model_input_names": takes.input_names,
        "pad_token": json.loads(takes.tokenizer_file())["padding"]["pad_token"],
    }


def write_manifest(place: Path, manifest: Manifest, files: Iterable[str]) -> None:
    """With any tokenizer, and the digests of that and of these `files`."""
    if isinstance(takes := manifest.preprocessing, TextPreprocessing) and takes.tokenizer:
        (place / folder.TOKENIZER).write_bytes(takes.tokenizer_file().encode())
        folder.write_json(place / folder.TOKENIZER_SETTINGS, tokenizer_settings(takes))
        takes, files = replace(takes, tokenizer=""), [*files, folder.TOKENIZER]
    digests = {name: tensor_files.digest_of(place / name) for name in files}
    stated = asdict(replace(manifest, format=folder.FORMAT, preprocessing=takes, sha256=digests))
    digests |= {folder.MANIFEST: folder.digest_of(stated)}
    folder.write_json(place / folder.MANIFEST, stated | {"sha256": digests})
