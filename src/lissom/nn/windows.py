"""Attention within square windows of a grid. W is the windows, and S the tokens in each."""

import torch
from torch import Tensor

# What Swin adds to the logits between tokens that only a shift brought into one window.
_APART = -100.0


def arrangement(grid: tuple[int, int], side: int, shift: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The order (W * S,) of the tokens window by window, and the logits (W, 1, S, S) to add in each."""

    def by_window(x: Tensor) -> Tensor:
        return (
            x.roll((-shift, -shift), (0, 1))
            .view(-1, side, grid[1] // side, side)
            .transpose(1, 2)
            .reshape(-1, side * side)
        )

    rows, columns = torch.meshgrid(*(torch.arange(count, device=device) for count in grid), indexing="ij")
    regions = by_window(2 * (rows < shift) + (columns < shift))
    apart = regions[:, None, :, None] != regions[:, None, None, :]
    return by_window(rows * grid[1] + columns).flatten(), apart * _APART


def offsets(side: int, device: torch.device) -> Tensor:
    """For each query and key (S, S), their entry in a flattened (2 * side - 1, 2 * side - 1) table."""
    steps = torch.arange(side, device=device)
    places = (steps[:, None] * (2 * side - 1) + steps).flatten()
    return places[:, None] - places + places[-1]
