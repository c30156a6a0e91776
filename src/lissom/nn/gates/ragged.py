"""A batch whose members each have their own number of tokens, side by side in L columns."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lissom.nn.block import Layout
from lissom.nn.packing import HIDDEN
from lissom.nn.tokens import take


class Ragged(NamedTuple):
    x: Tensor  # (B, L, D)
    sizes: Tensor  # (B, L) how many tokens each stands for; 0 in padding, and for one that has left
    present: Tensor  # (B, L) 1 or 0 likewise, with the gradient of the gates
    origins: Tensor  # (B, L) where each was in its input
    homes: Tensor  # (B, N) the column that now holds each place of the input

    @classmethod
    def of(cls, x: Tensor, layout: Layout) -> Ragged:
        """From a stem's tokens. Every member starts in the first column, however its text was padded."""
        text = layout.text
        places = torch.arange((x if text is None else text.mask).shape[1], device=x.device)
        if text is None:
            origins, sizes = places.expand(x.shape[0], -1), torch.ones_like(x[..., 0])
            return cls(x, sizes, sizes, origins, origins)
        filled = places < text.mask.long().sum(1, keepdim=True)
        x, sizes = x.flatten(0, 1)[text.firsts[:, None] + places * filled.long()], filled.to(x.dtype)
        return cls(x, sizes, sizes, places.expand(x.shape[0], -1), text.positions)

    def first(self, count: int) -> Ragged:
        x, sizes, present, origins = (part[:, :count] for part in self[:4])
        return Ragged(x, sizes, present, origins, self.homes)


def _columns(mask: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    """The columns (B, K) where each row of `mask` (B, L) is true, and which of those K are not filler."""
    counts = mask.long().sum(1, keepdim=True)
    places = torch.arange((counts.max() + multiple - 1) // multiple * multiple, device=mask.device)  # type: ignore[call-overload]
    real = places < counts
    return mask.nonzero()[:, 1][counts.cumsum(0) - counts + places * real.long()], real


def folded(tokens: Ragged, keep: Tensor, prefix: int, multiple: int | None) -> Ragged:
    """Merges each token that `keep` (B, L) lets go into the kept one that it is most like.

    The rest are compacted, into a number of columns that is a `multiple`. With None they stay in place.
    """
    x, sizes, present, origins, homes = tokens
    present, own, gone = present * keep, sizes * keep, sizes * (1 - keep)
    staying, leaving = x, x
    places = torch.arange(x.shape[1], device=x.device)
    ranks = rest_ranks = places.expand(x.shape[0], -1)
    if multiple is not None:
        # The first column is among those that leave, with no weight, so that there is always one.
        stays, leaves = own > 0, (gone > 0) | (places == 0)
        (kept, real), (rest, real_rest) = _columns(stays, multiple), _columns(leaves, multiple)
        ranks, rest_ranks = stays.long().cumsum(1) - 1, leaves.long().cumsum(1) - 1
        staying, leaving, present = take(x, kept), take(x, rest), real.to(x.dtype)
        own, gone = take(own, kept) * present, take(gone, rest) * real_rest.to(x.dtype)
        origins = take(origins, kept)

    columns = torch.arange(staying.shape[1], device=x.device)
    similarity = leaving.detach() @ normalize(staying.detach(), dim=-1).transpose(1, 2)
    nearest = torch.where(((own > 0) & (columns >= prefix))[:, None], similarity, 6 * HIDDEN).argmax(-1)
    weights = (nearest[:, None] == columns[:, None]).to(x.dtype) * gone[:, None]
    gained = weights.sum(-1)
    total = own + gained
    scale = 1 / total.clamp_min(1)[..., None]
    x = staying * (1 - gained[..., None] * scale) + (weights * scale) @ leaving
    moves = torch.where(keep > 0, ranks, take(nearest, rest_ranks)).clamp_min(0)
    return Ragged(x, total, present, origins, take(moves, homes))
