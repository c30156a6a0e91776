import json
import math
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import toys
from safetensors.torch import load_file

import lissom
from lissom.compress import pruning, quantization
from lissom.compress.distillation import Distill
from lissom.compress.resolution import with_grid
from lissom.compress.shape import Prune, Shape, SkipUnused
from lissom.compress.token_reduction import skip_unused
from lissom.models.loading import Loader
from lissom.models.model import Stage
from lissom.runtime.saving import write_model
from lissom.search import cascades

QUIET = {"quiet": True, "device": "cpu"}


# In small batches a toy's time is all overhead, which gates only add to.
GATED = {"compute": 0.55, "batch_size": 64, "no_fallback": True}


@pytest.fixture(scope="module")
def gated(toy, photos, tmp_path_factory):
    return lissom.slim(toy, photos, **GATED, **QUIET).save(tmp_path_factory.mktemp("out") / "gated")


@pytest.fixture(scope="module")
def balanced(tmp_path_factory):
    return toys.draw_photos(tmp_path_factory.mktemp("balanced"), dict.fromkeys(toys.CLASSES, 100), seed=3)


@pytest.fixture(scope="module")
def escalating(toy, balanced, tmp_path_factory):
    small = Prune(Shape.of(with_grid(Loader().load(toy).anatomy.spec, (4, 4))))
    file = tmp_path_factory.mktemp("plan") / "plan.json"
    plan = toys.saved_plan(file, (small, Distill(40, 40)), (SkipUnused(),), thresholds=(3.0,))
    result = lissom.slim(toy, balanced, max_drop=6, plan=plan, **QUIET)
    return result.save(tmp_path_factory.mktemp("out") / "escalating")


def summary_of(place):
    return json.loads((place / "summary.json").read_text())


def test_gates_keep_to_the_compute_that_was_asked_for(gated, toy, unseen):
    summary, decisions = summary_of(gated), lissom.load(gated).decisions(unseen)
    assert summary["description"].startswith("gates on") and "int8" not in summary["description"]
    assert summary["adaptation"]["compute"] == pytest.approx(0.55, abs=0.03)
    assert decisions.inputs["compute"].mean() == pytest.approx(0.55, abs=0.03)
    assert decisions.inputs["compute"].nunique() > 3 and len(decisions.table) == 240 * 4
    latency = summary["speed"]["latency"]
    assert latency["p95"] > 0 and latency["mean"] == pytest.approx(64 * summary["speed"]["slimmed"]["ms"])
    answers = [lissom.load(model).predict(unseen).argmax(1) for model in (gated, toy)]
    assert np.mean(answers[0] == answers[1]) > 0.9


def test_the_summary_of_a_cascade_has_its_settings_of_effort(escalating):
    summary = summary_of(escalating)
    shares = [row["escalated"] for row in summary["adaptation"]["efforts"]]
    assert "; if unsure, uncut" in summary["description"] and shares == sorted(shares)
    assert shares[0] == summary["unfamiliar"] < shares[-1]
    assert summary["adaptation"]["efforts"][2]["score"] == summary["quality"]["score"]


def test_a_plan_with_gates_replays_exactly(gated, toy, photos, tmp_path):
    lissom.slim(toy, photos, out=tmp_path / "again", plan=gated, **GATED, **QUIET)
    first, second = (load_file(one / "model.safetensors") for one in (gated, tmp_path / "again"))
    assert first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def two_stages(family, place, int8=False):
    """A saved pair whose threshold sends half of some inputs on; those inputs; and each stage's outputs."""
    strong = skip_unused(toys.encoder(family))
    weak = pruning.cut(strong, {"blocks.1.mlp": range(8), "blocks.2.attention": []})
    weak, strong = (quantization.quantise_for_timing(one) if int8 else one for one in (weak, strong))
    inputs = toys.inputs_for(strong, 12)
    with torch.no_grad():
        first, last = weak(**inputs).numpy(), strong(**inputs).numpy()
    margins = np.diff(np.sort(first)[:, -2:])[:, 0]
    threshold = float(np.median(margins))
    write_model(place, replace(toys.as_model(strong), earlier=(Stage(weak, threshold),)), exact=not int8)
    return inputs, margins < threshold, first, last


