"""Counting multiply-adds."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lissom.nn.gates.skipping import Visit
from lissom.spec import EncoderSpec, PatchSpec


class Use(NamedTuple):
    """How much of each layer each input took, all (B, layers). Token counts include the prefix."""

    entering: Tensor
    read: Tensor  # by the attention
    leaving: Tensor
    heads: Tensor
    mlp: Tensor  # 1 or 0

    @classmethod
    def fixed(cls, spec: EncoderSpec, lengths: Tensor) -> Use:
        """With no gates, for inputs of `lengths` (B,) tokens."""
        entering, leaving = torch.tensor(spec.flow).to(lengths).T[:, None].expand(-1, len(lengths), -1)
        if spec.is_text:
            leaving = 1 + ((leaving - 1) * (lengths[:, None] - 1) / spec.stem.patches).ceil()
            entering = torch.cat([lengths[:, None], leaving[:, :-1]], 1)
        units = lengths.new_tensor([(layer.heads, layer.neurons > 0) for layer in spec.layers])
        return cls(entering, entering, leaving, *units.T[:, None].expand(-1, len(lengths), -1))

    @classmethod
    def chosen(cls, spec: EncoderSpec, visits: Sequence[Visit]) -> Use:
        columns = []
        for layer, visit in zip(spec.layers, visits, strict=True):
            read = visit.present.float().sum(1)
            ones = torch.ones_like(read)
            heads = layer.heads * ones if visit.heads is None else visit.heads.float().sum(1)
            mlp = (layer.neurons > 0) * ones if visit.mlp is None else visit.mlp.float()
            leaving = spec.stem.prefix * ones if layer.tokens == 0 else read
            columns.append(torch.stack([visit.entering.float(), read, leaving, heads, mlp]))
        return cls(*torch.stack(columns, -1))


def merging_weights(spec: EncoderSpec) -> list[int]:
    """Of the grid merge before each layer."""
    return [
        layer.pooled * 4 * before.width * layer.width
        for before, layer in pairwise((spec.layers[0], *spec.layers))
    ]


def unit_weights(spec: EncoderSpec) -> np.ndarray:
    """(layers, 2, 2): the weights of a head, and of a neuron, in the projections up and down."""
    return np.array(
        [
            [
                np.array([layer.group + 2, layer.group]) * layer.width * layer.head_width,
                np.array([1 + spec.glu, 1]) * layer.width,
            ]
            for layer in spec.layers
        ]
    )


def embedding_work(spec: EncoderSpec) -> int:
    stem = spec.stem
    return stem.patches * stem.patch_values * spec.layers[0].width if isinstance(stem, PatchSpec) else 0


def layer_work(spec: EncoderSpec, use: Use) -> Tensor:
    """(B, layers), with what it takes to decide, and to merge tokens."""
    entering, read, leaving, heads, mlp = use
    (head_up, head_down), (neuron_up, neuron_down) = read.new_tensor(unit_weights(spec)).permute(1, 2, 0)
    width, head_width, most_heads, neurons, merges, ranks = read.new_tensor(
        [
            (one.width, one.group * one.head_width, one.heads, one.neurons, one.merge, bool(one.tokens))
            for one in spec.layers
        ]
    ).T
    keys = spec.stem.window**2 or read
    work = heads * (
        head_up * read + head_down * leaving + 2 * head_width * keys * leaving + ranks * head_width * read
    )
    work = work + mlp * neurons * (neuron_up + neuron_down) * leaving
    work = work + read.new_tensor(merging_weights(spec)) * (entering - spec.stem.prefix)
    work = work + merges * 2 * width * (read - leaving) * leaving
    if not spec.gates:
        return work
    attention, mlps, tokens = read.new_tensor([(one.attention, one.mlp, one.tokens) for one in spec.gates]).T
    scoring = 2 * most_heads * head_width + (most_heads + 1) * entering + 2 * (entering - read + 1) * read
    return work + width * (attention * (1 + most_heads) + mlps + tokens * scoring)


def multiply_adds(spec: EncoderSpec, use: Use) -> Tensor:
    """(B,) for the whole model."""
    sizes = [spec.features, *(dense.outputs for dense in spec.head.dense)]
    work = embedding_work(spec) + sum(a * b for a, b in pairwise(sizes)) + layer_work(spec, use).sum(1)
    if "attention" in spec.head.pools:
        pooled, width = use.entering[:, 0] if spec.gates else use.leaving[:, -1], spec.width
        work = work + width * (2 * (width + 1) * pooled + width + 2 * spec.head.attention[1])
    return work


def relative_work(spec: EncoderSpec, use: Use, original: EncoderSpec) -> Tensor:
    """(B,) the share of the `original`'s multiply-adds that each input took."""
    return multiply_adds(spec, use) / multiply_adds(original, Use.fixed(original, use.entering[:, 0]))
