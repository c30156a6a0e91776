"""The statistics of `inspect`, against NumPy on the weights that the upstream libraries give."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import toys
import transformers
from scipy import special, stats

import lissom
from lissom.api.load import Overrides, open_model
from lissom.compress import pruning
from lissom.compress.token_reduction import Schedule, reduce_tokens, skip_unused
from lissom.inspection import attention
from lissom.inspection.subject import Subject
from lissom.inspection.views import maps_of
from lissom.models.convert import convert
from lissom.runtime.saving import write_model

QUIET = {"quiet": True, "device": "cpu"}


def eager(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    return model


@torch.no_grad()
def weights_of(model, **inputs):
    """(layers, B, H, Q, K)."""
    return np.stack(eager(model)(**inputs, output_attentions=True).attentions).astype(float)


def column(result, name):
    return result.heads.pivot(index="layer", columns="head", values=name).to_numpy()


def check(result, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(column(result, name), values, rtol=2e-3, atol=2e-6, err_msg=name)


def all_maps(model, item):
    original = open_model(model, Overrides())
    return maps_of(Subject.of(original), item, lambda layer, maps: maps)


@pytest.mark.parametrize("family, prefix", [("vit", 1), ("deit", 2), ("dinov2-swiglu-registers", 5)])
def test_image_statistics_equal_numpys(family, prefix):
    model = toys.upstream(family)
    pixels = toys.inputs_for(model, 5)["pixel_values"]
    result = lissom.inspect(model, pixels, batch_size=3, sample=0, **QUIET)
    weights = weights_of(model, pixel_values=pixels)
    row, patches = weights[..., 0, prefix:], weights[..., prefix:, prefix:]
    maps, places = row.reshape(*row.shape[:3], 6, 6), np.indices((6, 6)).reshape(2, -1).T
    steps = np.abs(places[:, None] - places)
    cells = pixels.mean(1).numpy().reshape(5, 6, 8, 6, 8)
    by_input = {
        "entropy": special.entr(row).sum(-1),
        "focus": row.max(-1) / row.mean(-1),
        "maximum": row.max(-1),
        "variance": row.var(-1),
        "class_mass": weights[..., 0, 0],
        "register_mass": weights[..., 0, 1:prefix].sum(-1),
        "centre_x": maps.sum(-2) @ (np.arange(6) + 0.5) / 6 / row.sum(-1),
        "centre_y": maps.sum(-1) @ (np.arange(6) + 0.5) / 6 / row.sum(-1),
        "top_right": maps[..., :3, 3:].sum((-2, -1)),
        "distance": ((patches * 8 * np.linalg.norm(steps, axis=2)).sum(-1) / patches.sum(-1)).mean(-1),
        "local": (patches * (steps.max(2) == 1)).sum(-1).mean(-1),
        "texture": stats.pearsonr(row, cells.std((2, 4)).reshape(5, 1, 36), axis=-1).statistic,
    }
    check(result, {name: values.mean(1) for name, values in by_input.items()})
    units = row / np.linalg.norm(row, axis=-1, keepdims=True)
    alike = (units @ units.swapaxes(-1, -2)).mean(1)
    np.testing.assert_allclose(result.similarity["similarity"], alike.flatten(), atol=1e-5)
    np.testing.assert_allclose(result.layers["redundancy"], (alike.sum((1, 2)) - 4) / 12, atol=1e-5)
    best = np.argsort(-row.var(-1).mean(1), axis=1)[:, :3]
    assert result.top_heads["times"].tolist() == np.bincount(best.flatten(), minlength=4).tolist()

    rollout = np.eye(weights.shape[-1])
    for layer in weights_of(model, pixel_values=pixels[:1])[:, 0]:
        rollout = (layer.mean(0) + np.eye(len(rollout))) / 2 @ rollout
    np.testing.assert_allclose(result.maps(pixels[0]).rollout.flatten(), rollout[0, prefix:], atol=1e-6)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet", *toys.DECODERS])
def test_text_statistics_equal_numpys_and_leave_padding_out(family, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", {"cpu": 500})
    causal = family in toys.DECODERS
    model = toys.decoder(family) if causal else toys.upstream(family)
    texts = [
        torch.randint(5, 60, (length,), generator=torch.manual_seed(length)) for length in (9, 110, 1, 60)
    ]
    result = lissom.inspect(model, texts, batch_size=3, sample=1, **QUIET)
    each = [weights_of(model, input_ids=ids[None])[:, 0] for ids in texts]

    def over_queries(measure):
        return np.concatenate([measure(weights) for weights in each], -1).mean(-1)

    def visible(weights):
        return np.ma.masked_equal(weights, 0)

    check(
        result,
        {
            "entropy": over_queries(lambda w: special.entr(w).sum(-1)),
            "maximum": over_queries(lambda w: w.max(-1)),
            "focus": over_queries(lambda w: w.max(-1) / visible(w).mean(-1).data),
            "variance": over_queries(lambda w: visible(w).var(-1).data),
            "previous_token": over_queries(lambda w: w.diagonal(-1, 2, 3)),
            "self": over_queries(lambda w: w.diagonal(0, 2, 3)[..., 1:]),
            "sink": over_queries(lambda w: w[..., 1:, 0]),
        },
    )
    np.testing.assert_allclose(result.maps(texts[0]).layers[2].weights, each[0][2], atol=1e-5)
    assert result.heads["importance"].gt(0).all()


def test_swins_windows_are_put_back_on_the_image():
    """A patch's value reaches only the queries that attend to it, so a gradient shows each true window."""
    model = toys.upstream("swin")
    maps = all_maps(model, toys.inputs_for(model, 1)["pixel_values"][0])
    assert [layer.on_image.shape for layer in maps.layers.values()] == [(2, 16, 16)] * 2 + [(4, 8, 8)] * 2
    for index, block in enumerate(model.swin.encoder.layers[0].blocks):
        x, layer = torch.randn(1, 256, 16, requires_grad=True), maps.layers[index]
        for query in (0, 37, 255):
            output = block(x, (16, 16))
            (gradient,) = torch.autograd.grad(
                (output[0] if isinstance(output, tuple) else output)[0, query].sum(), x
            )
            window, place = np.argwhere(layer.places == query)[0]
            attended = layer.places[window][layer.weights[0, window, place] > 1e-20]
            assert sorted(attended) == np.flatnonzero(gradient[0].norm(dim=1) > 1e-20).tolist()
    assert maps.rollout.shape == (16, 16) and maps.rollout.sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("family", [name for name in toys.FAMILIES if "embedder" not in name])
