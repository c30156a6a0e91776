"""A lower input resolution for any model of photos that takes one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lissom.compress.compressor import Compressor, Step
from lissom.nn import Encoder


class Resized(nn.Module):
    """Gives a model the central `crop` of each photo (B, C, H, W), shrunk to `size`."""

    def __init__(
        self, model: nn.Module, image: tuple[int, int], crop: tuple[int, int], size: tuple[int, int]
    ) -> None:
        super().__init__()
        self.model, self.crop, self.size = model, crop, size
        self.top, self.left = ((side - seen) // 2 for side, seen in zip(image, crop, strict=True))

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = pixel_values[:, :, self.top : self.top + self.crop[0], self.left : self.left + self.crop[1]]
        x = x if self.crop == self.size else nn.functional.interpolate(x, self.size, mode="bilinear")
        return self.model(pixel_values=x)


@dataclass(frozen=True)
class Resize(Step):
    """Crops and shrinks inside the model, which still takes the original's tensors. Sizes are in pixels."""

    image: tuple[int, int]
    crop: tuple[int, int]
    size: tuple[int, int]
    calibrates = False

    def fits(self, module: nn.Module) -> bool:
        sides = zip(self.size, self.crop, self.image, strict=True)
        return not isinstance(module, Encoder) and all(
            0 < size <= crop <= whole for size, crop, whole in sides
        )

    def apply(self, compressor: Compressor, module: nn.Module) -> nn.Module:
        return Resized(module, self.image, self.crop, self.size).eval()

    def describe(self) -> str:
        middle = " from the middle {}x{}".format(*self.crop) * (self.crop != self.image)
        return "{}x{} of {}x{} pixels".format(*self.size, *self.image) + middle


@torch.no_grad()
def takes_size(module: nn.Module, channels: int, size: tuple[int, int], outputs: tuple[int, ...]) -> bool:
    """Whether the model gives its usual shape of `outputs` for a photo of this size."""
    try:
        return module(pixel_values=torch.zeros(1, channels, *size)).shape[1:] == outputs
    except Exception:  # each library refuses a size in its own way
        return False
