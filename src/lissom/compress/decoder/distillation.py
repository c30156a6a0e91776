"""Distilling the original into a cut language model. The text's own next tokens are never a target."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from lissom.compress.decoder.corpus import CachedTexts
from lissom.data.documents import real
from lissom.models.families.decoder import Decoder
from lissom.runtime.workload import has_fast_bf16
from lissom.training.loop import Trainer, TrainingBatch, TrainingConfig
from lissom.training.losses import next_token_terms
from lissom.training.processes import ONE_PROCESS, ProcessGroup

# Each takes 18 bytes in training.
MAX_TRAINED = 150_000_000
# As a share of each tensor's typical weight, which differs tenfold between families.
_RATE = 7e-4


class Student(nn.Module):
    """A decoder's last hidden state (T, D) for the real tokens of a batch."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder, self.model = decoder, decoder.model

    def train(self, mode: bool = True) -> Self:
        # Dropout and router noise would only blur the match.
        return self

    def forward(self, **batch: Tensor) -> Tensor:
        return real(batch, self.decoder.hidden(batch))


def trained_tensors(decoder: Decoder) -> list[nn.Parameter]:
    """Of the blocks, as many as fit: the smallest first, which are the norms and routers, then the latest."""
    own = [*decoder.blocks.parameters(), *decoder.final_norm.parameters()]
    tensors = sorted(own, key=Tensor.numel, reverse=True)[::-1]
    return tensors[: np.searchsorted(np.cumsum([tensor.numel() for tensor in tensors]), MAX_TRAINED, "right")]


def distill_decoder(
    decoder: Decoder,
    targets: CachedTexts,
    steps: int,
    seed: int,
    stop: Callable[[int], bool],
    processes: ProcessGroup = ONE_PROCESS,
) -> int:
    """Trains the decoder, and returns the steps taken."""
    decoder.model.requires_grad_(False)
    for tensor in trained_tensors(decoder):
        # It may still be the user's own tensor.
        tensor.requires_grad_(True).data = tensor.data.clone()
    return processes.together(_train, decoder, targets, steps, seed, stop=stop)


def _train(
    processes: ProcessGroup,
    decoder: Decoder,
    targets: CachedTexts,
    steps: int,
    seed: int,
    stop: Callable[[int], bool] = bool,
) -> int:
    model, random = decoder.model, np.random.default_rng(seed)

    def batches() -> Iterator[TrainingBatch]:
        while True:
            for place in random.permutation(len(targets.batches)):
                lengths = targets.batches[place]["attention_mask"].sum(1).numpy(force=True)
                rows, share = processes.part(lengths)
                batch, hidden = targets.part(place, rows)
                yield TrainingBatch(batch, hidden.to(model.device), share)

    bf16 = model.dtype == torch.float32 and has_fast_bf16(model.device)
    training = TrainingConfig(steps, _RATE, bf16, relative=True)
    terms = next_token_terms(decoder.logits, bf16)
    return Trainer(Student(decoder), terms, training, processes).run(batches(), stop).steps
