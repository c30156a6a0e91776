"""Which experts the tokens of a data set were sent to. E is experts, and k the experts of one token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lissom.inspection.tally import Tally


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

    def merge(self, other: Routes) -> None:
        self.tally.merge(other.tally)
        self.documents |= other.documents

    def by_document(self) -> np.ndarray:
        """(documents, layers, E)."""
        return np.array([[*self.documents[row].values()] for row in sorted(self.documents)])
