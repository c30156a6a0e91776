"""Reading the attention weights of any model as it runs, without changing what it computes.

Between a sublayer's first and last projection, every family either calls PyTorch's fused attention, or
multiplies a softmax by the values. Both are seen from outside, so no family needs code of its own.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lissom.errors import ModelError, some
from lissom.inspection.subject import Subject
from lissom.nn import tokens
from lissom.nn.block import Selector

EVERY = slice(None)
# Weights are made a block at a time, small enough to stay in a CPU's cache.
_BLOCK = {"cpu": 600_000}
_LARGE_BLOCK = 64_000_000
# Finite, since padding that is outside every window sees nothing at all.
_UNSEEN = -1e30


@dataclass(frozen=True)
class Attention:
    """One layer on one batch: B inputs, H heads, Q queries and K keys. Windows count among B or H."""

    layer: int
    mixed: Tensor  # (B, H, Q, d) what the heads read
    weights: Callable[[slice, slice, slice], Tensor]  # of some inputs, queries and keys, in fp32
    entering: Tensor | None  # the tokens, for images
    mask: Tensor | None  # (B, K) of a model that drops a text's tokens, those that are left
    # Of a model that reduces an image's tokens: the key and the query (B, tokens) that hold each, or -1.
    key_homes: Tensor | None
    query_homes: Tensor | None

    @property
    def block(self) -> int:
        """How many weights to ask for at once."""
        return _BLOCK.get(self.mixed.device.type, _LARGE_BLOCK)


def _fused_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Callable[[slice, slice, slice], Tensor]:
    """For the arguments of `scaled_dot_product_attention`."""
    query, key = query.float() * (query.shape[-1] ** -0.5 if scale is None else scale), key.float()
    if key.shape[1] != query.shape[1]:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, _UNSEEN) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])

    def weights(inputs: slice, queries: slice, keys: slice) -> Tensor:
        logits = query[inputs, :, queries] @ key[inputs, :, keys].transpose(2, 3)
        if attn_mask is not None:
            logits += attn_mask[inputs, :, queries, keys]
        if is_causal:
            late = logits[..., queries.start or 0 :]
            late += late.new_full(late.shape[2:], -math.inf).triu(1)
        return logits.softmax(-1)

    return weights


class _Observer(TorchFunctionMode):
    """It is active only from a layer's first projection to its last, since it slows every call a little."""

    def __init__(self, receive: Callable[[Attention], None]) -> None:
        super().__init__()
        self.receive, self.scope, self.seen = receive, ExitStack(), set[int]()
        self.layer, self.softened = 0, False
        self.entering: Tensor | None = None
        self.mask: Tensor | None = None
        self.key_homes: Tensor | None = None
        self.query_homes: Tensor | None = None

    def arrive(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        text = inputs[1].text if len(inputs) > 1 else None
        self.entering, self.mask = inputs[0], text.mask if text else None

    def begin(self, layer: int, *_: object) -> None:
        self.layer, self.softened, self.key_homes = layer, False, self.query_homes
        self.scope.enter_context(self)

    def end(self, *_: object) -> None:
        self.scope.close()

    def select(self, _: nn.Module, inputs: tuple[Tensor, ...], selection: tokens.Selection) -> None:
        moves = tokens.destinations(selection, inputs[0].shape[1])
        homes = self.key_homes
        self.query_homes = (
            moves if homes is None else moves.gather(1, homes.clamp_min(0)).where(homes >= 0, -1)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if self.layer in self.seen:
            return result
        if func is functional.scaled_dot_product_attention:
            self._report(result, _fused_weights(*args, **kwargs or {}))
        elif name == "softmax":
            self.softened = True
        elif self.softened and name in ("matmul", "__matmul__") and result.ndim == 4:
            self._report(result, lambda inputs, queries, keys: args[0][inputs, :, queries, keys].float())
        return result

    def _report(self, mixed: Tensor, weights: Callable[[slice, slice, slice], Tensor]) -> None:
        self.seen.add(self.layer)
        self.receive(
            Attention(self.layer, mixed, weights, self.entering, self.mask, self.key_homes, self.query_homes)
        )


@contextmanager
def observing(subject: Subject, receive: Callable[[Attention], None]) -> Iterator[None]:
    """Calls `receive` for each layer, while the subject runs once."""
    observer = _Observer(receive)
    with ExitStack() as hooks, observer.scope:
        for index, heads in subject.layers.items():
            hooks.enter_context(heads.sublayer.up[0].register_forward_hook(partial(observer.begin, index)))
            hooks.enter_context(heads.sublayer.down.register_forward_pre_hook(observer.end))
            hooks.enter_context(heads.entrance.register_forward_pre_hook(observer.arrive))
            if isinstance(selector := getattr(heads.entrance, "selector", None), Selector):
                hooks.enter_context(selector.register_forward_hook(observer.select))
        yield
    if unseen := sorted(subject.layers.keys() - observer.seen):
        raise ModelError(
            f"the attention of layers {some(unseen)} cannot be observed; "
            'load the model with attn_implementation="sdpa" or "eager"'
        )
