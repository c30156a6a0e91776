"""Swin, from transformers and from timm."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families import parts, timm_vit, transformers_vit, vision
from lissom.nn import HeadSpec

_HEAD = HeadSpec("embedding", ("mean",))


def _by_rows(x: Tensor) -> Tensor:
    """Checkpoints list a 2x2 group by columns, along the last axis of `x`; PatchMerging does by rows."""
    return x.unflatten(-1, (4, -1))[..., [0, 2, 1, 3], :].flatten(-2)


def _swin(
    model: nn.Module,
    stages: Sequence[Sequence[tuple[Sublayer, Sublayer]]],
    mergings: Sequence[Any],
    tables: Sequence[Tensor],
    window: int,
    classifier: list[Any],
    **rest: Any,
) -> Anatomy:
    """`mergings` come before each stage but the first; `tables` (offsets, heads) are each block's biases."""
    if any(len(table) != (2 * window - 1) ** 2 for table in tables):
        raise ModelError(
            f"only square windows of one size are supported; use an image size that windows of {window} tile"
        )
    blocks = [block for stage in stages for block in stage]
    places = [place for stage in stages for place in range(len(stage))]
    layers = tuple(
        replace(layer, pooled=index > 0 and place == 0, shifted=place % 2 == 1)
        for index, (layer, place) in enumerate(zip(parts.layer_specs(blocks), places, strict=True))
    )

    def extra() -> dict[str, Tensor]:
        weights = vision.averaged(classifier) if rest["head"].dense else {}
        for index, table in enumerate(tables):
            weights[f"blocks.{index}.attention.position_bias"] = table.T.unflatten(1, (2 * window - 1, -1))
        for index, merging in zip(
            (i for i, layer in enumerate(layers) if layer.pooled), mergings, strict=True
        ):
            own = parts.norm_weights("norm", merging.norm) | {"projection.weight": merging.reduction.weight}
            weights |= {f"blocks.{index}.merging.{name}": _by_rows(x) for name, x in own.items()}
        return weights

    return vision.VisionTable(blocks=blocks, layers=layers, window=window, extra=extra, **rest).anatomy(model)


def from_transformers(model: Any, image: tuple[int, int] | None = None) -> Anatomy:
    body, head = model.base_model, transformers_vit.classifying(model, _HEAD)
    stages, hidden = body.encoder.layers, transformers_vit.hidden
    return _swin(
        model,
        [[*map(transformers_vit.block_of, stage.blocks)] for stage in stages],
        [stage.downsample for stage in stages[:-1]],
        [
            block.attention.relative_position_bias.relative_position_bias_table
            for stage in stages
            for block in stage.blocks
        ],
        model.config.window_size,
        [getattr(model, "classifier", None)],
        image=model.config.image_size,
        projection=body.embeddings.patch_embeddings.projection,
        stem_norm=body.embeddings.norm,
        activation=stages[0].blocks[0].mlp.activation_fn,
        norm=body.layernorm,
        head=head,
        outputs=transformers_vit.logits
        if head.dense
        else lambda model, **inputs: hidden(model, **inputs).mean(1),
        patches=hidden,
    )


def from_timm(model: Any, image: tuple[int, int] | None = None) -> Anatomy:
    stages = [stage.blocks for stage in model.layers]
    if model.global_pool != "avg":
        raise ModelError(f"global_pool={model.global_pool!r} is not supported for Swin; avg is")
    return _swin(
        model,
        [
            [timm_vit.block_of(block, block.attn.proj.in_features // block.attn.num_heads) for block in stage]
            for stage in stages
        ],
        [stage.downsample for stage in model.layers[1:]],
        [block.attn.relative_position_bias_table for stage in stages for block in stage],
        stages[0][0].window_size[0],
        [model.head.fc],
        image=model.patch_embed.img_size,
        projection=model.patch_embed.proj,
        stem_norm=model.patch_embed.norm,
        activation=stages[0][0].mlp.act,
        norm=model.norm,
        head=timm_vit.head_of(model, [model.head.fc], _HEAD),
        outputs=lambda model, pixel_values: model(pixel_values),
        patches=lambda model, pixel_values: model.forward_features(pixel_values).flatten(1, 2),
    )
