import json
import shutil

import numpy as np
import pytest
import timm
import torch
import toys
from PIL import Image
from safetensors.torch import load_file

import lissom
from lissom.compress.distillation import Distill
from lissom.compress.quantization import Quantize
from lissom.compress.shape import Prune
from lissom.models.loading import Loader
from lissom.search.stage_evaluator import StageEvaluator

QUIET = {"quiet": True, "device": "cpu"}


def recalls(model, folder):
    return {
        kind.name: np.mean(np.array(model.labels)[model.predict(kind).argmax(1)] == kind.name)
        for kind in folder.iterdir()
    }


@pytest.fixture
def jobs(monkeypatch):
    seen, build = [], StageEvaluator.__init__
    monkeypatch.setattr(
        StageEvaluator, "__init__", lambda self, job, *rest: seen.append(job) or build(self, job, *rest)
    )
    return seen


def test_the_result_is_faster_and_within_budget(result, slimmed):
    summary = json.loads((slimmed / "summary.json").read_text())
    assert summary == json.loads(json.dumps(result.summary))
    assert (
        summary["quality"]["loss"]["value"] < summary["quality"]["bound"] <= 3
        and repr(result).startswith("Verdict       Met. With 90%")
        and summary["speed"]["over_pytorch"] >= 1
    )
    assert (
        [attempt["role"] for attempt in summary["attempts"]].count("chosen") <= 1 < len(summary["attempts"])
    )
    assert summary["speed"]["over_same_runtime"] > 1 and not summary["description"].startswith("uncut")
    protected = next(row for row in summary["quality"]["classes"] if row["name"] == "checked")
    assert protected["slimmed"] >= protected["original"] >= 4
    assert [summary["data"][part] for part in ("train", "search", "check")] == pytest.approx(
        [220, 110, 270], abs=12
    )
    assert result.model.labels == ["upright", "level", "rising", "checked"]
    assert json.loads((slimmed / "lissom.json").read_text())["labels"]["indices"] == [0, 2, 3, 4]


def test_a_class_with_two_percent_of_the_photos_keeps_its_recall(slimmed, toy, unseen):
    before, after = recalls(lissom.load(toy), unseen), recalls(lissom.load(slimmed), unseen)
    assert before["checked"] > 0.95 and after["checked"] >= before["checked"] - 0.1


def test_a_plan_replays_exactly(toy, photos, slimmed, tmp_path):
    lissom.slim(
        toy,
        photos,
        out=tmp_path / "again",
        only_classes=True,
        max_drop=3,
        plan=slimmed / "lissom.json",
        **QUIET,
    )
    first, second = (load_file(folder / "model.safetensors") for folder in (slimmed, tmp_path / "again"))
    assert first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="module")
def halving(toy, tmp_path_factory):
    """A plan that keeps half of the toy's neurons."""
    shape = toys.fewer_neurons(Loader().load(toy).anatomy.spec, 0.5)
    return toys.saved_plan(
        tmp_path_factory.mktemp("plan") / "plan.json", (Prune(shape), Distill(20, 20), Quantize())
    )


def test_a_replayed_plan_really_cuts_and_reaches_a_speedup(toy, photos, halving):
    summary = lissom.slim(toy, photos, plan=halving, speedup=1.2, **QUIET).summary
    now, originally = summary["parameters"]
    # Each of 4 layers loses 128 neurons, with their 64 weights in, 64 out and a bias.
    assert originally - now == 4 * 128 * 129 and summary["description"] == "50% of the neurons, int8"
    assert summary["speed"]["over_pytorch"] >= 1.2


def test_a_saved_model_that_misses_the_speedup_is_rejected(toy, photos, halving, tmp_path):
    with pytest.raises(lissom.BudgetError, match="x as fast as the original"):
        lissom.slim(toy, photos, plan=halving, speedup=500, limit=80, out=tmp_path / "out", **QUIET)
    assert not list(tmp_path.iterdir())


def test_a_plan_for_another_model_is_refused(halving):
    model = toys.upstream("timm-vit")
    with pytest.raises(lissom.OptionError, match="does not fit this model"):
        lissom.slim(model, toys.inputs_for(model, 40)["pixel_values"], plan=halving, **QUIET)


def test_the_final_check_is_the_users_and_is_never_trained_on(toy, photos, unseen, tmp_path, jobs):
    data = shutil.copytree(photos, tmp_path / "data" / "train").parent
    shutil.copytree(unseen, data / "val")
    shutil.copy(unseen / "level" / "000.png", data / "train" / "level" / "leak.png")
    result = lissom.slim(toy, data, only_classes=True, max_drop=3, levers="int8", **QUIET)
    steering = jobs[0].train.pool.names + jobs[0].search.pool.names
    assert 560 < len(steering) <= 600 and not any(
        "val" in name.split("/") or "leak" in name for name in steering
    )
    assert result.summary["quality"]["score"] == pytest.approx(
        100 * np.mean([*recalls(result.model, unseen).values()])
    )


def test_a_size_is_reached_without_labels_and_the_model_is_left_alone(toy, photos):
    model = timm.create_model(f"local-dir:{toy}", pretrained=True).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    result = lissom.slim(model, sorted(photos.rglob("*.png"))[::3], size=0.5, **QUIET)
    now, originally = result.summary["parameters"]
    assert originally == pytest.approx(sum(p.numel() for p in model.parameters()), rel=0.01)
    assert 0.3 * originally < now <= 0.5 * originally and result.summary["quality"]["measure"] == "agreement"
    assert model.training and all(
        torch.equal(before[name], tensor) for name, tensor in model.state_dict().items()
    )


