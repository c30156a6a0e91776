"""Everything about an encoder but its weights."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]


@dataclass(frozen=True)
class PatchSpec:
    """How an image becomes tokens: `grid` patches of `patch` pixels from the centre of `image`."""

    channels: int
    image: tuple[int, int]
    patch: tuple[int, int]
    grid: tuple[int, int]
    prefix: int  # class, distillation and register tokens, which come first and are never reduced
    norm: bool = False

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def patch_values(self) -> int:
        return self.channels * self.patch[0] * self.patch[1]

    @property
    def margin(self) -> tuple[int, int]:
        """Pixels above and to the left of the grid."""
        top, left = ((i - p * g) // 2 for i, p, g in zip(self.image, self.patch, self.grid, strict=True))
        return top, left


@dataclass(frozen=True)
class LayerSpec:
    """One block. A sublayer with no heads, or no neurons, only adds a constant."""

    heads: int
    neurons: int
    tokens: int | None = None  # patch tokens that leave the block, if fewer than enter it
    merge: bool = False  # whether the others are merged into those, or dropped


@dataclass(frozen=True)
class EncoderSpec:
    """A vision transformer, from pixels to logits."""

    stem: PatchSpec
    width: int
    head_width: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    eps: float
    readout: int  # leading tokens that the classifier reads, side by side; 0 for the mean of the patches
    norm_after_pool: bool
    outputs: int
    int8: tuple[str, ...] = ()  # names of the linear layers that are quantised

    def __post_init__(self) -> None:
        for index, (layer, (entering, leaving)) in enumerate(zip(self.layers, self.flow, strict=True)):
            if layer.tokens is not None and not (layer.heads and layer.tokens >= 0 and leaving < entering):
                raise ValueError(f"layer {index} cannot keep {layer.tokens} patch tokens")

    @property
    def features(self) -> int:
        return self.width * max(self.readout, 1)

    @property
    def flow(self) -> list[tuple[int, int]]:
        """How many tokens enter and leave each layer, the prefix included."""
        flow, entering = [], self.stem.prefix + self.stem.patches
        for layer in self.layers:
            leaving = entering if layer.tokens is None else self.stem.prefix + layer.tokens
            flow.append((entering, leaving))
            entering = leaving
        return flow
