"""Loading timm models, and reading what they state about themselves."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from lissom.data.images import Fit, ImagePreprocessing
from lissom.data.labels import Classes
from lissom.errors import ModelError, some
from lissom.models import parity
from lissom.models.weights import Weights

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


def from_folder(folder: Path, weights: Weights) -> nn.Module:
    return _filled(timm.create_model(f"local-dir:{folder}", pretrained=False), weights, folder)


def from_weights(path: Path, weights: Weights, arch: str) -> nn.Module:
    """The architecture `arch`, with as many classes, channels and pixels as the weights of `path` have."""
    stated = timm.get_pretrained_cfg(arch)

    def weight_of(layers: str | Sequence[str] | None) -> Tensor | None:
        return weights.get(f"{layers if isinstance(layers, str | None) else layers[0]}.weight")

    head, stem = (weight_of(getattr(stated, name, None)) for name in ("classifier", "first_conv"))
    # An architecture that was published without a head names none.
    head = next((x for x in (head, weight_of("head"), weight_of("head.fc")) if x is not None), None)
    options = {"num_classes": 0 if head is None else len(head)}
    if stem is not None and stem.ndim == 4:
        options["in_chans"] = stem.shape[1]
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


def input_shape(model: Any) -> tuple[int, int, int]:
    """Channels, height and width."""
    channels, *size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    height, width = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    return getattr(model, "in_chans", channels), height, width


def preprocessing(model: Any) -> ImagePreprocessing:
    """What the model states, checked against timm's own transform."""
    shape = input_shape(model)
    channels, size = shape[0], shape[1:]
    if not (stated := getattr(model, "pretrained_cfg", None)):
        return ImagePreprocessing(channels, size, size)
    config = timm.data.resolve_data_config(pretrained_cfg=stated) | {"input_size": shape}
    high, wide = (math.floor(side / config["crop_pct"]) for side in size)
    own = ImagePreprocessing(
        channels, size, (high, wide), _FITS[config["crop_mode"]], config["interpolation"]
    )
    # Those of three colours say nothing about a model that was given other channels.
    if not all(len(stated.get(name) or ()) in (1, channels) for name in ("mean", "std")):
        return own
    own = own.overridden(config["mean"], config["std"])
    transform = timm.data.create_transform(**config | {"mean": own.mean, "std": own.std})
    parity.check_photos(own, transform, "timm's transform")
    return own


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
