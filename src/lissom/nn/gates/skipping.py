"""Ways to run a gated block, which give the same answers.

`Masking` computes everything, so that gates have gradients. `Packed` is what a graph can state: it skips
tokens and sublayers, and masks heads. `Exact` computes nothing that a gate turned off.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.nn.block import Attention, Layout, Mlp
from lissom.nn.gates.policy import Choice, size_bias
from lissom.nn.gates.ragged import Ragged, folded
from lissom.nn.packing import Packing, packing_of
from lissom.nn.tokens import take
from lissom.spec import EncoderSpec


class Visit(NamedTuple):
    """What one block did for each input."""

    entering: Tensor  # (B,) tokens
    present: Tensor  # (B, L) 1 for each token that it read
    origins: Tensor  # (B, L) where those were in the input
    heads: Tensor | None  # (B, H)
    mlp: Tensor | None  # (B,)


def _bias(part: Attention, tokens: Ragged, asking: int | None) -> Tensor:
    """(B, 1 or H, 1 or askers, L)."""
    bias, distances = size_bias(tokens.sizes)[:, None, None], part.distance_bias(tokens.origins)
    return bias if distances is None else bias + distances[:, :, :asking]


def _by_head(part: Attention, mixed: Tensor, heads: Tensor | None) -> Tensor:
    """(B, N, H * d) with nothing from the heads that are off."""
    return mixed if heads is None else mixed * heads.repeat_interleave(part.layer.head_width, 1)[:, None]


def _mixed(
    part: Attention, projected: Tensor, tokens: Ragged, heads: Tensor | None, asking: int | None
) -> Tensor:
    query, key, value = projected.split(part.inner, -1)
    query, key, value = map(part.by_head, (query[:, :asking] if asking else query, key, value))
    return _by_head(part, part.mix(query, key, value, _bias(part, tokens, asking)), heads)


class Masking:
    """Computes every sublayer and masks what is off. Each method gives its change (B, L, D).

    Only the first `asking` tokens ask, if that is given.
    """

    multiple: int | None = None

    def mlp(self, part: Mlp, tokens: Ragged, used: Tensor | None) -> Tensor:
        change = part.change(tokens.x)
        return change if used is None else change * used[:, None, None]

    def attention(self, part: Attention, tokens: Ragged, heads: Tensor | None, asking: int | None) -> Tensor:
        query, key, value = map(part.by_head, part.up(part.entering(tokens.x)).split(part.inner, -1))
        logits = (query[:, :, :asking] * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        if (distances := part.distance_bias(tokens.origins)) is not None:
            logits = logits + distances[:, :, :asking]
        # Sizes multiply the weights, since their logarithm has no gradient at 0.
        weights, sizes = logits.softmax(-1), tokens.sizes[:, None, :, None]
        sums = weights @ torch.cat([value * sizes, sizes.expand(-1, value.shape[1], -1, -1)], -1)
        mixed = (sums[..., :-1] / sums[..., -1:].clamp_min(1e-20)).transpose(1, 2).flatten(2)
        change = part.down(_by_head(part, mixed, heads))
        return change if heads is None else change * (1 - (1 - heads).prod(1))[:, None, None]


class Padded(Masking):
    """Masking with fused attention, and no gradient for the gates."""

    def attention(self, part: Attention, tokens: Ragged, heads: Tensor | None, asking: int | None) -> Tensor:
        return part.down(_mixed(part, part.up(part.entering(tokens.x)), tokens, heads, asking))


class Packed(Masking):
    """Computes only the tokens in use, and each input's first, since no tensor may be empty."""

    # A runtime builds new kernels for each shape that it meets.
    multiple = 8

    def __init__(self) -> None:
        self._known: tuple[Tensor, Packing] | None = None

    def _packing(self, tokens: Ragged, used: Tensor | None) -> Packing:
        if used is not None:
            first = torch.arange(tokens.x.shape[1], device=used.device) == 0
            return packing_of((tokens.sizes > 0) & ((used[:, None] > 0) | first))
        if self._known is None or self._known[0] is not tokens.sizes:
            self._known = tokens.sizes, packing_of(tokens.sizes > 0)
        return self._known[1]

    def mlp(self, part: Mlp, tokens: Ragged, used: Tensor | None) -> Tensor:
        packing = self._packing(tokens, used)
        change = packing.unpack(part.change(packing.pack(tokens.x)))
        return change if used is None else change * used[:, None, None]

    def attention(self, part: Attention, tokens: Ragged, heads: Tensor | None, asking: int | None) -> Tensor:
        used = None if heads is None else heads.amax(1)
        packing = self._packing(tokens, used)
        mixed = _mixed(
            part, packing.unpack(part.up(part.entering(packing.pack(tokens.x)))), tokens, heads, asking
        )
        change = part.down(mixed) if asking else packing.unpack(part.down(packing.pack(mixed)))
        return change if used is None else change * used[:, None, None]


