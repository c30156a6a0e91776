"""Attention maps, small enough for a page. templates/maps.js unpacks them."""

import base64
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from lissom.inspection.maps import LayerMaps

_THUMBNAIL = 48


def strongest_kept(lengths: Collection[int], rows: int, is_text: bool) -> int:
    """How many weights each of the `rows` may keep, so that the page stays within its stated size."""
    room = 2_500_000 + 6000 * max(lengths) if is_text else 12_000_000
    return max(2, room // rows)


def _encoded(shares: np.ndarray) -> bytes:
    """A byte for each value from 0 to 1: its square root, which keeps the faint ones."""
    return (np.sqrt(shares.clip(0, 1)) * 255 + 0.5).astype(np.uint8).tobytes()


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def overview(values: np.ndarray) -> dict[str, Any]:
    """A small picture (rows, columns), with the value that its brightest byte stands for."""
    top = float(values.max()) or 1.0
    return {"shape": values.shape, "top": top, "bytes": _text(_encoded(values / top))}


def whole(weights: np.ndarray, kept: int) -> str:
    """(..., K), deflated, with only the `kept` strongest of each row."""
    if kept < weights.shape[-1]:
        values, places = torch.from_numpy(weights).topk(kept, sorted=False)
        weights = torch.zeros(weights.shape).scatter_(-1, places, values).numpy()
    return _text(zlib.compress(_encoded(weights), 4))


def text_map(weights: np.ndarray, kept: int) -> dict[str, Any]:
    """(T, T)."""
    small = torch.nn.functional.adaptive_max_pool2d(
        torch.from_numpy(weights)[None], min(_THUMBNAIL, len(weights))
    )
    return {"overview": overview(small[0].numpy()), "weights": whole(weights, kept)}


def layer(maps: LayerMaps, heads: Collection[int], kept: int) -> dict[str, Any]:
    """These heads, and the mean of all the layer's."""

    def packed(weights: np.ndarray, on_image: np.ndarray | None) -> dict[str, Any]:
        if on_image is None:
            return text_map(weights, kept)
        return {"overview": overview(on_image), "weights": whole(weights, kept)}

    images = maps.on_image
    own = {
        str(head): packed(maps.weights[at], None if images is None else images[at])
        for at, head in enumerate(maps.heads)
        if head in heads
    }
    own["mean"] = packed(maps.weights.mean(0), None if images is None else images.mean(0))
    return {
        "maps": own,
        "keys": maps.weights.shape[-1],
        "places": None if maps.places is None else maps.places.tolist(),
    }
