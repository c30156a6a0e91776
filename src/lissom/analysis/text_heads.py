"""What each head does on text: means over the queries, with padding left out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lissom.analysis.attention import EVERY, Attention, observing
from lissom.analysis.subject import Subject
from lissom.analysis.tally import Tally, cosines, sharpness
from lissom.data.batch import Batch, unpadded
from lissom.data.texts import TextPreprocessing

LOCAL_REACH = 3
PROBE_TEXTS, PROBE_PERIOD = 8, 50
_FEWEST_QUERIES = 48


def _blocks(attention: Attention, mask: Tensor, causal: bool) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some inputs and queries at a time, with their weights (b, H, q, k). Later keys all have none."""
    count, heads, length, _ = attention.mixed.shape
    queries = min(length, max(_FEWEST_QUERIES, attention.block // (heads * length)))
    step = max(1, attention.block // (heads * queries * length))
    ends = (mask * torch.arange(1, length + 1, device=mask.device)).amax(1).tolist()
    for first, start in product(range(0, count, step), range(0, length, queries)):
        if start < (end := max(ends[first : first + step])):
            inputs, asking = slice(first, first + step), slice(start, min(start + queries, end))
            yield inputs, asking, attention.weights(inputs, asking, slice(asking.stop if causal else end))


def _offset(weights: Tensor, start: int, offset: int) -> Tensor:
    """Each input's and head's weight (b, H) on the key that is `offset` after each query, summed."""
    return weights.diagonal(start + offset, 2, 3).sum(2)


class TextHeads:
    def __init__(self, subject: Subject, tally: Tally) -> None:
        self._subject, self._tally = subject, tally

    def begin(self, batch: Batch, rows: Sequence[int]) -> None:
        self._mask, self._rows = batch["attention_mask"] > 0, rows

    def receive(self, attention: Attention) -> None:
        layer, mixed, causal = attention.layer, attention.mixed, self._subject.is_causal
        mask = self._mask.to(mixed.device) if attention.mask is None else attention.mask
        real, lengths = mask.float(), mask.sum(1, keepdim=True)
        keys = mask.cumsum(1) if causal else lengths.expand_as(mask)
        keys = keys.clamp(1, self._subject.layers[layer].window)
        own, later = (defaultdict[str, Tensor](lambda: real.new_zeros(())) for _ in range(2))
        gram = real.new_zeros(len(mask), mixed.shape[1], mixed.shape[1])
        for inputs, queries, weights in _blocks(attention, mask, causal):
            if not mask[inputs, queries].all():
                weights = weights * real[inputs, None, queries, None]
            for name, values in sharpness(weights, keys[inputs, None, queries]).items():
                own[name] = own[name] + values.sum((0, 2))
            gram[inputs] += weights.flatten(2) @ weights.flatten(2).transpose(1, 2)
            # The first token has none before it and, in a decoder, no choice.
            start = max(queries.start, 1)
            weights = weights[:, :, start - queries.start :]
            near = {
                offset: _offset(weights, start, offset)
                for offset in range(-LOCAL_REACH, 1 if causal else LOCAL_REACH + 1)
            }
            scores = {"previous_token": near[-1], "self": near.pop(0), "sink": weights[..., 0].sum(2)}
            for name, values in (scores | {"local": torch.stack([*near.values()]).sum(0)}).items():
                later[name] = later[name] + values.sum(0)
        self._tally.add(layer, own, int(lengths.sum()))
        self._tally.add(layer, later, int(lengths.sum()) - len(mask))
        self._tally.add(layer, {"similarity": cosines(gram).sum(0)}, len(mask))
        drives = (mixed.float().norm(dim=-1) * real[:, None]).sum(2) / lengths
        self._tally.offer(layer, drives.T.numpy(force=True), self._rows)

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
def probe_copying(subject: Subject, seed: int) -> dict[int, dict[str, np.ndarray]]:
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
