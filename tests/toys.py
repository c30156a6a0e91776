"""Tiny models of every family, and drawn photos that one of them can learn."""

import json

import numpy as np
import timm
import tokenizers
import torch
import transformers as hf
from PIL import Image
from timm.layers import SwiGLU, SwiGLUPacked
from timm.models.deit import VisionTransformerDistilled
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer

from lissom.compress import pruning
from lissom.compress.shape import Shape
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.texts import TextPreprocessing
from lissom.models import sentence
from lissom.models.convert import anatomy_of, convert
from lissom.models.families.bert import SentenceModel
from lissom.models.model import Model
from lissom.nn import HeadSpec
from lissom.runtime.backends import PYTORCH
from lissom.search.plan import Plan

SIZE = 48
CLASSES = ["upright", "falling", "level", "rising", "checked"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", *(f"w{number}" for number in range(53))]

_TIMM = {"img_size": SIZE, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 4, "num_classes": 5}
_BODY = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
_DINO = _BODY | {"image_size": SIZE, "patch_size": 8, "num_labels": 5}
_VIT = _DINO | {"intermediate_size": 64}
_SWIN = {"patch_size": 3, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
_BERT = _BODY | {
    "intermediate_size": 64,
    "vocab_size": len(WORDS),
    "max_position_embeddings": 160,
    "num_labels": 5,
}
_DISTIL = {
    "dim": 32,
    "n_layers": 4,
    "n_heads": 4,
    "hidden_dim": 64,
    "vocab_size": len(WORDS),
    "num_labels": 5,
}
MODERN = _BERT | {"local_attention": 8, "pad_token_id": 0}
MODERN |= {"cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
GROUPED = _BERT | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8, "pad_token_id": 0}
_TEXT_TOWER = _BODY | {
    "num_hidden_layers": 1,
    "intermediate_size": 8,
    "vocab_size": 9,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _hf(name, config, **settings):
    return lambda: getattr(hf, name)(getattr(hf, f"{config}Config")(**settings))


IMAGE_FAMILIES = {
    "timm-vit": lambda: VisionTransformer(**_TIMM),
    "timm-distilled": lambda: VisionTransformerDistilled(**_TIMM),
    "timm-deit3": lambda: VisionTransformer(**_TIMM, no_embed_class=True, init_values=0.5, qkv_bias=False),
    "timm-clip": lambda: VisionTransformer(**_TIMM, pre_norm=True, act_layer="quick_gelu"),
    "timm-mean": lambda: VisionTransformer(**_TIMM, global_pool="avg", mlp_layer=SwiGLU),
    "timm-no-class": lambda: VisionTransformer(**_TIMM, global_pool="avg", class_token=False, fc_norm=False),
    "timm-oblong-grey": lambda: VisionTransformer(**_TIMM | {"img_size": (32, 64), "in_chans": 1}),
    "timm-dinov2": lambda: VisionTransformer(
        **_TIMM | {"num_classes": 0},
        reg_tokens=2,
        no_embed_class=True,
        init_values=1,
        mlp_layer=SwiGLUPacked,
        act_layer="silu",
    ),
    "timm-siglip": lambda: VisionTransformer(
        **_TIMM | {"num_classes": 0}, global_pool="map", class_token=False
    ),
    "timm-swin": lambda: SwinTransformer(img_size=SIZE, num_classes=5, **_SWIN),
    "vit": _hf("ViTForImageClassification", "ViT", **_VIT),
    "vit-headless": _hf("ViTModel", "ViT", **_VIT),
    "deit": _hf("DeiTForImageClassification", "DeiT", **_VIT, hidden_act="gelu_new"),
    "deit-distilled": _hf("DeiTForImageClassificationWithTeacher", "DeiT", **_VIT),
    "dinov2": _hf("Dinov2Model", "Dinov2", **_DINO),
    "dinov2-swiglu-registers": _hf(
        "Dinov2WithRegistersModel", "Dinov2WithRegisters", **_DINO, use_swiglu_ffn=True
    ),
    "dinov2-classifier": _hf("Dinov2WithRegistersForImageClassification", "Dinov2WithRegisters", **_DINO),
    "dinov3": _hf("DINOv3ViTModel", "DINOv3ViT", **_VIT, num_register_tokens=2),
    "clip": _hf("CLIPModel", "CLIP", vision_config=_VIT, text_config=_TEXT_TOWER, projection_dim=12),
    "siglip": _hf("SiglipVisionModel", "SiglipVision", **_VIT | {"image_size": 51}),
    "swin": _hf("SwinForImageClassification", "Swin", image_size=SIZE, num_labels=5, **_SWIN),
}
TEXT_FAMILIES = {
    "bert": _hf("BertForSequenceClassification", "Bert", **_BERT),
    "distilbert": _hf(
        "DistilBertForSequenceClassification",
        "DistilBert",
        **_DISTIL,
        problem_type="multi_label_classification",
    ),
    "roberta": _hf("RobertaForSequenceClassification", "Roberta", **_BERT),
    "xlm-roberta": _hf("XLMRobertaForSequenceClassification", "XLMRoberta", **_BERT | {"num_labels": 1}),
    "mpnet": _hf("MPNetForSequenceClassification", "MPNet", **_BERT),
    "bert-tagger": _hf("BertForTokenClassification", "Bert", **_BERT),
    "mpnet-embedder": lambda: sentence.assemble(_hf("MPNetModel", "MPNet", **_BERT)(), None, 0),
    "modernbert": _hf("ModernBertForSequenceClassification", "ModernBert", **MODERN),
    "qwen3-embedder": lambda: SentenceModel(
        _hf(
            "Qwen3Model", "Qwen3", **GROUPED, use_sliding_window=True, sliding_window=6, max_window_layers=2
        )(),
        HeadSpec("embedding", ("last",), "none", normalise=True),
    ),
}
FAMILIES = IMAGE_FAMILIES | TEXT_FAMILIES
# These have no anatomy.
OTHER_FAMILIES = {
    "convnext": _hf(
        "ConvNextForImageClassification",
        "ConvNext",
        hidden_sizes=[16, 32],
        depths=[1, 1],
        num_stages=2,
        image_size=SIZE,
        num_labels=5,
        layer_scale_init_value=1.0,
    ),
    "deberta-v3": _hf(
        "DebertaV2ForSequenceClassification",
        "DebertaV2",
        **_BERT | {"num_hidden_layers": 2, "pad_token_id": 0},
        pooler_hidden_size=32,
        relative_attention=True,
        position_buckets=16,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    ),
}


def shaken(model):
    """With every tensor random: fresh models have zeros and ones that hide mistakes."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim in (2, 4) else 0.2)
    return model.eval()


def shaken_adapter(model):
    """With its trainable tensors moved, as by fine-tuning: a fresh adapter changes nothing."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.2
    return model.eval()


def upstream(family):
    torch.manual_seed(0)
    return shaken((FAMILIES | OTHER_FAMILIES)[family]())


def encoder(family="timm-vit"):
    return convert(anatomy_of(upstream(family)))


def as_model(encoder):
    """One that takes ready tensors."""
    stem = encoder.spec.stem
    if encoder.spec.is_text:
        takes = TextPreprocessing(stem.positions, stem.positions, stem.vocabulary, pad_id=0)
    else:
        takes = ImagePreprocessing(stem.channels, stem.image, stem.image)
    return Model(
        "toy", None, takes, classes=Classes.named("abcde"[: encoder.spec.named_outputs]), module=encoder
    ).with_module(encoder)


def fewer_neurons(spec, share):
    """A shape with this share of each MLP."""
    counts = {
        name: round(share * count) for name, count in pruning.widths(spec.layers).items() if "mlp" in name
    }
    return Shape.of(pruning.with_units(spec, counts))


def saved_plan(file, *stages, thresholds=(), inputs=10_000):
    file.write_text(json.dumps(Plan(stages, thresholds, 0, inputs, PYTORCH).to_json()))
    return file


def inputs_for(model, count, seed=0, length=24):
    """Texts differ in length, and are padded as the model's own tokenizer would."""
    spec, generator = anatomy_of(model).spec, torch.manual_seed(seed)
    if not spec.is_text:
        return {"pixel_values": torch.randn(count, spec.stem.channels, *spec.stem.image, generator=generator)}
    mask = (torch.arange(length) < torch.linspace(length, 3, count)[:, None]).long()
    pad = getattr(getattr(getattr(model, "body", model), "config", None), "pad_token_id", 0)
    ids = torch.randint(5, len(WORDS), (count, length), generator=generator)
    return {"input_ids": torch.where(mask > 0, ids, pad), "attention_mask": mask}


def tokenizer():
    return hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, model_max_length=64)


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[7:], random.integers(3, 20))) for _ in range(count)]


