"""Loading a causal language model, with its tokenizer."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lissom.data.documents import DocumentPreprocessing
from lissom.errors import OptionError
from lissom.models import adapters
from lissom.models.adapted import Adapted
from lissom.models.checkpoint import Checkpoint, quantised
from lissom.models.families.decoder import Decoder, is_decoder
from lissom.models.hub import Place, reading
from lissom.models.model import Model
from lissom.models.sharing import sharing_tensors

DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True)
class LanguageModel:
    """Where a model is to be had. Its weights are read only by `open`."""

    name: str
    source: Checkpoint | None
    config: Any
    tokenizer: Any  # None if it came with none
    loaded: nn.Module | None = None
    _offloaded: list[tempfile.TemporaryDirectory[str]] = field(default_factory=list)

    @classmethod
    def find(cls, model: Any, revision: str | None = None, tokenizer: Any = None) -> LanguageModel | None:
        """None if `model` is of another kind."""
        if isinstance(model, nn.Module):
            inner = adapters.unwrapped(model := getattr(model, "_orig_mod", model))
            config = getattr(inner, "config", None)
            if not is_decoder(getattr(config, "model_type", None), type(inner).__name__):
                return None
            with reading(name := inner.name_or_path or type(inner).__name__):
                place = Place.of_loaded(inner, revision)
                _refuse_quantised(inner)
                model = adapters.merged(sharing_tensors(model)) if adapters.has_adapter(model) else model
                source = Checkpoint.beside_loaded(place) if place else None
                return cls(name, source, model.config, _tokenizer(tokenizer, source), model)
        if not isinstance(model, str | os.PathLike) or Path(name := os.fspath(model)).expanduser().is_file():
            return None
        with reading(name):
            source = Checkpoint.of(Place.of(name, revision))
            if not is_decoder(source.config.get("model_type"), source.class_name) or source.embeds:
                return None
            from lissom.models import from_transformers

            return cls(name, source, from_transformers.config_of(source), _tokenizer(tokenizer, source))

    @property
    def revision(self) -> str | None:
        return self.source.place.commit if self.source else None

    @property
    def dtype(self) -> torch.dtype:
        """That of its weights as they came."""
        return next(self.loaded.parameters()).dtype if self.loaded else self.config.dtype or torch.float32

    def preprocessing(
        self, special_tokens: bool = True, chat_template: bool = False
    ) -> DocumentPreprocessing:
        from lissom.models import processors

        tokenizer, config = self.tokenizer, self.config
        if chat_template and not getattr(tokenizer, "chat_template", None):
            raise OptionError(f"{self.name} has no chat template; drop --chat-template")

        def chat(text: str) -> str:
            return tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)

        plain = DocumentPreprocessing(
            max_length=min(DEFAULT_MAX_LENGTH, config.max_position_embeddings),
            positions=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            pad_id=next(
                (
                    one
                    for one in (
                        getattr(tokenizer, "pad_token_id", None),
                        config.pad_token_id,
                        config.eos_token_id,
                    )
                    if isinstance(one, int)
                ),
                0,
            ),
            start_id=getattr(tokenizer, "bos_token_id", None),
        )
        plain = processors.with_tokenizer(plain, tokenizer)
        processors.check_tokenizer(plain, tokenizer)
        return replace(plain, special_tokens=special_tokens, chat=chat if chat_template else None)

    def open(
        self, dtype: torch.dtype, device: str, offload: bool = False, max_memory: str | None = None
    ) -> Decoder:
        """A model of the caller's own, whose tensors may be replaced but not written to.

        With `offload`, what does not fit on the device, or in `max_memory` there, waits in memory or on disk.
        """
        if self.loaded:
            model = sharing_tensors(self.loaded)
            if not is_offloaded(model):
                model = model.to(device) if dtype == self.dtype else model.to(device, dtype)
            return Decoder(model.eval())
        from lissom.models import from_transformers

        assert self.source
        placing: dict[str, Any] = {"device_map": device}
        if offload:
            self._offloaded.append(folder := tempfile.TemporaryDirectory(prefix="lissom-"))
            placing = {
                "device_map": "auto",
                "max_memory": _room(device, max_memory),
                "offload_folder": folder.name,
            }
        with reading(self.name):
            model = from_transformers.from_checkpoint(
                self.source, self.source.class_name, dtype=dtype, **placing
            )
        _refuse_quantised(model)
        return Decoder(model.eval())

    def as_model(self, decoder: Decoder, documents: DocumentPreprocessing) -> Model:
        module = Adapted(decoder.model, last_hidden_state)
        return Model(
            self.name, self.revision, documents, module=module, decoder=decoder, tokenizer=self.tokenizer
        )


def last_hidden_state(model: nn.Module, **batch: torch.Tensor) -> torch.Tensor:
    """(B, L, D), which is far smaller to keep than the logits."""
    return Decoder(model).hidden(batch)


def save(decoder: Decoder, tokenizer: Any, folder: Path, dtype: torch.dtype) -> None:
    """As a stock checkpoint, whose weights have this type."""
    from lissom.models.from_transformers import quiet

    model = decoder.model
    with quiet():
        (model if model.dtype == dtype else model.to(dtype)).save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))


def reopened(folder: Path, dtype: torch.dtype, device: str) -> Decoder:
    """A checkpoint that `save` wrote."""
    saved = LanguageModel.find(folder)
    assert saved
    return saved.open(dtype, device)


@torch.no_grad()
def continued(decoder: Decoder, ids: torch.Tensor, count: int, exactly: bool = False) -> torch.Tensor:
    """The likeliest next tokens (B, up to `count`), one after another, for prompts (B, L)."""
    from lissom.models.from_transformers import quiet

    options = {"max_new_tokens": count, "min_new_tokens": count * exactly, "do_sample": False, "num_beams": 1}
    with quiet():
        ids = ids.to(decoder.model.device)
        return decoder.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            :, ids.shape[1] :
        ].cpu()


def is_offloaded(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))


def _room(device: str, most: str | None) -> dict[int | str, int | str]:
    from accelerate.utils import convert_file_size_to_int, get_max_memory

    free = get_max_memory()
    # Apple's GPU shares the machine's memory, so Accelerate lists it in place of the CPU.
    kind = torch.device(device).type
    if kind == "cpu" and "cpu" not in free:
        free = {"cpu": free["mps"]}
    own = kind if kind in ("cpu", "mps") else torch.device(device).index or 0
    room = (
        free
        if device == "cuda" and most is None
        else {place: free[place] for place in (own, "cpu") if place in free}
    )
    try:
        return room if most is None else room | {own: convert_file_size_to_int(most)}
    except ValueError:
        raise OptionError(f"--max-memory is a size such as 6GB, not {most!r}") from None


def _refuse_quantised(model: Any) -> None:
    """transformers turns some quantised checkpoints into plain ones as it loads them, and those are taken."""
    if getattr(model.config, "quantization_config", None):
        raise quantised()


def _tokenizer(given: Any, source: Checkpoint | None) -> Any:
    from lissom.models import processors

    return processors.tokenizer_of(source.places if source else (), given)
