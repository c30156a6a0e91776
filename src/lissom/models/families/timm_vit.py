"""timm's VisionTransformer, which also holds its DeiT, DINOv2, CLIP and SigLIP."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families import parts, vision
from lissom.nn import HeadSpec
from lissom.spec import Pool

_POOLS: dict[str, Pool] = {"token": "class", "avg": "mean", "map": "attention"}


def block_of(block: Any, head_width: int) -> tuple[Sublayer, Sublayer]:
    attention, mlp = block.attn, parts.require(block.mlp, "an MLP", "Mlp", "GluMlp", "SwiGLU")
    if getattr(mlp, "gate_last", False):
        raise ModelError("a GluMlp with gate_last is not supported; use SwiGLUPacked")
    up = (mlp.fc1_g, mlp.fc1_x) if hasattr(mlp, "fc1_g") else (mlp.fc1,)
    first, second = (getattr(getattr(block, name, None), "gamma", None) for name in ("ls1", "ls2"))
    return (
        Sublayer(block.norm1, (attention.qkv,), attention.proj, head_width, first),
        Sublayer(block.norm2, up, mlp.fc2, scale=second),
    )


def head_of(model: Any, linears: list[Any], head: HeadSpec) -> HeadSpec:
    """timm calls any last layer a classifier; that of a CLIP tower is its projection."""
    if isinstance(linears[0], nn.Identity):
        return head
    dense, config = parts.dense_specs([(linears[0], "identity")]), getattr(model, "pretrained_cfg", {})
    projects = "_clip_" in config.get("architecture", "") and "ft_" not in config.get("tag", "ft_")
    projects &= dense[0].outputs in (512, 640, 768, 1024, 1280) and not config.get("label_names")
    return replace(head, task="embedding" if projects else parts.task_of(dense[0].outputs), dense=dense)


def anatomy(model: Any, image: tuple[int, int] | None = None) -> Anatomy:
    blocks = [
        block_of(parts.require(block, "a block", "Block"), block.attn.head_dim) for block in model.blocks
    ]
    if model.global_pool not in _POOLS:
        raise ModelError(f"global_pool={model.global_pool!r} is not supported; {', '.join(_POOLS)} are")
    linears = [model.head, model.head_dist] if hasattr(model, "head_dist") else [model.head]
    if len(linears) == 2 and isinstance(model.head, nn.Identity):
        raise ModelError("a distilled DeiT with no head is not supported; keep its classifier")
    after, pool = isinstance(model.norm, nn.Identity), getattr(model, "attn_pool", None)
    if pool is not None and pool.mlp is None:
        raise ModelError("attention pooling with no MLP is not supported; use SigLIP's")
    head = HeadSpec(
        "embedding",
        (_POOLS[model.global_pool],),
        "after" if after else "before",
        class_tokens=len(linears),
        skip=0 if model.pool_include_prefix else model.num_prefix_tokens,
        attention=(0, 0) if pool is None else (pool.num_heads, pool.mlp.fc1.out_features),
    )
    head = head_of(model, linears, head)

    def extra() -> dict[str, Tensor]:
        weights = vision.averaged(linears) if head.dense else {}
        if pool is not None:
            key_value = {"weight": pool.kv.weight, "bias": parts.bias_of(pool.kv)}
            weights |= vision.attention_pool(pool.q(pool.latent), key_value, pool.proj, pool.norm, pool.mlp)
        return weights

    prefix = [getattr(model, name, None) for name in ("cls_token", "dist_token", "reg_token")]
    return vision.VisionTable(
        image=model.patch_embed.img_size,
        projection=parts.require(model.patch_embed, "patch_embed", "PatchEmbed").proj,
        prefix=[token for token in prefix if token is not None],
        positions=None if model.pos_embed is None else lambda: model.pos_embed[0],
        stem_norm=None if isinstance(model.norm_pre, nn.Identity) else model.norm_pre,
        blocks=blocks,
        activation=model.blocks[0].mlp.act,
        norm=model.fc_norm if after else model.norm,
        head=head,
        extra=extra,
        outputs=lambda model, pixel_values: model(pixel_values),
        patches=lambda model, pixel_values: model.forward_features(pixel_values)[
            :, model.num_prefix_tokens :
        ],
    ).anatomy(model)