class Exact(Masking):
    """Also skips single heads. Inputs that chose the same heads share their matrix products."""

    multiple = 1

    def mlp(self, part: Mlp, tokens: Ragged, used: Tensor | None) -> Tensor:
        mask = tokens.sizes > 0 if used is None else (tokens.sizes > 0) & (used[:, None] > 0)
        return torch.zeros_like(tokens.x).index_put_((mask,), part.change(tokens.x[mask]).to(tokens.x.dtype))

    def attention(self, part: Attention, tokens: Ragged, heads: Tensor | None, asking: int | None) -> Tensor:
        x, width = tokens.x, part.layer.head_width
        patterns = [[1] * part.layer.heads] * len(x) if heads is None else heads.tolist()
        lengths, bias = (tokens.sizes > 0).sum(1).tolist(), _bias(part, tokens, asking).to(x.dtype)
        change = torch.zeros_like(x[:, :asking])
        for pattern in {tuple(pattern) for pattern in patterns if any(pattern)}:
            members = [row for row, own in enumerate(patterns) if tuple(own) == pattern]
            chosen = slice(None) if all(pattern) else [head for head, on in enumerate(pattern) if on]
            up = (
                one.unflatten(0, (3, -1, width))[:, chosen].flatten(0, 2)
                for one in (part.up.weight, part.up.bias)
            )
            packed = functional.linear(
                part.entering(torch.cat([x[row, : lengths[row]] for row in members])), *up
            )
            mixed = []
            for row, own in zip(members, packed.split([lengths[row] for row in members]), strict=True):
                query, key, value = own.view(1, len(own), 3, -1, width).permute(2, 0, 3, 1, 4)
                own_bias = bias[
                    row, None, chosen if bias.shape[1] > 1 else slice(None), : len(own), : len(own)
                ]
                mixed.append(part.mix(query[:, :, :asking], key, value, own_bias)[0])
            down = part.down.weight.unflatten(1, (-1, width))[:, chosen].flatten(1)
            changes = functional.linear(torch.cat(mixed), down, part.down.bias).split([*map(len, mixed)])
            for row, own in zip(members, changes, strict=True):
                change[row, : len(own)] = own
        return change


def through_block(
    spec: EncoderSpec, index: int, block: Any, tokens: Ragged, choice: Choice, way: Masking
) -> Ragged:
    attention, mlp = block.attention, block.mlp
    asking = spec.stem.prefix if spec.layers[index].tokens == 0 else None
    change = (
        way.attention(attention, tokens, choice.heads, asking)
        if isinstance(attention, Attention)
        else attention.bias
    )
    tokens = tokens.first(asking) if asking else tokens
    tokens = tokens._replace(x=attention.leaving(tokens.x, change))
    change = way.mlp(mlp, tokens, choice.mlp) if isinstance(mlp, Mlp) else mlp.bias
    return tokens._replace(x=mlp.leaving(tokens.x, change))


def through_gates(
    spec: EncoderSpec,
    blocks: Iterable[tuple[nn.Module, nn.Module]],
    x: Tensor,
    layout: Layout,
    way: Masking,
    noise: torch.Generator | None,
) -> tuple[Tensor, Layout, list[Visit]]:
    """From a stem's tokens to a readout's, by way of `blocks` and their policies."""
    tokens, prefix, visits = Ragged.of(x, layout), spec.stem.prefix, []
    for index, (block, policy) in enumerate(blocks):
        choice, entering = policy(tokens.x, tokens.sizes, noise), tokens.present.float().sum(1)
        if choice.tokens is not None:
            tokens = folded(tokens, choice.tokens, prefix, way.multiple)
        visits.append(Visit(entering, tokens.present, tokens.origins, choice.heads, choice.mlp))
        tokens = through_block(spec, index, block, tokens, choice, way)
    if spec.head.reads_only_class:
        return tokens.x, Layout(), visits
    # Each place of the input gets the token that holds it, so the readout knows nothing of gates.
    x = take(tokens.x, tokens.homes)
    return (x if layout.text is None else layout.text.pack(x)), Layout(text=layout.text), visits
