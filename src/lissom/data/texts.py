"""From a text to the token ids that a model takes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from lissom.data.batch import Arrays, Collating, as_array
from lissom.data.pair_template import Pair, PairTemplate
from lissom.errors import DataError, OptionError, UnreadableError, some

MAX_CHARACTERS = 1_000_000
# One bare word is meant as a name: as a prefix, it would run into the text's first word.
_PROMPT_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*(?<=[A-Za-z0-9])")


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise UnreadableError("it is not valid Unicode") from error
    return text


class Window(NamedTuple):
    """A part of a text, which overlaps its neighbours."""

    ids: np.ndarray  # (length,) with the special tokens
    own: slice  # the places among those that no other window sees with more around them


@dataclass(frozen=True)
class TextPreprocessing(Collating):
    """Put `prompt` before the text, tokenise, and keep `max_length` tokens, the special ones included."""

    max_length: int
    positions: int  # the most that the model can take
    vocabulary: int
    pad_id: int
    prompt: str = ""
    prompts: dict[str, str] = field(default_factory=dict)  # those that the model names
    tokenizer: str = field(default="", repr=False)  # as JSON; with none, the model only takes token ids
    truncation_side: Literal["right", "left"] = "right"  # the end that a long text loses
    pairs: Literal["refused", "allowed", "expected"] = "refused"  # whether an input may be two texts
    token_types: bool = False  # whether the model tells those apart by `token_type_ids`

    chunk: ClassVar = 64  # inputs that one thread prepares at a time

    def overridden(self, prompt: str | None = None, max_length: int | None = None) -> Self:
        """`prompt` is the name of one of the model's own, or the text itself."""
        if max_length is not None and not 3 <= max_length <= self.positions:
            raise OptionError(f"--max-length must be from 3 to {self.positions} tokens for this model")
        if prompt and prompt not in (self.prompt, *self.prompts) and _PROMPT_NAME.fullmatch(prompt):
            named = f"give one of {some(list(self.prompts))}, or" if self.prompts else "give"
            raise OptionError(
                f"the model has no prompt named {prompt!r}; {named} its text, such as {prompt + ': '!r}"
            )
        prompt = self.prompt if prompt is None else self.prompts.get(prompt, prompt)
        return replace(self, prompt=prompt, max_length=max_length or self.max_length)

    def __str__(self) -> str:
        last = "the last " if self.truncation_side == "left" else ""
        pairs = "pairs of " * (self.pairs == "expected")
        return f"{pairs}at most {last}{self.max_length} tokens" + (
            f", after the prompt {self.prompt!r}" if self.prompt else ""
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise OptionError(
                "the model came with no tokenizer; save one in its folder, or name one with --tokenizer"
            )
        tokenizer = Tokenizer.from_str(self.tokenizer)
        tokenizer.no_padding()
        # One too many, so that a text that was cut can be told from one that just fits.
        tokenizer.enable_truncation(self.max_length + 1, direction=self.truncation_side)
        return tokenizer

    @cached_property
    def _uncut_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def template(self) -> PairTemplate:
        return PairTemplate.of(self._uncut_tokenizer)

    @property
    def input_names(self) -> list[str]:
        """The tensors that every batch has."""
        return [
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * (self.pairs == "expected" and self.token_types),
        ]

    def tokenizer_file(self) -> str:
        """As JSON, set to truncate and pad as lissom does."""
        tokenizer = Tokenizer.from_str(self.tokenizer)
        tokenizer.enable_truncation(self.max_length, direction=self.truncation_side)
        tokenizer.enable_padding(pad_id=self.pad_id, pad_token=tokenizer.id_to_token(self.pad_id))
        return tokenizer.to_str()

    def _limited(self, text: str) -> str:
        return text[-MAX_CHARACTERS:] if self.truncation_side == "left" else text[:MAX_CHARACTERS]

    def _completed(self, text: str) -> str:
        """A query or a document gets the prompt of its side, if there is one."""
        own = (self.prompts[name] for name in getattr(text, "prompts", ()) if name in self.prompts)
        return next(own, self.prompt) + self._limited(text)

    @cached_property
    def _special_counts(self) -> tuple[int, int]:
        """How many tokens at the start and at the end truncation leaves alone."""
        if not self.tokenizer:
            return 0, 1
        opening, closing = self._framing
        return len(opening), len(closing)

    def _truncated(self, ids: np.ndarray) -> np.ndarray:
        """(length, ...) -> (at most `max_length`, ...)."""
        if ids.ndim == 2 or (extra := len(ids) - self.max_length) <= 0:
            return ids[: self.max_length]
        opening, closing = self._special_counts
        start = opening if self.truncation_side == "left" else self.max_length - closing
        return np.delete(ids, slice(start, start + extra))

    @property
    def _wrapped(self) -> bool:
        """Whether the tokenizer adds its special tokens."""
        return True

    def _unpadded(self, ids: np.ndarray) -> np.ndarray:
        return ids[ids != self.pad_id]

    def prepare(self, item: object) -> np.ndarray:
        """A text, or its padded token ids -> ids (length,), over `max_length` if it is to be cut.

        A pair gives (length, 2): its ids and their token types.
        """
        if isinstance(item, Window):
            return item.ids
        if isinstance(item, Pair):
            texts = [_valid(self._completed(item.first)), _valid(self._limited(item.second))]
            # A batch of two would use the tokenizer's own threads, which a fork's child does not have.
            (first,), (second,) = (
                self._uncut_tokenizer.encode_batch_fast([text], add_special_tokens=False) for text in texts
            )
            return self.template.joined(
                first.ids, second.ids, self.max_length, self.truncation_side == "left"
            )
        if isinstance(item, str):
            text = _valid(self._completed(item))
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=self._wrapped)
            if not encoding.ids:
                raise UnreadableError("it has no tokens")
            return np.array(encoding.ids, np.int32)
        ids = as_array(item)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise DataError(f"an input is a {type(item).__name__}, and the model takes text; give strings")
        ids = self._unpadded(ids)
        self.arguments(self._truncated(ids)[None])
        return ids.astype(np.int32)

    def windows(self, text: str) -> tuple[list[Window], np.ndarray]:
        """All of a text, and the start and end (tokens, 2) in it of each token but the special ones."""
        if len(text) > MAX_CHARACTERS:
            raise UnreadableError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
        encoding = self._uncut_tokenizer.encode(_valid(text), add_special_tokens=False)
        (opening, closing), ids = self._framing, encoding.ids
        room = self.max_length - len(opening) - len(closing)
        edge, windows = room // 8, []
        for start in range(0, max(len(ids) - 2 * edge, 1), room - 2 * edge):
            inner = ids[start : start + room]
            first, last = edge * bool(start), len(inner) - edge * (start + room < len(ids))
            whole = np.array([*opening, *inner, *closing] or [self.pad_id], np.int32)
            windows.append(Window(whole, slice(len(opening) + first, len(opening) + last)))
        return windows, np.array(encoding.offsets).reshape(-1, 2)

    def offsets(self, text: str) -> np.ndarray:
        """The start and end (length, 2) in a text of each token that the model reads; zeros if special."""
        offsets = np.array(self._tokenizer.encode(self._limited(text)).offsets)
        return offsets[self._truncated(np.arange(len(offsets)))]

    def pieces(self, item: object) -> list[str]:
        """Each token that the model reads, as its part of the text. It is empty within a character."""
        prepared = self.prepare(item)
        ids = self.arrays([prepared])["input_ids"][0].tolist()
        if not isinstance(item, str):
            return [*map(self.spelt, ids)]
        encoding = self._tokenizer.encode(text := self._completed(item), add_special_tokens=self._wrapped)
        offsets, added = encoding.offsets, encoding.special_tokens_mask
        pieces, reached = [], 0
        if self.truncates(prepared) and self.truncation_side == "left":
            reached = offsets[self._special_counts[0]][1]
        for token, place in zip(ids, self._truncated(np.arange(len(prepared))), strict=True):
            end = offsets[place][1]
            pieces.append(self.spelt(token) if added[place] and end == 0 else text[reached:end])
            reached = max(reached, end)
        return pieces

    def query_of(self, prepared: np.ndarray) -> np.ndarray:
        """The ids of a pair's first text that no second one can make it lose; or a single text's."""
        if prepared.ndim == 1:
            return prepared
        template, ids = self.template, prepared[:, 0]
        own = ids[len(template.opening) : template.boundary(ids)]
        safe = max(
            (self.max_length - len(template.opening) - len(template.middle) - len(template.closing)) // 2, 1
        )
        return own[-safe:] if self.truncation_side == "left" else own[:safe]

    def decoded(self, ids: np.ndarray) -> str:
        return self._tokenizer.decode(ids.tolist())

    def spelt(self, token: int) -> str:
        """One token alone; its number if there is no tokenizer, or it is only part of a character."""
        text = self._tokenizer.decode([token], skip_special_tokens=False) if self.tokenizer else ""
        return text if text and "\ufffd" not in text else f"<{token}>"

    def framing(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        return self._framing if self.tokenizer else ([], [])

    @cached_property
    def _framing(self) -> tuple[list[int], list[int]]:
        encoding = self._tokenizer.encode("a", add_special_tokens=self._wrapped)
        added = encoding.special_tokens_mask
        return encoding.ids[: added.index(0)], encoding.ids[len(added) - added[::-1].index(0) :]

    def ordinary_tokens(self) -> np.ndarray:
        """The ids of all but the special and the unused ones."""
        if not self.tokenizer:
            return np.setdiff1d(np.arange(self.vocabulary), [self.pad_id])
        special = [*self._tokenizer.get_added_tokens_decoder(), self.pad_id]
        return np.setdiff1d(np.arange(self._tokenizer.get_vocab_size()), special)

    def truncates(self, prepared: np.ndarray) -> bool:
        return len(prepared) > self.max_length

    def arrays(self, prepared: Sequence[np.ndarray]) -> Arrays:
        """Prepared inputs -> `input_ids`, `attention_mask` and perhaps `token_type_ids`, all (B, longest)."""
        lengths = np.minimum([len(ids) for ids in prepared], self.max_length)
        padded = np.zeros((2, len(prepared), lengths.max()), np.int64)
        padded[0] = self.pad_id
        for row, (ids, length) in enumerate(zip(prepared, lengths, strict=True)):
            padded[: ids.ndim, row, :length] = self._truncated(ids).T
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        return self._batch(padded[0], mask, padded[1], any(ids.ndim == 2 for ids in prepared))

    def _batch(self, ids: np.ndarray, mask: np.ndarray, types: np.ndarray, of_pairs: bool) -> Arrays:
        typed = self.token_types and (of_pairs or self.pairs == "expected")
        return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": types} if typed else {})

    def arguments(
        self, input_ids: object, attention_mask: object = None, token_type_ids: object = None
    ) -> Arrays:
        """The original model's tensors, checked."""
        ids = as_array(input_ids)
        mask = ids != self.pad_id if attention_mask is None else as_array(attention_mask)
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or mask.shape != ids.shape:
            raise DataError(
                "give integer input_ids and an attention_mask of one shape, (batch, length), or use predict()"
            )
        lengths = (mask > 0).sum(1)
        if len(ids) and not (lengths.min() > 0 and lengths.max() <= self.positions):
            raise DataError(
                f"each text must have from 1 to {self.positions} tokens; truncate when tokenising"
            )
        if len(ids) and not (ids.min() >= 0 and ids.max() < self.vocabulary):
            raise DataError(
                f"input_ids must be from 0 to {self.vocabulary - 1}; use the model's own tokenizer"
            )
        if token_type_ids is None and "token_type_ids" in self.input_names:
            raise DataError(
                "the model takes pairs of texts; give the token_type_ids that its tokenizer makes"
            )
        types = np.zeros_like(ids) if token_type_ids is None else as_array(token_type_ids)
        of_pairs = bool(types.any())
        if of_pairs and (self.pairs == "refused" or not self.token_types):
            raise DataError(
                "token_type_ids mark a pair of texts, which this model does not take; give single texts"
            )
        if types.shape != ids.shape or (of_pairs and not np.isin(types, (0, 1)).all()):
            raise DataError("token_type_ids must be 0 or 1, in the shape of input_ids")
        return self._batch(ids.astype(np.int64), mask.astype(np.int64), types.astype(np.int64), of_pairs)
