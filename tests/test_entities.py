"""Token classifiers, against transformers' pipeline from raw text."""

import io
import json
from dataclasses import replace

import datasets
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import toys
import transformers as hf

import lissom
from lissom.compress import pruning
from lissom.data.entities import Gold
from lissom.data.sources import source_for
from lissom.metrics.entities import Tagger
from lissom.metrics.margins import margin
from lissom.metrics.metric import Truth
from lissom.metrics.novelty import Detector
from lissom.metrics.spans import Span
from lissom.models.convert import convert
from lissom.models.loading import Loader
from lissom.models.model import Stage
from lissom.runtime.saving import write_model

QUIET = {"quiet": True, "device": "cpu"}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TEXTS = [*toys.sentences(12), "  W3\tw4,  naïve 日本 w5 [PAD] w6 [SEP] w7 ", "w9"]


def saved(model, place):
    model.config.id2label = dict(enumerate(TAGS))
    model.save_pretrained(place)
    toys.tokenizer().save_pretrained(place)
    return place


def tagger_of(name, **settings):
    torch.manual_seed(0)
    config = getattr(hf, f"{name}Config")(**toys.MODERN | settings)
    return getattr(hf, f"{name}ForTokenClassification")(config)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Trained so that each word has its own tag, and most are outside any entity."""
    model, tokenizer = tagger_of("Bert", num_hidden_layers=2), toys.tokenizer()
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    for step in range(60):
        batch = tokenizer(toys.sentences(16, step), padding=True, return_tensors="pt")
        ids = batch["input_ids"]
        model(**batch, labels=(ids % 5) * (ids > 40)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return saved(model.eval(), tmp_path_factory.mktemp("tagger"))


def by_pipeline(place, texts):
    found = hf.pipeline("ner", str(place), aggregation_strategy="simple", device="cpu")(texts)
    return [
        [{"start": e["start"], "end": e["end"], "label": e["entity_group"], "score": e["score"]} for e in own]
        for own in found
    ]


def spans(each):
    return [[(one["start"], one["end"], one["label"]) for one in own] for own in each]


@pytest.mark.parametrize("name", ["Bert", "DistilBert", "Roberta", "MPNet", "ModernBert", "DebertaV2"])
def test_entities_are_those_of_the_pipeline(name, tmp_path):
    place = saved(toys.shaken(tagger_of(name, pad_token_id=int(name == "MPNet"))), tmp_path)
    ours, theirs = lissom.load(place).entities(TEXTS), by_pipeline(place, TEXTS)
    assert spans(ours) == spans(theirs) and sum(map(len, ours)) > 10
    scores = ([one["score"] for own in side for one in own] for side in (ours, theirs))
    np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize("words", [0, 1, 61, 62, 63, 110, 111, 500])
def test_windows_own_every_token_once(words):
    takes = Loader(tokenizer=toys.tokenizer()).load(tagger_of("Bert")).preprocessing
    text = " ".join(f"w{number % 53}" for number in range(words))
    windows, offsets = takes.windows(text)
    wanted = toys.tokenizer()(text, add_special_tokens=False)["input_ids"]
    assert [token for one in windows for token in one.ids[one.own]] == wanted and len(offsets) == words
    assert all(len(one.ids) <= 64 and (one.ids[0], one.ids[-1]) == (2, 3) for one in windows)


def test_a_long_text_is_read_to_its_end(tagger):
    parts, model = toys.sentences(60, 5), lissom.load(tagger)
    parts = [f"{part} w1" for part in parts]
    starts = np.cumsum([0, *(len(part) + 1 for part in parts)])
    each = zip(spans(by_pipeline(tagger, parts)), starts, strict=False)
    wanted = [(a + start, b + start, kind) for own, start in each for a, b, kind in own]
    assert spans(model.entities(" ".join(parts))) == [wanted] and model.counts["inputs"] > 10
    with pytest.raises(lissom.DataError, match="over the limit"):
        model.entities("w1 " * 400_000)


def test_f1_and_each_texts_part_in_its_loss():
    def logits(*texts):
        rows = [torch.eye(5)[[0, *map(TAGS.index, text.split()), 1]] for text in texts]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    gold = [{Span(1, 3, "PER")}, {Span(1, 2, "LOC"), Span(3, 4, "LOC")}, set()]
    original, ours = logits("B-PER I-PER", "B-LOC O O", "O"), logits("B-PER B-PER", "B-LOC O O", "O")
    metric, truth = Tagger(TAGS, gold=gold.__getitem__), Truth(original, np.arange(3))
    quality, losses = metric.assess(ours, truth), metric.losses(ours, truth)
    assert (quality.original, quality.score) == pytest.approx((100 * 4 / 5, 100 * 2 / 6))
    assert losses.mean() == pytest.approx(4 / 5 - 2 / 6) and not losses[1:].any()
    assert quality.agreement.value == pytest.approx(100 * 2 / 5)
    assert [(row.name, row.inputs, row.original, row.slimmed) for row in quality.classes] == [
        ("LOC", 2, 1, 1),
        ("PER", 1, 1, 0),
    ]


WORDS, BIO = ["Ann", "Lee", "Bo", "left", "Rome"], ["B-PER", "I-PER", "B-PER", "O", "I-LOC"]
SPANS = [Span(0, 7, "PER"), Span(8, 10, "PER"), Span(16, 20, "LOC")]
RECORDS = [{"start": start, "end": end, "label": kind.lower()} for start, end, kind in SPANS]
CONLL = "-DOCSTART- -X- O O\n\n" + "".join(f"{a} NNP {b}\n" for a, b in zip(WORDS, BIO, strict=True))


def read(tagger, data):
    model = Loader().load(tagger)
    examples = source_for(model.preprocessing, task="entities", classes=model.classes).read(data)
    return [one.fetch() for one in examples], Gold(model.classes, [one.entities for one in examples]).spans


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"text": " ".join(WORDS), "entities": RECORDS})),
        ("a.jsonl", json.dumps({"text": " ".join(WORDS), "entities": SPANS})),
        ("a.jsonl", json.dumps({"text": "other", "tokens": WORDS, "ner_tags": BIO})),
        ("a.jsonl", json.dumps({"tokens": WORDS, "ner_tags": [1, 2, 1, 0, 4]})),
        ("a.jsonl", json.dumps({"tokens": WORDS, "tags": ["B-PER", "E-PER", "S-PER", "O", "U-LOC"]})),
        ("a.csv", pd.DataFrame({"text": [" ".join(WORDS)], "entities": [json.dumps(RECORDS)]}).to_csv()),
        ("a.conll", CONLL),
        ("train.txt", "\ufeff" + CONLL.replace("\n", "\r\n")),
        ("a.tsv", CONLL.replace(" ", "\t").rstrip()),
    ],
)
def test_every_form_of_labels_gives_the_same_spans(name, content, tagger, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tagger, tmp_path / name) == ([" ".join(WORDS)], [set(SPANS)])


def test_numbered_tags_mean_what_their_data_set_says(tagger, tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=TAGS[::-1]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner_tags": tags})
    data = datasets.Dataset.from_dict({"tokens": [WORDS], "ner_tags": [BIO]}, features)
    data.to_parquet(tmp_path / "a.parquet")
    assert read(tagger, data)[1] == read(tagger, tmp_path / "a.parquet")[1] == [set(SPANS)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Ann", "entities": [[0, 4, "PER"]]}, "is no entity of"),
        ({"text": "Ann", "entities": [[0, 3, "PERSON"]]}, "'PERSON' matches none"),
        ({"tokens": WORDS, "ner_tags": BIO[1:]}, "5 words and 4 tags"),
        ({"tokens": ["Ann"], "ner_tags": [7]}, "the tag 7"),
        ({"tokens": "['Ann' 'Lee']"}, "not a list in JSON"),
    ],
)
def test_bad_labels_are_named(row, message, tagger):
    with pytest.raises(lissom.DataError, match=message):
        read(tagger, [row])


def labelled(tagger, count, seed):
    texts = toys.sentences(count, seed)
    return [
        {"text": a, "entities": b} for a, b in zip(texts, lissom.load(tagger).entities(texts), strict=True)
    ]


@pytest.fixture(scope="module")
def cascade(tagger, tmp_path_factory):
    """A narrowed copy, which passes half of the texts on."""
    place, model = tmp_path_factory.mktemp("cascade"), Loader().load(tagger)
    whole = convert(model.anatomy)
    first = pruning.cut(whole, {"blocks.1.mlp": range(56)})
    batch = model.preprocessing.collate([*map(model.preprocessing.prepare, toys.sentences(200, 1))])
    with torch.no_grad():
        features, mask = first.features(**batch), batch["attention_mask"]
        threshold = float(np.quantile(margin("entities", first.head(features).numpy()), 0.5, method="lower"))
    means = (features.sum(1) / mask.sum(1, keepdim=True)).numpy()
    detector = Detector.fit(means[:100], means[100:], mask.sum(1).numpy())
    model = replace(model.with_module(whole), earlier=(Stage(first, threshold),), uncut=whole.spec)
    write_model(place, replace(model, detector=detector), ends_in_original=True)
    return place


def test_a_cascade_answers_alike_everywhere_and_whatever_the_padding(cascade, tagger):
    texts = [*toys.sentences(23, 2), " ".join(["w1"] * 55)]
    batch = toys.tokenizer()(texts, padding="max_length", return_token_type_ids=False, return_tensors="pt")
    (graph,) = onnxruntime.InferenceSession(cascade / "model.onnx").run(
        None, {k: x.numpy() for k, x in batch.items()}
    )
    wanted = hf.AutoModelForTokenClassification.from_pretrained(tagger)(**batch).logits.detach()
    wanted = (wanted * batch["attention_mask"][..., None]).numpy()
    np.testing.assert_allclose(graph, wanted, atol=0.5)
    for runtime in (None, "onnxruntime", "pytorch"):
        model = lissom.load(cascade, runtime=runtime, device="cpu")
        np.testing.assert_allclose(model(**batch), graph, atol=0.3)
        assert 1 <= model.counts["unfamiliar"] < model.counts["escalated"] < 24
        assert spans(model.entities(texts)) == spans(by_pipeline(tagger, texts))
    exact = lissom.load(cascade, runtime="onnxruntime").cascade.routed(dict(batch)).stages == 1
    assert (np.abs(graph - wanted).max((1, 2)) < 1e-3).tolist() == exact.tolist()


@pytest.mark.parametrize("anatomy", [True, False])
def test_the_search_bounds_f1_and_guards_each_kind(anatomy, tagger):
    model = hf.AutoModelForTokenClassification.from_pretrained(tagger)
    data, budget = labelled(tagger, 300, 1), {"max_drop": 5}
    if not anatomy:
        model.classifier.register_forward_hook(lambda _, given, output: 1.1 * output)
        budget = {"no_labels": True, "protect": "PER"}
    summary = lissom.slim(model, data, levers="int8,neurons,escalation", **budget, **QUIET).summary
    quality, tried = summary["quality"], " ".join(one["description"] for one in summary["attempts"])
    assert quality["measure"] == ("entity F1" if anatomy else "same entities")
    assert quality["original"] == 100 and quality["bound"] <= 5
    assert [row["name"] for row in quality["classes"]] == ["LOC", "PER"]
    assert "int8" in tried and ("neurons" in tried) == anatomy


def test_compare_run_and_inspect(cascade, tagger, command, tmp_path):
    data = labelled(tagger, 40, 3)
    data[0]["entities"] = []
    table = lissom.compare(tagger, cascade, data=data).table
    hits, missed = (sum(len(row["entities"]) for row in own) for own in (data, labelled(tagger, 1, 3)))
    assert missed and table["entity_f1"][0] == pytest.approx(200 * hits / (2 * hits + missed))
    assert table["same_entities"][1] > 95
    status, out, _ = command("run", cascade, *TEXTS[:2])
    found = pd.read_csv(io.StringIO(out))["entities"].map(json.loads)
    assert not status and spans(found) == spans(by_pipeline(tagger, TEXTS[:2]))
    lissom.run(cascade, [TEXTS[0], "\ud800"], out=tmp_path / "a.jsonl")
    first, second = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert spans([first["entities"]]) == spans(found[:1]) and "not valid" in second["error"]
    assert lissom.inspect(tagger, data, **QUIET).heads["importance"].gt(0).all()
    assert len(lissom.load(cascade).decisions(TEXTS).inputs) == len(TEXTS)
    with pytest.raises(lissom.ModelError, match=r"use entities\(\)"):
        lissom.load(cascade).predict(TEXTS)


def test_a_bare_encoder_is_distilled_into_a_tagger(tagger, tmp_path):
    torch.manual_seed(0)
    hf.DistilBertModel(hf.DistilBertConfig(**toys._DISTIL | {"n_layers": 1})).save_pretrained(tmp_path)
    toys.tokenizer().save_pretrained(tmp_path)
    result = lissom.distill(
        tagger, tmp_path, toys.sentences(200), epochs=8, learning_rate=5e-3, batch_size=8, **QUIET
    )
    table = lissom.compare(tagger, result.model, data=toys.sentences(50, 7)).table
    assert table["same_entities"][1] > 90
