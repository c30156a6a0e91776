"""One transformer block.

Image tokens are (B, N, D): batch, tokens, width. Text tokens are (1, T, D), with no padding among them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lissom.nn import packing, tokens, windows
from lissom.nn.activations import ACTIVATIONS
from lissom.nn.attending import attend, logits, rotated
from lissom.nn.norms import norm_of
from lissom.nn.patch_merging import PatchMerging
from lissom.spec import EncoderSpec, WordSpec

# Of a query, the tokens whose attention ranks a document's.
_QUERY_TOKENS = 24


class Layout(NamedTuple):
    """What each token stands for: merged patches, or a place in a text."""

    sizes: Tensor | None = None  # (B, N, 1) the patches in each, once some are merged
    homes: Tensor | None = None  # (B, patches) the token that holds each patch, where the output needs it
    text: packing.Packing | None = None
    query: Tensor | None = None  # (B, L) the places of a pair's first text, where that ranks the others
    rotations: tuple[tuple[Tensor, Tensor], ...] = ()  # for each table, cosines and sines (B, N, d / 2)

    @property
    def size_bias(self) -> Tensor | None:
        """(B, 1, 1, N): a merged token draws the attention that its patches would have drawn together."""
        return None if self.sizes is None else self.sizes.log().transpose(1, 2)[:, None]


class Residual(nn.Module):
    """A sublayer's norm, which comes before it or after its sum."""

    def __init__(self, spec: EncoderSpec, index: int, norm: bool = True) -> None:
        super().__init__()
        self.layer, self.norm_after = spec.layers[index], spec.norm_after
        self.norm = norm_of(spec, self.layer.width, norm)

    def entering(self, x: Tensor) -> Tensor:
        return x if self.norm_after else self.norm(x)

    def leaving(self, x: Tensor, change: Tensor) -> Tensor:
        return self.norm(x + change) if self.norm_after else x + change


