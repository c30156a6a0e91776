"""Opening any MODEL for `inspect`, and language models for `slim`."""

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from lissom.api.load import Overrides, is_lissoms
from lissom.data.documents import DocumentPreprocessing
from lissom.data.images import ImagePreprocessing
from lissom.data.sources import Example
from lissom.errors import OptionError
from lissom.inspection.subject import Subject
from lissom.models.anatomy import of_encoder
from lissom.models.model import Original
from lissom.nn import Encoder, PatchSpec
from lissom.runtime.backends import DTYPES
from lissom.runtime.workload import has_fast_bf16

if TYPE_CHECKING:
    from lissom.models.language import LanguageModel


@dataclass(frozen=True)
class Reading:
    """How a model is to be run and, if it is a language model, how its texts are framed."""

    precision: str | None = None
    no_special_tokens: bool = False
    chat_template: bool = False

    def __post_init__(self) -> None:
        if self.precision not in (None, *DTYPES):
            raise OptionError(f"--precision must be one of {', '.join(DTYPES)}")

    def dtype(self, stored: torch.dtype, device: str) -> torch.dtype:
        """By default as it was stored, unless that is a half precision that is slow here."""
        if self.precision:
            return DTYPES[self.precision]
        fast = has_fast_bf16(device) if stored == torch.bfloat16 else device != "cpu"
        return stored if fast and stored in DTYPES.values() else torch.float32

    def documents(self, language: "LanguageModel", overrides: Overrides) -> DocumentPreprocessing:
        refuse_given("a language model", labels=overrides.labels, output=overrides.output)
        return overrides.of_preprocessing(
            language.preprocessing(not self.no_special_tokens, self.chat_template)
        )

    def refuse_for_encoder(self) -> None:
        refuse_given("an encoder", no_special_tokens=self.no_special_tokens, chat_template=self.chat_template)


def refuse_given(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False and value != []:
            raise OptionError(f"--{name.replace('_', '-')} does not apply to {kind}; drop it")


def find_language_model(model: object, overrides: Overrides) -> "LanguageModel | None":
    if is_lissoms(model) or overrides.arch:
        return None
    from lissom.models.language import LanguageModel

    return LanguageModel.find(model, overrides.revision, overrides.tokenizer)


def encoder_subject(original: Original, first: Example, dtype: torch.dtype, device: str) -> Subject:
    """If the inputs are ready tensors, a model that takes any size is read at that of the `first`."""
    anatomy, preprocessing = original.anatomy, original.preprocessing
    model: nn.Module = anatomy.model
    if isinstance(model, Encoder):
        return Subject.of_encoder(
            of_encoder(copy.deepcopy(model.dequantised().changed(gates=())).to(device, dtype)), preprocessing
        )
    if isinstance(preprocessing, ImagePreprocessing) and "float" in str(
        getattr(item := first.fetch(), "dtype", "")
    ):
        from lissom.models.convert import anatomy_of

        size = tuple(item.shape[-2:])  # type: ignore[attr-defined]
        resized = anatomy_of(model, size)
        if (
            size != preprocessing.size
            and isinstance(stem := resized.spec.stem, PatchSpec)
            and stem.image == size
        ):
            anatomy = resized.giving_tokens() if anatomy.spec.head.task == "tokens" else resized
            preprocessing = replace(preprocessing, size=size, resize=size)
    model.to(device, dtype)
    return Subject.of_encoder(anatomy, preprocessing)