def stripes(kind, random):
    rows, columns = np.mgrid[:SIZE, :SIZE] * random.uniform(0.35, 0.5) + random.uniform(0, 6, (2, 1, 1))
    wave = {
        "upright": np.sin(columns),
        "level": np.sin(rows),
        "rising": np.sin(rows + columns),
        "falling": np.sin(rows - columns),
        "checked": (np.sin(rows) + np.sin(columns)) * 0.7,
    }[kind]
    pixels = 128 + wave[..., None] * random.uniform(40, 80, 3) + random.normal(0, 12, (SIZE, SIZE, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def draw_photos(folder, counts, seed):
    random = np.random.default_rng(seed)
    for kind, count in counts.items():
        (folder / kind).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(stripes(kind, random)).save(folder / kind / f"{index:03}.png")
    return folder


def trained(model, steps, rate):
    """To tell stripes apart."""
    random, optimiser = np.random.default_rng(0), torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    for _ in range(steps):
        labels = random.integers(len(CLASSES), size=32)
        pixels = torch.tensor(np.stack([stripes(CLASSES[label], random) for label in labels])).permute(
            0, 3, 1, 2
        )
        loss = torch.nn.functional.cross_entropy(
            model(pixels / 127.5 - 1), torch.tensor(labels), label_smoothing=0.05
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model


def trained_toy(folder):
    torch.manual_seed(0)
    arguments = _TIMM | {"embed_dim": 64}
    model = trained(timm.create_model("vit_tiny_patch16_224", **arguments), 200, 2e-3)
    model.pretrained_cfg |= {"input_size": (3, SIZE, SIZE), "crop_pct": 1.0}
    timm.models._hub.save_for_hf(model, folder, {"label_names": CLASSES}, arguments, safe_serialization=True)
    return folder


_LANGUAGE = _BODY | {
    "vocab_size": 300,
    "max_position_embeddings": 128,
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_ROUTED = _LANGUAGE | {"num_experts_per_tok": 2}
_QWEN_MOE = _ROUTED | {"num_experts": 8, "moe_intermediate_size": 16}
DENSE_DECODERS = {
    "gpt2": _hf(
        "GPT2LMHeadModel",
        "GPT2",
        n_embd=32,
        n_layer=4,
        n_head=4,
        vocab_size=300,
        n_positions=128,
        bos_token_id=0,
        eos_token_id=0,
    ),
    "llama": _hf(
        "LlamaForCausalLM", "Llama", **_LANGUAGE | {"num_key_value_heads": 4}, tie_word_embeddings=True
    ),
    "mistral": _hf("MistralForCausalLM", "Mistral", **_LANGUAGE, sliding_window=6),
    "qwen2": _hf(
        "Qwen2ForCausalLM",
        "Qwen2",
        **_LANGUAGE,
        use_sliding_window=True,
        sliding_window=6,
        max_window_layers=2,
    ),
    "qwen3": _hf("Qwen3ForCausalLM", "Qwen3", **_LANGUAGE, head_dim=16),
}
MIXTURES = {
    "granitemoe": _hf(
        "GraniteMoeForCausalLM",
        "GraniteMoe",
        **_ROUTED,
        residual_multiplier=0.4,
        logits_scaling=2.0,
        attention_multiplier=0.2,
    ),
    "mixtral": _hf("MixtralForCausalLM", "Mixtral", **_ROUTED),
    "qwen2_moe": _hf(
        "Qwen2MoeForCausalLM",
        "Qwen2Moe",
        **_QWEN_MOE,
        shared_expert_intermediate_size=16,
        decoder_sparse_step=2,
    ),
    "qwen3_moe": _hf("Qwen3MoeForCausalLM", "Qwen3Moe", **_QWEN_MOE, mlp_only_layers=[1]),
    "olmoe": _hf("OlmoeForCausalLM", "Olmoe", **_ROUTED, num_experts=8),
    "gpt_oss": _hf(
        "GptOssForCausalLM",
        "GptOss",
        **_ROUTED | {"max_position_embeddings": 131072},
        num_local_experts=8,
        head_dim=8,
        sliding_window=6,
    ),
    "deepseek_v3": _hf(
        "DeepseekV3ForCausalLM",
        "DeepseekV3",
        **_ROUTED | {"num_key_value_heads": 4},
        n_routed_experts=8,
        moe_intermediate_size=16,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=6,
    ),
}
DECODERS = DENSE_DECODERS | MIXTURES


def decoder(family):
    torch.manual_seed(0)
    model = shaken(DECODERS[family]())
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    return model


def byte_tokenizer():
    """Like GPT-2's, with few tokens but the bytes, so that it splits other scripts' characters."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sentences(200), 300, special_tokens=["<|end|>"], show_progress=False)
    template = "{% for message in messages %}<|end|>{{ message.role }}: {{ message.content }}{% endfor %}"
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer,
        bos_token="<|end|>",
        eos_token="<|end|>",
        chat_template=template,
    )


def saved_decoder(family, folder):
    decoder(family).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