def test_every_family_gives_its_converted_encoders_statistics_at_any_batch_size(family, tmp_path):
    model = toys.upstream(family)
    original, inputs = open_model(model, Overrides()), toys.inputs_for(model, 3)
    write_model(tmp_path, original.with_module(convert(original.anatomy)))
    data = list(next(iter(inputs.values())))
    theirs, ours = (
        lissom.inspect(one, data, batch_size=size, sample=2, **QUIET)
        for one, size in ((model, 2), (tmp_path, 1))
    )
    # lissom's encoder does not record a class token that its head ignores.
    same = ["distance", "self", "importance"] if family == "timm-mean" else theirs.heads.columns
    pd.testing.assert_frame_equal(theirs.heads[same], ours.heads[same], rtol=5e-3, atol=1e-5)


@pytest.mark.parametrize("method", ["merge", "drop", "grid"])
def test_a_slimmed_models_maps_are_on_its_grid_and_its_heads_keep_their_numbers(method, tmp_path):
    model = pruning.cut(toys.encoder(), {"blocks.1.attention": [1, 3], "blocks.2.attention": []})
    model = skip_unused(reduce_tokens(model, Schedule(3.0, method)))
    write_model(tmp_path, toys.as_model(model))
    result = lissom.inspect(tmp_path, torch.randn(3, 3, 48, 48), **QUIET)
    assert result.heads.groupby("layer")["head"].agg(list).to_dict() == {
        0: [0, 1, 2, 3],
        1: [1, 3],
        3: [0, 1, 2, 3],
    }
    masses = result.heads[["class_mass", "top_left", "top_right", "bottom_left", "bottom_right"]].sum(axis=1)
    np.testing.assert_allclose(masses, 1, atol=1e-5)
    last = result.maps().layers[3].on_image[0]
    assert last.shape == ((3, 3) if method == "grid" else (6, 6))
    assert np.count_nonzero(last) == {"merge": 36, "drop": model.spec.flow[3][0] - 1, "grid": 9}[method]


def test_the_grid_comes_from_the_input_and_not_the_config():
    result = lissom.inspect(toys.upstream("dinov2"), torch.randn(2, 3, 32, 24), **QUIET)
    assert result.maps().layers[0].on_image.shape == (4, 4, 3)


def test_ablation_equals_zeroing_a_heads_weights_and_the_estimate_follows_it():
    model, texts = toys.decoder("llama"), torch.randint(5, 300, (12, 20), generator=torch.manual_seed(0))
    result = lissom.inspect(model, list(texts), exact=True, **QUIET)
    without = copy.deepcopy(model)
    without.model.layers[2].self_attn.o_proj.weight.data[:, 8:16] = 0
    before, after = (one(texts).logits.softmax(-1).detach().numpy() for one in (model, without))
    assert column(result, "ablation")[2, 1] == pytest.approx(
        stats.entropy(before, after, axis=-1).mean(), rel=1e-3
    )
    assert stats.spearmanr(result.heads["importance"], result.heads["ablation"]).statistic > 0.8


def test_the_model_is_left_as_it_was():
    model = toys.decoder("gpt2").train()
    before = copy.deepcopy(model.state_dict())
    lissom.inspect(model, [torch.arange(1, 9)], precision="bf16", **QUIET)
    assert model.training and not any(
        module._forward_hooks or module._forward_pre_hooks for module in model.modules()
    )
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_a_bert_with_any_head_can_be_inspected(tmp_path):
    model = transformers.BertForMaskedLM(toys.upstream("bert").config).eval()
    model.save_pretrained(tmp_path)
    toys.tokenizer().save_pretrained(tmp_path)
    maps = lissom.inspect(tmp_path, text="W1 w2", **QUIET).maps()
    assert maps.tokens == ["[CLS]", "W1", " w2", "[SEP]"]
    np.testing.assert_allclose(
        maps.layers[1].weights, weights_of(model, input_ids=torch.tensor([[2, 8, 9, 3]]))[1, 0], atol=1e-6
    )


def test_gpt2_has_the_published_heads():
    result = lissom.inspect(
        "openai-community/gpt2",
        text="The harbour was quiet when the boats came back from the islands.",
        sample=0,
        **QUIET,
    )
    heads = result.heads.set_index(["layer", "head"])
    assert set(heads["induction"].nlargest(5).index) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert heads["previous_token"].idxmax() == (4, 11)
    assert heads.loc[(5, 5), "role"] == "induction" and "copies what followed" in result.findings[0]
