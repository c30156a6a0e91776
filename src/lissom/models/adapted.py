"""Gives any upstream module the one signature that lissom runs, trains and exports."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lissom.errors import ModelError

# (upstream model, the tensors that it takes) -> one tensor
Reading = Callable[..., Tensor]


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


def any_output(model: nn.Module, pixel_values: Tensor | None = None, **texts: Tensor) -> Tensor:
    """The logits or embedding of a model whose family lissom has no table for."""
    if pixel_values is None:
        return tensor_of(model(**texts), texts.get("attention_mask"))
    by_name = getattr(model, "main_input_name", None) == "pixel_values"
    return tensor_of(model(pixel_values=pixel_values) if by_name else model(pixel_values))


def token_logits(model: nn.Module, **texts: Tensor) -> Tensor:
    """(B, L, classes), with zeros for padding."""
    return tensor_of(model(**texts)) * texts["attention_mask"][..., None]


class Adapted(nn.Module):
    """A model that takes a batch's tensors by name, and gives the one tensor that `read` takes from it.

    A `head` may follow.
    """

    def __init__(self, model: nn.Module, read: Reading = any_output, head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.read, self.head = model, read, head or nn.Identity()

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.head(self.read(self.model, **inputs))


class OnlyOutputs(nn.Module):
    """(B, outputs) -> (B, len(places))."""

    def __init__(self, places: list[int]) -> None:
        super().__init__()
        self.places = places

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.places]


def followed_by(module: nn.Module, head: nn.Module) -> Adapted:
    """`module` already takes its tensors by name."""
    if isinstance(module, Adapted) and isinstance(module.head, nn.Identity):
        return Adapted(module.model, module.read, head)
    return Adapted(module, nn.Module.__call__, head)
