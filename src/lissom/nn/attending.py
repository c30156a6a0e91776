"""The arithmetic of attention. H is the heads, d their width, Q the queries and N the keys."""

import torch
from torch import Tensor
from torch.nn import functional

# On a CPU the fused kernel's gradient in bf16 is a quarter of a training step. Plain products are quicker,
# but keep every weight in memory.
_MOST_UNFUSED_KEYS = 320


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions (Su et al.): `x` (B, N, H, d), turned by angles (B, N, d / 2)."""
    (first, second), cos, sin = x.split(int(x.shape[3]) // 2, 3), cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3).to(x.dtype)


def logits(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    """`query` (B, H, Q, d) and `key` (B, H, N, d) -> (B, H, Q, N)."""
    if torch.jit.is_tracing():
        # A reshape keeps OpenVINO from joining two transposes into one that it runs ten times as slowly.
        key = key.flatten(0, 1).reshape(key.shape)
    scores = query @ key.transpose(2, 3) * int(query.shape[3]) ** -0.5
    return scores if bias is None else scores + bias


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """(B, H, Q, d). PyTorch has a fused kernel for it, and the other runtimes fuse it themselves."""
    if torch.jit.is_tracing():
        return logits(query, key, bias).softmax(-1) @ value
    trains_on_cpu = query.requires_grad and query.is_cpu and query.dtype == torch.bfloat16
    if trains_on_cpu and key.shape[2] <= _MOST_UNFUSED_KEYS:
        return logits(query, key, None if bias is None else bias.bfloat16()).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, bias)
