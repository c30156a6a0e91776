"""Text encoders with rotary positions, which normalise before each sublayer: ModernBERT, Llama and Qwen3."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.adapted import Reading, token_logits
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families import parts
from lissom.models.families.transformers_vit import logits
from lissom.nn import DenseSpec, EncoderSpec, HeadSpec, WordSpec

_SLIDING = "sliding_attention"


def _rotations(body: Any, stem: WordSpec, kinds: list[tuple[str, ...]]) -> Tensor:
    """The model's own cosines and sines (positions, kinds, 2, half a head) for these `kinds` of layer."""
    like, places = body.get_input_embeddings().weight, torch.arange(stem.positions)[None]
    tables = torch.stack([torch.cat(body.rotary_emb(like, places, *kind)) for kind in kinds])
    return tables[..., : tables.shape[-1] // 2].permute(2, 0, 1, 3)


def _stem(body: Any, tables: int, norm: bool) -> WordSpec:
    stated = body.rotary_emb.rope_type
    if varying := {*(stated.values() if isinstance(stated, dict) else [stated])} & {"dynamic", "longrope"}:
        raise ModelError(f"{min(varying)} rotary positions depend on the batch; use another rope_type")
    words, positions = body.get_input_embeddings().num_embeddings, body.config.max_position_embeddings
    return WordSpec(words, positions, rotary=tables, norm=norm)


def _modernbert(model: nn.Module, body: Any, head: HeadSpec, dense: Any, outputs: Reading) -> Anatomy:
    config, kinds = body.config, sorted(set(body.config.layer_types))
    blocks = [
        (
            Sublayer(block.attn_norm, (block.attn.Wqkv,), block.attn.Wo, block.attn.head_dim),
            Sublayer(block.mlp_norm, (block.mlp.Wi,), block.mlp.Wo),
        )
        for block in body.layers
    ]
    layers = tuple(
        replace(layer, rotary=kinds.index(kind), local=(config.sliding_window + 1) * (kind == _SLIDING))
        for layer, kind in zip(parts.layer_specs(blocks), config.layer_types, strict=True)
    )
    stem, activation = _stem(body, len(kinds), True), parts.activation_of(body.layers[0].mlp.act)
    head = replace(head, norm="before")
    spec = EncoderSpec(stem, layers, head, activation, config.norm_eps, glu=True, first_norm=False)

    def others() -> dict[str, Tensor]:
        return {
            "stem.words": body.embeddings.tok_embeddings.weight,
            "stem.rotations": _rotations(body, stem, [(kind,) for kind in kinds]),
            **parts.norm_weights("stem.norm", body.embeddings.norm),
            **parts.norm_weights("readout.norm", body.final_norm),
            **dense(),
        }

    return Anatomy(model, spec, parts.named(blocks), others, outputs)


def modernbert(model: Any, image: None = None) -> Anatomy:
    """A classifier of texts or of tokens."""
    own, last, config = model.head, model.classifier, model.config
    dense = DenseSpec(own.dense.out_features, parts.activation_of(own.act), own.norm.eps)
    head = HeadSpec("entities", ("tokens",), dense=(dense, *parts.dense_specs([(last, "identity")])))
    if not (by_token := any("ForTokenClassification" in kind.__name__ for kind in type(model).__mro__)):
        task = parts.task_of(last.out_features, config.problem_type)
        head = replace(head, task=task, pools=("class",) if config.classifier_pooling == "cls" else ("mean",))

    def weights() -> dict[str, Tensor]:
        # The norm's scale and shift fold into the layer after it.
        shift = last.weight @ parts.bias_of(own.norm) + parts.bias_of(last)
        folded = {"head.1.weight": last.weight * own.norm.weight, "head.1.bias": shift}
        return parts.weights_of("head.0", own.dense) | folded

    return _modernbert(model, model.model, head, weights, token_logits if by_token else logits)


def embedder(model: Any, dense: list[parts.Dense], outputs: Reading) -> Anatomy:
    """Of a `SentenceModel`."""
    body, head, config = model.body, model.head.spec, model.body.config
    if config.model_type == "modernbert":
        return _modernbert(model, body, head, lambda: parts.dense_weights(dense), outputs)
    first, group = body.layers[0], config.num_attention_heads // config.num_key_value_heads
    width, blocks = first.self_attn.head_dim, []
    for block in body.layers:
        own, mlp = block.self_attn, block.mlp
        attention = Sublayer(
            block.input_layernorm, (own.q_proj, own.k_proj, own.v_proj), own.o_proj, group * width
        )
        blocks.append(
            (attention, Sublayer(block.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj), mlp.down_proj))
        )
    layers = tuple(
        replace(
            layer, head_width=width, group=group, local=getattr(block.self_attn, "sliding_window", 0) or 0
        )
        for layer, block in zip(parts.layer_specs(blocks), body.layers, strict=True)
    )
    stem, activation = _stem(body, 1, False), parts.activation_of(first.mlp.act_fn)
    spec = EncoderSpec(stem, layers, replace(head, norm="before"), activation, config.rms_norm_eps, glu=True)
    spec = replace(spec, norm="rms", head_norm=hasattr(first.self_attn, "q_norm"), causal=True)

    def others() -> dict[str, Tensor]:
        weights = {"stem.words": body.embed_tokens.weight, "stem.rotations": _rotations(body, stem, [()])}
        for index, block in enumerate(body.layers if spec.head_norm else ()):
            weights[f"blocks.{index}.attention.query_norm.weight"] = block.self_attn.q_norm.weight
            weights[f"blocks.{index}.attention.key_norm.weight"] = block.self_attn.k_norm.weight
        return weights | parts.norm_weights("readout.norm", body.norm, "rms") | parts.dense_weights(dense)

    return Anatomy(model, spec, parts.named(blocks), others, outputs)
