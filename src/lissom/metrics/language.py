"""The quality of a model that predicts the next token. Logits are (..., V), a row for each token."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lissom.metrics.divergences import kl_divergence
from lissom.metrics.intervals import Z
from lissom.metrics.metric import Divergence
from lissom.results import Estimate, Perplexity

# Nats a token, past which a perplexity would overflow.
_ABSURD = 80


class NextToken(Divergence):
    """The KL divergence of next-token probabilities, in nats a token."""

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        return kl_divergence(outputs, original)

    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """The log-likelihood of tokens drawn from the model itself."""
        logs = outputs.flatten(0, -2).float().log_softmax(1)
        chances = torch.rand(len(logs), 1, generator=generator).to(logs.device)
        drawn = torch.searchsorted(logs.detach().exp().cumsum(1), chances).clamp_max(logs.shape[1] - 1)
        return logs.gather(1, drawn).sum() / math.sqrt(2 * len(logs))


@dataclass
class PerplexityTally:
    """Sums each text's negative log-likelihood under the model and the original, and its tokens."""

    texts: list[tuple[float, ...]] = field(default_factory=list)
    divergence: float = 0.0

    def add(self, ids: Tensor, mask: Tensor, logits: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`ids` and `mask` are (B, L).

        Both models' `logits` (t, V) for the real tokens may come in pieces.
        """
        following = functional.pad(ids[:, 1:].where(mask[:, 1:] > 0, -100), (0, 1), value=-100)[mask > 0]
        losses = []
        for sides in logits:
            targets, following = following[: len(sides[0])], following[len(sides[0]) :]
            ours, theirs = (side.float().log_softmax(1) for side in sides)
            self.divergence += float(functional.kl_div(ours, theirs, log_target=True, reduction="sum"))
            losses.append(
                torch.stack(
                    [functional.nll_loss(side, targets, reduction="none") for side in (ours, theirs)], 1
                )
            )
        self.texts += [
            (*text.sum(0).tolist(), len(text) - 1) for text in torch.cat(losses).split(mask.sum(1).tolist())
        ]

    def perplexity(self) -> Perplexity:
        """The interval is that of a ratio of sums over texts, since one text's tokens are not independent."""
        losses, original, tokens = np.array(self.texts).T
        total, count = max(int(tokens.sum()), 1), len(tokens)
        rise = (losses - original).sum() / total
        error = (
            math.sqrt(((losses - original - rise * tokens) ** 2).sum() * count / max(count - 1, 1)) / total
        )
        loss = Estimate(*(100 * math.expm1(min(rise + z * error, _ABSURD)) for z in (0, -Z, Z)))
        before, after = (math.exp(min(side.sum() / total, _ABSURD)) for side in (original, losses))
        return Perplexity(count, total, before, after, loss, max(self.divergence, 0) / (total + count))
