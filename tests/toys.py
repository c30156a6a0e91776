"""Tiny models of every family, and drawn photos that one of them can learn."""

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer

from lissom.families.convert import anatomy_of, convert

SIZE = 48
CLASSES = ["upright", "falling", "level", "rising", "checked"]
_TIMM = {"img_size": SIZE, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 4, "num_classes": 5}
_HF = {
    "image_size": SIZE,
    "patch_size": 8,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "num_labels": 5,
}

FAMILIES = {
    "timm-vit": lambda: VisionTransformer(**_TIMM),
    "timm-distilled": lambda: VisionTransformerDistilled(**_TIMM),
    "timm-deit3": lambda: VisionTransformer(**_TIMM, no_embed_class=True, init_values=0.5, qkv_bias=False),
    "timm-registers": lambda: VisionTransformer(**_TIMM, reg_tokens=2, pre_norm=True, act_layer="quick_gelu"),
    "timm-mean": lambda: VisionTransformer(**_TIMM, global_pool="avg"),
    "timm-no-class": lambda: VisionTransformer(**_TIMM, global_pool="avg", class_token=False, fc_norm=False),
    "timm-oblong-grey": lambda: VisionTransformer(**_TIMM | {"img_size": (32, 64), "in_chans": 1}),
    "hf-vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**_HF)),
    "hf-deit": lambda: transformers.DeiTForImageClassification(
        transformers.DeiTConfig(**_HF, hidden_act="gelu_new")
    ),
    "hf-distilled": lambda: transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**_HF)),
}


def upstream(family):
    """With every tensor random: fresh models have zeros and ones that hide mistakes."""
    torch.manual_seed(0)
    model = FAMILIES[family]().eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim in (2, 4) else 0.2)
    return model


def encoder(family="timm-vit"):
    return convert(anatomy_of(upstream(family)))


def inputs_for(model, count, seed=0):
    stem = anatomy_of(model).spec.stem
    return {"pixel_values": torch.randn(count, stem.channels, *stem.image, generator=torch.manual_seed(seed))}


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


def trained_toy(folder):
    torch.manual_seed(0)
    random, arguments = np.random.default_rng(0), _TIMM | {"embed_dim": 64}
    model = timm.create_model("vit_tiny_patch16_224", **arguments)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=200)
    for _ in range(200):
        labels = random.integers(len(CLASSES), size=32)
        pixels = torch.tensor(np.stack([stripes(CLASSES[label], random) for label in labels])).permute(0, 3, 1, 2)
        loss = torch.nn.functional.cross_entropy(model(pixels / 127.5 - 1), torch.tensor(labels), label_smoothing=0.05)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    model.pretrained_cfg |= {"input_size": (3, SIZE, SIZE), "crop_pct": 1.0}
    timm.models._hub.save_for_hf(model, folder, {"label_names": CLASSES}, arguments, safe_serialization=True)
    return folder
