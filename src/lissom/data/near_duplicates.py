"""Groups inputs that are not independent, such as texts from one template or frames of one video."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch.nn import functional

from lissom.data.pool import Pool
from lissom.data.splits import strata_of
from lissom.data.texts import TextPreprocessing

# Pairs of rows (E,) each, and whether (E,) they are so alike that a chain of such pairs is one group.
Links = tuple[np.ndarray, np.ndarray, np.ndarray]

# Jaccard similarities of words and their pairs, for a link and a chain. One word changed in seven is 0.65.
_TEXTS_ALIKE, _TEXTS_CHAINED = 0.5, 0.8
_HASHES, _HASHES_A_BAND = 128, 4
# What is in more of the texts than this, such as a prompt or a signature, says nothing of any two.
_COMMON = 0.2
# Correlations of thumbnails, likewise. A link takes the first at which pairs stand out from those just below.
_PHOTOS_ALIKE, _PHOTOS_CHAINED = (0.9, 0.95, 0.98, 0.995), 0.98
_THUMBNAIL = 12
# Fewer values than this are often alike by chance.
_LEAST_VALUES = 64
# Chinese, Japanese and Korean go by the character.
_WORD = re.compile(r"[^\W\u2e80-\ud7ff]+|\w")
_CODE = re.compile(r"\d+|(?=.*\d).{5,}")


def groups_of(*pools: Pool) -> list[np.ndarray]:
    """For each pool, a number (N,) for each input, which its near-duplicates in any of them share.

    Pairs go by their first text.
    """
    takes, inputs = pools[0].preprocessing, [item for pool in pools for item in pool.inputs]
    places = np.arange(len(inputs))
    if isinstance(takes, TextPreprocessing):
        inputs = [*map(takes.query_of, inputs)]
        places = strata_of(ids.tobytes() for ids in inputs)
        inputs = [inputs[row] for row in np.unique(places, return_index=True)[1]]
    found = _text_links(inputs, takes) if isinstance(takes, TextPreprocessing) else _photo_links(inputs)
    groups = _clustered(len(inputs), list(found))[places] if len(inputs) > 1 else places
    return np.split(groups, np.cumsum([len(pool) for pool in pools])[:-1])


def _clustered(count: int, found: list[Links]) -> np.ndarray:
    """Each input joins the first leader that it is linked to, since chains of loose links would join all."""
    if not found:
        return np.arange(count)
    earlier, later, chained = map(np.concatenate, zip(*found, strict=True))
    leaders = np.arange(count)
    for first, second in np.unique(np.stack([earlier, later], 1), axis=0).tolist():
        if leaders[first] == first and leaders[second] == second:
            leaders[second] = first
    ends = np.concatenate([[leaders, np.arange(count)], [earlier[chained], later[chained]]], 1)
    joined = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count))
    return csgraph.connected_components(joined, directed=False)[1].astype(np.int64)


def _text_links(texts: Sequence[np.ndarray], takes: TextPreprocessing) -> Iterator[Links]:
    """By MinHash (Broder), on words and pairs of them. Any run of numbers and codes is the same word."""

    def shingles(ids: np.ndarray) -> set[int]:
        codes = ids.tolist()
        if takes.tokenizer and (words := _WORD.findall(takes.decoded(ids).lower())):
            masked = [word for word, _ in groupby("#" if _CODE.fullmatch(word) else word for word in words)]
            # Texts that are all numbers would all be one.
            codes = [zlib.crc32(word.encode()) for word in (masked if masked[2:] else words)]
        return {*codes, *map(hash, pairwise([-2, *codes, -2]))}

    each = [*map(shingles, texts)]
    counts = Counter(shingle for own in each for shingle in own)
    common = {shingle for shingle, count in counts.items() if count > max(_COMMON * len(texts), 2)}
    factors = np.random.default_rng(0).integers(2**62, size=_HASHES, dtype=np.uint64) * 2 + 1
    signatures = np.empty((len(texts), _HASHES), np.uint32)
    for signature, own in zip(signatures, each, strict=True):
        values = np.fromiter(own - common or own, np.int64).view(np.uint64) + np.uint64(2**40)
        signature[:] = ((values[:, None] * factors) >> np.uint64(32)).min(0)
    for band in np.split(signatures, _HASHES // _HASHES_A_BAND, 1):
        _, firsts, buckets = np.unique(band, axis=0, return_index=True, return_inverse=True)
        later = np.flatnonzero(firsts[buckets] != np.arange(len(texts)))
        earlier = firsts[buckets[later]]
        alike = (signatures[earlier] == signatures[later]).mean(1)
        linked = alike >= _TEXTS_ALIKE
        yield earlier[linked], later[linked], alike[linked] >= _TEXTS_CHAINED


def _thumbnail(item: np.ndarray) -> torch.Tensor:
    values = torch.from_numpy(item.astype(np.float32))
    if values.ndim == 3:
        return functional.adaptive_avg_pool2d(values, _THUMBNAIL).flatten()
    return functional.adaptive_avg_pool1d(values.reshape(1, -1), min(item.size, 3 * _THUMBNAIL**2))[0]


def _photo_links(photos: Sequence[np.ndarray]) -> Iterator[Links]:
    if photos[0].size < _LEAST_VALUES or photos[0].dtype == np.int64:
        return
    small = torch.stack([*map(_thumbnail, photos)])
    small = small - small.mean(1, keepdim=True)
    # What all have in common, such as the view of a fixed camera, says nothing of any two.
    small = functional.normalize(small - small.mean(0))
    levels, pairs, nearest = torch.tensor(_PHOTOS_ALIKE), torch.zeros(2, len(_PHOTOS_ALIKE)), []
    for start in range(0, len(small), 512):
        alike = (small[start : start + 512] @ small.T).tril(start - 1)
        pairs += (
            alike[alike >= 2 * levels[0] - 1][:, None, None] >= torch.stack([levels, 2 * levels - 1])
        ).sum(0)
        # The nearest earlier ones suffice, and bound the links among thousands of like frames.
        nearest.append(alike.topk(min(64, len(small))))
    # Simple pictures, such as digits, are often alike by chance, and then more often a little less alike.
    level = min(levels[pairs[0] > 0.6 * pairs[1]].tolist(), default=_PHOTOS_ALIKE[-1])
    alike, earlier = map(torch.cat, zip(*nearest, strict=True))
    later, linked = torch.arange(len(alike))[:, None].expand_as(alike), alike >= level
    yield earlier[linked].numpy(), later[linked].numpy(), alike[linked].numpy() >= _PHOTOS_CHAINED
