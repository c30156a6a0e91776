"""Putting a layer's attention back on the image, whatever windows or token reduction did to its order.

G is the windows (one, for a plain ViT), S the patches in each, and T those with the prefix before them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lissom.inspection.attention import EVERY, Attention
from lissom.nn import EncoderSpec, PatchSpec, windows


def extent(stem: PatchSpec) -> tuple[int, int, int, int]:
    """The top, left, height and width, in pixels, of what the grid covers."""
    return (0, 0, *stem.image) if stem.margin is None else (*stem.margin, *stem.covered)


@dataclass(frozen=True)
class PatchGeometry:
    prefix: int
    class_token: bool
    grid: tuple[int, int]
    cell: tuple[float, float]  # in pixels
    places: Tensor  # (G, S) each patch's place in the flattened grid

    @classmethod
    def of(cls, spec: EncoderSpec, layer: int, class_token: bool, device: torch.device) -> PatchGeometry:
        stem, (rows, columns) = spec.stem, spec.grids[layer]
        assert isinstance(stem, PatchSpec)
        places = torch.arange(rows * columns, device=device)[None]
        if stem.window:
            places = windows.arrangement((rows, columns), stem.window, spec.shift(layer), device)[0]
            places = places.view(-1, stem.window**2)
        _, _, height, width = extent(stem)
        return cls(stem.prefix, class_token, (rows, columns), (height / rows, width / columns), places)

    @cached_property
    def geometry(self) -> Tensor:
        """For each query and key (S, S, 3): one, their distance in pixels, and whether they are neighbours.

        Every window is alike but for pairs that a shift brought together, which have no weight.
        """
        at = torch.stack([self.places[0] // self.grid[1], self.places[0] % self.grid[1]])
        steps = (at[:, :, None] - at[:, None]).abs()
        distances = torch.hypot(steps[0] * self.cell[0], steps[1] * self.cell[1])
        return torch.stack([torch.ones_like(distances), distances, steps.amax(0) == 1], 2)

    def weights(self, attention: Attention, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few of the `count` inputs at a time: (b, G, H, T, T), and which patches ask (b, G, 1, S)."""
        tokens, rows_each = self.prefix + self.places.shape[1], len(attention.mixed) // count
        step = max(1, attention.block // (rows_each * attention.mixed.shape[1] * tokens**2))
        for first in range(0, count, step):
            size, inputs = min(step, count - first), slice(first, first + step)
            weights = attention.weights(slice(first * rows_each, (first + size) * rows_each), EVERY, EVERY)
            asking = weights.new_ones(size, len(self.places), 1, self.places.shape[1])
            if weights.shape[2:] != (tokens, tokens):
                own = torch.arange(tokens, device=weights.device).expand(size, -1)
                keys, queries = (
                    own if homes is None else homes[inputs]
                    for homes in (attention.key_homes, attention.query_homes)
                )
                # In a last layer, only the prefix may be left to ask.
                queries = queries.where(queries < weights.shape[2], -1)
                weights = _spread(weights, queries, keys)
                asking = asking * (queries >= 0)[:, None, None, self.prefix :]
            yield weights.reshape(size, len(self.places), -1, tokens, tokens), asking

    def on_grid(self, values: Tensor) -> Tensor:
        """(b, G, H, S) -> (b, H, patches)."""
        return values.transpose(1, 2).flatten(2)[..., self.places.flatten().argsort()]

    def reading(self, weights: Tensor, asking: Tensor) -> Tensor:
        """Each head's map (b, H, patches): the class token's weights or, with none, the mean query's."""
        if self.class_token:
            return weights[:, 0, :, 0, self.prefix :]
        received = (asking[..., None, :] @ weights[..., self.prefix :, self.prefix :])[..., 0, :]
        return self.on_grid(received) / asking.sum((1, 3))[..., None]


def _spread(weights: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """(b, H, Q, K) -> (b, H, T, T). The patches of a merged token share its weight; dropped ones get none."""

    def membership(homes: Tensor, count: int) -> Tensor:
        return (homes[:, None, :, None] == torch.arange(count, device=homes.device)).float()

    held = membership(keys, weights.shape[3])
    return (
        membership(queries, weights.shape[2]) @ weights @ (held / held.sum(2, keepdim=True)).transpose(2, 3)
    )
