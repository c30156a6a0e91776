"""Token reduction schedules: keep fewer in each layer, pool the grid, and skip what no output needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from lissom.nn import Encoder, EncoderSpec, LayerSpec

Method = Literal["merge", "drop", "grid"]
Layers = tuple[LayerSpec, ...]

MAX_STRENGTH = 6.0
_FEWEST = 4


@dataclass(frozen=True)
class Schedule:
    """Token counts that fall with depth, slowly at first: early attention says little about what matters."""

    strength: float = 0.0  # the last layer would keep exp(-strength) of the tokens; a grid is pooled earlier
    method: Method = "merge"
    stride: int = 1  # reduce in every so many layers, since each reduction takes time of its own

    def counts(self, patches: int, depth: int) -> list[int]:
        """The tokens after the prefix that leave each layer."""
        counts = [patches]
        for layer in range(1, depth):
            middle = layer - (layer - 1) % self.stride + (self.stride - 1) / 2
            wanted = max(round(patches * math.exp(-self.strength * (middle / (depth - 1)) ** 1.3)), _FEWEST)
            counts.append(wanted if wanted < 0.96 * counts[-1] else counts[-1])
        return counts

    def layers(self, spec: EncoderSpec) -> Layers:
        """Those of `spec` on this schedule, or on their own where that keeps fewer."""
        depth = len(spec.layers)
        if not self.strength:
            return spec.layers
        if self.method == "grid":
            place = min(max(round(depth * (1 - self.strength / MAX_STRENGTH)), 1), max(1, depth - 2))
            return tuple(replace(layer, pooled=index == place) for index, layer in enumerate(spec.layers))
        own = [leaving - spec.stem.prefix for _, leaving in spec.flow]
        return with_counts(
            spec, [*map(min, own, self.counts(spec.stem.patches, depth), strict=True)], self.method == "merge"
        )


def methods(spec: EncoderSpec) -> list[Method]:
    """The ways in which this model can lose tokens."""
    needs_all = spec.causal or spec.head.task == "entities" or "last" in spec.head.pools
    if spec.stem.window or len(spec.layers) < 2 or needs_all:
        return []
    if spec.is_text:
        return ["drop"]
    untouched = not any(layer.tokens or layer.pooled for layer in spec.layers)
    even = not (spec.stem.grid[0] % 2 or spec.stem.grid[1] % 2)
    # A dropped patch has no feature to give back.
    allowed: dict[Method, bool] = {
        "merge": True,
        "drop": spec.head.task != "tokens",
        "grid": untouched and even and not spec.stem.rotary,
    }
    return [method for method, usable in allowed.items() if usable]


def with_counts(spec: EncoderSpec, counts: Sequence[int], merge: bool) -> Layers:
    """Layers that reduce to `counts`. One with no attention cannot rank, and leaves it to the next."""
    layers, entering = [], spec.stem.patches
    last_pooled = max((index for index, layer in enumerate(spec.layers) if layer.pooled), default=0)
    for index, (layer, count, (rows, columns)) in enumerate(
        zip(spec.layers, counts, spec.grids, strict=True)
    ):
        entering = rows * columns if layer.pooled else entering
        reduces = layer.heads > 0 and count < entering and index >= last_pooled
        entering = count if reduces else entering
        layers.append(
            replace(layer, tokens=count if reduces else None, merge=merge and reduces and count > 0)
        )
    return tuple(layers)


def without_unused(spec: EncoderSpec) -> Layers:
    """If the head reads only class tokens, no other is needed once the last attention has read them."""
    last = max((index for index, layer in enumerate(spec.layers) if layer.heads), default=None)
    if last is None or not spec.head.reads_only_class:
        return spec.layers
    rest = (replace(layer, pooled=False) for layer in spec.layers[last + 1 :])
    return (*spec.layers[:last], replace(spec.layers[last], tokens=0, merge=False), *rest)


def with_layers(model: Encoder, layers: Layers) -> Encoder:
    """`model` with other token counts. A grid merge that it did not have starts as an average."""
    averages = {
        f"blocks.{index}.merging.projection.weight": torch.eye(new.width, device=model.device).repeat(1, 4)
        / 4
        for index, (new, old) in enumerate(zip(layers, model.spec.layers, strict=True))
        if new.pooled and not old.pooled
    }
    return model.changed(averages, layers=layers)


def reduce_tokens(model: Encoder, schedule: Schedule) -> Encoder:
    return with_layers(model, schedule.layers(model.spec))


def skip_unused(model: Encoder) -> Encoder:
    """A model with the same outputs, that does not compute what they do not depend on."""
    return model.changed(layers=without_unused(model.spec))
