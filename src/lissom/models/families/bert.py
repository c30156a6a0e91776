"""BERT, RoBERTa, XLM-RoBERTa, DistilBERT and MPNet, as classifiers of texts or tokens, and as embedders."""

from typing import Any

import torch
from torch import Tensor, nn

from lissom.errors import ModelError
from lissom.models.adapted import token_logits
from lissom.models.anatomy import Anatomy, Sublayer
from lissom.models.families import parts, rotary
from lissom.models.families.transformers_vit import logits
from lissom.nn import EncoderSpec, HeadSpec, WordSpec
from lissom.nn.heads import Head, pool

# MPNet gives every distance past this the same bias.
_MPNET_REACH = 128


class SentenceModel(nn.Module):
    """An upstream encoder with the pooling and dense layers that sentence-transformers puts after it."""

    def __init__(self, body: Any, spec: HeadSpec) -> None:
        super().__init__()
        self.body, self.head = body, Head(spec, body.config.hidden_size * len(spec.pools))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **types: Tensor) -> Tensor:
        """(B, L) each -> (B, outputs)."""
        x = self.body(input_ids=input_ids, attention_mask=attention_mask, **types, return_dict=True)[0]
        positions = attention_mask.cumsum(1) - 1
        weights = (attention_mask * (positions >= self.head.spec.skip))[..., None].to(x.dtype)
        return self.head(
            torch.cat(
                [
                    x[:, 0] if kind == "class" else pool(kind, x, weights, positions)
                    for kind in self.head.spec.pools
                ],
                1,
            )
        )


def first_position(body: Any) -> int:
    """RoBERTa, MPNet and their like count positions from after their padding id."""
    table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    return 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1


def _blocks(body: Any) -> tuple[list[tuple[Sublayer, Sublayer]], nn.Module]:
    """And their activation."""
    width = body.config.hidden_size // body.config.num_attention_heads
    blocks = []
    if body.config.model_type == "distilbert":
        for block in body.transformer.layer:
            own, mlp = block.attention, block.ffn
            attention = Sublayer(block.sa_layer_norm, (own.q_lin, own.k_lin, own.v_lin), own.out_lin, width)
            blocks.append((attention, Sublayer(block.output_layer_norm, (mlp.lin1,), mlp.lin2)))
        return blocks, mlp.activation
    for block in body.encoder.layer:
        if body.config.model_type == "mpnet":
            own = block.attention.attn
            attention = Sublayer(block.attention.LayerNorm, (own.q, own.k, own.v), own.o, width)
        else:
            own, output = block.attention.self, block.attention.output
            attention = Sublayer(output.LayerNorm, (own.query, own.key, own.value), output.dense, width)
        blocks.append(
            (attention, Sublayer(block.output.LayerNorm, (block.intermediate.dense,), block.output.dense))
        )
    return blocks, block.intermediate.intermediate_act_fn


def _anatomy(model: nn.Module, body: Any, head: HeadSpec, dense: list[parts.Dense], outputs: Any) -> Anatomy:
    config, embeddings = body.config, body.embeddings
    if getattr(config, "is_decoder", False):
        raise ModelError("is_decoder=True is not supported; use the model as an encoder")
    first = first_position(body)
    positions, reach = embeddings.position_embeddings.weight, _MPNET_REACH * (config.model_type == "mpnet")
    blocks, activation = _blocks(body)
    types = getattr(getattr(embeddings, "token_type_embeddings", None), "weight", torch.empty(0))
    stem = WordSpec(embeddings.word_embeddings.num_embeddings, len(positions) - first, reach, len(types) > 1)
    layers, eps = parts.layer_specs(blocks), embeddings.LayerNorm.eps
    spec = EncoderSpec(stem, layers, head, parts.activation_of(activation), eps, norm_after=True)

    def others() -> dict[str, Tensor]:
        # A single text is all of the first type, so that type's vector joins the positions.
        weights = {
            "stem.words": embeddings.word_embeddings.weight,
            "stem.positions": positions[first:] + (types[0] if len(types) else 0),
            **parts.norm_weights("stem.norm", embeddings.LayerNorm),
            **parts.dense_weights(dense),
        }
        if stem.types:
            weights["stem.second_type"] = types[1] - types[0]
        if reach:
            table = body.encoder.relative_attention_bias(
                body.encoder.relative_position_bucket(torch.arange(-reach, reach + 1))
            )
            weights |= {f"blocks.{index}.attention.position_bias": table.T for index in range(len(blocks))}
        return weights

    return Anatomy(model, spec, parts.named(blocks), others, outputs, unused=("pooler.",))


def classifier(model: Any, image: None = None) -> Anatomy:
    body = model.base_model
    dense: list[parts.Dense]
    if body.config.model_type == "bert":
        dense = [(body.pooler.dense, "tanh"), (model.classifier, "identity")]
    elif body.config.model_type == "distilbert":
        dense = [(model.pre_classifier, "relu"), (model.classifier, "identity")]
    else:
        dense = [(model.classifier.dense, "tanh"), (model.classifier.out_proj, "identity")]
    specs = parts.dense_specs(dense)
    head = HeadSpec(parts.task_of(specs[-1].outputs, model.config.problem_type), norm="none", dense=specs)
    return _anatomy(model, body, head, dense, logits)


def tagger(model: Any, image: None = None) -> Anatomy:
    dense: list[parts.Dense] = [(model.classifier, "identity")]
    head = HeadSpec("entities", ("tokens",), "none", parts.dense_specs(dense))
    return _anatomy(model, model.base_model, head, dense, token_logits)


def embedder(model: Any, image: None = None) -> Anatomy:
    head = model.head
    dense = [(linear, spec.activation) for linear, spec in zip(head, head.spec.dense, strict=True)]
    if hasattr(model.body, "rotary_emb"):
        return rotary.embedder(model, dense, nn.Module.__call__)
    return _anatomy(model, model.body, head.spec, dense, nn.Module.__call__)
