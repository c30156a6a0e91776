"""What a mixture of experts really dispatched. T is tokens, E experts, and k the experts of one token."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from lissom.errors import ModelError, some
from lissom.models.families.decoder import Mixture


class Dispatch(NamedTuple):
    hidden: Tensor  # (T, D)
    experts: Tensor  # (T, k)
    weights: Tensor  # (T, k)


@contextmanager
def dispatches(mixtures: Mapping[int, Mixture], receive: Callable[[int, Dispatch], None]) -> Iterator[None]:
    """Calls `receive` with what each layer's experts are given, which need not be the router's top k."""
    seen, busy = set(), set()

    def hook(layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # The receiver may run the experts itself.
        if layer not in busy:
            busy.add(layer)
            receive(layer, Dispatch(*inputs))
            busy.remove(layer)
            seen.add(layer)

    with ExitStack() as hooks:
        for layer, mixture in mixtures.items():
            hooks.enter_context(mixture.experts.register_forward_pre_hook(partial(hook, layer)))
        yield
    if silent := sorted(mixtures.keys() - seen):
        raise ModelError(
            f"the experts of layers {some(silent)} never ran; load the model without custom kernels"
        )


def contributions(mixture: Mixture, dispatch: Dispatch) -> Tensor:
    """The size (T, k) of what each chosen expert adds to each token."""
    hidden, experts, weights = dispatch
    alone = mixture.experts(
        hidden.repeat_interleave(experts.shape[1], 0), experts.reshape(-1, 1), weights.reshape(-1, 1)
    )
    return alone.float().norm(dim=1).view_as(experts).to(experts.device)


def by_expert(values: Tensor, experts: Tensor, count: int) -> Tensor:
    """The sums (E,) of `values` (T, k)."""
    return values.new_zeros(count).index_add(0, experts.flatten(), values.flatten())
