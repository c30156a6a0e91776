"""What each head does on text: means over the queries, with padding left out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lissom.data.batch import Batch, unpadded
from lissom.data.texts import TextPreprocessing
from lissom.inspection.attention import EVERY, Attention, observing
from lissom.inspection.subject import Subject
from lissom.inspection.tally import Tally, cosines, sharpness

LOCAL_REACH = 3
PROBE_TEXTS, PROBE_PERIOD = 8, 50
_FEWEST_QUERIES = 48
_POSITIONAL = ("previous_token", "self", "sink", "local")


class _Block(NamedTuple):
    """Some inputs and queries of a batch. Later keys have no weight."""

    inputs: slice
    queries: slice
    keys: slice
    real: Tensor | None  # (b, 1, q, 1), if there is padding among the queries
    seen: Tensor  # (b, 1, q) how many keys each query sees
    patterns: Tensor  # (q * k, 4) which weights count towards each of _POSITIONAL


def _patterns(queries: slice, keys: int, device: torch.device) -> Tensor:
    query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    key = torch.arange(keys, device=device)
    back = query - key
    near = (back.abs() <= LOCAL_REACH) & (back != 0)
    # The first token has none before it and, in a decoder, no choice.
    return (
        (torch.stack([back == 1, back == 0, back == query, near], 2) & (query > 0)[..., None])
        .flatten(0, 1)
        .float()
    )


def _blocks(mask: Tensor, heads: int, size: int, causal: bool, window: int | None) -> Iterator[_Block]:
    """Of about `size` weights each, for the real tokens `mask` (B, L)."""
    count, length = mask.shape
    span = min(length, max(_FEWEST_QUERIES, size // (heads * length)))
    step = max(1, size // (heads * span * length))
    ends = (mask * torch.arange(1, length + 1, device=mask.device)).amax(1).tolist()
    after = 0 if causal else (mask.sum(1, keepdim=True) - mask.cumsum(1)).clamp(0, window and window - 1)
    seen = mask.cumsum(1).clamp(1, window) + after
    for first, start in product(range(0, count, step), range(0, length, span)):
        if start < (end := max(ends[first : first + step])):
            inputs, queries = slice(first, first + step), slice(start, min(start + span, end))
            keys, real = queries.stop if causal else end, mask[inputs, None, queries, None]
            own = None if real.all() else real.float(), seen[inputs, None, queries].float()
            yield _Block(inputs, queries, slice(keys), *own, _patterns(queries, keys, mask.device))


class TextHeads:
    def __init__(self, subject: Subject, tally: Tally) -> None:
        self._subject, self._tally = subject, tally

    def begin(self, batch: Batch, rows: Sequence[int]) -> None:
        self._mask, self._rows, self._plans = batch["attention_mask"] > 0, rows, dict[object, list[_Block]]()

    def _plan(self, attention: Attention, mask: Tensor) -> Iterable[_Block]:
        """Short texts share one among the layers, since making it would take as long as using it."""
        own = (
            attention.mixed.shape[1],
            attention.block,
            self._subject.is_causal,
            self._subject.layers[attention.layer].window,
        )
        if attention.mask is not None or mask.shape[1] > 256:
            return _blocks(mask, *own)
        if (key := (*own, mask.device)) not in self._plans:
            self._plans[key] = [*_blocks(mask, *own)]
        return self._plans[key]

    def receive(self, attention: Attention) -> None:
        layer, mixed = attention.layer, attention.mixed
        mask = self._mask.to(mixed.device) if attention.mask is None else attention.mask
        sums, grams = [], mixed.new_zeros(len(mask), mixed.shape[1], mixed.shape[1], dtype=torch.float32)
        for block in self._plan(attention, mask):
            weights = attention.weights(block.inputs, block.queries, block.keys)
            weights = weights if block.real is None else weights * block.real
            own, flat = sharpness(weights, block.seen), weights.flatten(2)
            sums.append(
                torch.cat([torch.stack([*own.values()]).sum((1, 3)), (flat @ block.patterns).sum(0).T])
            )
            grams[block.inputs] += flat @ flat.transpose(1, 2)
        totals, lengths = torch.stack(sums).sum(0).numpy(force=True), mask.sum(1).numpy(force=True)
        self._tally.add(layer, dict(zip(own, totals, strict=False)), lengths.sum())
        self._tally.add(
            layer, dict(zip(_POSITIONAL, totals[len(own) :], strict=True)), lengths.sum() - len(mask)
        )
        self._tally.add(layer, {"similarity": cosines(grams).sum(0)}, len(mask))
        drives = (torch.linalg.vector_norm(mixed, dim=-1, dtype=torch.float32) * mask[:, None]).sum(2)
        self._tally.offer(layer, drives.numpy(force=True).T / lengths, self._rows)

    def end(self) -> None:
        pass


def repeated_tokens(
    text: TextPreprocessing, count: int, period: int, seed: int
) -> tuple[np.ndarray, int, int]:
    """Texts (count, L) of random tokens said twice; where they start, and how many there are."""
    before, after = text.framing()
    ordinary, random = text.ordinary_tokens(), np.random.default_rng(seed)
    period = min(period, len(ordinary), (text.positions - len(before) - len(after)) // 2)
    drawn = [random.choice(ordinary, period, replace=False).tolist() for _ in range(count)]
    return np.array([[*before, *ids, *ids, *after] for ids in drawn]), len(before), period


@torch.no_grad()
def copying_scores(subject: Subject, seed: int) -> dict[int, dict[str, np.ndarray]]:
    """How much each head (H,) attends, from a repeated token, to its first use and to what followed that."""
    assert isinstance(subject.preprocessing, TextPreprocessing)
    ids, start, period = repeated_tokens(subject.preprocessing, PROBE_TEXTS, PROBE_PERIOD, seed)
    second, scores = start + period, {}

    def receive(attention: Attention) -> None:
        weights = attention.weights(EVERY, slice(second, second + period), EVERY)
        scores[attention.layer] = {
            "duplicate_token": weights.diagonal(start, 2, 3).mean((0, 2)).numpy(force=True),
            "induction": weights.diagonal(start + 1, 2, 3).mean((0, 2)).numpy(force=True),
        }

    with observing(subject, receive):
        subject.blocks(subject.placed(unpadded(ids)))
    return scores
