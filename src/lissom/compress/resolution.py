"""Lowers an encoder's resolution with larger patches, perhaps over only the middle of the image."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import interpolate

from lissom.compress.token_reduction import with_counts
from lissom.nn import Encoder, EncoderSpec, PatchSpec, WordSpec

Grid = tuple[int, int]

# Patches are whole pixels, so a grid leaves a border. Up to this share is cropped; more means a resize.
_MAX_BORDER = 0.05


def coarser_grids(stem: PatchSpec | WordSpec) -> list[Grid]:
    """The stem's own grid, and up to ten smaller ones, down to a third of its side."""
    if isinstance(stem, WordSpec):
        return [stem.grid]
    # Windows shrink with the grid, so that they go on tiling it.
    steps = stem.window or 15
    rows, columns = stem.grid
    scales = [step / steps for step in range(steps, max(2, math.ceil(steps / 3)) - 1, -1)] or [1]
    grids = (
        (min(rows, max(2, round(rows * scale))), min(columns, max(2, round(columns * scale))))
        for scale in scales
    )
    return list(dict.fromkeys(grids))


def patch_for(stem: PatchSpec | WordSpec, grid: Grid, view: float) -> Grid | None:
    """The patch with which `grid` covers about this share of each side. Nothing is magnified."""
    if view == 1 or isinstance(stem, WordSpec):
        return None
    high, wide = (
        min(side // count, max(own, round(view * side / count)))
        for side, count, own in zip(stem.image, grid, stem.patch, strict=True)
    )
    return high, wide


def stem_with_grid(stem: PatchSpec | WordSpec, grid: Grid, patch: Grid | None = None) -> PatchSpec | WordSpec:
    """The grid covers the image or, with a `patch`, as much of its middle as that takes."""
    if grid == stem.grid or isinstance(stem, WordSpec):
        return stem
    high, wide = patch or (stem.image[0] // grid[0], stem.image[1] // grid[1])
    spare_rows, spare_columns = stem.image[0] - grid[0] * high, stem.image[1] - grid[1] * wide
    if min(spare_rows, spare_columns) < 0 or min(high, wide) < 1:
        raise ValueError("its patches do not fit the image")
    cropped = patch or max(spare_rows / stem.image[0], spare_columns / stem.image[1]) <= _MAX_BORDER
    margin = (spare_rows // 2, spare_columns // 2) if cropped else None
    return replace(
        stem, grid=grid, patch=(high, wide), margin=margin, window=stem.window * grid[0] // stem.grid[0]
    )


def middle_seen(stem: PatchSpec | WordSpec) -> Grid | None:
    """In pixels, if more than a thin border is left out."""
    if isinstance(stem, WordSpec) or stem.margin is None:
        return None
    shares = (seen / side for seen, side in zip(stem.covered, stem.image, strict=True))
    return stem.covered if min(shares) < 1 - _MAX_BORDER else None


def with_grid(spec: EncoderSpec, grid: Grid, patch: Grid | None = None) -> EncoderSpec:
    """Each layer goes on keeping the same share of the patches."""
    plain = tuple(replace(layer, tokens=None, merge=False) for layer in spec.layers)
    lowered = replace(spec, stem=stem_with_grid(spec.stem, grid, patch), layers=plain)
    counts, share = [], 1.0
    for layer, before, now in zip(spec.layers, spec.grids, lowered.grids, strict=True):
        share = share if layer.tokens is None else layer.tokens / math.prod(before)
        counts.append(math.ceil(share * math.prod(now) - 1e-9))
    return replace(lowered, layers=with_counts(lowered, counts, any(layer.merge for layer in spec.layers)))


@torch.no_grad()
def lower_resolution(model: Encoder, grid: Grid, patch: Grid | None = None, central: bool = False) -> Encoder:
    """A model that takes the same tensors, and cuts them into fewer patches.

    Shrinking a patch is linear, so it is folded into the patch embedding and costs no time. The position
    embeddings are stretched over the grid or, if `central`, are those of the middle of the old one.
    """
    if grid == model.spec.stem.grid:
        return model
    spec, weights = with_grid(model.spec, grid, patch), model.state_dict()
    old, new = model.spec.stem, spec.stem
    assert isinstance(old, PatchSpec) and isinstance(new, PatchSpec)
    # Row i of each is what pixel i of a new patch gives to each pixel of an old one.
    down, across = (
        interpolate(torch.eye(side)[None, None], (side, target), mode="bicubic", antialias=True)[0, 0].to(
            model.device
        )
        for side, target in zip(new.patch, old.patch, strict=True)
    )
    kernel = weights["stem.projection.weight"].unflatten(1, (old.channels, *old.patch))
    weights["stem.projection.weight"] = (down @ kernel @ across.T).flatten(1)
    if old.window:
        # A smaller window keeps the biases of the offsets that it still has.
        near = slice(old.window - new.window, old.window + new.window - 1)
        weights |= {
            name: x[:, near, near].contiguous()
            for name, x in weights.items()
            if name.endswith("position_bias")
        }
    else:
        positions = weights["stem.positions"].T.unflatten(1, old.grid)[None]
        if central:
            top, left = ((before - now) // 2 for before, now in zip(old.grid, grid, strict=True))
            positions = positions[..., top : top + grid[0], left : left + grid[1]]
        else:
            positions = interpolate(positions, grid, mode="bicubic")
        weights["stem.positions"] = positions[0].flatten(1).T.contiguous()
    return Encoder(spec, weights, model.kept)
