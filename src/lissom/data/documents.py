"""From a text to the token ids that a causal language model takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from lissom.data.batch import Batch
from lissom.data.texts import TextPreprocessing

# Of a batch, padding included; and of the logits that are made at once.
BATCH_TOKENS = 512


@dataclass(frozen=True)
class DocumentPreprocessing(TextPreprocessing):
    """Keeps `max_length` tokens. Padding comes last, where no token can attend to it."""

    special_tokens: bool = True
    chat: Callable[[str], str] | None = field(default=None, repr=False)  # makes a text a user's message
    start_id: int | None = None  # the token that begins a document, whether or not the tokenizer adds it

    def __str__(self) -> str:
        framing = "the tokenizer's special tokens" if self.special_tokens else "no special tokens"
        return f"{super().__str__()}, with {'the chat template' if self.chat else framing}"

    def _completed(self, text: str) -> str:
        return (self.chat or str)(super()._completed(text))

    @property
    def _wrapped(self) -> bool:
        # A chat template writes its own.
        return self.special_tokens and not self.chat

    def _unpadded(self, ids: np.ndarray) -> np.ndarray:
        """Only at the ends: the token that pads often also starts a document, or ends a turn within it."""
        if not len(written := np.flatnonzero(ids != self.pad_id)):
            return ids[:0]
        return ids[max(0, written[0] - (self.start_id == self.pad_id)) : written[-1] + 1]

    def framing(self) -> tuple[list[int], list[int]]:
        return [] if self.start_id is None else [self.start_id], []

    @cached_property
    def _special_counts(self) -> tuple[int, int]:
        return super()._special_counts if self.tokenizer else (0, 0)


def real(batch: Batch, values: Tensor) -> Tensor:
    """(B, L, ...) -> (T, ...), without the padding."""
    return values[batch["attention_mask"] > 0]


def token_count(batches: Iterable[Batch]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in batches)
