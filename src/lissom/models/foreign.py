"""Models of any architecture, which lissom can run and train but not take apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.errors import ModelError
from lissom.results import Task


def tensor_of(output: Any, mask: Tensor | None = None) -> Tensor:
    """The logits or the embedding in what a model returned. Tokens are averaged over their `mask` (B, L)."""
    if isinstance(output, Mapping):
        pooled = (
            "logits",
            "sentence_embedding",
            "image_embeds",
            "text_embeds",
            *["pooler_output"] * (mask is None),
        )
        if (name := next((name for name in pooled if output.get(name) is not None), None)) is not None:
            return output[name].flatten(1) if name == "pooler_output" else output[name]
        if (tokens := output.get("last_hidden_state")) is not None:
            if mask is None:
                return tokens.mean(1) if tokens.ndim == 3 else tokens.flatten(2).mean(2)
            return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    elif isinstance(output, tuple | list) and output:
        return tensor_of(output[0], mask)
    elif isinstance(output, Tensor):
        return output
    raise ModelError(
        f"a model returned a {type(output).__name__} with no logits or embedding; return a tensor"
    )


class Adapted(nn.Module):
    """A model behind the signature of lissom's encoder, perhaps with a new linear `head` after it."""

    def __init__(self, model: nn.Module, head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.head = model, head or nn.Identity()

    def forward(self, pixel_values: Tensor | None = None, **texts: Tensor) -> Tensor:
        if pixel_values is None:
            return self.head(tensor_of(self.model(**texts), texts.get("attention_mask")))
        by_name = getattr(self.model, "main_input_name", None) == "pixel_values"
        return self.head(
            tensor_of(self.model(pixel_values=pixel_values) if by_name else self.model(pixel_values))
        )


@dataclass(frozen=True)
class Foreign:
    """A model of any architecture, with what it states. Whatever is None, it does not state."""

    model: nn.Module
    name: str
    revision: str | None = None
    preprocessing: Preprocessing | None = None
    task: Task | None = None
    classes: Classes | None = None
    notes: tuple[str, ...] = ()  # choices that the loader made, which the user should know of

    def without_head(self) -> nn.Module:
        """The model, which is changed, as far as its features."""
        model: Any = self.model
        if hasattr(model, "reset_classifier"):
            model.reset_classifier(0)
        return getattr(model, "base_model", model)


def is_pretrained(model: nn.Module) -> bool:
    return any(
        getattr(part, "name_or_path", None) or hasattr(part, "pretrained_cfg") for part in model.modules()
    )
