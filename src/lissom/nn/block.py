"""One transformer block. B is the batch, N and K the tokens that enter and leave, D the width."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.nn import tokens
from lissom.nn.spec import Activation, EncoderSpec, LayerSpec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
}


class Removed(nn.Module):
    """What is left of a sublayer that was cut away: its mean output."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class Selector(nn.Module):
    """Chooses the tokens that go on. A module, so that a hook can watch the choice."""

    def __init__(self, spec: EncoderSpec, count: int, merging: bool) -> None:
        super().__init__()
        self.prefix, self.count, self.merging = spec.stem.prefix, count, merging
        self.has_class_token = spec.readout > 0

    def forward(
        self, x: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
    ) -> tokens.Selection:
        """`x` (B, N, D); `query`, `key`, `value` (B, H, N, d); `bias` (B, 1, 1, N)."""
        reader = query[:, :, :1] if self.has_class_token else query.mean(2, keepdim=True)
        scores = tokens.contribution(reader, key, value, bias)
        return tokens.select(x, scores, self.prefix, self.count, self.merging)


class Attention(nn.Module):
    """Self-attention with its residual. All tokens are read, but only those that go on ask."""

    def __init__(self, spec: EncoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.heads, self.head_width = layer.heads, spec.head_width
        self.norm = nn.LayerNorm(spec.width, spec.eps)
        self.up = nn.Linear(spec.width, 3 * layer.heads * spec.head_width)  # query, key, value
        self.down = nn.Linear(layer.heads * spec.head_width, spec.width)
        self.only_prefix = spec.stem.prefix if layer.tokens == 0 else None
        self.selector = Selector(spec, layer.tokens, layer.merge) if layer.tokens else None

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], self.heads, self.head_width).transpose(1, 2)

    def forward(self, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """(B, N, D) and the patches (B, N, 1) that each token stands for -> (B, K, D), (B, K, 1)."""
        query, key, value = self.up(self.norm(x)).split(self.heads * self.head_width, -1)
        key, value = self._by_head(key), self._by_head(value)
        # A merged token draws the attention that its patches would have drawn together.
        bias = None if sizes is None else sizes.log().transpose(1, 2)[:, None]
        if self.only_prefix:
            x, query, sizes = x[:, : self.only_prefix], query[:, : self.only_prefix], None
        elif self.selector:
            selection = self.selector(x, self._by_head(query), key, value, bias)
            x, sizes = tokens.reduce(x, sizes, selection)
            query = tokens.take(query, selection.kept)
        mixed = functional.scaled_dot_product_attention(self._by_head(query), key, value, bias)
        return x + self.down(mixed.transpose(1, 2).flatten(2)), sizes


class Mlp(nn.Module):
    """The feed-forward sublayer with its residual."""

    def __init__(self, spec: EncoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(spec.width, spec.eps)
        self.up = nn.Linear(spec.width, layer.neurons)
        self.down = nn.Linear(layer.neurons, spec.width)
        self.activation = spec.activation

    def forward(self, x: Tensor) -> Tensor:
        """(B, K, D) -> (B, K, D)."""
        return x + self.down(ACTIVATIONS[self.activation](self.up(self.norm(x))))


class Block(nn.Module):
    def __init__(self, spec: EncoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.attention = Attention(spec, layer) if layer.heads else Removed(spec.width)
        self.mlp = Mlp(spec, layer) if layer.neurons else Removed(spec.width)

    def forward(self, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """(B, N, D), (B, N, 1) -> (B, K, D), (B, K, 1)."""
        if isinstance(self.attention, Removed):
            return self.mlp(self.attention(x)), sizes
        x, sizes = self.attention(x, sizes)
        return self.mlp(x), sizes
