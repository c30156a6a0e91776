"""Random views of a batch, so that a few hundred inputs teach like many more."""

import numpy as np
import torch
from torch.nn.functional import interpolate

from lissom.data.images import Batch

_SMALLEST_AREA = 0.7


def augment(batch: Batch, random: np.random.Generator) -> Batch:
    """Crops and mirrors `pixel_values` (B, C, H, W). The teacher sees the same view, so no label can break."""
    views = []
    for image in batch["pixel_values"]:
        size = np.array(image.shape[1:])
        stretch = np.exp(random.uniform(-0.1, 0.1) * np.array([1, -1]))
        high, wide = np.clip(size * np.sqrt(random.uniform(_SMALLEST_AREA, 1)) * stretch, 1, size).astype(int)
        top, left = random.integers(size - (high, wide) + 1)
        view = interpolate(
            image[None, :, top : top + high, left : left + wide], image.shape[1:], mode="bilinear"
        )
        views.append(view.flip(-1) if random.random() < 0.5 else view)
    return {"pixel_values": torch.cat(views)}
