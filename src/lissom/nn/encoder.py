"""The encoder: a stem, a list of blocks, and a linear head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lissom.nn.block import Block
from lissom.nn.int8 import Int8Linear
from lissom.nn.spec import EncoderSpec


class PatchStem(nn.Module):
    """Patch embedding as a matrix product, which quantises and runs like every other linear layer."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = stem = spec.stem
        self.projection = nn.Linear(stem.patch_values, spec.width)
        self.positions = nn.Parameter(torch.empty(stem.patches, spec.width))
        self.prefix = nn.Parameter(torch.empty(stem.prefix, spec.width))
        self.norm = nn.LayerNorm(spec.width, spec.eps) if stem.norm else nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, C, height, width) -> (B, prefix + patches, D)."""
        spec = self.spec
        (top, left), (rows, columns), (high, wide) = spec.margin, spec.grid, spec.patch
        covered = pixels[:, :, top : top + rows * high, left : left + columns * wide]
        patches = covered.reshape(-1, spec.channels, rows, high, columns, wide).permute(0, 2, 4, 1, 3, 5)
        x = self.projection(patches.reshape(-1, spec.patches, spec.patch_values)) + self.positions
        if spec.prefix:
            x = torch.cat([self.prefix.expand(x.shape[0], -1, -1), x], 1)
        return self.norm(x)


class Encoder(nn.Module):
    """A transformer built from a spec and its weights.

    Encoders made from one another share the tensors that they have in common; `clone` one to train it.
    `kept` maps "blocks.3.mlp" and the like to the original indices of the heads or neurons left there.
    """

    def __init__(
        self, spec: EncoderSpec, weights: Mapping[str, Tensor], kept: Mapping[str, list[int]] | None = None
    ) -> None:
        super().__init__()
        self.spec, self.kept = spec, dict(kept or {})
        with torch.device("meta"):
            self.stem = PatchStem(spec)
            self.blocks = nn.ModuleList(Block(spec, layer) for layer in spec.layers)
            self.norm = nn.LayerNorm(spec.width, spec.eps)
            self.head = nn.Linear(spec.features, spec.outputs)
            for name in spec.int8:
                linear = cast(nn.Linear, self.get_submodule(name))
                self.set_submodule(name, Int8Linear(linear.in_features, linear.out_features))
        self.load_state_dict({name: weights[name] for name in self.state_dict()}, assign=True)
        self.eval()

    def changed(self, weights: Mapping[str, Tensor] | None = None, **fields: Any) -> Self:
        """A new encoder with some weights, and some fields of the spec, replaced."""
        return type(self)(replace(self.spec, **fields), {**self.state_dict(), **(weights or {})}, self.kept)

    def clone(self) -> Self:
        return self.changed({name: tensor.clone() for name, tensor in self.state_dict().items()})

    def dequantised(self) -> Self:
        """The same encoder with float layers in place of its int8 ones."""
        layers = {name: cast(Int8Linear, self.get_submodule(name)) for name in self.spec.int8}
        return self.changed(
            {f"{name}.weight": layer.float_weight() for name, layer in layers.items()}, int8=()
        )

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.dequantised().parameters())

    def features(self, pixel_values: Tensor) -> Tensor:
        """What the head reads: (B, C, height, width) -> (B, features)."""
        spec = self.spec
        x, sizes = self.stem(pixel_values), None
        for block in self.blocks:
            x, sizes = block(x, sizes)
        if spec.readout:
            return self.norm(x[:, : spec.readout]).flatten(1)
        x = x[:, spec.stem.prefix :]
        x = x if spec.norm_after_pool else self.norm(x)
        weights = torch.ones_like(x[..., :1]) if sizes is None else sizes[:, spec.stem.prefix :]
        pooled = (x * weights).sum(1) / weights.sum(1)
        return self.norm(pooled) if spec.norm_after_pool else pooled

    def forward(self, pixel_values: Tensor) -> Tensor:
        """(B, C, height, width) -> (B, outputs)."""
        return self.head(self.features(pixel_values))


class Headless(nn.Module):
    """An encoder that stops at its features."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.encoder.features(pixel_values)
