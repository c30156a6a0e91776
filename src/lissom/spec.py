"""Everything about an encoder but its weights."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lissom.results import Task

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu", "tanh", "identity"]
Pool = Literal["class", "mean", "max", "root_mean", "weighted_mean", "last", "attention", "tokens"]


@dataclass(frozen=True)
class PatchSpec:
    """How an image becomes tokens: `grid` patches of `patch` pixels each."""

    channels: int
    image: tuple[int, int]
    patch: tuple[int, int]
    grid: tuple[int, int]
    prefix: int  # class, distillation and register tokens, which come first and are never reduced
    norm: bool = False
    window: int = 0  # if attention stays within square windows of tokens, their side
    margin: tuple[int, int] | None = (0, 0)  # pixels above and left of the grid; None resizes the image to it
    rotary: bool = False  # whether positions are angles that turn queries and keys, and are not added

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def patch_values(self) -> int:
        return self.channels * self.patch[0] * self.patch[1]

    @property
    def covered(self) -> tuple[int, int]:
        return self.grid[0] * self.patch[0], self.grid[1] * self.patch[1]


@dataclass(frozen=True)
class WordSpec:
    """How token ids become tokens. Texts differ in length, so token counts are for a text of 100."""

    vocabulary: int
    positions: int
    reach: int = 0  # if attention has a bias for each distance, the largest that has its own
    types: bool = False  # whether the second text of a pair has a vector added
    separator: int | None = None  # if tokens are ranked by a query's attention, the token that ends it
    rotary: int = 0  # how many tables of rotations it has, in the place of positions that are added
    norm: bool = True
    int8: bool = False  # whether each word's vector is whole numbers and a step

    prefix: ClassVar = 1
    patches: ClassVar = 100
    grid: ClassVar = (1, 100)
    window: ClassVar = 0


@dataclass(frozen=True)
class LayerSpec:
    """One block. A sublayer with no heads, or no neurons, only adds a constant."""

    width: int
    head_width: int
    heads: int
    neurons: int
    tokens: int | None = None  # tokens after the prefix that leave the block, if fewer than enter it
    merge: bool = False  # whether the others are merged into those, or dropped
    pooled: bool = False  # whether each 2x2 group of the grid becomes one token before the block
    shifted: bool = False  # whether its windows are moved by half their side
    group: int = 1  # heads of queries that share each head of keys and values; `heads` counts such groups
    local: int = 0  # if a text's tokens attend only to near ones, the least distance that is too far
    rotary: int = 0  # which of the stem's tables turns its queries and keys


@dataclass(frozen=True)
class GateSpec:
    """What each input decides for itself before one block."""

    attention: bool = False  # the sublayer, and each of its heads
    mlp: bool = False
    tokens: bool = False


@dataclass(frozen=True)
class DenseSpec:
    outputs: int
    activation: Activation = "identity"
    eps: float | None = None  # of a layer norm with no weights, if one follows


@dataclass(frozen=True)
class HeadSpec:
    """From the last block's tokens to features, which are the `pools` side by side; then to outputs."""

    task: Task
    pools: tuple[Pool, ...] = ("class",)
    norm: Literal["before", "after", "none"] = "before"  # the pooling
    dense: tuple[DenseSpec, ...] = ()
    normalise: bool = False
    class_tokens: int = 1
    skip: int = 0  # leading tokens that the other pools leave out: the prefix, or a prompt
    attention: tuple[int, int] = (0, 0)  # the heads and neurons of the "attention" pool
    grid: tuple[int, int] = (0, 0)  # of the "tokens" pool
    truncate_dim: int | None = None  # how many of an embedding's first values are kept, after normalising

    @property
    def reads_only_class(self) -> bool:
        return self.pools == ("class",)


@dataclass(frozen=True)
class EncoderSpec:
    stem: PatchSpec | WordSpec
    layers: tuple[LayerSpec, ...]
    head: HeadSpec
    activation: Activation
    eps: float
    glu: bool = False  # whether a neuron is an activated projection times a plain one
    int8: tuple[str, ...] = ()  # names of the linear layers that are quantised
    gates: tuple[GateSpec, ...] = ()  # for each layer, or for none
    norm: Literal["layer", "rms"] = "layer"
    norm_after: bool = False  # whether a sublayer's norm follows its sum, as in BERT, or comes before it
    first_norm: bool = True  # whether the first attention has one
    head_norm: bool = False  # whether each head's queries and keys have one
    causal: bool = False

    def __post_init__(self) -> None:
        if self.gates and not (self.can_be_gated and len(self.gates) == len(self.layers)):
            raise ValueError("the gates do not fit the layers")
        reduced = False
        for index, (layer, (entering, leaving)) in enumerate(zip(self.layers, self.flow, strict=True)):
            if layer.pooled and (reduced or self.is_text or self.stem.rotary):
                raise ValueError(f"layer {index} has no grid to pool")
            if layer.tokens is not None:
                reduced = True
                lost = self.stem.window or ("tokens" in self.head.pools and not layer.merge)
                if lost or not (layer.heads and layer.tokens >= 0 and leaving < entering):
                    raise ValueError(f"layer {index} cannot keep {layer.tokens} tokens")

    @property
    def is_text(self) -> bool:
        return isinstance(self.stem, WordSpec)

    @property
    def can_be_gated(self) -> bool:
        """Gates take the place of every other way to have fewer tokens."""
        reduced = any(layer.pooled or layer.tokens for layer in self.layers)
        return not (self.stem.window or self.stem.rotary or reduced or self.head.task == "entities")

    @property
    def width(self) -> int:
        return self.layers[-1].width

    @property
    def features(self) -> int:
        return self.width * sum(self.head.class_tokens if pool == "class" else 1 for pool in self.head.pools)

    @property
    def outputs(self) -> int:
        whole = self.head.dense[-1].outputs if self.head.dense else self.features
        return min(whole, self.head.truncate_dim or whole)

    @property
    def named_outputs(self) -> int:
        """An embedding's have no names."""
        return 0 if self.head.task in ("embedding", "tokens") else self.outputs

    @property
    def grids(self) -> list[tuple[int, int]]:
        """The grid at each layer, were no token ranked away."""
        grids, (rows, columns) = [], self.stem.grid
        for layer in self.layers:
            rows, columns = ((rows + 1) // 2, (columns + 1) // 2) if layer.pooled else (rows, columns)
            grids.append((rows, columns))
        return grids

    def shift(self, index: int) -> int:
        """How far a layer's windows are moved. One window that covers the grid is not."""
        side = self.stem.window
        return side // 2 if self.layers[index].shifted and min(self.grids[index]) > side else 0

    @property
    def flow(self) -> list[tuple[int, int]]:
        """How many tokens enter and leave each layer, the prefix included."""
        flow, prefix, count = [], self.stem.prefix, self.stem.patches
        for layer, (rows, columns) in zip(self.layers, self.grids, strict=True):
            entering = rows * columns if layer.pooled else count
            count = entering if layer.tokens is None else layer.tokens
            flow.append((prefix + entering, prefix + count))
        return flow
