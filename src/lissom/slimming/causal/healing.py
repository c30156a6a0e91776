"""Distilling the original into a cut language model. The text's own next tokens are never a target."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.documents import real
from lissom.families.decoder import Decoder
from lissom.quality.language import NextToken
from lissom.runtime.workload import has_fast_bf16
from lissom.slimming.causal.corpus import Taught
from lissom.training.crew import SOLO, Crew
from lissom.training.loop import Lesson, Recipe, Trainer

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


def heal(
    decoder: Decoder, taught: Taught, steps: int, seed: int, stop: Callable[[int], bool], crew: Crew = SOLO
) -> int:
    """Trains the decoder, and returns the steps taken."""
    decoder.model.requires_grad_(False)
    for tensor in trained_tensors(decoder):
        # It may still be the user's own tensor.
        tensor.requires_grad_(True).data = tensor.data.clone()
    return crew.together(_train, decoder, taught, steps, seed, stop=stop)


def _train(
    crew: Crew, decoder: Decoder, taught: Taught, steps: int, seed: int, stop: Callable[[int], bool] = bool
) -> int:
    model, random = decoder.model, np.random.default_rng(seed)

    def lessons() -> Iterator[Lesson]:
        while True:
            for place in random.permutation(len(taught.batches)):
                batch = taught.batches[place]
                lengths = batch["attention_mask"].sum(1).tolist()
                (rows, share), texts = crew.part(np.array(lengths)), taught.hidden[place].split(lengths)
                hidden = torch.cat([texts[row] for row in rows]).to(model.device)
                yield Lesson({name: x[rows] for name, x in batch.items()}, hidden, share)

    bf16 = model.dtype == torch.float32 and has_fast_bf16(model.device)

    def divergence(ours: Tensor, theirs: Tensor) -> Tensor:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            logits = decoder.logits(ours), decoder.logits(theirs)
        return NextToken().divergence(*logits)

    recipe = Recipe(steps, _RATE, bf16, relative=True)
    return Trainer(Student(decoder), {"outputs": divergence}, recipe, crew).run(lessons(), stop).steps
