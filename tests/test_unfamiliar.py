"""Inputs that are unlike the data go to the original, on every path, and are counted."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from PIL import Image
from scipy.spatial import distance

import lissom
from lissom.compress import pruning
from lissom.compress.distillation import Distill
from lissom.compress.shape import Prune
from lissom.compress.token_reduction import skip_unused
from lissom.metrics import novelty
from lissom.models.model import Stage
from lissom.nn.encoder import WithHidden
from lissom.runtime import folder
from lissom.runtime.saving import write_model
from lissom.runtime.tensor_files import HeldTensors


def test_the_distance_is_mahalanobis_where_a_few_directions_and_noise_make_the_features():
    random = np.random.default_rng(0)
    features = random.normal(size=(6000, 5)) @ random.normal(size=(5, 100)) + random.normal(size=(6000, 100))
    features /= features.std(0)
    detector, probes = (
        novelty.Detector.fit(features[:4000], features[4000:5000], None),
        random.normal(size=(50, 100)),
    )
    wanted = distance.cdist(probes, [features.mean(0)], "mahalanobis", VI=np.linalg.inv(np.cov(features.T)))
    assert np.corrcoef(detector.distances(probes), wanted[:, 0] ** 2)[0, 1] > 0.8
    assert detector.is_far(probes).all() and detector.is_far(features[5000:]).mean() < 0.01


def guarded(family, place, threshold=0.0):
    """A saved pair whose detector finds a third of some inputs far; those inputs; and the right outputs."""
    strong = skip_unused(toys.encoder(family))
    weak, inputs = pruning.cut(strong, {"blocks.1.mlp": range(8)}), toys.inputs_for(strong, 24)
    model = toys.as_model(strong)
    with torch.no_grad():
        given = (WithHidden(weak.spec, weak.state_dict()) if model.classes else weak)(**inputs).numpy()
        (first, features), last = (
            novelty.parted(model.task, model.signature.shape[0], given),
            strong(**inputs).numpy(),
        )
    detector = novelty.Detector.fit(features, features, None)
    detector = replace(detector, limit=float(np.quantile(detector.distances(features), 0.67)))
    unfamiliar = detector.is_far(features)
    if model.is_text:
        detector, lengths = replace(detector, lengths=(5, 20)), inputs["attention_mask"].sum(1).numpy()
        unfamiliar |= (lengths < 5) | (lengths > 20)
    onward = unfamiliar | (np.ptp(np.sort(first)[:, -2:], axis=1) < threshold)
    model = replace(model, earlier=(Stage(weak, threshold),), detector=detector)
    write_model(place, model, exact=True, ends_in_original=True)
    return inputs, unfamiliar, np.where(onward[:, None], last, first)


@pytest.mark.parametrize(
    ("family", "threshold"),
    [("timm-vit", 0), ("timm-vit", 0.2), ("bert", 0), ("dinov2", 0), ("xlm-roberta", 0)],
)
def test_they_get_the_originals_answer_in_every_runtime_and_in_the_graph(family, threshold, tmp_path):
    inputs, unfamiliar, expected = guarded(family, tmp_path, threshold)
    for runtime in ("openvino", "onnxruntime", "pytorch"):
        model = lissom.load(tmp_path, runtime=runtime, device="cpu")
        np.testing.assert_allclose(model(**inputs), expected, atol=1e-3)
        assert (model.counts["inputs"], model.counts["unfamiliar"]) == (24, unfamiliar.sum())
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (np.arange(24), np.flatnonzero(unfamiliar)[:1], np.flatnonzero(~unfamiliar)):
        (outputs,) = session.run(None, {name: x.numpy()[rows] for name, x in inputs.items()})
        np.testing.assert_allclose(outputs, expected[rows], atol=1e-3)


def test_the_original_is_read_when_first_needed_even_if_the_folder_is_gone(tmp_path, monkeypatch):
    (place := tmp_path / "model").mkdir()
    inputs, unfamiliar, expected = guarded("timm-vit", place)
    model = lissom.load(place, device="cpu")
    reads, read = [], HeldTensors.read
    monkeypatch.setattr(HeldTensors, "read", lambda *given: reads.append(1) or read(*given))
    shutil.rmtree(place)
    model(inputs["pixel_values"][~unfamiliar])
    assert not reads
    np.testing.assert_allclose(model(**inputs), expected, atol=1e-3)
    assert len(reads) == 1
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model))(**inputs), expected, atol=1e-3)


def test_an_original_that_was_changed_is_never_run(tmp_path):
    inputs, *_ = guarded("timm-vit", tmp_path)
    model, file = lissom.load(tmp_path), tmp_path / folder.ORIGINAL
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(lissom.ModelError, match="overwritten after"):
        model(**inputs)
    with pytest.raises(lissom.ModelError, match="cut short or changed"):
        lissom.load(tmp_path)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Photos of the class that the toy was not slimmed on, and of no class."""
    place = toys.draw_photos(tmp_path_factory.mktemp("others"), {"falling": 20}, seed=5) / "falling"
    for number, blotches in enumerate(
        np.random.default_rng(0).integers(256, size=(20, 3, 3, 3), dtype=np.uint8)
    ):
        Image.fromarray(blotches).resize((48, 48)).save(place / f"blotches-{number}.png")
    return place


def test_slim_guards_by_default_and_every_command_counts(slimmed, toy, unseen, others, command):
    table = lissom.run(slimmed, others)
    # The data has so few checked photos that new ones may fairly count as unlike it.
    common = [path for path in unseen.glob("*/*") if path.parent.name != "checked"]
    assert table["unfamiliar"].mean() > 0.5 > 0.05 > lissom.run(slimmed, common)["unfamiliar"].mean()
    model, original = lissom.load(slimmed), lissom.load(toy)
    far = table["unfamiliar"].to_numpy(bool)
    wanted = original.predict(others)[:, model.classes.indices]
    np.testing.assert_allclose(model.predict(others)[far], wanted[far], atol=0.3)
    assert f"{far.sum()} of 40 inputs are unlike" in command("run", slimmed, others)[2]
    compared = lissom.compare(toy, slimmed, data=[*others.iterdir()]).table
    assert compared["unfamiliar"][1] == far.sum() == model.counts["unfamiliar"]


def test_without_the_fallback_the_folder_is_smaller_and_still_counts(toy, photos, others, tmp_path):
    shape = toys.fewer_neurons(lissom.load(toy).source.anatomy.spec, 0.5)
    plan = toys.saved_plan(tmp_path / "plan.json", (Prune(shape), Distill(20, 20)))
    options = {"plan": plan, "min_agreement": 70, "batch_size": 64, "quiet": True, "device": "cpu"}
    result = lissom.slim(toy, photos, no_fallback=True, out=tmp_path / "out", **options)
    assert not (tmp_path / "out" / folder.ORIGINAL).exists() and "no safer answer" in repr(result)
    result.model.predict(others)
    assert result.model.counts["unfamiliar"] > 10 and not result.model.counts["escalated"]
