"""Models that lissom has no anatomy for."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import toys
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import lissom
from lissom.compress.graph_quantization import quantise_graph
from lissom.compress.resizing import Resized
from lissom.models.adapted import Adapted
from lissom.models.model import Stage
from lissom.runtime.graph import Graph
from lissom.runtime.program import Program
from lissom.runtime.saving import write_model

QUIET = {"quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def cnn():
    """A small convolutional network of the user's own, trained to tell stripes apart."""

    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    torch.manual_seed(0)
    layers = *block(3, 32, 1), *block(32, 48, 2), *block(48, 48, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return toys.trained(nn.Sequential(*layers, nn.Linear(48, 5)), steps=40, rate=2e-2).eval()


def test_a_module_of_the_users_own_is_resized_quantised_and_replayed(cnn, photos, unseen, tmp_path):
    before = {name: tensor.clone() for name, tensor in cnn.state_dict().items()}
    stated = {"resize": 48, "mean": [0.5], "std": [0.5], "labels": toys.CLASSES}
    options = {"only_classes": True, "max_drop": 3, "batch_size": 16, **stated, **QUIET}
    result = lissom.slim(cnn, photos, out=tmp_path / "out", **options)
    summary = result.summary
    assert "of 48x48 pixels" in summary["description"] and summary["speed"]["over_pytorch"] > 1
    assert summary["levers_not_applicable"].keys() == {
        "tokens",
        "heads",
        "neurons",
    } and "do not apply" in str(result)
    table = lissom.compare(cnn, tmp_path / "out", data=unseen, only_classes=True, **stated).table
    assert table["accuracy"][0] > 95 and table["lost"][1] <= 3
    assert all(torch.equal(before[name], tensor) for name, tensor in cnn.state_dict().items())
    again = lissom.slim(cnn, photos, plan=tmp_path / "out", out=tmp_path / "again", **options)
    assert (tmp_path / "again" / "model.onnx").read_bytes() == (tmp_path / "out" / "model.onnx").read_bytes()
    with pytest.raises(lissom.ModelError, match="only as a graph"):
        lissom.slim(again.model, photos, **QUIET)


@pytest.mark.parametrize("family", toys.OTHER_FAMILIES)
def test_a_slimmed_model_answers_as_its_library_does_from_raw_input(family, photos, tmp_path):
    model = toys.upstream(family)
    model.save_pretrained(tmp_path / "model")
    if family == "convnext":
        (reader := hf.ConvNextImageProcessorPil(size={"shortest_edge": 48})).save_pretrained(
            tmp_path / "model"
        )
        data = [Image.open(path) for path in sorted(photos.rglob("*.png"))[::4]]
    else:
        (reader := toys.tokenizer()).save_pretrained(tmp_path / "model")
        data = toys.sentences(150)
    expected = model(
        **reader(data, return_tensors="pt", **{"padding": True} if family != "convnext" else {})
    ).logits.detach()
    np.testing.assert_allclose(lissom.load(tmp_path / "model").predict(data), expected, atol=1e-4)
    result = lissom.slim(
        tmp_path / "model", data, levers="int8,heads", min_agreement=90, out=tmp_path / "out", **QUIET
    )
    assert np.mean(lissom.load(tmp_path / "out").predict(data).argmax(1) == expected.argmax(1).numpy()) >= 0.9
    assert any("int8" in attempt["description"] for attempt in result.summary["attempts"])
    assert [*result.summary["levers_not_applicable"]] == ["heads"]
    with pytest.raises(lissom.ModelError, match="no anatomy"):
        lissom.inspect(tmp_path / "model", data, **QUIET)


class Spiky(nn.Module):
    """One input of its second layer is a thousand times the others, and nothing reads it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third, self.last = (nn.Linear(512, n) for n in (512, 512, 512, 4))
        self.first.bias.data[0], self.second.weight.data[:, 0] = 2000, 0

    def forward(self, x):
        return self.last(self.third(self.second(self.first(x)).tanh()).tanh()).mean(1)


def test_a_layer_that_int8_would_ruin_stays_in_float(tmp_path):
    inputs = torch.randn(200, 16, 512, generator=torch.manual_seed(1))
    summary = lissom.slim(Spiky(), inputs, min_agreement=85, out=tmp_path / "out", **QUIET).summary
    plain = next(one for one in summary["attempts"] if one["description"] == "uncut, int8")
    assert plain["agreement"] < 85 and summary["quality"]["score"] >= 85
    assert any(
        one["description"] == "uncut, int8 but for 1 layers" and one["agreement"] > 90
        for one in summary["attempts"]
    )


def test_a_cascade_of_three_kinds_of_stage_answers_alike_everywhere(cnn, tmp_path):
    last, pixels = toys.encoder(), torch.randn(24, 3, 48, 48, generator=torch.manual_seed(0))
    batch, small = {"pixel_values": pixels}, Resized(Adapted(cnn), (48, 48), (40, 40), (24, 24))
    modules = Graph(quantise_graph(Program(small, batch).onnx, [batch]), True, small), Adapted(cnn), last
    with torch.no_grad():
        each = [module(**batch).numpy() for module in modules]
    margins = [np.diff(np.sort(outputs)[:, -2:])[:, 0] for outputs in each]

    def in_widest_gap(values):
        middle = np.sort(values)[len(values) // 4 : -len(values) // 4]
        return float(middle[(at := np.diff(middle).argmax()) : at + 2].mean())

    first = in_widest_gap(margins[0])
    second = in_widest_gap(margins[1][margins[0] < first])
    stages = np.where(margins[0] >= first, 0, np.where(margins[1] >= second, 1, 2))
    expected = np.stack(each)[stages, np.arange(24)]
    earlier = Stage(modules[0], first), Stage(modules[1], second)
    write_model(tmp_path, replace(toys.as_model(last), earlier=earlier))
    (alone,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"pixel_values": pixels.numpy()}
    )
    assert set(stages) == {0, 1, 2}
    for outputs in (alone, lissom.load(tmp_path, runtime="onnxruntime")(pixels)):
        np.testing.assert_allclose(outputs, expected, atol=1e-3)
    assert [
        stage["spec"] is None for stage in json.loads((tmp_path / "lissom.json").read_text())["stages"]
    ] == [True, True, False]
    assert all(name.startswith(("stages.2.", "probe.")) for name in load_file(tmp_path / "model.safetensors"))


def test_a_transformer_that_its_table_does_not_describe_is_slimmed_as_any_module():
    model = toys.upstream("timm-vit")
    model.blocks[1].attn.register_forward_hook(lambda module, inputs, output: output * 0.5)
    pixels = toys.inputs_for(model, 8)["pixel_values"]
    result = lissom.slim(model, pixels, **QUIET)
    assert "anatomy was not used: the converted model differs" in result.summary["notes"][0]
    torch.testing.assert_close(result.model(pixels), model(pixels).detach(), atol=0.05, rtol=0)


def test_what_cannot_be_done_without_an_anatomy_is_refused():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if len(x) > 1 else -super().forward(x)

    resnet, pixels = timm.create_model("resnet10t", num_classes=3), torch.randn(8, 3, 32, 32)
    with pytest.raises(lissom.ModelError, match="cannot be exported"):
        lissom.slim(Branching(4, 3), torch.randn(50, 4), **QUIET)
    with pytest.raises(lissom.BudgetError, match="no lever removes"):
        lissom.slim(resnet, pixels, size=0.5, **QUIET)
    with pytest.raises(lissom.OptionError, match="needs a plain ViT"):
        lissom.slim(resnet, pixels, compute=0.5, **QUIET)
    with pytest.raises(lissom.ModelError, match="does not state what it takes"):
        lissom.load(nn.Linear(4, 3))


def test_a_branch_that_few_inputs_take_is_seen_by_the_final_check():
    class Branching(nn.Linear):
        def forward(self, x):
            return -super().forward(x) if x.max() > 50 else super().forward(x)

    inputs = torch.randn(3000, 4, generator=torch.manual_seed(0))
    check = inputs[:400].clone()
    check[100:110, 0] = 99
    with pytest.raises(lissom.BudgetError, match=r"lost \d"):
        lissom.slim(Branching(4, 3), inputs[400:], eval_data=check, min_agreement=99, levers="int8", **QUIET)
