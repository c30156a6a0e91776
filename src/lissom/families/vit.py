"""The ViT and DeiT families of timm and transformers, as anatomies."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.families.anatomy import Anatomy, Sublayer
from lissom.nn import EncoderSpec, LayerSpec, PatchSpec
from lissom.nn.spec import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELU": "quick_gelu",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def timm_vit(model: Any) -> Anatomy:
    sublayers = {}
    for index, block in enumerate(model.blocks):
        _require(block, "Block", f"blocks.{index}")
        attention, mlp = block.attn, _require(block.mlp, "Mlp", f"blocks.{index}.mlp")
        scales = [getattr(scale, "gamma", None) for scale in (block.ls1, block.ls2)]
        sublayers[f"blocks.{index}.attention"] = Sublayer(
            block.norm1, (attention.qkv,), attention.proj, attention.head_dim, scales[0]
        )
        sublayers[f"blocks.{index}.mlp"] = Sublayer(block.norm2, (mlp.fc1,), mlp.fc2, 1, scales[1])
    if model.global_pool not in ("token", "avg"):
        raise ModelError(f"global_pool={model.global_pool!r} is not supported; 'token' and 'avg' are")
    heads = [model.head, model.head_dist] if hasattr(model, "head_dist") else [model.head]
    prefix = [getattr(model, name, None) for name in ("cls_token", "dist_token", "reg_token")]
    norm_after_pool = isinstance(model.norm, nn.Identity)
    return _vit(
        model,
        sublayers,
        image=model.patch_embed.img_size,
        projection=_require(model.patch_embed, "PatchEmbed", "patch_embed").proj,
        prefix=[token for token in prefix if token is not None],
        positions=model.pos_embed,
        stem_norm=None if isinstance(model.norm_pre, nn.Identity) else model.norm_pre,
        activation=model.blocks[0].mlp.act,
        norm=model.fc_norm if norm_after_pool else model.norm,
        heads=heads,
        mean_pool=model.global_pool == "avg",
        norm_after_pool=norm_after_pool,
    )


def transformers_vit(model: Any) -> Anatomy:
    body, sublayers = model.base_model, {}
    for index, block in enumerate(body.layers):
        attention = block.attention
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        sublayers[f"blocks.{index}.attention"] = Sublayer(
            block.layernorm_before, projections, attention.o_proj, attention.head_dim
        )
        sublayers[f"blocks.{index}.mlp"] = Sublayer(block.layernorm_after, (block.mlp.fc1,), block.mlp.fc2, 1)
    embeddings, distilled = body.embeddings, hasattr(model, "distillation_classifier")
    return _vit(
        model,
        sublayers,
        image=embeddings.patch_embeddings.image_size,
        projection=embeddings.patch_embeddings.projection,
        prefix=[
            getattr(embeddings, name)
            for name in ("cls_token", "distillation_token")
            if hasattr(embeddings, name)
        ],
        positions=embeddings.position_embeddings,
        stem_norm=None,
        activation=body.layers[0].mlp.activation_fn,
        norm=body.layernorm,
        heads=[model.cls_classifier, model.distillation_classifier] if distilled else [model.classifier],
    )


def _require(module: Any, kind: str, where: str) -> Any:
    if type(module).__name__ != kind:
        raise ModelError(f"{where} is a {type(module).__name__}, which is not supported; only {kind} is")
    return module


def bias_of(layer: Any) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def norm_weights(name: str, norm: Any) -> dict[str, Tensor]:
    if not isinstance(norm, nn.LayerNorm) or norm.weight is None:
        raise ModelError(
            f"{name} is a {type(norm).__name__}, which is not supported; only LayerNorm with weights is"
        )
    return {f"{name}.weight": norm.weight, f"{name}.bias": bias_of(norm)}


def _layers(sublayers: Iterable[Sublayer]) -> tuple[LayerSpec, ...]:
    units = [sublayer.units for sublayer in sublayers]
    return tuple(map(LayerSpec, units[::2], units[1::2]))


def _vit(
    model: nn.Module,
    sublayers: dict[str, Sublayer],
    *,
    image: Any,
    projection: Any,
    prefix: list[Tensor],
    positions: Tensor | None,
    stem_norm: nn.Module | None,
    activation: nn.Module,
    norm: Any,
    heads: list[Any],
    mean_pool: bool = False,
    norm_after_pool: bool = False,
) -> Anatomy:
    """`prefix` (1, n, D) each; `positions` (1, patches, D), or with a row for each prefix token too."""
    if not all(isinstance(head, nn.Linear) for head in heads):
        raise ModelError(f"the head is a {type(heads[0]).__name__}; only a linear classifier is supported")
    if type(activation).__name__ not in _ACTIVATIONS:
        raise ModelError(
            f"the activation {type(activation).__name__} is not supported; GELU, ReLU and SiLU are"
        )
    tanh = getattr(activation, "approximate", None) == "tanh"
    (high, wide), width = projection.kernel_size, projection.out_channels
    stem = PatchSpec(
        channels=projection.in_channels,
        image=(image[0], image[1]),
        patch=(high, wide),
        grid=(image[0] // high, image[1] // wide),
        prefix=sum(token.shape[1] for token in prefix),
        norm=stem_norm is not None,
    )
    if any(stem.margin):
        raise ModelError(
            f"an image size of {image} is not supported, as patches of {stem.patch} do not tile it"
        )
    spec = EncoderSpec(
        stem=stem,
        width=width,
        head_width=sublayers["blocks.0.attention"].unit_width,
        layers=_layers(sublayers.values()),
        activation="gelu_tanh" if tanh else _ACTIVATIONS[type(activation).__name__],
        eps=getattr(norm, "eps", 0.0),
        readout=0 if mean_pool else len(heads),
        norm_after_pool=norm_after_pool,
        outputs=heads[0].out_features,
    )

    def ends() -> dict[str, Tensor]:
        table = projection.weight.new_zeros(stem.prefix + stem.patches, width)
        if positions is not None:
            table[-positions.shape[1] :] = positions[0]
        return {
            "stem.projection.weight": projection.weight.flatten(1),
            "stem.projection.bias": bias_of(projection),
            "stem.positions": table[stem.prefix :],
            "stem.prefix": torch.cat([table[:0], *(token[0] for token in prefix)]) + table[: stem.prefix],
            # A distilled model averages two heads, which is one head over both tokens.
            "head.weight": torch.cat([head.weight for head in heads], 1) / len(heads),
            "head.bias": torch.stack([bias_of(head) for head in heads]).mean(0),
            **norm_weights("norm", norm),
            **({} if stem_norm is None else norm_weights("stem.norm", stem_norm)),
        }

    return Anatomy(model, spec, sublayers, ends)
