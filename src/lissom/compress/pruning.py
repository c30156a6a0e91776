"""Structured pruning of heads, neurons, sublayers and classes, with a least-squares refit as in OSSCAR."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from lissom.models.anatomy import of_encoder
from lissom.models.importance import Usage
from lissom.nn import DenseSpec, Encoder, EncoderSpec, LayerSpec
from lissom.training.ridge import solve_ridge

_RIDGE = 0.05
_LEAST_RIDGE = 1e-4  # well above the rounding of fp32


@dataclass(frozen=True)
class Ranking:
    """A sublayer's units from the most needed to the least."""

    order: np.ndarray  # (units,)
    gains: np.ndarray  # (units,) the divergence that each one saves, given those before it


def widths(layers: Sequence[LayerSpec]) -> dict[str, int]:
    """The units of each sublayer, by its name."""
    return {
        f"blocks.{index}.{kind}": units
        for index, layer in enumerate(layers)
        for kind, units in (("attention", layer.heads), ("mlp", layer.neurons))
    }


def with_widths(layers: Sequence[LayerSpec], units: Sequence[int]) -> tuple[LayerSpec, ...]:
    """`units` are in the order of `widths`. A layer left with no attention stops reducing tokens."""
    return tuple(
        replace(
            layer,
            heads=heads,
            neurons=neurons,
            tokens=layer.tokens if heads else None,
            merge=layer.merge and heads > 0,
        )
        for layer, heads, neurons in zip(layers, units[::2], units[1::2], strict=True)
    )


def with_units(spec: EncoderSpec, counts: Mapping[str, int]) -> EncoderSpec:
    """The spec with this many units in the sublayers that are named."""
    return replace(spec, layers=with_widths(spec.layers, list((widths(spec.layers) | dict(counts)).values())))


def rank(usage: Usage) -> Ranking:
    fisher = usage.fisher.double().numpy()
    if len(fisher) != len(usage.pull):  # heads
        order = np.argsort(-fisher, kind="stable")
        return Ranking(order, fisher[order])
    # A neuron is worth only what the refit cannot rebuild from the bias and the neurons before it.
    # Pivoted Cholesky takes, each time, the one with the most of that left.
    gram = (usage.gram.double() / usage.gram[-1, -1]).numpy()
    covariance = gram[:-1, :-1] - np.outer(gram[-1, :-1], gram[-1, :-1])
    # A neuron that swamps a norm on a few tokens has no gradient there, yet cannot be spared.
    # So it is also weighed by the gradient at it over all tokens.
    weight = np.sqrt((fisher / (gram.diagonal()[:-1] + 1e-30) + usage.pull.double().numpy()) / 2)
    factor, pivots, independent, _ = lapack.dpstrf(covariance * np.outer(weight, weight))
    return Ranking(pivots - 1, np.where(np.arange(len(fisher)) < independent, factor.diagonal() ** 2, 0))


def refit(weight: Tensor, bias: Tensor, gram: Tensor, channels: Tensor) -> tuple[Tensor, Tensor]:
    """The layer on `channels` (kept,) alone that is nearest, in least squares, to `weight` (out, in)."""
    rows = float(gram[-1, -1])
    gram, weight = gram.to(weight.device, torch.float32), weight.float()
    mean, kept = gram[-1, :-1] / rows, weight[:, channels]
    removed = torch.ones_like(mean, dtype=torch.bool).index_fill(0, channels, False).nonzero()[:, 0]
    if len(channels):
        covariance = gram[channels, :-1].div_(rows).addr_(mean[channels], mean, alpha=-1)
        own = covariance[:, channels]
        # Solving for the change, with a ridge, leaves the old weights wherever the sample says nothing.
        ridge = max(_RIDGE * len(channels) / rows, _LEAST_RIDGE) * own.diagonal().mean() + 1e-20
        kept = kept + solve_ridge(own, covariance[:, removed] @ weight[:, removed].T, ridge).T
    return kept.contiguous(), (bias + weight @ mean - kept @ mean[channels]).float()


@torch.no_grad()
def cut(
    model: Encoder, keep: Mapping[str, Sequence[int]], usage: Mapping[str, Usage] | None = None
) -> Encoder:
    """A model with only the units in `keep` of the sublayers named there, refitted if `usage` is given.

    Cut before reducing tokens: a layer with no attention cannot rank them.
    """
    sublayers, weights, kept = of_encoder(model).sublayers, model.state_dict(), dict(model.kept)
    units = widths(model.spec.layers)
    for name, chosen in keep.items():
        sublayer, (up,) = sublayers[name], sublayers[name].up
        chosen = sorted(map(int, chosen))
        # The rows of `up` are queries, keys and values; or neurons, after any gates.
        inner, attends = sublayer.down.in_features, name.endswith("attention")
        sizes = (
            [inner, *[(up.out_features - inner) // 2] * 2]
            if attends
            else [inner] * (up.out_features // inner)
        )
        parts = torch.arange(up.out_features, device=model.device).split(sizes)
        channels, *others = (part.view(sublayer.units, -1)[chosen].flatten() for part in parts)
        rows = torch.cat([channels, *others])
        down = sublayer.down.weight[:, channels], sublayer.down.bias.detach()
        if usage:
            down = refit(sublayer.down.weight, sublayer.down.bias, usage[name].gram, channels)
        weights |= {f"{name}.up.weight": up.weight[rows], f"{name}.up.bias": up.bias[rows]}
        weights |= {
            f"{name}.down.weight": down[0],
            f"{name}.down.bias" if chosen else f"{name}.bias": down[1],
        }
        if (bias := f"{name}.position_bias") in weights:
            weights[bias] = weights[bias][chosen]
        kept[name] = [kept.get(name, range(sublayer.units))[unit] for unit in chosen]
        units[name] = len(chosen)
    return Encoder(
        replace(model.spec, layers=with_widths(model.spec.layers, list(units.values()))), weights, kept
    )


def keep_classes(model: Encoder, places: Sequence[int]) -> Encoder:
    """A model with only these outputs."""
    head, last = model.spec.head, len(model.head) - 1
    weights = {f"head.{last}.{name}": x[list(places)] for name, x in model.head[last].state_dict().items()}
    return model.changed(weights, head=replace(head, dense=(*head.dense[:-1], DenseSpec(len(places)))))
