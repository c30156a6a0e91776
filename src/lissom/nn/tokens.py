"""Token reduction, as tensor functions that know no model.

B is the batch, N the tokens that enter, K those kept, R = N - K the rest, D the width and H the heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lissom.nn.attending import logits


class Selection(NamedTuple):
    """Which tokens go on, and where the others end up."""

    kept: Tensor  # (B, K) positions among the N
    rest: Tensor | None = None  # (B, R) positions among the N, when they are merged
    homes: Tensor | None = None  # (B, R) positions among the K


def take(x: Tensor, positions: Tensor) -> Tensor:
    """Rows `positions` (B, K) of `x` (B, N, D) -> (B, K, D)."""
    # Whole rows of a flat table are copied far faster than a gather by element.
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1)[positions + starts]


def contribution(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """How much of each token a query reads: its attention times the size of its value.

    `query` (B, H, 1, d), `key` and `value` (B, H, N, d), `bias` (B, 1, 1, N) -> (B, N).
    """
    return (logits(query, key, bias).softmax(-1)[:, :, 0] * value.norm(dim=-1)).sum(1)


def select(x: Tensor, scores: Tensor, prefix: int, count: int, merging: bool) -> Selection:
    """Keeps the prefix and the `count` best other tokens of `x` (B, N, D), by `scores` (B, N)."""
    scores = scores[:, prefix:]
    order = (scores.argsort(dim=1, descending=True) if merging else scores.topk(count).indices) + prefix
    kept = best = order[:, :count]
    if prefix:
        kept = torch.cat([torch.arange(prefix, device=x.device).expand(x.shape[0], -1), best], 1)
    if not merging:
        return Selection(kept)
    rest = order[:, count:]
    # Scaling a row changes no argmax, so only the candidates need unit length.
    similarity = take(x, rest) @ normalize(take(x, best), dim=-1).transpose(1, 2)
    return Selection(kept, rest, similarity.argmax(-1) + prefix)


def reduce(x: Tensor, sizes: Tensor | None, selection: Selection) -> tuple[Tensor, Tensor | None]:
    """Applies a selection to `x` (B, N, D), whose tokens stand for `sizes` (B, N, 1) patches each.

    A merged token is the mean of its patches. Returns (B, K, D) and (B, K, 1); no sizes means all ones.
    """
    kept, rest, homes = selection
    if rest is None or homes is None:
        return take(x, kept), None if sizes is None else take(sizes, kept)
    if sizes is None:
        sizes = torch.ones_like(x[..., :1])
    # A matrix product stands in for scatter-mean, which ONNX lacks.
    moved = homes[:, None, :] == torch.arange(kept.shape[1], device=x.device)[:, None]
    weights = moved.to(x.dtype) * take(sizes, rest).transpose(1, 2)
    own = take(sizes, kept)
    total = own + weights.sum(-1, keepdim=True)
    return take(x, kept) * (own / total) + (weights / total) @ take(x, rest), total


def destinations(selection: Selection, count: int) -> Tensor:
    """The position among the K (B, N) that each of the `count` tokens ends up in, or -1 if it is dropped."""
    order, rest, homes = selection
    places = torch.arange(order.shape[1], device=order.device).expand(order.shape[0], -1)
    if rest is not None and homes is not None:
        order, places = torch.cat([order, rest], 1), torch.cat([places, homes], 1)
    return (torch.zeros_like(order[:, :1]) - 1).expand(-1, count).scatter(1, order, places)
