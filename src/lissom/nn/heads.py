"""From the last block's tokens to features, and from features to outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.metrics.novelty import TOKEN_FEATURES
from lissom.nn import packing, tokens
from lissom.nn.activations import ACTIVATIONS
from lissom.nn.block import Layout
from lissom.nn.norms import norm_of
from lissom.spec import EncoderSpec, HeadSpec, Pool


def pool(kind: Pool, x: Tensor, weights: Tensor, positions: Tensor | None = None) -> Tensor:
    """(B, N, D) -> (B, D), where token `weights` (B, N, 1) are 0 for those that do not count."""
    if kind == "max":
        return (x + (weights == 0).to(x.dtype) * packing.HIDDEN).amax(1)
    if kind == "weighted_mean" and positions is not None:
        weights = weights * (positions[..., None] + 1).to(x.dtype)
    if kind == "last" and positions is not None:
        weights = weights * (positions == positions[:, -1:])[..., None].to(x.dtype)
    total = weights.sum(1, keepdim=True).clamp_min(1)
    return (x * (weights / (total.sqrt() if kind == "root_mean" else total))).sum(1)


class AttentionPool(nn.Module):
    """Attention pooling with one learned query, followed by an MLP."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        (self.heads, neurons), width = spec.head.attention, spec.width
        self.activation, self.head_width = spec.activation, width // self.heads
        self.query = nn.Parameter(torch.empty(width))
        self.key_value, self.output = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, spec.eps)
        self.up = nn.Linear(width, neurons)
        self.down = nn.Linear(neurons, width)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """(B, N, D), (B, 1, 1, N) -> (B, D)."""
        key, value = (
            self.key_value(x).reshape(x.shape[0], -1, 2, self.heads, self.head_width).permute(2, 0, 3, 1, 4)
        )
        query = self.query.view(1, self.heads, 1, -1).expand(x.shape[0], -1, -1, -1)
        x = self.output(functional.scaled_dot_product_attention(query, key, value, bias).flatten(1))
        return x + self.down(ACTIVATIONS[self.activation](self.up(self.norm(x))))


class Readout(nn.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec, self.grid = spec.head, spec.grids[-1] if spec.stem.window else spec.stem.grid
        self.norm = norm_of(spec, spec.width, spec.head.norm != "none")
        self.attention = AttentionPool(spec) if "attention" in spec.head.pools else None

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """Tokens -> features (B, F), or for the "tokens" pool (B, N, D), with zeros for padding."""
        x = self.norm(x) if self.spec.norm == "before" else x
        features = torch.cat([self._pooled(kind, x, layout) for kind in self.spec.pools], 1)
        return self.norm(features) if self.spec.norm == "after" else features

    def _pooled(self, kind: Pool, x: Tensor, layout: Layout) -> Tensor:
        skip = self.spec.skip
        if text := layout.text:
            if kind == "class":
                return x.flatten(0, 1)[text.firsts]
            if kind == "tokens":
                return text.unpack(x) * text.mask[..., None].to(x.dtype)
            counted = text.mask & (text.positions >= skip)
            return pool(kind, text.unpack(x), counted[..., None].to(x.dtype), text.positions)
        if kind == "class":
            return x[:, : self.spec.class_tokens].flatten(1)
        if kind == "tokens":
            return self._on_grid(x if layout.homes is None else tokens.take(x, layout.homes))
        x, layout = x[:, skip:], Layout(None if layout.sizes is None else layout.sizes[:, skip:])
        if self.attention:
            return self.attention(x, layout.size_bias)
        return pool(kind, x, torch.ones_like(x[..., :1]) if layout.sizes is None else layout.sizes)

    def _on_grid(self, patches: Tensor) -> Tensor:
        if self.grid == self.spec.grid:
            return patches
        maps = patches.transpose(1, 2).reshape(-1, patches.shape[2], *self.grid)
        return functional.interpolate(maps, self.spec.grid, mode="bilinear").flatten(2).transpose(1, 2)


class Head(nn.ModuleList):
    """Dense layers, perhaps none."""

    def __init__(self, spec: HeadSpec, features: int) -> None:
        sizes = [features, *(dense.outputs for dense in spec.dense)]
        super().__init__(map(nn.Linear, sizes[:-1], sizes[1:], strict=True))
        self.spec = spec

    def forward(self, x: Tensor, with_hidden: bool = False) -> Tensor:
        """(B, features) -> (B, outputs). `with_hidden`, they are followed by the last layer's input."""
        hidden = features = x
        for linear, dense in zip(self, self.spec.dense, strict=True):
            hidden, x = x, ACTIVATIONS[dense.activation](linear(x))
            x = x if dense.eps is None else functional.layer_norm(x, (dense.outputs,), eps=dense.eps)
        if self.spec.task == "entities":
            x, hidden = x * (features.abs().amax(2, keepdim=True) > 0), hidden[..., :TOKEN_FEATURES]
        x = functional.normalize(x, dim=-1) if self.spec.normalise else x
        x = x[:, : self.spec.truncate_dim] if self.spec.truncate_dim else x
        return torch.cat([x, hidden], -1) if with_hidden else x
