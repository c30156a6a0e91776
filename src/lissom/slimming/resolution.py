"""Lever: see the image at a lower resolution."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import interpolate

from lissom.nn import Encoder, PatchSpec
from lissom.slimming.tokens import with_counts

# Patches are whole pixels, so a grid leaves a border unseen. Grids that leave more than this are not offered.
_MAX_BORDER = 0.05


def with_grid(stem: PatchSpec, grid: tuple[int, int]) -> PatchSpec:
    if grid == stem.grid:
        return stem
    return replace(stem, grid=grid, patch=(stem.image[0] // grid[0], stem.image[1] // grid[1]))


def coarser_grids(stem: PatchSpec) -> list[tuple[int, int]]:
    """The stem's own grid, and up to nine smaller ones, down to two fifths of its side."""
    grids = [stem.grid]
    for step in range(1, 10):
        rows, columns = (max(2, round(side * (1 - step / 15))) for side in stem.grid)
        border = max(pixels % side / pixels for pixels, side in zip(stem.image, (rows, columns), strict=True))
        if rows * columns < grids[-1][0] * grids[-1][1] and border <= _MAX_BORDER:
            grids.append((rows, columns))
    return grids


@torch.no_grad()
def lower_resolution(model: Encoder, grid: tuple[int, int]) -> Encoder:
    """A model that takes the same tensors, and cuts them into fewer, larger patches.

    Shrinking a patch is linear, so it is folded into the patch embedding and no resize ever runs.
    """
    old, new = model.spec.stem, with_grid(model.spec.stem, grid)
    if new == old:
        return model
    # Row i of each is what pixel i of a new patch gives to each pixel of an old one.
    down, across = (
        interpolate(torch.eye(side)[None, None], (side, target), mode="bicubic", antialias=True)[0, 0].to(
            model.device
        )
        for side, target in zip(new.patch, old.patch, strict=True)
    )
    kernel = model.stem.projection.weight.unflatten(1, (old.channels, *old.patch))
    positions = interpolate(model.stem.positions.T.unflatten(1, old.grid)[None], new.grid, mode="bicubic")
    weights = {
        "stem.projection.weight": (down @ kernel @ across.T).flatten(1),
        "stem.positions": positions[0].flatten(1).T.contiguous(),
    }
    # Each layer goes on keeping the same share of the patches.
    counts = [math.ceil((leaving - old.prefix) * new.patches / old.patches) for _, leaving in model.spec.flow]
    layers = with_counts(
        model.spec.layers, new.patches, counts, any(layer.merge for layer in model.spec.layers)
    )
    return model.changed(weights, stem=new, layers=layers)
