"""What a mixture of experts really dispatched. T is tokens, E experts, and k the experts of one token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lissom.errors import ModelError, some
from lissom.inspection.tally import Tally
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


@dataclass
class Routes:
    """Counts for one data set.

    `documents` has, for the rows in `tested`, each layer's tokens (E,) an expert.
    """

    tested: frozenset[int]
    tally: Tally = field(default_factory=Tally)
    documents: dict[int, dict[int, np.ndarray]] = field(default_factory=dict)

    def count(self, layer: int, experts: Tensor, total: int, mask: Tensor, rows: Sequence[int]) -> None:
        """`experts` (B * L, k) are for the padded batch, whose real tokens are `mask` (B, L)."""
        real = mask.to(experts.device, torch.float32)
        chosen = (
            real.new_zeros(*mask.shape, total).scatter_(2, experts.reshape(*mask.shape, -1), 1)
            * real[..., None]
        )
        tokens, shared = int(mask.sum()), (chosen[:, 1:] * chosen[:, :-1]).sum(2)
        self.tally.add(layer, {"together": chosen.flatten(0, 1).T @ chosen.flatten(0, 1)}, tokens)
        self.tally.add(layer, {"shared": (shared > 0).sum(), "overlap": shared.sum()}, tokens - len(mask))
        for row, counts in zip(rows, chosen.sum(1).numpy(force=True), strict=True):
            if row in self.tested:
                self.documents.setdefault(row, {})[layer] = counts.copy()

    def merge(self, other: "Routes") -> None:
        self.tally.merge(other.tally)
        self.documents |= other.documents

    def by_document(self) -> np.ndarray:
        """(documents, layers, E)."""
        return np.array([[*self.documents[row].values()] for row in sorted(self.documents)])
