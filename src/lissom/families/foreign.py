"""Models of any architecture, which lissom can run and train but not take apart."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.errors import ModelError
from lissom.families import parts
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
    """Whatever is None, the model does not state."""

    model: nn.Module
    name: str
    revision: str | None = None
    preprocessing: Preprocessing | None = None
    task: Task | None = None
    classes: Classes | None = None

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


def described(model: Any, tokenizer: Any = None, place: Any = None, name: str | None = None) -> Foreign:
    """A loaded model, with what its library states about it."""
    name = name or getattr(model, "name_or_path", "") or type(model).__name__
    if not (hasattr(model, "pretrained_cfg") or hasattr(model, "main_input_name")):
        return Foreign(model, name)
    from lissom.families import from_timm
    from lissom.families.hub import Place, reading

    with reading(name):
        if hasattr(model, "pretrained_cfg"):
            channels, *size = model.pretrained_cfg.get("input_size", (3, 224, 224))
            size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
            count, photos = model.num_classes, from_timm.preprocessing(model, channels, tuple(size))
            task: Task | None = parts.task_of(count) if count else "embedding"
            return Foreign(model, name, place and place.commit, photos, task, from_timm.classes(model, count))
        from lissom.families import from_transformers

        place, config = place or Place.of_loaded(model), model.config
        count = config.num_labels * type(model).__name__.endswith(
            ("ForImageClassification", "ForSequenceClassification")
        )
        preprocessing: Preprocessing | None = None
        if model.main_input_name == "input_ids":
            positions = getattr(config, "max_position_embeddings", 512)
            preprocessing = from_transformers.text_preprocessing(
                place, tokenizer, config, config.vocab_size, positions
            )
        elif model.main_input_name == "pixel_values":
            size = getattr(config, "image_size", None) or 224
            sides = (size, size) if isinstance(size, int) else tuple(size)
            preprocessing = from_transformers.image_preprocessing(
                place, getattr(config, "num_channels", 3), sides
            )
        task = (
            parts.task_of(count, config.problem_type)
            if count
            else "embedding"
            if model.base_model is model
            else None
        )
        return Foreign(
            model, name, place and place.commit, preprocessing, task, from_transformers.classes(config, count)
        )


def load(name: str | os.PathLike[str], revision: str | None = None, tokenizer: Any = None) -> Foreign:
    """Any timm model, and any classifier or bare model of transformers; others lose their head."""
    from lissom.families import from_timm
    from lissom.families.hub import Place, reading

    with reading(name := os.fspath(name)):
        place = Place.of(name, revision)
        place.fetch_sharded_weights()
        if "architecture" in place.config:
            model = from_timm.from_folder(place.folder)
        else:
            from lissom.families import from_transformers

            model = from_transformers.any_from_folder(
                place.folder, (place.config.get("architectures") or [""])[0]
            )
    return described(model.float().eval(), tokenizer, place, name)
