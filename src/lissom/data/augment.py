"""Random views of a batch, so that a few hundred inputs teach like many more."""

import numpy as np
import torch
from torch.nn.functional import interpolate

from lissom.data.batch import Batch
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing

_SMALLEST_AREA = 0.7


def augment(
    batch: Batch, takes: Preprocessing, random: np.random.Generator, smallest_area: float = _SMALLEST_AREA
) -> Batch:
    """The teacher sees the same view, so no label can break."""
    if not isinstance(takes, TextPreprocessing):
        return _reframed(batch["pixel_values"], random, smallest_area)
    return _recombined(batch, takes, random) if takes.pairs == "expected" else _reworded(batch, random)


def degraded(
    item: np.ndarray, takes: Preprocessing, strength: float, random: np.random.Generator
) -> np.ndarray:
    """A prepared input that has lost about this share of its tokens, of each side, or of its values."""
    if isinstance(takes, TextPreprocessing):
        item = item[: takes.max_length] if item.ndim == 2 else item
        kept = random.random(len(item)) >= strength
        kept[[0, int(random.integers(len(item))), -1]] = True
        if item.ndim == 2:
            end = takes.template.boundary(item[:, 0])
            kept[end : end + len(takes.template.middle)] = True
        return item[kept]
    if item.ndim != 3 or item.dtype == np.int64:
        return np.where(
            random.random(item.shape) < strength, random.permutation(item.ravel()).reshape(item.shape), item
        )
    area = (1 - strength) ** 2
    view = _reframed(torch.from_numpy(item[None].astype(np.float32)), random, area, area)["pixel_values"][0]
    return (view.round() if item.dtype == np.uint8 else view).numpy().astype(item.dtype)


def _span(words: np.ndarray, random: np.random.Generator) -> np.ndarray:
    size = random.integers((len(words) + 2) // 3, len(words) + 1)
    start = random.integers(len(words) - size + 1)
    return words[start : start + size]


def _recombined(batch: Batch, takes: TextPreprocessing, random: np.random.Generator) -> Batch:
    """In half of the pairs (B, L), one text or both become a span of their own. The two never mix."""
    template, views = takes.template, []
    for ids, mask in zip(
        *(batch[name].numpy(force=True) for name in ("input_ids", "attention_mask")), strict=True
    ):
        end = template.boundary(ids := ids[mask > 0])
        texts = (
            ids[len(template.opening) : end],
            ids[end + len(template.middle) : len(ids) - len(template.closing)],
        )
        first, second = ((_span(one, random) if random.random() < 0.3 else one).tolist() for one in texts)
        views.append(template.joined(first, second, takes.max_length, False))
    return {name: x.to(batch["input_ids"].device) for name, x in takes.collate(views).items()}


def _reworded(batch: Batch, random: np.random.Generator) -> Batch:
    """Half of the texts (B, L) become a span of their own, joined to a span of another or not."""
    ids, mask = (batch[name].numpy(force=True).copy() for name in ("input_ids", "attention_mask"))
    lengths = mask.sum(1)
    inner = [row[1 : length - 1].copy() for row, length in zip(ids, lengths, strict=True)]

    for row, length in enumerate(lengths):
        if length > 2 and random.random() < 0.5:
            others = [_span(inner[random.integers(len(inner))], random)] if random.random() < 0.6 else []
            words = np.concatenate([_span(inner[row], random), *others])[: ids.shape[1] - 2]
            ids[row, len(words) + 1], ids[row, 1 : len(words) + 1] = ids[row, length - 1], words
            mask[row] = np.arange(ids.shape[1]) < len(words) + 2
    device = batch["input_ids"].device
    return {
        "input_ids": torch.from_numpy(ids).to(device),
        "attention_mask": torch.from_numpy(mask).to(device),
    }


def _reframed(
    images: torch.Tensor, random: np.random.Generator, smallest_area: float, largest_area: float = 1
) -> Batch:
    """Crops and mirrors (B, C, H, W)."""
    views = []
    for image in images:
        size = np.array(image.shape[1:])
        stretch = np.exp(random.uniform(-0.1, 0.1) * np.array([1, -1]))
        high, wide = np.clip(
            size * np.sqrt(random.uniform(smallest_area, largest_area)) * stretch, 1, size
        ).astype(int)
        top, left = random.integers(size - (high, wide) + 1)
        view = interpolate(
            image[None, :, top : top + high, left : left + wide], image.shape[1:], mode="bilinear"
        )
        views.append(view.flip(-1) if random.random() < 0.5 else view)
    return {"pixel_values": torch.cat(views)}
