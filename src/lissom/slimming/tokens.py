"""Levers on tokens: keep fewer in each layer, and skip those that no output needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lissom.nn import Encoder, LayerSpec

_FEWEST = 4


@dataclass(frozen=True)
class Schedule:
    """Token counts that fall with depth, slowly at first: early attention says little about what matters."""

    strength: float = 0.0  # the last layer would keep exp(-strength) of the patches
    merge: bool = True
    stride: int = 1  # reduce in every so many layers, since each reduction takes time of its own

    def counts(self, patches: int, depth: int) -> list[int]:
        """The patch tokens that leave each layer."""
        counts = [patches]
        for layer in range(1, depth):
            middle = layer - (layer - 1) % self.stride + (self.stride - 1) / 2
            wanted = max(round(patches * math.exp(-self.strength * (middle / (depth - 1)) ** 1.3)), _FEWEST)
            counts.append(wanted if wanted < 0.96 * counts[-1] else counts[-1])
        return counts


def with_counts(
    layers: Sequence[LayerSpec], patches: int, counts: Sequence[int], merge: bool
) -> tuple[LayerSpec, ...]:
    """Layers that reduce to `counts`. One with no attention cannot rank, and leaves it to the next."""
    result = []
    for layer, count in zip(layers, counts, strict=True):
        reduces = layer.heads > 0 and count < patches
        patches = count if reduces else patches
        result.append(
            replace(layer, tokens=count if reduces else None, merge=merge and reduces and count > 0)
        )
    return tuple(result)


def without_unused(layers: Sequence[LayerSpec], readout: int) -> tuple[LayerSpec, ...]:
    """If the head reads only class tokens, no patch is needed once the last attention has read them."""
    last = max((index for index, layer in enumerate(layers) if layer.heads), default=None)
    return tuple(
        replace(layer, tokens=0, merge=False) if readout and index == last else layer
        for index, layer in enumerate(layers)
    )


def reduce_tokens(model: Encoder, counts: Sequence[int], merge: bool) -> Encoder:
    """A model in which at most `counts[i]` patch tokens leave layer i."""
    return model.changed(layers=with_counts(model.spec.layers, model.spec.stem.patches, counts, merge))


def skip_unused(model: Encoder) -> Encoder:
    """A model with the same outputs, that does not compute what they do not depend on."""
    return model.changed(layers=without_unused(model.spec.layers, model.spec.readout))
