"""The plain vision transformers of the transformers library: ViT, DeiT, DINOv2, DINOv3, CLIP and SigLIP."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families import parts, vision
from lissom.nn import HeadSpec

Image = tuple[int, int] | None


def block_of(
    block: Any, norms: tuple[str, str] = ("layernorm_before", "layernorm_after")
) -> tuple[Sublayer, Sublayer]:
    attention = block.attention if hasattr(block, "attention") else block.self_attn
    output = attention.o_proj if hasattr(attention, "o_proj") else attention.out_proj
    mlp = block.mlp
    *up, down = _present(mlp, "fc1", "gate_proj", "up_proj", "fc2", "down_proj")
    first, second = (getattr(getattr(block, f"layer_scale{n}", None), "lambda1", None) for n in (1, 2))
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    return (
        Sublayer(getattr(block, norms[0]), projections, output, attention.head_dim, first),
        Sublayer(getattr(block, norms[1]), tuple(up), down, scale=second),
    )


def classifying(model: Any, head: HeadSpec) -> HeadSpec:
    """`head`, with the model's classifier if it has one."""
    if (linear := getattr(model, "classifier", getattr(model, "cls_classifier", None))) is None:
        return head
    dense = parts.dense_specs([(linear, "identity")])
    return replace(head, task=parts.task_of(dense[0].outputs, model.config.problem_type), dense=dense)


def logits(model: Any, **inputs: Tensor) -> Tensor:
    return model(**inputs, return_dict=True).logits


def hidden(model: Any, **inputs: Tensor) -> Tensor:
    return model.base_model(**inputs, return_dict=True).last_hidden_state


def _present(module: Any, *names: str) -> list[Any]:
    return [getattr(module, name) for name in names if getattr(module, name, None) is not None]


def vit(model: Any, image: Image = None) -> Anatomy:
    """With no classifier, the embedding is the class token: the pooler of most checkpoints is untrained."""
    body = model.base_model
    linears = _present(model, "classifier", "cls_classifier", "distillation_classifier")
    prefix = _present(body.embeddings, "cls_token", "distillation_token")
    return vision.VisionTable(
        image=body.embeddings.patch_embeddings.image_size,
        projection=body.embeddings.patch_embeddings.projection,
        prefix=prefix,
        positions=lambda: body.embeddings.position_embeddings[0],
        blocks=[*map(block_of, body.layers)],
        activation=body.layers[0].mlp.activation_fn,
        norm=body.layernorm,
        head=classifying(model, HeadSpec("embedding", class_tokens=len(linears) or 1)),
        extra=lambda: vision.averaged(linears) if linears else {},
        outputs=logits if linears else lambda model, **inputs: hidden(model, **inputs)[:, 0],
        patches=lambda model, **inputs: hidden(model, **inputs)[:, len(prefix) :],
        unused=("mask_token", "pooler."),
    ).anatomy(model)


