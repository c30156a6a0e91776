"""Checks that lissom computes what the upstream library does, starting from raw texts and photos."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lissom.data.images import ImagePreprocessing
from lissom.data.pair_template import Pair
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError

PARITY_TOLERANCE = 2e-3
# The mean difference between two images, in grey levels, that rounding can explain.
_PIXEL_TOLERANCE = 0.5
PHOTO_SIZES = ((301, 412), (97, 61))
SHORT_TEXTS = (
    "The Quick brown FOX didn't jump, did it? 3.14 isn't 1,000.",
    "  Café Ünïcode e\u0301 \ufb01n 日本語 🙂\tand\n\nspaces  ",
    "a",
)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off, since its rounding alone is as large as the tolerance."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        settings = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
        for setting in settings:
            restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        # The older switches must agree with those, and cannot be read once a user has set only the newer.
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield


@torch.no_grad()
def check_parity(
    ours: Callable[[], Tensor],
    upstream: Callable[[], Tensor],
    what: str = "the converted model",
    tolerance: float = PARITY_TOLERANCE,
) -> None:
    """Runs both in full precision, and refuses if their outputs differ."""
    with full_precision():
        expected, found = upstream().float().cpu(), ours().float().cpu()
    if not expected.isfinite().all():
        raise ModelError("the model's outputs are not finite; check its weights and its preprocessing")
    alike = found.shape == expected.shape
    error = float((found - expected).norm() / expected.norm().clamp_min(1e-12)) if alike else 1
    if not error <= tolerance:
        raise ModelError(
            f"{what} differs from the original by {error:.1%}, so the original has a setting, "
            "hook or forward method that lissom does not understand; give the plain model"
        )


def check_tokens(
    ours: TextPreprocessing,
    upstream: Callable[[str], Mapping[str, Any]],
    special_tokens: Sequence[str],
    over_long: bool = True,
) -> None:
    """Refuses unless `upstream`, which adds the prompt and truncates, makes the tokens that lissom does."""
    texts = [*SHORT_TEXTS, f"a {' b '.join(special_tokens[:8])}c"]
    if over_long:
        # Its two ends differ even for a tokenizer that knows none of its words.
        texts.append(" ".join([*special_tokens[:1], "Start", *map(str, range(ours.max_length)), "the end"]))
    for text in texts:
        if not _same_tokens(ours, text, upstream(text)):
            raise ModelError(
                f"the tokenizer has a setting or code that lissom does not understand, and treats "
                f"{text[:24]!r} otherwise than its tokenizer.json does; give --tokenizer a plain one"
            )


def _same_tokens(ours: TextPreprocessing, item: str | Pair, theirs: Mapping[str, Any]) -> bool:
    batch, ids = ours.collate([ours.prepare(item)]), np.ravel(theirs["input_ids"])
    real = np.ravel(theirs.get("attention_mask", np.ones_like(ids))) > 0
    return all(
        np.array_equal(batch.get(name, 0 * batch["input_ids"])[0], np.ravel(theirs.get(name, 0 * ids))[real])
        for name in ("input_ids", "token_type_ids")
    )


def same_pairs(ours: TextPreprocessing, upstream: Callable[[Pair], Mapping[str, Any]]) -> bool:
    """Whether `upstream` joins two texts as lissom does, whichever of them is too long."""
    template = ours.template
    if not len(template.middle) or {*template.types, *template.closing[:, 1]} - {0, 1}:
        return False
    long, longer = (" ".join(["Start", *map(str, range(ours.max_length + more)), "end"]) for more in (0, 9))
    pairs = [SHORT_TEXTS[:2], ("a", long), (long, "a"), (long, longer), (longer, long), (long, long)]
    return all(_same_tokens(ours, pair, upstream(pair)) for pair in map(Pair._make, pairs))


def check_photos(
    ours: ImagePreprocessing,
    upstream: Callable[[Image.Image], Tensor],
    what: str,
    sizes: Sequence[tuple[int, int]] = PHOTO_SIZES,
) -> None:
    """Refuses unless `upstream` makes the pixels (C, H, W) that lissom does, of noise at these `sizes`."""
    if ours.channels not in (1, 3):
        return
    for size in sizes:
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
        photo = noise.convert("L") if ours.channels == 1 else noise
        found, expected = ours.collate([ours.prepare(photo)])["pixel_values"][0], upstream(photo)
        levels = 255 * torch.tensor(ours.std)[:, None, None]
        if (
            found.shape != expected.shape
            or not ((found - expected) * levels).abs().mean() <= _PIXEL_TOLERANCE
        ):
            raise ModelError(
                f"{what} has a setting that lissom does not understand, and does more than: {ours}; "
                "give the model with settings that only resize, crop and normalise"
            )
