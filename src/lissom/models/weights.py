"""Reading a file of weights, bare or inside a training checkpoint. No code in it is run."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lissom.errors import ModelError, OptionError, some

Weights = dict[str, Tensor]

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Averaged weights come first, as in timm.
_PREFERRED_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
_AVERAGE = re.compile(r"(.*_)?ema(_.*)?")
_TRAINING_STATE = re.compile(r"(.*_)?(loss|criterion|metrics?|accuracy|acc)(_fn|_func)?")


def shards_of(path: Path) -> list[str]:
    """The files that an index names. Any other file has none."""
    if not path.name.endswith(".index.json"):
        return []
    return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))


def content_of(path: Path) -> Any:
    """Whatever a safetensors file, a PyTorch file or an index of shards holds."""
    if shards := shards_of(path):
        return {name: x for shard in shards for name, x in content_of(path.with_name(shard)).items()}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path, "cpu", weights_only=True)


def _weight_sets(content: Any, key: str = "") -> dict[str, Weights]:
    """Each state dict in a checkpoint, by its key. Nested keys are joined with dots."""
    if not (isinstance(content, Mapping) and content and all(isinstance(name, str) for name in content)):
        return {}
    if not all(isinstance(value, Tensor) for value in content.values()):
        inner = (_weight_sets(value, f"{key}.{name}".lstrip(".")) for name, value in content.items())
        return {name: weights for sets in inner for name, weights in sets.items()}
    # A Lightning module holds the model, and perhaps its average, a loss and metrics.
    owners = {name.partition(".")[0] for name in content}
    models = sorted(owner for owner in owners if not _TRAINING_STATE.fullmatch(owner))
    if sum(not _AVERAGE.fullmatch(owner) for owner in models) != 1 or not all(
        "." in name for name in content
    ):
        return {key: dict(content)}
    return {
        key if len(models) == 1 else owner: {n: x for n, x in content.items() if n.startswith(f"{owner}.")}
        for owner in models
    }


def _unwrapped(weights: Weights) -> Weights:
    """Without the prefixes that DataParallel, torch.compile, Lightning and the like put on every name."""
    weights = {name.replace("_orig_mod.", ""): x for name, x in weights.items() if name != "n_averaged"}
    while len({name.partition(".")[0] for name in weights}) == 1 and all("." in name for name in weights):
        weights = {name.partition(".")[2]: x for name, x in weights.items()}
    return weights


def read_weights(path: Path, key: str | None = None) -> tuple[Weights, tuple[str, ...]]:
    """The tensors under `key` and, if there were others to choose from, a note of which were taken."""
    sets = _weight_sets(content_of(path))
    if not sets:
        raise ModelError(f"{path.name} holds no weights; save the model's state_dict()")
    if key is not None:
        if key not in sets:
            way_out = "drop --weights-key" if "" in sets else f"--weights-key is one of {some(list(sets))}"
            raise OptionError(f"{path.name} has no weights under {key!r}; {way_out}")
        return _unwrapped(sets[key]), ()
    usual = [name for name in _PREFERRED_KEYS if name in sets] or list(sets)
    if usual[0] not in _PREFERRED_KEYS and len(sets) > 1:
        raise OptionError(f"{path.name} holds the weights {some(usual)}; choose with --weights-key")
    weights = sets.pop(usual[0])
    others = [name for name, own in sets.items() if len(own) >= len(weights) / 2]
    note = f"The weights under {usual[0]!r} were taken; --weights-key chooses {some(others)} instead."
    return _unwrapped(weights), (note,) if others else ()
