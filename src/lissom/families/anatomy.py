"""Where a model keeps its parts, whatever its family calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from lissom.nn import Encoder, EncoderSpec
from lissom.nn.block import Removed


@dataclass(frozen=True)
class Sublayer:
    """`x + scale * down(mix(up(norm(x))))`: attention or an MLP, made of units that can be cut.

    The outputs of `up`, side by side, are the queries, keys and values, or the neurons.
    The input of `down` is `unit_width` channels for each unit.
    """

    norm: nn.Module
    up: tuple[nn.Linear, ...]
    down: nn.Linear
    unit_width: int
    scale: Tensor | None = None  # (D,) LayerScale

    @property
    def units(self) -> int:
        return self.down.in_features // self.unit_width


@dataclass(frozen=True)
class Anatomy:
    """A typed view of one model. It holds the model's own modules, and changes none of them."""

    model: nn.Module
    spec: EncoderSpec
    sublayers: dict[str, Sublayer]  # "blocks.0.attention", "blocks.0.mlp", ...
    # The weights outside the blocks, as lissom's encoder names and shapes them.
    ends: Callable[[], dict[str, Tensor]]


def of_encoder(encoder: Encoder) -> Anatomy:
    """The anatomy of one of lissom's own float encoders."""
    sublayers = {}
    for index, block in enumerate(encoder.blocks):
        for kind, part in block.named_children():
            if not isinstance(part, Removed):
                norm, up, down = (
                    cast(nn.Linear, part.get_submodule(name)) for name in ("norm", "up", "down")
                )
                unit_width = encoder.spec.head_width if kind == "attention" else 1
                sublayers[f"blocks.{index}.{kind}"] = Sublayer(norm, (up,), down, unit_width)
    return Anatomy(encoder, encoder.spec, sublayers, encoder.state_dict)