def dinov2(model: Any, image: Image = None) -> Anatomy:
    """It takes any size, so its positions are resampled, by its own rule, to the one that it is given."""
    body, linears = model.base_model, _present(model, "classifier")
    embeddings, blocks = body.embeddings, body.encoder.layer
    size = model.config.image_size
    height, width = image or ((size, size) if isinstance(size, int) else size)
    high, wide = embeddings.patch_embeddings.projection.kernel_size
    prefix = _present(embeddings, "cls_token", "register_tokens")
    skip = sum(token.shape[1] for token in prefix)

    def positions() -> Tensor:
        tokens = torch.empty(1, 1 + (height // high) * (width // wide), model.config.hidden_size)
        return embeddings.interpolate_pos_encoding(tokens, height, width)[0]

    return vision.VisionTable(
        image=(height, width),
        projection=embeddings.patch_embeddings.projection,
        prefix=prefix,
        positions=positions,
        blocks=[block_of(block, ("norm1", "norm2")) for block in blocks],
        activation=_present(blocks[0].mlp, "activation_fn", "act_fn")[0],
        norm=body.layernorm,
        head=classifying(
            model, HeadSpec("embedding", ("class", "mean") if linears else ("class",), skip=skip)
        ),
        extra=lambda: vision.averaged(linears) if linears else {},
        outputs=logits if linears else lambda model, **inputs: hidden(model, **inputs)[:, 0],
        patches=lambda model, **inputs: hidden(model, **inputs)[:, skip:],
    ).anatomy(model)


def dinov3(model: Any, image: Image = None) -> Anatomy:
    embeddings, blocks, size = model.embeddings, model.model.layer, model.config.image_size
    image = image or ((size, size) if isinstance(size, int) else size)
    rows, columns = (
        side // patch for side, patch in zip(image, embeddings.patch_embeddings.kernel_size, strict=True)
    )
    # The middle of each patch, from -1 to 1 along each side.
    places = torch.cartesian_prod(*((2 * torch.arange(count) + 1) / count - 1 for count in (rows, columns)))
    skip = 1 + model.config.num_register_tokens
    rotations = model.rotary_emb if hasattr(model, "rotary_emb") else model.rope_embeddings
    return vision.VisionTable(
        image=image,
        projection=embeddings.patch_embeddings,
        prefix=[embeddings.cls_token, embeddings.register_tokens],
        angles=(2 * torch.pi * places[..., None] * rotations.inv_freq.cpu()).flatten(1),
        blocks=[block_of(block, ("norm1", "norm2")) for block in blocks],
        activation=blocks[0].mlp.act_fn,
        norm=model.norm,
        head=HeadSpec("embedding", skip=skip),
        outputs=lambda model, **inputs: model(**inputs, return_dict=True).pooler_output,
        patches=lambda model, **inputs: model(**inputs, return_dict=True).last_hidden_state[:, skip:],
    ).anatomy(model)


def _tower(model: Any) -> Any:
    return getattr(model, "vision_model", model)


def _tower_table(model: Any, head: HeadSpec, projection: nn.Linear | None, **rest: Any) -> Anatomy:
    tower, prefix = _tower(model), len(rest.get("prefix", ()))

    def outputs(model: Any, pixel_values: Tensor) -> Tensor:
        pooled = _tower(model)(pixel_values, return_dict=True).pooler_output
        return pooled if projection is None else model.visual_projection(pooled)

    return vision.VisionTable(
        image=tower.config.image_size,
        projection=tower.embeddings.patch_embedding,
        positions=lambda: tower.embeddings.position_embedding.weight,
        blocks=[block_of(block, ("layer_norm1", "layer_norm2")) for block in tower.encoder.layers],
        activation=tower.encoder.layers[0].mlp.activation_fn,
        norm=tower.post_layernorm,
        head=head,
        outputs=outputs,
        patches=lambda model, pixel_values: _tower(model)(pixel_values, return_dict=True).last_hidden_state[
            :, prefix:
        ],
        unused=("text_model.", "text_projection.", "logit_"),
        **rest,
    ).anatomy(model)


def clip(model: Any, image: Image = None) -> Anatomy:
    tower, projection = _tower(model), getattr(model, "visual_projection", None)
    dense: list[parts.Dense] = [] if projection is None else [(projection, "identity")]
    return _tower_table(
        model,
        HeadSpec("embedding", norm="after", dense=parts.dense_specs(dense)),
        projection,
        prefix=[tower.embeddings.class_embedding],
        stem_norm=tower.pre_layrnorm,
        extra=lambda: parts.dense_weights(dense),
    )


def siglip(model: Any, image: Image = None) -> Anatomy:
    if (pool := getattr(_tower(model), "head", None)) is None:
        raise ModelError("a SigLIP tower with vision_use_head=False is not supported; keep its pooling head")
    attention, width = pool.attention, pool.attention.embed_dim

    def extra() -> dict[str, Tensor]:
        weight, bias = attention.in_proj_weight, attention.in_proj_bias
        query = nn.functional.linear(pool.probe, weight[:width], bias[:width])
        key_value = {"weight": weight[width:], "bias": bias[width:]}
        return vision.attention_pool(query, key_value, attention.out_proj, pool.layernorm, pool.mlp)

    head = HeadSpec("embedding", ("attention",), attention=(attention.num_heads, pool.mlp.fc1.out_features))
    return _tower_table(model, head, None, extra=extra)
