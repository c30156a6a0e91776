"""Exports, in the loaders that they are for. Each must give `predict`'s answers."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import toys
import transformers as hf
from PIL import Image
from scipy import special

import lissom
from lissom.compress import pruning, quantization
from lissom.data.images import ImagePreprocessing
from lissom.data.pair_template import Pair
from lissom.metrics.margins import margin
from lissom.metrics.novelty import Detector
from lissom.models.loading import Loader, compressible
from lissom.models.model import Stage
from lissom.runtime import onnx_graph
from lissom.runtime.backends import Startable
from lissom.runtime.saving import write_model

CLIENTS = Path(__file__).parent / "clients"
TEXTS = [*toys.sentences(7), " ".join(toys.sentences(12, seed=9))]
PAIRS = [*zip(toys.sentences(7, 1), toys.sentences(7, 2), strict=True), ("w1", TEXTS[-1])]
pytestmark = pytest.mark.filterwarnings("ignore:.*were truncated")


def loaded(upstream, **options):
    model, encoder = compressible(Loader(tokenizer=toys.tokenizer(), **options).load(upstream))
    return model.with_module(encoder)


def bert(head, **settings):
    torch.manual_seed(0)
    return toys.shaken(getattr(hf, f"Bert{head}")(hf.BertConfig(**toys._BERT | settings)))


def write_cascade(place, model, inputs):
    """A narrowed copy, which passes half of the `inputs` on to the original."""
    takes, first = model.preprocessing, pruning.cut(model.module, {"blocks.1.mlp": range(40)})
    items = [Pair(*one) if isinstance(one, tuple) else one for one in inputs]
    with torch.no_grad():
        outputs = first(**takes.collate([*map(takes.prepare, items)])).numpy()
    if model.task == "embedding":
        detector = Detector.fit(outputs, outputs, None)
        model = replace(
            model, detector=replace(detector, limit=float(np.median(detector.distances(outputs))))
        )
    threshold = 0 if model.detector else float(np.median(margin(model.task, outputs)))
    place.mkdir()
    write_model(place, replace(model, earlier=(Stage(first, threshold),)), exact=True, ends_in_original=True)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each kind of model: its export, some inputs, and the folder that was exported, loaded."""
    place, random = tmp_path_factory.mktemp("exports"), np.random.default_rng(0)
    paths = [place / name for name in ("photo.png", "1.png", "2.png", "3.png")]
    for path, kind, size in zip(
        paths, toys.CLASSES, [(56, 56), (90, 60), (64, 100), (200, 150)], strict=False
    ):
        Image.fromarray(toys.stripes(kind, random)).resize(size).save(path)
    takes = ImagePreprocessing(
        3, (48, 48), (56, 56), "crop", "bicubic", (0.4, 0.5, 0.6), (0.3, 0.2, 0.25), True
    )
    tags = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    models = {
        "classifier": (loaded(bert("ForSequenceClassification")), TEXTS),
        "photos": (replace(toys.as_model(toys.encoder()), preprocessing=takes), paths),
        "tagger": (loaded(bert("ForTokenClassification", id2label=tags)), TEXTS[:-1]),
        "embedder": (loaded(bert("Model"), prompt="query: "), TEXTS),
        "reranker": (
            replace(loaded(bert("ForSequenceClassification", num_labels=1)).for_pairs(), sigmoid=True),
            PAIRS,
        ),
    }
    found = {}
    for kind, (model, inputs) in models.items():
        write_cascade(place / kind, model, inputs)
        exported = lissom.export(place / kind, place / f"{kind}-export")
        found[kind] = exported, inputs, lissom.load(place / kind, runtime="onnxruntime")
    return found


def answers_of(program, script, cases):
    place = cases["photos"][0].parent
    jobs, answers = place / "jobs.json", place / "answers.json"
    jobs.write_text(json.dumps({kind: own[:2] for kind, own in cases.items()}, default=str))
    subprocess.run([*program, CLIENTS / script, jobs, answers], check=True, cwd=place, timeout=600)
    return json.loads(answers.read_text())


def assert_same(answer, kind, case, rows=slice(None), tolerance=1e-4):
    _, inputs, model = case
    expected = model.predict(inputs)
    if kind in ("classifier", "photos"):
        answer, expected = (
            [[one[label] for label in model.labels] for one in answer],
            special.softmax(expected, 1),
        )
    np.testing.assert_allclose(np.reshape(answer, expected.shape)[rows], expected[rows], atol=tolerance)
    assert 0 < model.counts["escalated"] < model.counts["inputs"]


def test_optimum_sentence_transformers_and_fastembed_give_the_same_answers(cases):
    if not (python := CLIENTS / ".venv" / "bin" / "python").exists():
        pytest.skip("scripts/setup-clients installs the loaders")
    answers = answers_of([python, "-I"], "in_python.py", cases)
    _, texts, tagger = cases["tagger"]
    spans = [[[one["start"], one["end"], one["label"]] for one in own] for own in tagger.entities(texts)]
    assert any(spans) and answers.pop("tagger") == {"optimum": spans}
    for kind, clients in answers.items():
        for answer in clients.values():
            assert_same(answer, kind, cases[kind])


