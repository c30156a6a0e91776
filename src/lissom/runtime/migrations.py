"""Brings the manifest of an older folder up to the newest format. The other files are read as they are."""

import math
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def _with_specs(manifest: Json, added: Callable[[Json], Json]) -> Json:
    def spec(own: Json | None) -> Json | None:
        return own and own | added(own)

    stages = [stage | {"spec": spec(stage.get("spec"))} for stage in manifest["stages"]]
    return manifest | {"stages": stages, "original": spec(manifest.get("original"))}


def _signature(stage: Json) -> Json:
    if "signature" in stage:
        return stage["signature"]
    head, width = stage["spec"]["head"], stage["spec"]["layers"][-1]["width"]
    if head["task"] == "tokens":
        return {"task": "tokens", "shape": [math.prod(head["grid"]), width]}
    features = width * sum(head["class_tokens"] if pool == "class" else 1 for pool in head["pools"])
    return {"task": head["task"], "shape": [head["dense"][-1]["outputs"] if head["dense"] else features]}


def _to_4(manifest: Json) -> Json:
    """Formats 2 and 3 only added keys to 1. In 4, the signature is the model's, and `gated` is `glu`."""
    manifest = _with_specs(manifest, lambda spec: {"glu": spec.get("gated", False)})
    return manifest | {"format": 4, "signature": _signature(manifest["stages"][-1])}


def _to_5(manifest: Json) -> Json:
    """In 5, a spec states where its norms stand. Before, they followed the sum if it was of text."""
    return _with_specs(manifest, lambda spec: {"norm_after": "vocabulary" in spec["stem"]}) | {"format": 5}


def _to_6(manifest: Json) -> Json:
    """6 only allows more: an export, a gated model's pieces, and any stage's weights as external data."""
    return manifest | {"format": 6}


def migrated(manifest: Json) -> Json:
    for number, step in ((4, _to_4), (5, _to_5), (6, _to_6)):
        manifest = step(manifest) if manifest["format"] < number else manifest
    return manifest
