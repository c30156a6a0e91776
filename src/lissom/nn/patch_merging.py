"""Halving a grid of tokens, as Swin does between its stages."""

from torch import Tensor, nn


class PatchMerging(nn.Module):
    """Gathers each 2x2 group of neighbours, `b (h p1) (w p2) c -> b h w (p1 p2 c)`, and projects it.

    `output_dim` is twice `input_dim` unless given. With `norm`, a LayerNorm comes before the projection.
    """

    def __init__(
        self, input_dim: int, output_dim: int | None = None, norm: bool = False, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * input_dim, eps) if norm else nn.Identity()
        self.projection = nn.Linear(4 * input_dim, output_dim or 2 * input_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> (B, H/2, W/2, 2C). An odd side is padded with zeros."""
        height, width, channels = map(int, x.shape[1:])
        if height % 2 or width % 2:
            x = nn.functional.pad(x, (0, 0, 0, width % 2, 0, height % 2))
        rows, columns = (height + 1) // 2, (width + 1) // 2
        groups = (
            x.reshape(-1, rows, 2, columns, 2 * channels)
            .transpose(2, 3)
            .reshape(-1, rows * columns, 4 * channels)
        )
        return self.projection(self.norm(groups)).reshape(x.shape[0], rows, columns, -1)
