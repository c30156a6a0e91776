"""A language model's texts: their splits, their batches, and the original's hidden states for them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lissom.data import splits
from lissom.data.batch import Batch, batch_size
from lissom.data.documents import BATCH_TOKENS, DocumentPreprocessing, real, token_count
from lissom.data.near_duplicates import groups_of
from lissom.data.pool import Pool, Reader, nothing_readable
from lissom.data.sources import Example
from lissom.errors import DataError
from lissom.metrics.language import PerplexityTally
from lissom.models.families.decoder import Decoder
from lissom.results import DataUse, Perplexity
from lissom.training.teacher_cache import TeacherCache

MIN_TEXTS, MAX_TEXTS = 24, 40_000
# The share of the texts for the search, and for the final check.
_HELD_OUT = 1 / 8


@dataclass(frozen=True)
class Texts:
    """The three splits, each in an order of which every prefix is an even sample."""

    train: Pool
    search: Pool
    check: Pool
    use: DataUse
    fingerprint: str


def read_texts(
    examples: list[Example],
    set_aside: list[Example] | None,
    preprocessing: DocumentPreprocessing,
    limit: int | None,
    seed: int,
    threads: int,
) -> Texts:
    reader = Reader(preprocessing, threads)

    def read(own: list[Example]) -> Pool:
        rows = splits.draw(np.zeros(len(own)), min(limit or MAX_TEXTS, MAX_TEXTS), seed)
        pool = reader.read([own[row] for row in rows], np.zeros(len(rows)))
        if not len(pool) and reader.unreadable:
            raise nothing_readable(reader.unreadable)
        # A text of one token has nothing to predict.
        return pool.subset(row for row, ids in enumerate(pool.inputs) if len(ids) > 1)

    # Read first, so that a text in both places is kept here and never trained on.
    check = read(set_aside) if set_aside else None
    pool = read(examples)
    groups, *aside = groups_of(pool, *[check] if check else [])
    if len(set(groups)) < MIN_TEXTS or (check is not None and len(check) < 2):
        raise DataError(
            f"it takes {MIN_TEXTS} different texts to cut a language model, "
            "and two more in any data for the check; "
            "give more, one a line or a row"
        )
    free = np.flatnonzero(~np.isin(groups, aside))
    pool, groups = pool.subset(free), groups[free]
    *steering, held = splits.three_ways(
        np.zeros(len(pool)), _HELD_OUT, _HELD_OUT * (not check), seed, None, groups
    )
    train, search = map(pool.subset, steering)
    if not (len(train) and len(search)):
        raise DataError("the texts are near-duplicates of those for the check; give others for one of them")
    # The bound counts texts, so the check has one of each group.
    check, checked = (check, aside[0]) if check else (pool.subset(held), groups[held])
    check = (
        check.subset(np.sort(np.unique(checked, return_index=True)[1])) if len(set(checked)) > 1 else check
    )
    sizes = len(train), len(search), len(check), len(examples) + len(set_aside or ())
    return Texts(
        train,
        search,
        check,
        DataUse(*sizes, reader.duplicates, reader.truncated, reader.unreadable),
        reader.fingerprint,
    )


def _lengths(pool: Pool) -> np.ndarray:
    assert isinstance(pool.preprocessing, DocumentPreprocessing)
    return np.minimum([len(ids) for ids in pool.inputs], pool.preprocessing.max_length)


def first_tokens(pool: Pool, tokens: float) -> Pool:
    """The first texts, up to the one that reaches this many tokens; at least two."""
    return pool.subset(
        range(min(len(pool), max(2, int(np.searchsorted(_lengths(pool).cumsum(), tokens)) + 1)))
    )


def batches_of(pool: Pool, device: str) -> list[Batch]:
    """Texts of like length go together. The batches come in a fixed, shuffled order."""
    lengths, groups = _lengths(pool), list[list[int]]()
    for row in np.argsort(-lengths, kind="stable"):
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > BATCH_TOKENS:
            groups.append([])
        groups[-1].append(row)
    return [pool.batch(groups[place], device) for place in np.random.default_rng(0).permutation(len(groups))]


@dataclass(frozen=True)
class CachedTexts:
    """Batches whose last hidden states in the original are cached. The head is never changed."""

    batches: list[Batch]
    cache: TeacherCache

    @classmethod
    @torch.no_grad()
    def by(cls, decoder: Decoder, batches: Iterable[Batch]) -> CachedTexts:
        targets = cls(list(batches), TeacherCache(lambda batch: [decoder.hidden(batch)], math.inf))
        for place in range(len(targets.batches)):
            targets.part(place)
        targets.cache.release_teacher()
        return targets

    def part(self, place: int, rows: np.ndarray | slice = slice(None)) -> tuple[Batch, Tensor]:
        """These rows of one batch, and the original's hidden state (T, D) for their real tokens."""
        whole = self.batches[place]
        batch, keys = {name: x[rows] for name, x in whole.items()}, np.arange(batch_size(whole))[rows]
        return batch, real(batch, self.cache.outputs(batch, [(place, row) for row in keys])[0])

    def first(self, tokens: int) -> CachedTexts:
        count = int(np.searchsorted(np.cumsum([token_count([one]) for one in self.batches]), tokens)) + 1
        return CachedTexts(self.batches[:count], self.cache)

    @torch.no_grad()
    def perplexity(self, decoder: Decoder, hidden: Sequence[Tensor] | None = None) -> Perplexity:
        """Of the decoder; or, given each batch's `hidden` state (B, L, D), of the model that made that."""
        tally = PerplexityTally()
        for place, ours in enumerate(hidden or map(decoder.hidden, self.batches)):
            batch, theirs = self.part(place)
            pieces = zip(
                real(batch, ours).split(BATCH_TOKENS), theirs.to(ours).split(BATCH_TOKENS), strict=True
            )
            tally.add(
                batch["input_ids"],
                batch["attention_mask"],
                ((decoder.logits(a), decoder.logits(b)) for a, b in pieces),
            )
        return tally.perplexity()
