"""Lever: see the image at a lower resolution."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import interpolate

from lissom.nn import Encoder, EncoderSpec, PatchSpec, WordSpec
from lissom.slimming.tokens import with_counts

Grid = tuple[int, int]

# Patches are whole pixels, so a grid leaves a border. Up to this share is cropped; more means a resize.
_MAX_BORDER = 0.05


def coarser_grids(stem: PatchSpec | WordSpec) -> list[Grid]:
    """The stem's own grid, and up to nine smaller ones, down to two fifths of its side."""
    if isinstance(stem, WordSpec):
        return [stem.grid]
    # Windows shrink with the grid, so that they go on tiling it.
    steps = stem.window or 15
    rows, columns = stem.grid
    scales = [step / steps for step in range(steps, max(2, math.ceil(0.4 * steps)) - 1, -1)] or [1]
    grids = (
        (min(rows, max(2, round(rows * scale))), min(columns, max(2, round(columns * scale))))
        for scale in scales
    )
    return list(dict.fromkeys(grids))


def stem_with_grid(stem: PatchSpec | WordSpec, grid: Grid) -> PatchSpec | WordSpec:
    if grid == stem.grid or isinstance(stem, WordSpec):
        return stem
    (high, spare_rows), (wide, spare_columns) = map(divmod, stem.image, grid)
    cropped = max(spare_rows / stem.image[0], spare_columns / stem.image[1]) <= _MAX_BORDER
    margin = (spare_rows // 2, spare_columns // 2) if cropped else None
    return replace(
        stem, grid=grid, patch=(high, wide), margin=margin, window=stem.window * grid[0] // stem.grid[0]
    )


def with_grid(spec: EncoderSpec, grid: Grid) -> EncoderSpec:
    """Each layer goes on keeping the same share of the patches."""
    plain = tuple(replace(layer, tokens=None, merge=False) for layer in spec.layers)
    lowered = replace(spec, stem=stem_with_grid(spec.stem, grid), layers=plain)
    counts, share = [], 1.0
    for layer, before, now in zip(spec.layers, spec.grids, lowered.grids, strict=True):
        share = share if layer.tokens is None else layer.tokens / math.prod(before)
        counts.append(math.ceil(share * math.prod(now) - 1e-9))
    return replace(lowered, layers=with_counts(lowered, counts, any(layer.merge for layer in spec.layers)))


@torch.no_grad()
def lower_resolution(model: Encoder, grid: Grid) -> Encoder:
    """A model that takes the same tensors, and cuts them into fewer, larger patches.

    Shrinking a patch is linear, so it is folded into the patch embedding and costs no time.
    """
    if grid == model.spec.stem.grid:
        return model
    spec, weights = with_grid(model.spec, grid), model.state_dict()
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
        positions = interpolate(
            weights["stem.positions"].T.unflatten(1, old.grid)[None], new.grid, mode="bicubic"
        )
        weights["stem.positions"] = positions[0].flatten(1).T.contiguous()
    return Encoder(spec, weights, model.kept)
