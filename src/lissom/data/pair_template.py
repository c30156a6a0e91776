"""How a tokenizer makes one input of two texts."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer


class Pair(NamedTuple):
    """Such as a query and a document."""

    first: str
    second: str


def _kept(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text keeps when the longer is cut first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


@dataclass(frozen=True)
class PairTemplate:
    """The special tokens before, between and after the texts, each (count, 2): an id and a token type."""

    opening: np.ndarray
    middle: np.ndarray
    closing: np.ndarray
    types: tuple[int, int]  # of each text's own tokens

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> PairTemplate:
        """The `tokenizer` must neither pad nor truncate."""
        # A tokenizer for another script, with no unknown token, may drop a letter.
        text = next(
            one for one in chain("a", tokenizer.get_vocab()) if tokenizer.encode(one, None, False, False)
        )
        encoding, own = tokenizer.encode(text, text), len(tokenizer.encode(text, None, False, False))
        rows = np.stack([encoding.ids, encoding.type_ids], 1)
        places = np.flatnonzero(np.array(encoding.special_tokens_mask) == 0)
        first, second = places[0], places[own]
        parts = rows[:first], rows[first + own : second], rows[second + own :]
        return cls(*parts, (rows[first, 1], rows[second, 1]))

    def joined(self, first: list[int], second: list[int], length: int, keep_end: bool) -> np.ndarray:
        """(at most `length`, 2). If a text was cut, one more row follows, which marks that."""
        room = max(length - len(self.opening) - len(self.middle) - len(self.closing), 0)
        counts = _kept(len(first), len(second), room)
        one, two = (
            np.stack([ids[len(ids) - count :] if keep_end else ids[:count], [kind] * count], 1)
            for ids, count, kind in zip((first, second), counts, self.types, strict=True)
        )
        mark = np.zeros((int(len(first) + len(second) > room), 2))
        return np.concatenate([self.opening, one, self.middle, two, self.closing, mark]).astype(np.int32)

    def boundary(self, ids: np.ndarray) -> int:
        """Where the first text of `ids` (length,) ends."""
        start = len(self.opening)
        found = np.flatnonzero(ids[start:] == self.middle[0, 0])
        return start + int(found[0]) if len(found) else len(ids)
