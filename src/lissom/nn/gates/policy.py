"""The gates before a block, which choose the tokens, heads and sublayers that each input uses.

B is the batch, L the columns of its padded tokens, D the width and H the heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lissom.nn.packing import HIDDEN
from lissom.spec import EncoderSpec

# A token's logit is this many times the log of the attention that it draws, so that noise tips close calls
# only.
SHARPNESS = 6.0
_TEMPERATURE = 2.0


class Choice(NamedTuple):
    """1 for what is used and 0 for what is not; None where there is no gate."""

    heads: Tensor | None  # (B, H), all 0 if the attention is skipped
    mlp: Tensor | None  # (B,)
    tokens: Tensor | None  # (B, L)


def switched(logits: Tensor, noise: torch.Generator | None) -> Tensor:
    """0 or 1. With `noise`, a Gumbel sample that has the gradient of its soft form."""
    if noise is None:
        return (logits > 0).to(logits.dtype)
    uniform = torch.rand(logits.shape, generator=noise).to(logits.device)
    soft = ((logits.float() + uniform.logit(1e-6)) / _TEMPERATURE).sigmoid()
    return (soft > 0.5).float() + (soft - soft.detach())


class TokenGate(nn.Module):
    """A token's logit, from its own state and from how much of it the block's class token would read."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__()
        layer, self.prefix, self.patches = spec.layers[index], spec.stem.prefix, spec.stem.patches
        self.heads, self.head_width = layer.heads, layer.head_width
        self.query = nn.Linear(layer.width, layer.heads * layer.head_width)
        self.key = nn.Parameter(torch.empty(layer.heads, layer.head_width, layer.width))
        self.own = nn.Linear(layer.width, 1, bias=False)
        self.head_weights = nn.Parameter(torch.empty(layer.heads, 1))
        self.bias = nn.Parameter(torch.empty(1))

    def forward(self, x: Tensor, reader: Tensor, sizes: Tensor) -> Tensor:
        """(B, L, D), (B, D), (B, L) -> (B, L). The prefix stays, and so does the best other token."""
        # The query is taken back through the key's weights, so that no token's key is computed.
        query = self.query(reader).reshape(-1, self.heads, self.head_width).transpose(0, 1)
        directions = (query @ self.key).transpose(0, 1) * self.head_width**-0.5
        attention = (directions @ x.transpose(1, 2) + size_bias(sizes)[:, None]).softmax(-1)
        others = (torch.arange(x.shape[1], device=x.device) >= self.prefix) & (sizes > 0)
        drawn = (attention * self.head_weights.exp()).sum(1) * others.to(attention.dtype) + 1e-9
        logits = (
            SHARPNESS * ((drawn * (self.patches / drawn.sum(1, keepdim=True))).log() + self.own(x)[..., 0])
            + self.bias
        )
        logits = torch.where(others, logits, HIDDEN)
        return torch.where(others & (logits < logits.amax(1, keepdim=True)), logits, -HIDDEN)


def size_bias(sizes: Tensor) -> Tensor:
    """What to add to the attention logits of tokens that stand for `sizes` others, perhaps none."""
    return torch.where(sizes > 0, sizes.clamp_min(1).log(), HIDDEN)


class Policy(nn.Module):
    """One block's gates. No gradient flows from them into the tokens."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__()
        layer, gates = spec.layers[index], spec.gates[index]
        self.class_reads = "class" in spec.head.pools
        self.norm = nn.Identity() if spec.is_text else nn.LayerNorm(layer.width, spec.eps, False)
        # The first output is for the sublayer, and the others are for its heads.
        self.attention = nn.Linear(layer.width, 1 + layer.heads) if gates.attention else None
        self.mlp = nn.Linear(layer.width, 1) if gates.mlp else None
        self.tokens = TokenGate(spec, index) if gates.tokens else None

    def forward(self, x: Tensor, sizes: Tensor, noise: torch.Generator | None) -> Choice:
        """`x` (B, L, D) has tokens that stand for `sizes` (B, L) others."""
        heads = mlp = tokens = None
        if not (self.attention or self.mlp or self.tokens):
            return Choice(heads, mlp, tokens)
        x, sizes = x.detach(), sizes.detach()
        mean = (sizes / sizes.sum(1, keepdim=True))[:, None]
        reader = self.norm(x[:, 0] if self.class_reads else (mean @ x)[:, 0])
        if self.attention:
            switches = switched(self.attention(reader), noise)
            heads = switches[:, :1] * switches[:, 1:]
        if self.mlp:
            mlp = switched(self.mlp(reader), noise)[:, 0]
        if self.tokens:
            tokens = switched(self.tokens(self.norm(x), reader, sizes), noise)
        return Choice(heads, mlp, tokens)