def test_transformers_js_gives_the_same_answers(cases):
    if not (CLIENTS / "node_modules").exists():
        pytest.skip("scripts/setup-clients installs the loaders")
    answers = answers_of(["node"], "in_node.js", cases)
    _, texts, tagger = cases["tagger"]
    for text, tags in zip(texts, answers.pop("tagger"), strict=True):
        logits = tagger(np.array([toys.tokenizer()(text)["input_ids"]]))[0, 1:-1]
        assert tags == [tagger.labels[place] for place in logits.argmax(1)]
    # It resizes by another library than Pillow, so only the first photo, which needs none, is the same.
    assert_same(answers.pop("photos"), "photos", cases["photos"], rows=slice(1))
    for kind, answer in answers.items():
        # It cuts a text that is too long by dropping its closing token.
        assert_same(answer, kind, cases[kind], rows=slice(-1))


@pytest.mark.parametrize("kind", ["classifier", "embedder", "reranker"])
def test_it_follows_the_conventions_of_text_embeddings_inference(kind, cases):
    """Those of its router, and of backends/ort/src/lib.rs."""
    place = cases[kind][0]
    config, session = (
        json.loads((place / "config.json").read_text()),
        onnxruntime.InferenceSession(place / "onnx/model.onnx"),
    )
    assert {"model_type", "hidden_size", "num_hidden_layers", "pad_token_id"} <= config.keys()
    assert config["max_position_embeddings"] == 64 and (place / "tokenizer.json").is_file()
    assert [one.name for one in session.get_inputs()] == [
        "input_ids",
        "attention_mask",
        *["token_type_ids"] * (kind == "reranker"),
    ]
    assert (
        config["architectures"][0].endswith("Classification")
        == ("id2label" in config)
        == (kind != "embedder")
    )
    assert session.get_outputs()[0].name == ("last_hidden_state" if kind == "embedder" else "logits")


@pytest.mark.parametrize("kind", ["classifier", "photos", "embedder", "reranker"])
def test_lissom_opens_an_export_and_its_weights_lie_once(kind, cases):
    place, inputs, model = cases[kind]
    np.testing.assert_allclose(lissom.load(place).predict(inputs), model.predict(inputs), atol=1e-3)
    weights = model.source.seeds.nbytes + sum(4 * one.module.parameter_count for one in model.source.stages)
    assert (place / "onnx/model.onnx_data").stat().st_size < 1.1 * weights
    assert not [*place.rglob("*.safetensors")]
    with pytest.raises(lissom.ModelError, match="export"):
        lissom.export(place, place.parent / "again")
    with pytest.raises(lissom.ModelError, match="can only be run"):
        lissom.slim(place, inputs, quiet=True)


def test_an_export_replaces_only_an_earlier_export(cases, command, tmp_path):
    source, target = cases["embedder"][2].source.name, tmp_path / "deploy"
    assert command("export", source, "-o", target)[0] == command("export", source, "-o", target)[0] == 0
    (target / "onnx" / "mine.txt").write_text("mine")
    for place in (target, source, Path(source).parent):
        assert command("export", source, "-o", place)[0] == 2
    assert (target / "onnx" / "mine.txt").read_text() == "mine" and lissom.load(source).task == "embedding"


def test_a_result_exports_its_figures_and_none_of_the_data(result, photos, toy, unseen, tmp_path):
    place = result.export(tmp_path / "deploy")
    card, paths = (place / "README.md").read_text(), sorted(unseen.rglob("*.png"))[::12]
    assert f"{result.summary['speed']['exported']['ms']:.3g} ms an input on ONNX Runtime" in card
    assert "90% confidence" in card and "base_model" not in card
    for file in filter(Path.is_file, place.rglob("*")):
        assert not any(
            private.encode() in file.read_bytes() for private in (str(toy), str(photos), "000.png")
        )
    assert (lissom.load(place).predict(paths).argmax(1) == result.model.predict(paths).argmax(1)).all()


def test_weights_that_one_onnx_file_cannot_hold_lie_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", 1000)
    model = loaded(bert("ForSequenceClassification"))
    first, inputs = quantization.quantise_for_timing(model.module), toys.inputs_for(model.module, 4)
    (place := tmp_path / "model").mkdir()
    write_model(place, replace(model, earlier=(Stage(first, 1e9),)))
    expected = model.module(**inputs).detach()
    (alone,) = onnxruntime.InferenceSession(place / "model.onnx").run(
        None, {k: x.numpy() for k, x in inputs.items()}
    )
    np.testing.assert_allclose(alone, expected, atol=1e-4)
    assert b"model.safetensors" in (place / "model.onnx").read_bytes()
    models = [lissom.load(place, runtime=one, device="cpu") for one in ("openvino", "onnxruntime", "pytorch")]
    shutil.rmtree(place)
    for one in models:
        np.testing.assert_allclose(one(**inputs), expected, atol=0.1)


def test_a_search_for_onnx_runtime_starts_no_other(toy, photos, monkeypatch):
    started, start = set(), Startable.start
    monkeypatch.setattr(Startable, "start", lambda *given: started.add(given[1].backend) or start(*given))
    result = lissom.slim(toy, photos, runtime="onnxruntime", levers="int8", max_drop=3, quiet=True)
    assert started == {"onnxruntime"} and result.model.runtime.startswith("ONNX Runtime")
    with pytest.raises(lissom.OptionError, match="`runtime` must be one of"):
        lissom.slim(toy, photos, runtime="tensorrt")
