"""Texts without their padding: the T real tokens of a (B, L) batch, one after another."""

from typing import NamedTuple

import torch
from torch import Tensor

# Added to an attention logit, it leaves a weight of exactly zero, and still fits half precision.
HIDDEN = -1e4


class Packing(NamedTuple):
    mask: Tensor  # (B, L) which places hold a token
    positions: Tensor  # (B, L) each place's position in its whole text; the last column is the largest
    rows: Tensor  # (T,) each token's place in the flattened batch
    slots: Tensor  # (B, L) each place's token; any token where it holds none

    def pack(self, padded: Tensor) -> Tensor:
        """(B, L, ...) -> (1, T, ...). With no leading axis, ONNX Runtime would not use its int8 kernels."""
        return padded.flatten(0, 1)[self.rows[None]]

    def unpack(self, packed: Tensor) -> Tensor:
        """(1, T, ...) -> (B, L, ...), to be masked."""
        return packed.flatten(0, 1)[self.slots]

    @property
    def firsts(self) -> Tensor:
        """The slot (B,) of each text's class token."""
        return (self.slots * (self.mask & (self.positions == 0)).long()).sum(1)


def packing_of(mask: Tensor, positions: Tensor | None = None, rounded: bool = True) -> Packing:
    if positions is None:
        positions = (mask.long().cumsum(1) - 1).clamp_min(0)
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        # A CUDA graph's shapes cannot depend on its inputs, so there the padding stays, masked.
        rows = torch.arange(mask.numel(), device=mask.device)
        return Packing(mask, positions, rows, rows.view_as(mask))
    slots = (mask.flatten().long().cumsum(0) - 1).clamp_min(0).reshape(mask.shape)
    rows = mask.flatten().nonzero()[:, 0]
    if rounded:
        # A runtime builds kernels for each T that it meets, so a few tokens are repeated to round it up.
        count = rows.shape[0]
        step = 2 + 2 * (count > 32) + 12 * (count > 128)
        filled = torch.arange((count + step - 1) // step * step, device=rows.device)
        rows = rows[filled % count]
    return Packing(mask, positions, rows, slots)


def narrowed(packing: Packing, percent: int, scores: Tensor | None) -> Packing:
    """Keeps the class token and, by `scores` (B, L), the best `percent` of each text's own length."""
    first = packing.mask & (packing.positions == 0)
    if scores is None:
        return packing_of(first, packing.positions, rounded=False)
    others = packing.mask & ~first
    scores = torch.where(others, scores, -1)
    ahead = (scores[:, None, :] > scores[:, :, None]).long().sum(2)
    return packing_of(
        first | (others & (100 * ahead < percent * packing.positions[:, -1:])), packing.positions
    )
