"""Students take the original's tensors, and answer as they would from their own."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import toys
import transformers
from sklearn.linear_model import LogisticRegression

import lissom
from lissom.compress.shape import SkipUnused
from lissom.compress.students import catalogue, pretrained
from lissom.compress.students.fitting import FitHead, TrainStudent, fitted_head
from lissom.compress.students.static import Static, StaticStudent
from lissom.data.images import ImagePreprocessing
from lissom.metrics.classification import Classifier
from lissom.models.loading import Loader

QUIET = {"quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def small_cnn(tmp_path_factory):
    """With other statistics than the toy's, and none of its classes."""
    torch.manual_seed(0)
    model, place = timm.create_model("test_resnet", num_classes=7), tmp_path_factory.mktemp("student")
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
    timm.models._hub.save_for_hf(toys.trained(model, 40, 5e-3), place, safe_serialization=True)
    return place


def test_a_photo_student_renormalises_and_keeps_the_rows_of_its_own_head(small_cnn):
    student, pixels = Loader().load(small_cnn), torch.rand(4, 3, 32, 32)
    takes = ImagePreprocessing(3, (32, 32), (32, 32), mean=(0.5,) * 3, std=(0.5,) * 3)
    own = (pixels - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / torch.tensor([0.2, 0.3, 0.25])[
        :, None, None
    ]
    wanted = timm.create_model(f"local-dir:{small_cnn}", pretrained=True).eval()(own)[:, [5, 2]]
    adapted = pretrained.for_photos(student, takes, 32, [5, 2], 2)
    torch.testing.assert_close(adapted(pixel_values=(pixels - 0.5) / 0.5), wanted, atol=1e-4, rtol=1e-4)


def test_a_text_student_reads_the_originals_token_ids():
    body, own = toys.upstream("bert").bert, toys.tokenizer()
    vocabulary = [*toys.WORDS[:7], *toys.WORDS[:6:-1]]
    other = transformers.BertTokenizer(
        vocab={word: at for at, word in enumerate(vocabulary)}, model_max_length=64
    )
    takes = Loader(tokenizer=other).load(toys.upstream("distilbert")).preprocessing
    adapted, texts = (
        pretrained.for_texts(Loader(tokenizer=own).load(body), takes, "classes", 3),
        toys.sentences(5),
    )
    features = adapted.features(**takes.collate([*map(takes.prepare, texts)]))
    np.testing.assert_allclose(features.detach(), lissom.load(body, tokenizer=own).predict(texts), atol=1e-4)


def test_a_token_that_the_student_lacks_is_the_mean_of_its_pieces():
    body, own = toys.upstream("bert").bert, toys.tokenizer()
    other = transformers.BertTokenizer(
        vocab={word: at for at, word in enumerate([*toys.WORDS[:-1], "w1 w2"])}
    )
    takes = Loader(tokenizer=other).load(toys.upstream("distilbert")).preprocessing
    student = Loader(tokenizer=own).load(body)
    words, table = (
        pretrained.for_texts(student, takes, "classes", 3).stem.words,
        body.embeddings.word_embeddings.weight,
    )
    pieces = own("w1 w2", add_special_tokens=False)["input_ids"]
    torch.testing.assert_close(words[-1] - words[pieces[0]], table[pieces].mean(0) - table[pieces[0]])


def test_a_fitted_head_is_as_good_as_scikit_learns():
    generator = torch.manual_seed(0)
    features = torch.randn(1500, 40, generator=generator) * 3 + 1
    logits = features @ torch.randn(40, 4, generator=generator) + 4 * torch.randn(
        1500, 4, generator=generator
    )
    head = fitted_head(features[:500], logits[:500], Classifier(logits, "abcd"))
    answers = logits.argmax(1).numpy()
    peer = LogisticRegression().fit(features[:500], answers[:500]).score(features[500:], answers[500:])
    assert (
        np.mean((features[500:] @ head["weight"].T + head["bias"]).argmax(1).numpy() == answers[500:]) >= peer
    )


def test_a_static_student_owes_nothing_to_padding_or_to_folding():
    torch.manual_seed(0)
    student, ids = StaticStudent(torch.randn(50, 16), 3), torch.randint(50, (1, 6))
    alone = student(ids, torch.ones_like(ids))
    student.fold()
    for sides in ((0, 3), (2, 0)):
        padded, mask = (torch.nn.functional.pad(x, sides) for x in (ids, torch.ones_like(ids)))
        torch.testing.assert_close(student(padded, mask), alone, atol=1e-5, rtol=1e-5)


@pytest.fixture(scope="module")
def taught(toy, photos, small_cnn, tmp_path_factory):
    steps = pretrained.Pretrained("local student 1", "classes"), FitHead(), TrainStudent(10, 10)
    place = tmp_path_factory.mktemp("taught")
    plan = toys.saved_plan(place / "plan.json", steps, (SkipUnused(),), thresholds=(0.5,))
    return lissom.slim(toy, photos, students=[small_cnn], plan=plan, max_drop=5, **QUIET).save(place / "out")


def test_a_cascade_with_a_student_runs_everywhere(taught, toy, unseen):
    model = lissom.load(taught)
    answers, pixels = model.predict(unseen), model.preprocessing
    assert np.mean(answers.argmax(1) == lissom.load(toy).predict(unseen).argmax(1)) > 0.93
    assert model.counts["escalated"] < 120
    batch = pixels.collate([pixels.prepare(path) for path in sorted(unseen.rglob("*.png"))[:8]])
    (alone,) = onnxruntime.InferenceSession(taught / "model.onnx").run(
        None, {"pixel_values": batch["pixel_values"].numpy()}
    )
    for runtime in ("onnxruntime", "pytorch"):
        assert (lissom.load(taught, runtime=runtime)(**batch).argmax(1).numpy() == alone.argmax(1)).all()
    costs = model.decisions(unseen).inputs
    assert 0 < costs["compute"].min() < 1 and len(costs) == 240


def test_a_student_is_credited_without_its_path(taught, small_cnn):
    summary = json.loads((taught / "summary.json").read_text())
    assert summary["students"] == ["local student 1, under its own licence"]
    assert sum(stage["answered"] for stage in summary["stages"]) == pytest.approx(100)
    assert all(small_cnn.name.encode() not in file.read_bytes() for file in taught.iterdir())


def test_a_plan_asks_for_its_local_student(taught, toy, photos):
    with pytest.raises(lissom.OptionError, match="name it with `students` again"):
        lissom.slim(toy, photos, plan=taught, limit=80, **QUIET)


def test_a_named_student_is_searched(toy, photos, small_cnn):
    summary = lissom.slim(
        toy, photos, students=str(small_cnn), levers="escalation,int8", max_drop=5, **QUIET
    ).summary
    tried = [attempt["description"] for attempt in summary["attempts"]]
    assert "local student 1, distilled" in tried and summary["quality"]["bound"] <= 5


def test_a_static_student_learns_what_words_decide(tmp_path):
    upstream, tokenizer = toys.upstream("bert"), toys.tokenizer()
    plan = toys.saved_plan(tmp_path / "plan.json", (Static(200, 200),), (SkipUnused(),), thresholds=(0.02,))
    options = {"tokenizer": tokenizer, "plan": plan, "min_agreement": 60}
    result = lissom.slim(upstream, toys.sentences(600), **options, **QUIET)
    assert result.summary["description"].startswith("a static student") and not result.summary["students"]
    assert result.summary["stages"][0]["answered"] > 30


def test_a_photo_student_gives_an_embedders_vectors_at_their_length(toy, photos, unseen, small_cnn, tmp_path):
    embedder = timm.create_model(f"local-dir:{toy}", pretrained=True, num_classes=0).eval()
    steps = pretrained.Pretrained("local student 1", "embedding"), FitHead()
    options = {
        "plan": toys.saved_plan(tmp_path / "plan.json", steps),
        "min_agreement": 80,
        "no_fallback": True,
    }
    ours = lissom.slim(embedder, photos, students=[small_cnn], **options, **QUIET).model.predict(unseen)
    theirs = lissom.load(embedder).predict(unseen)
    assert np.square(ours - theirs).sum() < 0.3 * np.square(theirs - theirs.mean(0)).sum()


def test_a_text_student_of_an_embedder_is_fitted_distilled_and_pruned(tmp_path):
    (tokenizer := toys.tokenizer()).save_pretrained(tmp_path)
    toys.upstream("bert").bert.save_pretrained(tmp_path)
    options = {"students": tmp_path, "levers": "heads,neurons", "min_agreement": 80}
    result = lissom.slim(
        toys.upstream("mpnet-embedder"), toys.sentences(200), tokenizer=tokenizer, **options, **QUIET
    )
    tried = {attempt["description"]: attempt for attempt in result.summary["attempts"]}
    fitted, distilled = tried["local student 1"], tried["local student 1, distilled"]
    # Which of those two is pruned depends on their times.
    (pruned,) = (one for name, one in tried.items() if name.startswith("local student") and "pruned" in name)
    assert min(one["agreement"] for one in (fitted, distilled, pruned)) > 80


@pytest.mark.parametrize("unit", [False, True])
def test_a_static_student_of_an_embedder_keeps_its_lengths(unit, tmp_path):
    model, tokenizer, texts = toys.upstream("mpnet-embedder"), toys.tokenizer(), toys.sentences(20, 1)
    model.head.spec = replace(model.head.spec, normalise=unit)
    plan = toys.saved_plan(tmp_path / "plan.json", (Static(100, 100),))
    options = {"tokenizer": tokenizer, "plan": plan, "min_agreement": 80, "no_fallback": True}
    vectors = lissom.slim(model, toys.sentences(200), **options, **QUIET).model.predict(texts)
    lengths = np.linalg.norm(lissom.load(model, tokenizer=tokenizer).predict(texts), axis=1)
    assert np.allclose(lengths, 1) == unit
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), lengths, rtol=1e-2 if unit else 0.2)


@pytest.mark.parametrize(("students", "wanted"), [("auto", 2), ("none", 0)])
def test_without_a_network_the_run_goes_on_and_says_so(students, wanted, monkeypatch):
    asked = []
    monkeypatch.setattr(catalogue.hub, "is_cached", lambda name, revision: False)
    monkeypatch.setattr(catalogue.hub, "answers_for", lambda name, revision: asked.append(name))
    model = timm.create_model("resnet18", num_classes=3).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32)}
    photos = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
    result = lissom.slim(model, [*photos], levers="students", students=students, min_agreement=70, **QUIET)
    assert len(asked) == repr(result).count("could not be downloaded") == wanted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"students": "auto,other"}, "not a mix"),
        ({"output": "tokens"}, "needs a model that gives one vector"),
    ],
)
def test_bad_students_are_named(options, message, toy, unseen, small_cnn):
    with pytest.raises(lissom.OptionError, match=message):
        lissom.slim(toy, unseen, **({"students": [small_cnn]} | options), **QUIET)
