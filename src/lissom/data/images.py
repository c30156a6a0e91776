"""From a photo, however it was saved, to the tensor that a model takes."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lissom.data.batch import AnyBatch, Arrays, Collating, as_array, is_floating, is_tensor
from lissom.errors import DataError, OptionError, UnreadableError, first_line

Fit = Literal["crop", "squash", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]

MAX_PIXELS = 170_000_000
# Shrunk by this much more afterwards, a JPEG that was decoded small differs by a fraction of a grey level.
_OVERSAMPLING = 2.5
# At the end, where a file's name would be in quotes.
_NO_MEMORY = re.compile(r"(?i)(out of memory( when reading image file)?|cannot allocate memory)$")


def open_image(source: str | Path | io.BytesIO | Image.Image, side: int | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, on white where it is transparent.

    A JPEG file that is to be shrunk to `side` pixels may come at a half, a quarter or an eighth of its size.
    """
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source)
        with Image.open(source) as image:
            if side and image.width * image.height <= MAX_PIXELS:
                # A scale that divides both sides moves no pixel.
                scale = math.gcd(8, *image.size)
                while scale > 1 and min(image.size) < scale * _OVERSAMPLING * side:
                    scale //= 2
                image.draft(None, (image.width // scale, image.height // scale))
            return _as_shown(image)
    except Exception as error:  # each decoder has its own errors
        raise as_unreadable(error) from error


def as_unreadable(error: Exception) -> UnreadableError:
    """A decoder's error as the photo's fault. Raises MemoryError if it is the machine's."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        raise MemoryError(first_line(error)) from error
    return UnreadableError(first_line(error))


def _as_shown(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image) * (255 if image.mode == "F" else 1 / 257)
        if not 0 <= values.min() <= values.max() < 255.5:
            raise ValueError("32-bit pixels with no standard range; save the image with 8 or 16 bits")
        image = Image.fromarray(values.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True)
class ImagePreprocessing(Collating):
    """Resize to `resize`, take the central `size`, scale to [0, 1], subtract `mean`, divide by `std`.

    `fit` says how a photo meets `resize`: "crop" covers it, "pad" fits inside it, "squash" stretches.
    With no `mean` the model did not say how to treat photos, and only takes ready tensors.
    """

    channels: int
    size: tuple[int, int]  # height, width
    resize: tuple[int, int]
    fit: Fit = "squash"
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    # An odd leftover puts the crop between two pixels. transformers rounds down, and timm to even.
    round_down: bool = False

    chunk: ClassVar = 1  # inputs that one thread prepares at a time

    def overridden(
        self,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        resize: int | None = None,
        fit: str | None = None,
        interpolation: str | None = None,
    ) -> Self:
        changes: dict[str, Any] = {}
        for name, numbers in (("mean", mean), ("std", std)):
            if numbers is not None:
                if len(numbers) not in (1, self.channels) or not np.isfinite(numbers).all():
                    raise OptionError(
                        f"--{name} takes one number, or one for each of {self.channels} channels"
                    )
                changes[name] = tuple(np.broadcast_to(np.asarray(numbers, float), self.channels).tolist())
        if std is not None and min(std) <= 0:
            raise OptionError("--std must be above zero")
        for name, choice, choices in (("fit", fit, Fit), ("interpolation", interpolation, Interpolation)):
            if choice is not None:
                if choice not in get_args(choices):
                    raise OptionError(f"--{name} must be one of {', '.join(get_args(choices))}")
                changes[name] = choice
        if resize is not None:
            if not max(self.size) <= resize <= 8 * max(self.size):
                raise OptionError(f"--resize must be from {max(self.size)} to {8 * max(self.size)} pixels")
            changes["resize"] = (resize, resize)
        return replace(self, **changes)

    def __str__(self) -> str:
        if self.mean is None or self.std is None:
            return f"none stated; takes tensors of {self.channels}x{self.size[0]}x{self.size[1]}"
        mean, std = (", ".join(f"{number:.4g}" for number in numbers) for numbers in (self.mean, self.std))
        return (
            f"{self.fit} to {self.resize[0]}x{self.resize[1]} ({self.interpolation}), "
            f"central {self.size[0]}x{self.size[1]}, mean {mean}, std {std}"
        )

    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        if self.mean is None or self.std is None:
            raise OptionError(
                "the model does not state its preprocessing: put the base model's "
                "preprocessor_config.json in its folder, or give --mean and --std"
            )
        return np.array(self.mean, np.float32)[:, None, None], np.array(self.std, np.float32)[:, None, None]

    def prepare(self, item: object) -> np.ndarray:
        """One input -> (C, height, width): uint8 for a picture, float32 for a ready tensor."""
        item = as_array(item) if is_tensor(item) else item
        if isinstance(item, np.ndarray):
            if item.dtype.kind == "f":
                return self._checked(item)
            item = _picture_from(item)
        if not isinstance(item, str | Path | io.BytesIO | Image.Image):
            raise DataError(f"an input is a {type(item).__name__}; give paths, PIL images or tensors")
        if self.channels not in (1, 3):
            raise DataError(f"the model takes {self.channels} channels, so give it tensors and not photos")
        mean, _ = self._statistics()
        image = open_image(item, None if self.interpolation == "nearest" else max(self.resize))
        return self._framed(image.convert("L") if self.channels == 1 else image, mean)

    def _checked(self, tensor: np.ndarray) -> np.ndarray:
        if tensor.shape != (self.channels, *self.size):
            raise DataError(
                f"an input has shape {tensor.shape}; the model takes {(self.channels, *self.size)}"
            )
        if not np.isfinite(tensor).all():
            raise UnreadableError("it holds values that are not finite")
        return tensor.astype(np.float32, copy=False)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        high, wide = self.resize
        if self.fit == "squash":
            return high, wide
        if self.fit == "crop" and high == wide:
            # torchvision rounds the long edge down, and one pixel moves the crop.
            return high * height // min(height, width), wide * width // min(height, width)
        scale = (max if self.fit == "crop" else min)(high / height, wide / width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _framed(self, image: Image.Image, mean: np.ndarray) -> np.ndarray:
        height, width = self._resized(image.height, image.width)
        if height * width > MAX_PIXELS:
            raise UnreadableError(f"at {image.width}x{image.height} it is too thin to resize")
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        top, left = (
            (math.floor if self.round_down else round)((have - want) / 2)
            if have >= want
            else -((want - have) // 2)
            for have, want in zip((height, width), self.size, strict=True)
        )
        frame = Image.new(image.mode, self.size[::-1], tuple(round(255 * float(m)) for m in mean.flat))
        frame.paste(image, (-left, -top))
        return np.ascontiguousarray(np.atleast_3d(np.asarray(frame)).transpose(2, 0, 1))

    def truncates(self, prepared: np.ndarray) -> bool:
        return False

    def arrays(self, prepared: Sequence[np.ndarray]) -> Arrays:
        """Prepared inputs -> the model's keyword arguments: `pixel_values` (B, C, height, width)."""
        pixels = np.stack(prepared, dtype=np.float32)
        for row, source in zip(pixels, prepared, strict=True):
            if source.dtype == np.uint8:
                mean, std = self._statistics()
                row *= 1 / (255 * std)
                row -= mean / std
        return {"pixel_values": pixels}

    def arguments(self, pixel_values: object) -> AnyBatch:
        """The original model's tensor, checked."""
        pixels = pixel_values if is_tensor(pixel_values) else np.asarray(pixel_values)
        if pixels.shape[1:] != (shape := (self.channels, *self.size)) or not is_floating(pixels):
            raise DataError(
                f"pixel_values is {pixels.dtype} of shape {tuple(pixels.shape)}; "
                f"give floats of shape (batch, {', '.join(map(str, shape))}), or use predict() for photos"
            )
        return {"pixel_values": pixels}

    def picture(self, prepared: np.ndarray) -> Image.Image:
        """A prepared input as something to look at."""
        if prepared.dtype != np.uint8:
            prepared = ((prepared - prepared.min()) / (np.ptp(prepared) + 1e-9) * 255).astype(np.uint8)
        return _picture_from(prepared if self.channels == 3 else prepared[0]).convert("RGB")


def _picture_from(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise DataError(
            f"an input is {array.dtype} of shape {array.shape}; give uint8 pictures or float tensors"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
