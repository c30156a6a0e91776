"""What every image family's table is turned into an anatomy by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.adapted import Reading
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families import parts
from lissom.nn import EncoderSpec, HeadSpec, LayerSpec, PatchSpec


@dataclass
class VisionTable:
    image: Any  # a side, or a height and a width
    projection: Any  # the patch embedding's convolution
    blocks: list[tuple[Sublayer, Sublayer]]
    activation: nn.Module
    norm: Any  # the last one
    head: HeadSpec
    outputs: Reading
    patches: Reading
    prefix: Sequence[Tensor] = ()  # (..., D) each
    # (patches, D); or with rows before those for the first prefix tokens.
    positions: Callable[[], Tensor] | None = None
    stem_norm: nn.Module | None = None
    window: int = 0
    angles: Tensor | None = None  # (patches, half a head) of rotary positions
    layers: tuple[LayerSpec, ...] | None = None
    extra: Callable[[], dict[str, Tensor]] = dict
    unused: tuple[str, ...] = field(default=("mask_token",))

    def anatomy(self, model: nn.Module) -> Anatomy:
        high, wide = self.projection.kernel_size
        rows, columns = self.image if isinstance(self.image, Sequence) else (self.image, self.image)
        width = self.projection.out_channels
        stem = PatchSpec(
            channels=self.projection.in_channels,
            image=(rows, columns),
            patch=(high, wide),
            grid=(rows // high, columns // wide),
            prefix=sum(token.numel() // width for token in self.prefix),
            norm=self.stem_norm is not None,
            window=self.window,
            rotary=self.angles is not None,
        )
        mlp = self.blocks[0][1]
        spec = EncoderSpec(
            stem=stem,
            layers=self.layers or parts.layer_specs(self.blocks),
            head=self.head,
            activation=parts.activation_of(self.activation),
            eps=getattr(self.blocks[0][0].norm, "eps", 0.0),
            glu=sum(linear.out_features for linear in mlp.up) == 2 * mlp.units,
        )
        if self.window and any(side % self.window for grid in spec.grids for side in grid):
            raise ModelError(
                f"windows of {self.window} do not tile {rows}x{columns} pixels; use a size that they do"
            )

        def others() -> dict[str, Tensor]:
            weights = parts.weights_of("stem.projection", self.projection) | parts.norm_weights(
                "readout.norm", self.norm
            )
            if self.stem_norm is not None:
                weights |= parts.norm_weights("stem.norm", self.stem_norm)
            table = (
                self.positions() if self.positions else self.projection.weight.new_zeros(stem.patches, width)
            )
            leading, weights["stem.positions"] = table[: -stem.patches], table[-stem.patches :]
            if self.prefix:
                tokens = torch.cat([token.reshape(-1, width) for token in self.prefix])
                weights["stem.prefix"] = tokens + nn.functional.pad(
                    leading, (0, 0, 0, stem.prefix - len(leading))
                )
            return weights | ({} if self.angles is None else {"stem.positions": self.angles}) | self.extra()

        class_token = bool(self.prefix) and self.prefix[0] is not getattr(model, "reg_token", None)
        return Anatomy(
            model,
            spec,
            parts.named(self.blocks),
            others,
            self.outputs,
            self.patches,
            self.unused,
            class_token,
        )


def averaged(heads: Sequence[Any]) -> dict[str, Tensor]:
    """A distilled model averages a head on each class token, which is one head over them all."""
    return {
        "head.0.weight": torch.cat([head.weight for head in heads], 1) / len(heads),
        "head.0.bias": torch.stack([parts.bias_of(head) for head in heads]).mean(0),
    }


def attention_pool(
    query: Tensor, key_value: dict[str, Tensor], output: Any, norm: Any, mlp: Any
) -> dict[str, Tensor]:
    """`query` is already projected; `key_value` has a "weight" and a "bias"."""
    weights = {"query": query.flatten(), **{f"key_value.{name}": x for name, x in key_value.items()}}
    weights |= parts.weights_of("output", output) | parts.norm_weights("norm", norm)
    weights |= parts.weights_of("up", mlp.fc1) | parts.weights_of("down", mlp.fc2)
    return {f"readout.attention.{name}": x for name, x in weights.items()}
