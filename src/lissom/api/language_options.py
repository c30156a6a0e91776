"""The options that `slim`, `inspect` and `distill` have for a language model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lissom.api.load import Overrides
from lissom.data.documents import DocumentPreprocessing
from lissom.errors import OptionError
from lissom.runtime.in_pytorch import DTYPES
from lissom.runtime.workload import has_fast_bf16

if TYPE_CHECKING:
    from lissom.models.language import LanguageModel


@dataclass(frozen=True)
class LanguageOptions:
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

    def documents(self, language: LanguageModel, overrides: Overrides) -> DocumentPreprocessing:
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
