"""Loading timm models, and reading what they state about themselves."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from lissom.data.images import Fit, ImagePreprocessing
from lissom.data.labels import Classes
from lissom.errors import ModelError, some

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FITS: dict[str, Fit] = {"center": "crop", "squash": "squash", "border": "pad"}


def is_architecture(name: str) -> bool:
    return "/" not in name and bool(timm.is_model(name))


def hub_name(name: str) -> str | None:
    """The repository of a name from timm's own catalogue."""
    if not is_architecture(name):
        return None
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise ModelError(f"timm has no pretrained weights for {name}; give a weights file with --arch {name}")
    return str(config.hf_hub_id)


def from_folder(folder: Path) -> nn.Module:
    model = timm.create_model(f"local-dir:{folder}", pretrained=False)
    return _filled(model, read_weights(weights_in(folder)), weights_in(folder))


def weights_in(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    raise ModelError(f"{folder} has no weights; it needs {' or '.join(WEIGHT_FILES)}")


def read_weights(path: Path) -> dict[str, Any]:
    """The tensors of a safetensors or PyTorch file, bare or in a training checkpoint. Runs no code."""
    return timm.models.load_state_dict(str(path), weights_only=True)


def from_weights(path: Path, arch: str) -> nn.Module:
    """The architecture `arch`, with as many classes, channels and pixels as the file has."""
    weights = read_weights(path)
    options = {"num_classes": len(weights.get("head.weight", weights.get("head.fc.weight", ())))}
    if "patch_embed.proj.weight" in weights:
        options["in_chans"] = weights["patch_embed.proj.weight"].shape[1]
    model = timm.create_model(arch, **options)
    if "pos_embed" in weights and getattr(model, "pos_embed", None) is not None:
        extra = weights["pos_embed"].shape[1] - model.pos_embed.shape[1]
        if extra:
            side = math.isqrt(model.patch_embed.num_patches + extra) * model.patch_embed.patch_size[0]
            model = timm.create_model(arch, img_size=side, **options)
    return _filled(model, weights, path)


def _filled(model: nn.Module, weights: Mapping[str, Any], path: Path) -> nn.Module:
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if missing or unexpected:
        problem = f"lacks {some(missing, 3)}" if missing else f"also holds {some(unexpected, 3)}"
        raise ModelError(
            f"{path.name} does not fit the architecture: it {problem}; name the one that was trained"
        )
    return model


def preprocessing(model: Any, channels: int, size: tuple[int, int]) -> ImagePreprocessing:
    config = getattr(model, "pretrained_cfg", None) or {}
    if len(config.get("mean", ())) != channels:
        return ImagePreprocessing(channels, size, size)
    high, wide = (math.floor(side / config["crop_pct"]) for side in size)
    fit = _FITS[config.get("crop_mode", "center")]
    mean, std = tuple(config["mean"]), tuple(config["std"])
    return ImagePreprocessing(channels, size, (high, wide), fit, config["interpolation"], mean, std)


@cache
def imagenet(subset: str = "imagenet-1k") -> Classes:
    info = ImageNetInfo(subset)
    return Classes.named(info.label_descriptions(), info.label_names())


def classes(model: Any, count: int) -> Classes:
    config = getattr(model, "pretrained_cfg", None) or {}
    names = config.get("label_names")
    if isinstance(names, Mapping):
        names = [names.get(str(index), names.get(index, index)) for index in range(count)]
    if names and len(names) == count:
        return Classes.named(map(str, names))
    subset = infer_imagenet_subset({"num_classes": count})
    return imagenet(subset) if subset else Classes.named(map(str, range(count)))
