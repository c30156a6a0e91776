import json

import numpy as np
import pytest
import timm
import torch
import toys
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models.vision_transformer import VisionTransformer

import lissom
from lissom.models.convert import anatomy_of, convert
from lissom.models.loading import Loader


@pytest.mark.parametrize("family", toys.IMAGE_FAMILIES)
def test_patch_features_equal_upstreams(family):
    model = toys.upstream(family)
    anatomy, inputs = anatomy_of(model).giving_tokens(), toys.inputs_for(model, 2)
    torch.testing.assert_close(convert(anatomy)(**inputs), anatomy.module(**inputs), atol=1e-4, rtol=1e-4)


def test_mpnets_bias_is_right_past_its_reach():
    model = toys.upstream("mpnet")
    inputs = toys.inputs_for(model, 2, length=150)
    torch.testing.assert_close(
        convert(anatomy_of(model))(**inputs), model(**inputs).logits, atol=2e-5, rtol=1e-4
    )


def test_patch_merging_gathers_neighbours_row_by_row():
    merging, x = lissom.nn.PatchMerging(96), torch.randn(4, 14, 14, 96)
    groups = torch.cat([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1)
    assert merging(x).shape == (4, 7, 7, 192) and [*dict(merging.named_parameters())] == ["projection.weight"]
    torch.testing.assert_close(merging(x), groups @ merging.projection.weight.T)
    x[:, 13], x[:, :, 13] = 0, 0
    torch.testing.assert_close(merging(x[:, :13, :13]), merging(x))


def test_dinov2_is_converted_at_the_size_that_its_processor_makes(tmp_path):
    model = toys.upstream("dinov2")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    converted, pixels = convert(Loader().load(tmp_path).anatomy), torch.randn(2, 3, 32, 32)
    assert converted.spec.stem.grid == (4, 4)
    torch.testing.assert_close(converted(pixels), model(pixels).pooler_output, atol=2e-5, rtol=1e-4)


def test_a_clip_folder_gives_its_image_features(tmp_path):
    model = toys.upstream("clip")
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = model.get_image_features(**processor(odd_photos(), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(lissom.load(tmp_path).predict(odd_photos()), expected.detach(), atol=1e-4)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_conversion_equals_upstream(family):
    model = toys.upstream(family)
    inputs = toys.inputs_for(model, 3)
    torch.testing.assert_close(
        convert(anatomy_of(model))(**inputs), anatomy_of(model).module(**inputs), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"qk_norm": True}, "q_norm"),
        ({"global_pool": "max"}, "global_pool"),
        ({"norm_layer": "rmsnorm"}, "RmsNorm"),
        ({"act_layer": "mish"}, "Mish"),
        ({"block_fn": timm.models.vision_transformer.ResPostBlock}, "ResPostBlock"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(options, named):
    model = VisionTransformer(img_size=32, patch_size=8, embed_dim=32, depth=1, num_heads=2, **options)
    with pytest.raises(lissom.ModelError, match=named):
        convert(anatomy_of(model))


def test_an_unsupported_model_is_named(tmp_path):
    with pytest.raises(lissom.ModelError, match=r"no anatomy for ResNet.*ViT"):
        Loader().load(timm.create_model("resnet10t"), needs_anatomy=True)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["BertForQuestionAnswering"]}))
    with pytest.raises(lissom.ModelError, match="BertForQuestionAnswering is not supported"):
        Loader().load(tmp_path)


def odd_photos():
    random = np.random.default_rng(0)
    small = [Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8)) for _ in range(4)]
    sizes = [(97, 61), (61, 140), (48, 48), (20, 33)]
    return [image.resize(size, Image.Resampling.BICUBIC) for image, size in zip(small, sizes, strict=True)]


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_preprocessing_equals_timms(crop_mode):
    model = timm.create_model(
        "deit_tiny_patch16_224", depth=1, pretrained_cfg_overlay={"crop_mode": crop_mode}
    )
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    ours = Loader().load(model).preprocessing
    batch = ours.collate([ours.prepare(photo) for photo in odd_photos()])
    torch.testing.assert_close(batch["pixel_values"], torch.stack([*map(transform, odd_photos())]))


@pytest.mark.parametrize(
    ("family", "processor"),
    [
        ("vit", transformers.ViTImageProcessor(size={"height": 48, "width": 48})),
        ("vit", transformers.ViTImageProcessor(size={"height": 48, "width": 48}, do_normalize=False)),
        ("deit-distilled", transformers.DeiTImageProcessor(size=56, crop_size=48)),
        ("deit", transformers.BitImageProcessor(size={"shortest_edge": 56}, crop_size=48)),
    ],
)
def test_a_transformers_folder_answers_as_upstream_does(family, processor, tmp_path):
    model = toys.upstream(family)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = model(**processor(odd_photos(), return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(lissom.load(tmp_path).predict(odd_photos()), expected, atol=0.02)
    loaded = type(model).from_pretrained(tmp_path)
    np.testing.assert_allclose(lissom.load(loaded).predict(odd_photos()), expected, atol=0.02)


def test_preprocessing_is_never_guessed(tmp_path):
    toys.upstream("vit").save_pretrained(tmp_path)
    with pytest.raises(lissom.OptionError, match="`mean` and `std`"):
        lissom.load(tmp_path).predict(odd_photos())
    assert lissom.load(tmp_path, mean=[0.5], std=[0.5]).predict(odd_photos()).shape == (4, 5)


def test_a_missing_head_is_not_filled_with_noise(tmp_path):
    toys.upstream("vit").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "classifier" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(lissom.ModelError, match=r"lacks 'classifier\.bias'"):
        lissom.load(tmp_path)


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.pth"])
def test_a_weights_file_sets_the_classes_and_the_image_size(name, tmp_path):
    model = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, img_size=64).eval()
    if name.endswith(".pth"):
        torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, tmp_path / name)
    else:
        save_file(model.state_dict(), tmp_path / name)
    loaded = lissom.load(tmp_path / name, arch="deit_tiny_distilled_patch16_224", labels="ant,bee,cat")
    pixels = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(loaded(pixel_values=pixels), model(pixels))
    assert loaded.labels == ["ant", "bee", "cat"]
    with pytest.raises(lissom.OptionError, match="`arch`"):
        lissom.load(tmp_path / name)
    with pytest.raises(lissom.ModelError, match=name):
        lissom.load(tmp_path / name, arch="deit_tiny_patch16_224")


def test_a_weights_file_for_a_transformers_architecture(tmp_path):
    model = toys.upstream("vit")
    model.save_pretrained(tmp_path / "tuned")
    transformers.ViTConfig.from_pretrained(tmp_path / "tuned", num_labels=9).save_pretrained(
        tmp_path / "base"
    )
    config = json.loads((tmp_path / "base/config.json").read_text())
    assert len(config["id2label"]) == 9
    loaded = lissom.load(tmp_path / "tuned/model.safetensors", arch=str(tmp_path / "base"))
    inputs = toys.inputs_for(model, 2)
    torch.testing.assert_close(loaded(**inputs), model(**inputs).logits)


def test_a_pickled_object_is_not_loaded(tmp_path):
    torch.save(toys.upstream("timm-vit"), tmp_path / "whole.pt")
    with pytest.raises(lissom.ModelError, match=r"whole\.pt"):
        lissom.load(tmp_path / "whole.pt", arch="deit_tiny_patch16_224")
