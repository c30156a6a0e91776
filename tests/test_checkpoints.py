"""Short runs on real checkpoints, which are downloaded by name."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

import lissom
from lissom.api import demo
from lissom.models.convert import convert
from lissom.models.loading import Loader

DEIT = "timm/deit_small_patch16_224.fb_in1k"
VIT = "google/vit-base-patch16-224"


def upstream_logits(name, photo):
    if name == DEIT:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        return model(timm.data.create_transform(**timm.data.resolve_data_config(model=model))(photo)[None])
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photo, return_tensors="pt")
    return transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits


@pytest.mark.parametrize("name", [DEIT, VIT])
@torch.no_grad()
def test_a_converted_checkpoint_equals_upstream_from_a_photo(name):
    photo = Image.effect_mandelbrot((333, 250), (-2, -1, 1, 1), 40).convert("RGB")
    original = Loader().load(name)
    batch = original.preprocessing.collate([original.preprocessing.prepare(photo)])
    converted = convert(original.anatomy)(**batch)
    np.testing.assert_allclose(converted, upstream_logits(name, photo), atol=0.03 if name == VIT else 1e-4)
    assert original.classes.find("n02099601") == original.classes.find("golden_retriever") == 207
    assert len(original.revision) == 40


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/swin-tiny-patch4-window7-224"])
@torch.no_grad()
def test_other_image_checkpoints_equal_upstream(name):
    photo = Image.effect_mandelbrot((333, 250), (-2, -1, 1, 1), 40).convert("RGB")
    original = Loader().load(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(photo, return_tensors="pt")
    batch = original.preprocessing.collate([original.preprocessing.prepare(photo)])
    upstream = type(original.anatomy.model).from_pretrained(name)(**inputs)
    expected = upstream.logits if original.classes else upstream.pooler_output
    np.testing.assert_allclose(convert(original.anatomy)(**batch), expected, atol=1e-3)


@torch.no_grad()
def test_the_demos_model_equals_sentence_transformers_on_the_demos_text():
    texts = demo.docstring_summaries()
    assert len(texts) > 2000
    texts = [*texts[::100], " Ünï 日本語 🙂 ", " ".join(texts[:99])]
    original = Loader().load(demo.EMBEDDER)
    batch = original.preprocessing.collate([*map(original.preprocessing.prepare, texts)])
    expected = SentenceTransformer(demo.EMBEDDER, device="cpu").encode(texts)
    np.testing.assert_allclose(convert(original.anatomy)(**batch), expected, atol=1e-5)


@torch.no_grad()
def test_e5_loads_by_name_and_as_a_bare_model():
    name, texts = "intfloat/e5-small-v2", ["query: Où est la Gare?", "passage: " + "far away " * 300]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    for model in (name, transformers.AutoModel.from_pretrained(name)):
        original = Loader().load(model)
        batch = original.preprocessing.collate([*map(original.preprocessing.prepare, texts)])
        np.testing.assert_allclose(convert(original.anatomy)(**batch), expected, atol=1e-5)


def test_a_short_run_on_real_photos(real_data):
    result = lissom.slim(
        DEIT, real_data / "dogs/train", only_classes=True, max_drop=3, minutes=2, limit=400, quiet=True
    )
    table = lissom.compare(
        DEIT, result.model, data=real_data / "dogs/test", only_classes=True, limit=100
    ).table
    assert result.summary["quality"]["loss"]["value"] <= 3 and len(result.model.labels) == 10
    assert table["accuracy"][0] > 90 and table["lost"][1] <= 6
