"""The quality of a model that predicts the next token. Logits are (..., V), a row for each token."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lissom.quality.intervals import Z
from lissom.quality.judge import Harm
from lissom.results import Estimate, Fluency

# Nats a token, past which a perplexity would overflow.
_ABSURD = 80


class NextToken(Harm):
    """By the KL divergence, in nats a token."""

    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        ours, theirs = (side.flatten(0, -2).float().log_softmax(1) for side in (outputs, original))
        return functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")

    def probe(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """The log-likelihood of tokens drawn from the model itself."""
        logs = outputs.flatten(0, -2).float().log_softmax(1)
        chances = torch.rand(len(logs), 1, generator=generator).to(logs.device)
        drawn = torch.searchsorted(logs.detach().exp().cumsum(1), chances).clamp_max(logs.shape[1] - 1)
        return logs.gather(1, drawn).sum() / math.sqrt(2 * len(logs))


def fluency(losses: np.ndarray, original: np.ndarray, tokens: np.ndarray, divergence: float) -> Fluency:
    """From each text's summed negative log-likelihood (N,) under both models, and its predicted `tokens` (N,).

    The interval is that of a ratio of sums over texts, since the tokens of one text are not independent.
    """
    total, count = int(tokens.sum()), len(tokens)
    rise = (losses - original).sum() / total
    error = math.sqrt(((losses - original - rise * tokens) ** 2).sum() * count / max(count - 1, 1)) / total
    loss = Estimate(*(100 * math.expm1(min(rise + z * error, _ABSURD)) for z in (0, -Z, Z)))
    before, after = (math.exp(min(side.sum() / total, _ABSURD)) for side in (original, losses))
    return Fluency(count, total, before, after, loss, divergence)
