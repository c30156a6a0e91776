"""The attention maps of one input, and their rollout."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lissom.data.batch import Batch
from lissom.inspection.attention import EVERY, Attention, observing
from lissom.inspection.patch_geometry import PatchGeometry, extent
from lissom.inspection.subject import Subject
from lissom.nn import PatchSpec


@dataclass(frozen=True)
class LayerMaps:
    """H heads, each with a weight from every query to every key: T tokens, in each of G windows."""

    heads: list[int]
    weights: np.ndarray  # (H, T, T), or (H, G, T, T) for Swin
    # The rest is for images.
    on_image: np.ndarray | None = None  # (H, rows, columns) the class token's weights, or the mean query's
    places: np.ndarray | None = None  # (G, patches in each) their places in the flattened grid


@dataclass(frozen=True)
class Maps[Kept]:
    layers: dict[int, Kept]
    rollout: np.ndarray  # (T, T) for a text, (rows, columns) for an image
    tokens: list[str] | None = None
    picture: Image.Image | None = None  # the part of the input that the grid covers


def _mixing(weights: Tensor) -> Tensor:
    """(..., H, T, T) -> (..., T, T): the mean head, averaged with the residual stream that passes it by."""
    mixing = weights.mean(-3) + torch.eye(weights.shape[-1], device=weights.device)
    return mixing / mixing.sum(-1, keepdim=True)


@torch.no_grad()
def text_maps[Kept](
    subject: Subject, batch: Batch, tokens: list[str], keep: Callable[[int, LayerMaps], Kept | None]
) -> Maps[Kept]:
    """`keep` says what to hold of each layer, since all of a long text's weights take gigabytes."""
    layers, rollout = {}, torch.eye(len(tokens))

    def receive(attention: Attention) -> None:
        nonlocal rollout
        weights = attention.weights(EVERY, EVERY, EVERY)[0]
        weights = weights if attention.mask is None else weights * attention.mask[0, :, None]
        rollout = _mixing(weights) @ rollout.to(weights.device)
        maps = LayerMaps(subject.layers[attention.layer].numbers, weights.numpy(force=True))
        if (kept := keep(attention.layer, maps)) is not None:
            layers[attention.layer] = kept

    with observing(subject, receive):
        subject.blocks(subject.placed(batch))
    return Maps(layers, rollout.numpy(force=True), tokens)


@torch.no_grad()
def image_maps[Kept](
    subject: Subject, batch: Batch, picture: Image.Image, keep: Callable[[int, LayerMaps], Kept | None]
) -> Maps[Kept]:
    spec, layers, mixings = subject.spec, {}, []
    assert spec and isinstance(spec.stem, PatchSpec)

    def receive(attention: Attention) -> None:
        geometry = PatchGeometry.of(spec, attention.layer, subject.class_token, attention.mixed.device)
        ((weights, asking),) = geometry.weights(attention, 1)
        mixings.append((geometry, _mixing(weights[0])))
        maps = LayerMaps(
            subject.layers[attention.layer].numbers,
            (weights[0].transpose(0, 1) if spec.stem.window else weights[0, 0]).numpy(force=True),
            geometry.reading(weights, asking)[0].unflatten(1, geometry.grid).numpy(force=True),
            geometry.places.numpy(force=True),
        )
        if (kept := keep(attention.layer, maps)) is not None:
            layers[attention.layer] = kept

    with observing(subject, receive):
        subject.blocks(subject.placed(batch))
    top, left, height, width = extent(spec.stem)
    return Maps(layers, _rolled_back(mixings), picture=picture.crop((left, top, left + width, top + height)))


def _rolled_back(mixings: list[tuple[PatchGeometry, Tensor]]) -> np.ndarray:
    """How much of the output's token (rows, columns) each patch accounts for, from the last layer down."""
    last = mixings[-1][0]
    prefix, patches = mixings[-1][1].new_zeros(last.prefix), mixings[-1][1].new_zeros(last.grid)
    if last.class_token:
        prefix[0] = 1
    else:
        patches += 1 / patches.numel()
    for geometry, mixing in reversed(mixings):
        # A merged patch hands its share back evenly.
        finer = torch.nn.functional.interpolate(patches[None, None], geometry.grid)
        finer = finer * patches.numel() / finer.numel()
        shares = torch.cat([prefix.expand(len(geometry.places), -1), finer.flatten()[geometry.places]], 1)
        shares = (shares[:, None] @ mixing)[None]
        prefix = shares[0, 0, 0, : geometry.prefix]
        patches = geometry.on_grid(shares[..., geometry.prefix :]).view(geometry.grid)
    return patches.numpy(force=True)
