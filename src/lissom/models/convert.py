"""From an upstream model to lissom's own encoder."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError, UnsupportedError, some
from lissom.models.anatomy import Anatomy, of_encoder
from lissom.models.families import bert, decoder, parts, rotary, swin, timm_vit, transformers_vit
from lissom.nn import Encoder

Family = Callable[[Any, Any], Anatomy]  # (model, the image size that its processor makes)

_TEXT = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "MPNet")
# Given bare, these are pooled into embedders.
TEXT_BODIES = frozenset(f"{name}Model" for name in (*_TEXT, "ModernBert", "Llama", "Qwen3"))
_TRANSFORMERS: dict[Family, list[str]] = {
    transformers_vit.vit: [
        *(name + head for name in ("ViT", "DeiT") for head in ("Model", "ForImageClassification")),
        "DeiTForImageClassificationWithTeacher",
    ],
    transformers_vit.dinov2: [
        name + head
        for name in ("Dinov2", "Dinov2WithRegisters")
        for head in ("Model", "ForImageClassification")
    ],
    transformers_vit.clip: ["CLIPModel", "CLIPVisionModel", "CLIPVisionModelWithProjection"],
    transformers_vit.siglip: ["SiglipModel", "SiglipVisionModel"],
    swin.from_transformers: ["SwinModel", "SwinForImageClassification"],
    bert.classifier: [f"{name}ForSequenceClassification" for name in _TEXT],
    rotary.modernbert: [f"ModernBertFor{name}Classification" for name in ("Sequence", "Token")],
    transformers_vit.dinov3: ["DINOv3ViTModel"],
    bert.tagger: [f"{name}ForTokenClassification" for name in _TEXT],
}
FAMILIES: dict[str, Family] = {
    **{f"transformers.{name}": family for family, names in _TRANSFORMERS.items() for name in names},
    "timm.VisionTransformer": timm_vit.anatomy,
    "timm.SwinTransformer": swin.from_timm,
    "lissom.SentenceModel": bert.embedder,
}
# A search holds about seven copies of a model in fp32.
MAX_PARAMETERS = 1_500_000_000


def unsupported(kind: str) -> ModelError:
    return UnsupportedError(
        f"lissom has no anatomy for {kind}, so it cannot be inspected; it has one for ViT, DeiT, "
        "DINOv2, DINOv3, Swin, BERT, DistilBERT, RoBERTa, XLM-RoBERTa, MPNet and ModernBERT, embedders on "
        "Llama and Qwen3, the image towers of CLIP and SigLIP, "
        f"and the language models {', '.join(decoder.TITLES.values())}"
    )


def lineage(model: nn.Module) -> list[str]:
    """Such as "timm.VisionTransformer", for the model's class and each that it derives from."""
    return [f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in type(model).__mro__]


def anatomy_of(model: nn.Module, image: tuple[int, int] | None = None) -> Anatomy:
    if isinstance(model, Encoder):
        return of_encoder(model)
    # A subclass is taken for its parent, and the parity check refuses one that computes something else.
    for name in lineage(model):
        if name in FAMILIES:
            return FAMILIES[name](model, image)
    raise unsupported(type(model).__name__)


def _weights(anatomy: Anatomy) -> dict[str, Tensor]:
    weights = anatomy.others()
    for name, sublayer in anatomy.sublayers.items():
        scale = sublayer.down.weight.new_ones(1) if sublayer.scale is None else sublayer.scale
        if anatomy.spec.first_norm or name != "blocks.0.attention":
            weights |= parts.norm_weights(f"{name}.norm", sublayer.norm, anatomy.spec.norm)
        weights |= {
            f"{name}.up.weight": torch.cat([linear.weight for linear in sublayer.up]),
            f"{name}.up.bias": torch.cat([parts.bias_of(linear) for linear in sublayer.up]),
            f"{name}.down.weight": sublayer.down.weight * scale[:, None],
            f"{name}.down.bias": parts.bias_of(sublayer.down) * scale,
        }
    return weights


def refuse_too_large(tensors: Iterable[Tensor]) -> None:
    if sum(tensor.numel() for tensor in tensors) > MAX_PARAMETERS:
        raise ModelError(f"the model is over the limit of {MAX_PARAMETERS:,} parameters; use a smaller one")


def convert(anatomy: Anatomy) -> Encoder:
    """An encoder that computes what the model does. The model must be in fp32, and want gradients."""
    if isinstance(anatomy.model, Encoder):
        return anatomy.model.dequantised().clone()
    named = anatomy.model.named_parameters()
    tensors = {name: tensor for name, tensor in named if not any(part in name for part in anatomy.unused)}
    refuse_too_large(tensors.values())
    with torch.enable_grad():
        weights = _weights(anatomy)
        # A tensor that the new weights do not depend on is one that the family's table does not know.
        total = torch.stack([weight.sum() for weight in weights.values()]).sum()
        gradients = torch.autograd.grad(total, list(tensors.values()), allow_unused=True)
    if unknown := [name for name, gradient in zip(tensors, gradients, strict=True) if gradient is None]:
        raise ModelError(
            f"the model has tensors that lissom does not understand, {some(unknown)}; give the plain model"
        )
    return Encoder(
        anatomy.spec, {name: weight.detach().contiguous().clone() for name, weight in weights.items()}
    )