@pytest.mark.parametrize("family", ["timm-vit", "bert"])
def test_only_unsure_inputs_go_on_in_every_runtime(family, tmp_path):
    inputs, unsure, first, last = two_stages(family, tmp_path)
    expected = np.where(unsure[:, None], last, first)
    for runtime in ("openvino", "onnxruntime", "pytorch"):
        np.testing.assert_allclose(
            lissom.load(tmp_path, runtime=runtime, device="cpu")(**inputs), expected, atol=1e-3
        )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (np.arange(12), np.flatnonzero(unsure)[:1], np.flatnonzero(~unsure)):
        (outputs,) = session.run(None, {name: x.numpy()[rows] for name, x in inputs.items()})
        np.testing.assert_allclose(outputs, expected[rows], atol=1e-3)


def test_the_dial_runs_from_the_first_stage_to_the_last(tmp_path):
    inputs, _, first, last = two_stages("timm-vit", tmp_path)
    np.testing.assert_allclose(lissom.load(tmp_path, effort=0, device="cpu")(**inputs), first, atol=1e-3)
    np.testing.assert_allclose(
        lissom.load(tmp_path, effort=math.inf, device="cpu")(**inputs), last, atol=1e-3
    )


def test_the_chance_of_a_flip_is_recovered_from_a_sample():
    generator = torch.Generator().manual_seed(0)
    margins = 6 * torch.rand(4000, generator=generator)
    truth = (-1.5 * margins).sigmoid()
    fitted = cascades.flip_chances(margins.numpy(), (torch.rand(4000, generator=generator) < truth).numpy())
    np.testing.assert_allclose(fitted, truth, atol=0.04)


def test_decisions_follow_each_input_through_its_stages(escalating, unseen):
    model = lissom.load(escalating, effort=3)
    decisions = model.decisions(unseen)
    assert decisions.inputs["answer"].tolist() == [model.labels[i] for i in model.predict(unseen).argmax(1)]
    assert decisions.table.groupby("row").size().tolist() == (4 + 4 * decisions.inputs["stage"]).tolist()
    assert decisions.classes["inputs"].tolist() == [60] * 4 and "dearest" in decisions.html


def test_the_commands_take_an_adaptive_folder(command, gated, escalating, toy, unseen, tmp_path):
    assert command("inspect", gated, unseen, "--limit", 20, "-o", tmp_path / "seen", "--quiet")[0] == 0
    table = pd.read_csv(tmp_path / "seen" / "decisions.csv")
    assert len(table) == 80 and {"block", "heads", "mlp", "tokens", "compute"} <= set(table)
    assert (
        "Usage by depth" in (tmp_path / "seen" / "report.html").read_text()
        and (tmp_path / "seen" / "heads.csv").exists()
    )
    status, out, _ = command("run", escalating, unseen / "level", "--effort", 2)
    assert status == 0 and out.count(",level,") > 55
    assert lissom.compare(toy, gated, escalating, data=unseen).table["agreement"].min() > 90


def test_a_text_encoder_learns_gates():
    model, tokenizer = toys.upstream("bert").bert, toys.tokenizer()
    result = lissom.slim(
        model, toys.sentences(300), tokenizer=tokenizer, compute=0.45, batch_size=64, **QUIET
    )
    assert result.summary["adaptation"]["compute"] == pytest.approx(0.45, abs=0.03)
    assert result.model.decisions("w1 w2 w3").table["tokens"].iloc[0] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levers": "gates,wings"}, "`levers` takes some of"),
        ({"levers": ["escalation"]}, "needs a cheaper model"),
        (
            {"levers": "tokens,escalation", "speedup": 2},
            "needs a classifier, tagger or reranker, and a budget",
        ),
        ({"compute": 0.5, "levers": "tokens"}, "a budget for gates"),
        ({"compute": 0.5, "max_drop": 1}, "just one of"),
        ({"compute": 50}, "`compute` must be"),
    ],
)
def test_bad_options_are_named(options, message, toy, unseen):
    with pytest.raises(lissom.OptionError, match=message):
        lissom.slim(toy, unseen, **options, **QUIET)


def test_what_does_not_apply_is_refused(gated, toy, unseen):
    with pytest.raises(lissom.OptionError, match="has one stage"):
        lissom.load(gated, effort=2)
    with pytest.raises(lissom.ModelError, match="has gates"):
        lissom.slim(gated, unseen, **QUIET)
    with pytest.raises(lissom.ModelError, match="no layers to report on"):
        lissom.load(toy).decisions(unseen)
    with pytest.raises(lissom.OptionError, match="needs a plain ViT"):
        lissom.slim(toys.upstream("swin"), unseen, levers="gates", **QUIET)
