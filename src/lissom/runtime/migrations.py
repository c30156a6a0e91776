"""Brings the manifest of an older folder up to the newest format. The other files are read as they are."""

import math
from typing import Any

Json = dict[str, Any]


def _spec(spec: Json | None) -> Json | None:
    return spec and spec | {"glu": spec.get("gated", False)}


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
    stages = [stage | {"spec": _spec(stage.get("spec"))} for stage in manifest["stages"]]
    changed = {"stages": stages, "original": _spec(manifest.get("original"))}
    return manifest | changed | {"format": 4, "signature": _signature(manifest["stages"][-1])}


def migrated(manifest: Json) -> Json:
    return _to_4(manifest) if manifest["format"] < 4 else manifest