class Removed(Residual):
    """What is left of a sublayer that was cut away: its mean output."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__(spec, index, norm=spec.norm_after)
        self.bias = nn.Parameter(torch.empty(self.layer.width))

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        return self.leaving(x, self.bias), layout


class Mlp(Residual):
    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__(spec, index)
        self.activation, self.glu = spec.activation, spec.glu
        self.up = nn.Linear(self.layer.width, self.layer.neurons * (1 + spec.glu))
        self.down = nn.Linear(self.layer.neurons, self.layer.width)

    def change(self, x: Tensor) -> Tensor:
        hidden, activate = self.up(self.entering(x)), ACTIVATIONS[self.activation]
        if self.glu:
            gate, plain = hidden.split(self.layer.neurons, -1)
            return self.down(activate(gate) * plain)
        return self.down(activate(hidden))

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        return self.leaving(x, self.change(x)), layout


class Attention(Residual):
    """What every kind of attention has: projections, norms of heads, rotations and shared keys."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__(spec, index, norm=spec.first_norm or index > 0)
        layer = self.layer
        self.shared = layer.heads * layer.head_width
        self.inner = layer.group * self.shared
        self.up = nn.Linear(layer.width, self.inner + 2 * self.shared)  # query, key, value
        self.down = nn.Linear(self.inner, layer.width)
        self.query_norm, self.key_norm = (norm_of(spec, layer.head_width, spec.head_norm) for _ in range(2))

    def parts(self, projected: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
        """`up`'s outputs (B, N, ...) -> queries, keys and values, each (B, N, inner)."""
        query, key, value = projected.split([self.inner, self.shared, self.shared], -1)
        if layout.rotations:
            query, key = (
                rotated(norm(self._heads(x)), *layout.rotations[self.layer.rotary]).flatten(2)
                for norm, x in ((self.query_norm, query), (self.key_norm, key))
            )
        if self.layer.group > 1:
            key, value = (torch.cat([self._heads(x)] * self.layer.group, 3).flatten(2) for x in (key, value))
        return query, key, value

    def _heads(self, x: Tensor) -> Tensor:
        width = self.layer.head_width
        return x.reshape(x.shape[0], x.shape[1], int(x.shape[2]) // width, width)

    def by_head(self, x: Tensor) -> Tensor:
        """(B, N, inner) -> (B, heads, N, d)."""
        return self._heads(x).transpose(1, 2)

    def distance_bias(self, places: Tensor) -> Tensor | None:
        """(B, heads or 1, N, N) for tokens at `places` (B, N) in a text, if their distances matter."""
        return None

    @staticmethod
    def mix(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """(B, heads, N, d) each -> (B, N, heads * d)."""
        return attend(query, key, value, bias).transpose(1, 2).flatten(2)


class Selector(nn.Module):
    """Chooses the tokens that go on. A module, so that a hook can watch the choice."""

    def __init__(self, prefix: int, count: int, merging: bool) -> None:
        super().__init__()
        self.prefix, self.count, self.merging = prefix, count, merging

    def forward(self, x: Tensor, scores: Tensor) -> tokens.Selection:
        return tokens.select(x, scores, self.prefix, self.count, self.merging)


class ImageAttention(Attention):
    """Attention with keys and values from all tokens, and queries from the kept ones only."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__(spec, index)
        self.prefix, self.class_reads = spec.stem.prefix, "class" in spec.head.pools
        self.selector = (
            Selector(self.prefix, self.layer.tokens, self.layer.merge) if self.layer.tokens else None
        )

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        query, key, value = self.parts(self.up(self.entering(x)), layout)
        key, value, bias = self.by_head(key), self.by_head(value), layout.size_bias
        if self.layer.tokens == 0:
            x, query, layout = x[:, : self.prefix], query[:, : self.prefix], Layout()
        elif self.selector:
            reader = self.by_head(query[:, :1] if self.class_reads else query.mean(1, keepdim=True))
            selection = self.selector(x, tokens.contribution(reader, key, value, bias))
            homes = (
                None
                if layout.homes is None
                else tokens.destinations(selection, x.shape[1]).gather(1, layout.homes)
            )
            x, sizes = tokens.reduce(x, layout.sizes, selection)
            rotations = tuple(
                (tokens.take(cos, selection.kept), tokens.take(sin, selection.kept))
                for cos, sin in layout.rotations
            )
            query, layout = tokens.take(query, selection.kept), Layout(sizes, homes, rotations=rotations)
        return self.leaving(x, self.down(self.mix(self.by_head(query), key, value, bias))), layout


class WindowAttention(Attention):
    """Attention within square windows of the grid, as in Swin."""

    order: Tensor
    back: Tensor
    apart: Tensor
    offsets: Tensor

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__(spec, index)
        side, grid = spec.stem.window, spec.grids[index]
        self.shift = spec.shift(index)
        self.position_bias = nn.Parameter(torch.empty(self.layer.heads, 2 * side - 1, 2 * side - 1))
        order, apart = windows.arrangement(grid, side, self.shift, torch.device("cpu"))
        fixed = {
            "order": order,
            "back": order.argsort(),
            "apart": apart,
            "offsets": windows.offsets(side, order.device),
        }
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)
        self.windows, self.area = len(apart), side * side

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        heads, width = self.layer.heads, self.layer.head_width
        bias = (
            self.position_bias.flatten(1)
            .index_select(1, self.offsets.flatten())
            .view(1, heads, self.area, self.area)
        )
        # Windows go with the batch, unless each needs a bias of its own: then they go with the heads.
        groups = self.windows * heads if self.shift else heads
        if self.shift:
            bias = (bias + self.apart).view(1, groups, self.area, self.area)
        query, key, value = (
            self.by_head(part.reshape(-1, self.area, self.inner)).reshape(-1, groups, self.area, width)
            for part in self.parts(self.up(self.entering(x.index_select(1, self.order))), layout)
        )
        mixed = attend(query, key, value, bias).reshape(-1, heads, self.area, width)
        change = self.down(mixed.transpose(1, 2).reshape(-1, self.windows * self.area, self.inner))
        return self.leaving(x, change.index_select(1, self.back)), layout


class TextAttention(Attention):
    """Attention over packed texts, which are padded only for the product of queries and keys."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__(spec, index)
        assert isinstance(spec.stem, WordSpec)
        self.reach, self.causal, self.class_reads = spec.stem.reach, spec.causal, "class" in spec.head.pools
        if self.reach:
            self.position_bias = nn.Parameter(torch.empty(self.layer.heads, 2 * self.reach + 1))

    def distance_bias(self, places: Tensor) -> Tensor | None:
        if not (self.reach or self.causal or self.layer.local):
            return None
        ahead, local = places[:, None] - places[:, :, None], self.layer.local
        if self.reach:
            return self.position_bias[:, ahead.clamp(-self.reach, self.reach) + self.reach].transpose(0, 1)
        unseen = ahead >= (1 if self.causal else local)
        return (unseen | (ahead <= -local) if local else unseen)[:, None] * packing.HIDDEN

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        text = layout.text
        assert text is not None
        parts = self.parts(text.unpack(self.up(self.entering(x))), layout)
        query, key, value = map(self.by_head, parts)
        mask_bias = (~text.mask[:, None, None]).to(query.dtype) * packing.HIDDEN
        distances = self.distance_bias(torch.arange(text.mask.shape[1], device=x.device)[None])
        bias = mask_bias if distances is None else mask_bias + distances.to(query.dtype)
        mixed = self.mix(query, key, value, bias)
        if self.layer.tokens is not None:
            scores = None
            if self.layer.tokens and layout.query is not None:
                scores = self._read_by_query(parts[0], key, mask_bias, text, layout.query)
            elif self.layer.tokens:
                readers = (text.mask & (text.positions == 0) if self.class_reads else text.mask).to(
                    query.dtype
                )
                reader = (readers / readers.sum(1, keepdim=True))[:, None, None] @ query
                scores = tokens.contribution(reader, key, value, mask_bias)
            before, text = text, packing.narrowed(text, self.layer.tokens, scores)
            x = x.flatten(0, 1)[text.pack(before.slots)]
        return self.leaving(x, self.down(text.pack(mixed))), layout._replace(text=text)

    def _read_by_query(
        self, queries: Tensor, key: Tensor, bias: Tensor, text: packing.Packing, query: Tensor
    ) -> Tensor:
        """Scores (B, L): the attention that a document's tokens draw from the query's, which come first."""
        steps = torch.arange(_QUERY_TOKENS, device=key.device)
        asking = steps < (query & text.mask).long().sum(1, keepdim=True)
        readers = tokens.take(queries, text.mask.long().argmax(1, keepdim=True) + steps * asking.long())
        weights = logits(self.by_head(readers), key, bias).softmax(-1).mean(1)
        drawn = (weights * asking[..., None].to(weights.dtype)).sum(1)
        # A word's neighbours hold what is said about it.
        around = nn.functional.avg_pool1d((drawn * (~query).to(drawn.dtype))[:, None], 5, 1, 2)[:, 0]
        return torch.where(query, drawn + _QUERY_TOKENS, around)


class Block(nn.Module):
    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__()
        layer, swin = spec.layers[index], bool(spec.stem.window)
        kind = TextAttention if spec.is_text else WindowAttention if swin else ImageAttention
        self.prefix, self.grid = spec.stem.prefix, spec.grids[index - 1] if index else spec.stem.grid
        self.merging = (
            PatchMerging(spec.layers[index - 1].width, layer.width, swin, spec.eps) if layer.pooled else None
        )
        self.attention = kind(spec, index) if layer.heads else Removed(spec, index)
        self.mlp = Mlp(spec, index) if layer.neurons else Removed(spec, index)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        if self.merging:
            x, layout = self._pooled(self.merging, x, layout)
        return self.mlp(*self.attention(x, layout))

    def _pooled(self, merging: PatchMerging, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        prefix, (rows, columns) = self.prefix, self.grid
        patches = merging(x[:, prefix:].reshape(-1, rows, columns, x.shape[2])).flatten(1, 2)
        homes = layout.homes
        if homes is not None:
            row, column = (homes - prefix) // columns, (homes - prefix) % columns
            homes = row // 2 * ((columns + 1) // 2) + column // 2 + prefix
        if not prefix:
            return patches, Layout(None, homes)
        sizes = torch.cat([torch.ones_like(x[:, :prefix, :1]), torch.ones_like(patches[..., :1]) * 4], 1)
        return torch.cat([x[:, :prefix], patches], 1), Layout(sizes, homes)