@pytest.mark.parametrize("goal", [{"speedup": 1000}, {"size": 0.002}])
def test_a_goal_out_of_reach_fails_cleanly(goal, toy, photos, tmp_path):
    with pytest.raises(lissom.BudgetError, match="out of reach"):
        lissom.slim(toy, photos, out=tmp_path / "out", limit=120, **goal, **QUIET)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_saves_the_best_checked_model(toy, photos, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(StageEvaluator, "train", interrupt)
    result = lissom.slim(toy, photos, out=tmp_path / "out", max_drop=8, limit=120, **QUIET)
    assert "interrupted" in result.summary["notes"][0] and result.summary["quality"]["bound"] <= 8
    assert lissom.load(tmp_path / "out").labels == toys.CLASSES


def test_ten_photos_give_a_safe_result(toy, photos):
    paths = sorted(photos.rglob("*.png"))[::60]
    result = lissom.slim(toy, paths, **QUIET)
    assert result.summary["description"] == "uncut" and "Nothing was cut" in result.summary["notes"][0]
    np.testing.assert_allclose(result.model.predict(paths), lissom.load(toy).predict(paths), atol=0.2)


def test_a_slimmed_model_can_be_slimmed_again(slimmed, unseen):
    result = lissom.slim(slimmed, unseen, max_drop=5, levers="int8", batch_size=32, **QUIET)
    assert result.model.classes.indices == (0, 2, 3, 4) and result.summary["quality"]["loss"]["value"] <= 5


def test_a_misspelt_class_folder_is_an_error(toy, tmp_path):
    toys.draw_photos(tmp_path, {"level": 3, "rising": 3}, seed=0)
    (tmp_path / "level").rename(tmp_path / "levle")
    with pytest.raises(lissom.DataError, match=r"'levle' matches none.*did you mean 'level'"):
        lissom.slim(toy, tmp_path, **QUIET)


def test_wrong_labels_stop_the_run(toy, unseen):
    with pytest.raises(lissom.DataError, match="near chance"):
        lissom.slim(toy, unseen, labels=toys.CLASSES[1:] + toys.CLASSES[:1], **QUIET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": -1}, "`max_drop` must be"),
        ({"min_agreement": 0.95}, "`min_agreement` must be"),
        ({"max_drop": float("nan")}, "`max_drop` must be"),
        ({"max_drop": 1, "speedup": 2}, "just one of"),
        ({"max_drop": 1, "no_labels": True}, "needs labels"),
        ({"protect": "falling"}, "too few inputs of 'falling'"),
        ({"minutes": 0}, "`minutes`"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"plan": "absent.json"}, "`plan`"),
        ({"max_dorp": 1}, "no option 'max_dorp'"),
    ],
)
def test_bad_options_are_named(options, message, toy, unseen):
    with pytest.raises(lissom.LissomError, match=message):
        lissom.slim(toy, unseen, **options, **QUIET)


def test_an_embedder_is_held_to_its_neighbours(toy, photos, halving):
    model = timm.create_model(f"local-dir:{toy}", pretrained=True)
    model.reset_classifier(0)
    result = lissom.slim(model, photos, max_drop=3, plan=halving, **QUIET)
    quality = result.summary["quality"]
    assert (
        quality["measure"] == "neighbour accuracy"
        and quality["original"] > 90
        and quality["loss"]["value"] <= 3
    )
    assert (
        "embed stored items again" in repr(result)
        and "Recall at 10" in repr(result)
        and "Cosine" in repr(result)
    )


def test_patch_features_are_held_to_the_budget(toy, photos, unseen):
    result = lissom.slim(toy, photos, output="tokens", limit=120, levers="resolution,tokens,int8", **QUIET)
    ours, theirs = (
        torch.tensor(model.predict(unseen)) for model in (result.model, lissom.load(toy, output="tokens"))
    )
    assert ours.shape == (240, 36, 64) and torch.cosine_similarity(ours, theirs, dim=-1).mean() > 0.94


def test_the_search_serves_a_model_with_windows():
    model = toys.upstream("swin")
    result = lissom.slim(
        model,
        toys.inputs_for(model, 120)["pixel_values"],
        min_agreement=80,
        levers="resolution,heads",
        **QUIET,
    )
    assert result.summary["quality"]["score"] >= 80
    assert any(not attempt["description"].startswith("uncut") for attempt in result.summary["attempts"])


def test_lopsided_data_with_copies_a_class_of_one_and_missing_labels(toy, tmp_path, jobs):
    data = toys.draw_photos(tmp_path, {"upright": 90, "level": 30, "rising": 1}, seed=4)
    for photo in sorted((data / "upright").iterdir())[:20]:
        photo.rename(data / photo.name)
    for photo in sorted((data / "level").iterdir()):
        Image.open(photo).save(photo.with_suffix(".BMP"))
    summary = lissom.slim(toy, data, max_drop=5, levers="int8", **QUIET).summary
    inputs = [
        x.tobytes() for part in (jobs[0].train, jobs[0].search, jobs[0].check) for x in part.pool.inputs
    ]
    assert len(inputs) == len(set(inputs)) == 121 and summary["data"]["duplicates"] == 30
    assert summary["quality"]["measure"] == "accuracy" and "rising" in summary["unchecked_classes"]
