"""The encoder: a stem, a list of blocks, a readout and a head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lissom.nn.block import Block, Layout
from lissom.nn.gates.policy import Policy
from lissom.nn.gates.skipping import Exact, Masking, Packed, Visit, through_gates
from lissom.nn.heads import Head, Readout
from lissom.nn.int8 import Int8Linear
from lissom.nn.stems import PatchStem, WordStem
from lissom.spec import EncoderSpec, PatchSpec, WordSpec


class Encoder(nn.Module):
    """A transformer built from a spec and its weights. It takes the upstream model's tensors.

    Encoders made from one another share the tensors that they have in common; `clone` one to train it.
    `kept` maps "blocks.3.mlp" and the like to the original indices of the heads or neurons left there.
    """

    def __init__(
        self, spec: EncoderSpec, weights: Mapping[str, Tensor], kept: Mapping[str, list[int]] | None = None
    ) -> None:
        super().__init__()
        self.spec, self.kept = spec, dict(kept or {})
        with torch.device("meta"):
            self.stem = (
                PatchStem(spec, spec.stem) if isinstance(spec.stem, PatchSpec) else WordStem(spec, spec.stem)
            )
            self.blocks = nn.ModuleList(Block(spec, index) for index in range(len(spec.layers)))
            self.policies = nn.ModuleList(Policy(spec, index) for index in range(len(spec.gates)))
            self.readout, self.head = Readout(spec), Head(spec.head, spec.features)
            for name in spec.int8:
                linear = cast(nn.Linear, self.get_submodule(name))
                self.set_submodule(name, Int8Linear(linear.in_features, linear.out_features))
        self.load_state_dict({name: weights[name] for name in self.state_dict()}, assign=True)
        self.to(self.device).eval()

    def changed(self, weights: Mapping[str, Tensor] | None = None, **fields: Any) -> Self:
        """A new encoder with some weights, and some fields of the spec, replaced."""
        return type(self)(replace(self.spec, **fields), {**self.state_dict(), **(weights or {})}, self.kept)

    def clone(self) -> Self:
        return self.changed(
            {
                name: tensor.detach().clone()
                for name, tensor in self.named_parameters()
                if tensor.requires_grad
            }
        )

    def dequantised(self) -> Self:
        """The same encoder with float layers in place of its int8 ones."""
        layers = {name: cast(Int8Linear, self.get_submodule(name)) for name in self.spec.int8}
        weights, stem = (
            {f"{name}.weight": layer.float_weight() for name, layer in layers.items()},
            self.spec.stem,
        )
        if isinstance(stem, WordSpec) and stem.int8:
            own, stem = self.stem.state_dict(), replace(stem, int8=False)
            weights["stem.words"] = own["words"] * own["word_steps"]
        return self.changed(weights, int8=(), stem=stem)

    @property
    def device(self) -> torch.device:
        return next(iter(self.stem.state_dict().values())).device

    @property
    def parameter_count(self) -> int:
        layers = (cast(Int8Linear, self.get_submodule(name)) for name in self.spec.int8)
        int8 = sum(layer.weight.numel() + layer.bias.numel() for layer in layers)
        return int8 + sum(parameter.numel() for parameter in self.parameters())

    def features(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        """What the head reads: (B, features)."""
        x, layout = self.stem(*inputs, **named)
        if self.spec.gates:
            return self._through_gates(x, layout, None, None)[0]
        for block in self.blocks:
            x, layout = block(x, layout)
        return self.readout(x, layout)

    def visit(
        self, batch: Mapping[str, Tensor], way: Masking | None = None, noise: torch.Generator | None = None
    ) -> tuple[Tensor, list[Visit]]:
        """The features of an encoder with gates, and what each block did."""
        x, layout = self.stem(**batch)
        return self._through_gates(x, layout, way, noise)

    def _through_gates(
        self, x: Tensor, layout: Layout, way: Masking | None, noise: torch.Generator | None
    ) -> tuple[Tensor, list[Visit]]:
        way = way or (Packed() if self.training or self.spec.int8 or torch.jit.is_tracing() else Exact())
        blocks = zip(self.blocks, self.policies, strict=True)
        x, layout, visits = through_gates(self.spec, blocks, x, layout, way, noise)
        return self.readout(x, layout), visits

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        """`pixel_values` (B, C, H, W), or `input_ids` and `attention_mask` (B, L) -> (B, outputs)."""
        return self.head(self.features(*inputs, **named))


class WithHidden(Encoder):
    """An encoder whose outputs are followed by the input of its last linear layer."""

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return self.head(self.features(*inputs, **named), with_hidden=True)


class Headless(nn.Module):
    """An encoder that stops at its features."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return self.encoder.features(*inputs, **named)
