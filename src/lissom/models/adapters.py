"""Merging LoRA and other PEFT adapters into a model's weights.

peft takes seconds to import, so it is imported only for a model that has an adapter.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError, first_line, some
from lissom.models import from_timm, parity
from lissom.models.adapted import tensor_of
from lissom.models.hub import Place
from lissom.models.weights import Weights, content_of

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A merged weight is rounded again, and half precision has few digits.
_HALF_TOLERANCE = 0.1


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def has_adapter(model: nn.Module) -> bool:
    return any(map(_is_pefts, model.modules()))


def unwrapped(model: Any) -> Any:
    """The model inside a PeftModel, with any adapter layers still in it."""
    if not _is_pefts(model):
        return model
    return model.get_base_model() if hasattr(model, "get_base_model") else model.base_model.model


def weights_of(place: Place) -> Weights:
    """An adapter's tensors, by the names that the model gives them."""
    weights = content_of(place.fetch_weights(_WEIGHT_FILES))
    return {name.removeprefix("base_model.model."): x for name, x in weights.items()}


def applied(model: nn.Module, place: Place) -> nn.Module:
    """`model`, which is changed, with the adapter that is saved in `place` merged into it."""
    import peft

    place.fetch_weights(_WEIGHT_FILES)
    config = peft.PeftConfig.from_pretrained(str(place.folder))
    _refuse_unmergeable([config])
    # With a task, peft expects a head in the file, and transformers saves adapters without one.
    config.task_type = None
    options: dict[str, Any] = {"torch_device": str(next(model.parameters()).device)}
    adapted = peft.PeftModel.from_pretrained(model, place.folder, config=config, **options)
    # Only this call says which tensors it had no place for.
    missing, unknown = adapted.load_adapter(str(place.folder), "default", **options)
    if missing or unknown:
        problem = f"lacks {some(missing, 2)}" if missing else f"also holds {some(unknown, 2)}"
        raise ModelError(
            f"the adapter does not fit its base model: it {problem}; give the model that it was made for"
        )
    return merged(adapted)


def merged(adapted: Any) -> Any:
    """The plain model that computes the same. `adapted` is taken apart, but no tensor of it is written to."""
    if not has_adapter(adapted):
        return adapted
    _refuse_unmergeable(getattr(adapted, "peft_config", {}).values())
    model = unwrapped(adapted.eval())
    if any(tensor.is_meta for tensor in model.parameters()):
        raise _cannot_merge("the model is offloaded", "merge it with peft's merge_and_unload()")
    run = _runner(model)
    with torch.no_grad(), parity.full_precision():
        expected = run(adapted)
        try:
            _merge_layers(model)
        except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
            raise _cannot_merge(first_line(error) or "peft has no way to") from error
    if left := [type(part).__name__ for part in model.modules() if _is_pefts(part)]:
        raise _cannot_merge(f"it adds a {left[0]}")
    vars(model).pop("peft_config", None)
    if hasattr(model, "get_output_embeddings"):
        model._hf_peft_config_loaded = False
        if (head := model.get_output_embeddings()) and head.weight is not model.get_input_embeddings().weight:
            model.config.tie_word_embeddings = False
    tolerance = parity.PARITY_TOLERANCE if expected.element_size() > 2 else _HALF_TOLERANCE
    parity.check_parity(lambda: run(model), lambda: expected, "the model with its adapter merged", tolerance)
    return model


def _cannot_merge(cause: str, way_out: str = "give a model with LoRA, or with no adapter") -> ModelError:
    return ModelError(f"the adapter cannot be merged into the weights ({cause}); {way_out}")


def _refuse_unmergeable(configs: Any) -> None:
    for config in configs:
        if config.is_prompt_learning or config.is_adaption_prompt or config.peft_type == "XLORA":
            raise _cannot_merge(f"it is {config.peft_type.value}")


def _merge_layers(parent: nn.Module) -> None:
    """As peft's merge_and_unload, which a model that was given `add_adapter` does not have."""
    child: Any
    for name, child in list(parent.named_children()):
        if _is_pefts(child):
            # A weight may be the user's, or tied to a layer that has no adapter.
            for part in child.modules():
                for key, tensor in list(part.named_parameters(recurse=False)):
                    setattr(part, key, nn.Parameter(tensor.detach().clone(), tensor.requires_grad))
            child = _plain_layer(child)
            setattr(parent, name, child)
        _merge_layers(child)


def _plain_layer(layer: Any) -> Any:
    if getattr(layer, "disable_adapters", False):
        if getattr(layer, "merged", False):
            layer.unmerge()
        return layer.original_module if hasattr(layer, "original_module") else layer.get_base_layer()
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    if not hasattr(layer, "base_layer"):
        return layer
    if not layer.merged:
        layer.merge(safe_merge=True)
    return layer.get_base_layer()


def _runner(model: Any) -> Callable[[nn.Module], Tensor]:
    """Runs `model`, or a wrapper of it, on one fixed input."""
    like, random = next(model.parameters()), torch.Generator().manual_seed(0)
    if not hasattr(model, "main_input_name"):
        pixels = torch.randn(1, *from_timm.input_shape(model), generator=random).to(like)
        return lambda module: tensor_of(module(pixels))
    from lissom.models.processors import input_shape

    takes, inputs = inspect.signature(model.forward).parameters, {}
    if "pixel_values" in takes:
        inputs["pixel_values"] = torch.randn(1, *input_shape(model.config), generator=random).to(like)
    if "input_ids" in takes:
        ids = torch.randint(model.config.get_text_config().vocab_size, (1, 8), generator=random)
        inputs["input_ids"] = ids.to(like.device)
    return lambda module: tensor_of(module(**inputs))
