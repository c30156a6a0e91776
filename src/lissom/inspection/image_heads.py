"""What each head does on images: means over the inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lissom.data.batch import Batch
from lissom.inspection.attention import Attention
from lissom.inspection.patch_geometry import PatchGeometry, extent
from lissom.inspection.subject import Subject
from lissom.inspection.tally import Tally, breadth, cosines, sharpness, square_sums
from lissom.nn import PatchSpec

# A patch token whose norm is this many times its image's median is an artefact.
ARTEFACT_NORM = 3.0
QUADRANTS = ("top_left", "top_right", "bottom_left", "bottom_right")


def whereabouts(maps: Tensor) -> dict[str, Tensor]:
    """Of `maps` (..., rows, columns): the centre, from 0 to 1, and the mass in each quadrant."""
    down, across = ((torch.arange(side, device=maps.device) + 0.5) / side for side in maps.shape[-2:])
    # A middle row or column counts half for each side.
    top, left = (((0.5 - at) * len(at) + 0.5).clamp(0, 1) for at in (down, across))
    masses = torch.stack([top, 1 - top]) @ maps @ torch.stack([left, 1 - left]).T
    total = maps.sum((-2, -1)).clamp_min(1e-30)
    centre = {"centre_x": maps.sum(-2) @ across / total, "centre_y": maps.sum(-1) @ down / total}
    return centre | dict(zip(QUADRANTS, masses.flatten(-2).unbind(-1), strict=True))


def foreground(features: Tensor) -> Tensor:
    """The first principal component (B, rows, columns) of each image's `features` (B, rows, columns, D)."""
    patches = functional.normalize(features.flatten(1, 2).float(), dim=2)
    patches = patches - patches.mean(1, keepdim=True)
    component = torch.linalg.eigh(patches @ patches.transpose(1, 2)).eigenvectors[..., -1]
    component = component.reshape(features.shape[:3])
    # Its sign is arbitrary, and the border is more often background.
    return component * torch.where(component[:, 1:-1, 1:-1].sum((1, 2), keepdim=True) < 0, -1, 1)


def _correlations(maps: Tensor, cue: Tensor) -> Tensor:
    """Pearson's (B, H) between `maps` (B, H, patches) and `cue` (B, 1, ...). It is 0 if either is flat."""
    maps, cue = (x - x.mean(2, keepdim=True) for x in (maps, cue.flatten(2)))
    return functional.cosine_similarity(maps, cue, 2, eps=1e-12)


class ImageHeads:
    def __init__(self, subject: Subject, tally: Tally) -> None:
        assert subject.spec and isinstance(subject.spec.stem, PatchSpec)
        self._subject, self._spec, self._stem, self._tally = subject, subject.spec, subject.spec.stem, tally
        self._scenes: dict[int, PatchGeometry] = {}

    def begin(self, batch: Batch, rows: Sequence[int]) -> None:
        self._pixels, self._rows, self._readings = batch["pixel_values"], rows, dict[int, Tensor]()

    def receive(self, attention: Attention) -> None:
        layer, count = attention.layer, len(self._rows)
        if layer not in self._scenes:
            self._scenes[layer] = PatchGeometry.of(
                self._spec, layer, self._subject.class_token, attention.mixed.device
            )
        geometry, readings = self._scenes[layer], []
        for weights, asking in geometry.weights(attention, count):
            readings.append(geometry.reading(weights, asking))
            self._add(layer, self._by_query(geometry, weights, asking))
        self._readings[layer] = reading = torch.cat(readings)
        own = whereabouts(reading.unflatten(2, geometry.grid))
        self._add(layer, own | {"similarity": cosines(reading @ reading.transpose(1, 2))})

        norms = (
            attention.mixed.float().norm(dim=-1).reshape(count, len(geometry.places), reading.shape[1], -1)
        )
        drives = norms[:, 0, :, 0] if geometry.class_token else norms.mean((1, 3))
        self._tally.offer(layer, drives.T.numpy(force=True), self._rows)
        if attention.key_homes is None and attention.entering is not None:
            patches = attention.entering.reshape(count, -1, attention.entering.shape[-1])[
                :, geometry.prefix :
            ]
            self._features, sizes = patches.unflatten(1, geometry.grid), patches.float().norm(dim=2)
            artefacts = sizes > ARTEFACT_NORM * sizes.median(1, keepdim=True).values
            drawn = (reading * artefacts[:, None]).sum(2)
            self._add(layer, {"artefacts": artefacts.float().sum(1), "artefact_mass": drawn})

    def _add(self, layer: int, by_input: dict[str, Tensor]) -> None:
        count = len(next(iter(by_input.values())))
        self._tally.add(layer, {name: values.sum(0) for name, values in by_input.items()}, count)

    @staticmethod
    def _by_query(geometry: PatchGeometry, weights: Tensor, asking: Tensor) -> dict[str, Tensor]:
        """(b, H) each."""
        prefix, keys = geometry.prefix, geometry.places.shape[1]
        patches = weights[..., prefix:, prefix:]
        sums = patches.flatten(0, 2).transpose(0, 1) @ geometry.geometry
        totals, distances, near = sums.permute(2, 1, 0).unflatten(1, patches.shape[:3])
        values = {
            "distance": distances / totals.clamp_min(1e-30),
            "sink": weights[..., prefix:, :prefix].sum(-1),
            "self": patches.diagonal(0, -2, -1),
            "local": near,
        }
        values |= (
            {"broad": breadth(totals, square_sums(patches), keys)}
            if geometry.class_token
            else sharpness(patches, keys)
        )
        stacked = (torch.stack([*values.values()]) * asking).sum((2, 4)) / asking.sum((1, 3))
        means = dict(zip(values, stacked, strict=True))
        if not geometry.class_token:
            return means
        row = weights[:, 0, :, 0]
        return (
            sharpness(row[..., prefix:], keys)
            | means
            | {"class_mass": row[..., 0], "register_mass": row[..., 1:prefix].sum(-1)}
        )

    def end(self) -> None:
        """What the maps follow, which waits for the last layer's features."""
        top, left, height, width = extent(self._stem)
        grey = self._pixels[..., top : top + height, left : left + width].float().mean(1, keepdim=True)
        grey = grey - grey.mean((2, 3), keepdim=True)
        slopes = torch.hypot(*torch.gradient(grey, dim=(2, 3)))
        component = foreground(self._features)[:, None]
        cues = {}
        for layer, reading in self._readings.items():
            if (grid := self._scenes[layer].grid) not in cues:
                edges, mean, squares = (
                    functional.adaptive_avg_pool2d(x, grid) for x in (slopes, grey, grey.square())
                )
                cues[grid] = {
                    "edges": edges,
                    "texture": (squares - mean.square()).clamp_min(0).sqrt(),
                    "foreground": functional.interpolate(component, grid, mode="bilinear"),
                }
            self._add(layer, {name: _correlations(reading, cue) for name, cue in cues[grid].items()})
