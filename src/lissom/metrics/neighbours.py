"""How an embedder's vectors (N, D) find one another. No input is a neighbour of one in its own group (N,)."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

NEIGHBOURS = 10
# A neighbour's vote falls by a factor of e with each such step down in cosine, as in DINO's evaluation.
_VOTE_TEMPERATURE = 0.07


def _cosines(queries: Tensor, gallery: Tensor, groups: np.ndarray | None) -> Iterator[Tensor]:
    """Some rows (B, N) at a time, with minus infinity within a group."""
    own = torch.arange(len(gallery)) if groups is None or len(set(groups)) < 2 else torch.from_numpy(groups)
    gallery = functional.normalize(gallery)
    for rows, members in zip(functional.normalize(queries).split(512), own.split(512), strict=True):
        yield (rows @ gallery.T).masked_fill(members[:, None] == own, -math.inf)


def nearest(queries: Tensor, gallery: Tensor, groups: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Cosines and rows (N, 10) of the `gallery` that are nearest to each query."""
    found = [part.topk(min(NEIGHBOURS, len(gallery) - 1)) for part in _cosines(queries, gallery, groups)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def votes(vectors: Tensor, labels: np.ndarray, classes: int, groups: np.ndarray | None) -> Tensor:
    """Each class's share (N, classes) among each input's neighbours."""
    cosines, rows = nearest(vectors, vectors, groups)
    weights = (cosines / _VOTE_TEMPERATURE).softmax(1)
    return torch.zeros(len(vectors), classes).scatter_add(1, torch.from_numpy(labels)[rows], weights)


def recalls(outputs: Tensor, original: Tensor, groups: np.ndarray | None) -> np.ndarray:
    """Of the original's neighbours, the share (N,) that a new query finds among the original's vectors."""
    (_, found), (_, wanted) = nearest(outputs, original, groups), nearest(original, original, groups)
    return (found[:, :, None] == wanted[:, None]).any(2).float().mean(1).numpy()


def kept(outputs: Tensor, original: Tensor, groups: np.ndarray | None) -> np.ndarray:
    """nDCG@10 (N,) of each input's new neighbours: 1 for the original's, and 0 on average for any others.

    A neighbour's gain is how much nearer the original has it than the average input. An index may mix new
    vectors with the original's, so this is the worse of searching among either.
    """
    scores = []
    discounts = 1 / torch.arange(2, 2 + min(NEIGHBOURS, len(outputs) - 1)).log2()
    pairs = (original, original), (outputs, outputs), (outputs, original)
    for true, new, mixed in zip(*(_cosines(*pair, groups) for pair in pairs), strict=True):
        others = true.isfinite()
        gains = (true - true.where(others, math.nan).nanmean(1, keepdim=True)).where(others, 0)
        best, *found = (
            gains.gather(1, cosines.topk(len(discounts)).indices) @ discounts
            for cosines in (true, new, mixed)
        )
        scores.append(((torch.minimum(*found) + 1e-9) / (best + 1e-9)).clamp(-1, 1))
    return torch.cat(scores).double().numpy()
