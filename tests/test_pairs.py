"""Pairs of texts: cross-encoders and pair classifiers, against their own libraries from raw text."""

import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
import toys
import transformers as hf
from sentence_transformers import CrossEncoder

import lissom
from lissom.compress import pruning
from lissom.compress.token_reduction import Schedule, methods, reduce_tokens
from lissom.data.augment import augment
from lissom.data.near_duplicates import groups_of
from lissom.data.pair_template import Pair, PairTemplate
from lissom.data.pool import Pool
from lissom.metrics.metric import Truth
from lissom.metrics.ranking import Reranker, ndcg
from lissom.models.loading import Loader, compressible
from lissom.models.model import Stage
from lissom.runtime.saving import write_model

QUIET = {"quiet": True, "device": "cpu"}
LONG = " ".join(toys.sentences(12, seed=9))
PAIRS = [
    *zip(toys.sentences(6, 1), toys.sentences(6, 2), strict=True),
    ("w1", LONG),
    (LONG, "w2"),
    (LONG, LONG),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*were truncated")


def saved(model, place, **settings):
    model.save_pretrained(place)
    tokenizer = toys.tokenizer()
    vars(tokenizer).update(settings)
    tokenizer.init_kwargs.update(settings)
    tokenizer.save_pretrained(place)
    return place


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(hf.BertConfig(**toys._BERT | {"num_labels": 1}))
    return saved(toys.shaken(model), tmp_path_factory.mktemp("reranker"))


def candidates(queries, each=5, seed=0):
    asked = np.repeat(toys.sentences(queries, seed), each)
    return pd.DataFrame({"query": asked, "document": toys.sentences(len(asked), seed + 1)})


def tensors(place, pairs=PAIRS):
    tokenizer = hf.AutoTokenizer.from_pretrained(place)
    return tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True, padding=True, return_tensors="pt")


@torch.no_grad()
def upstream_logits(place, pairs=PAIRS):
    return hf.AutoModelForSequenceClassification.from_pretrained(place)(**tensors(place, pairs)).logits


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_a_pair_classifier_equals_transformers_from_raw_text(family, side, tmp_path):
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    saved(toys.upstream(family), tmp_path, truncation_side=side, model_input_names=names)
    model, expected = lissom.load(tmp_path, device="cpu"), upstream_logits(tmp_path)
    np.testing.assert_allclose(model.predict(PAIRS), expected, atol=1e-4)
    np.testing.assert_allclose(model(**tensors(tmp_path)), expected, atol=1e-4)


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()])
def test_a_cross_encoder_keeps_its_activation_and_length(activation, reranker, tmp_path):
    theirs = CrossEncoder(str(reranker), max_length=20, activation_fn=activation, device="cpu")
    theirs.save(str(tmp_path))
    documents = [second for _, second in PAIRS[:7]]
    for given in (theirs, tmp_path):
        model = lissom.load(given, device="cpu")
        np.testing.assert_allclose(model.predict(PAIRS)[:, 0], theirs.predict(PAIRS), atol=1e-4)
        ranked = model.rank("w1 w2", documents, top_k=3)
        assert ranked == [
            {"index": one["corpus_id"], "score": pytest.approx(one["score"], abs=1e-4)}
            for one in theirs.rank("w1 w2", documents, top_k=3)
        ]


def test_a_template_is_found_for_a_tokenizer_that_drops_latin_letters():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"日": 0}, []))
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    joined = PairTemplate.of(tokenizer).joined([0], [0, 0], 9, False)
    encoding = tokenizer.encode("日", "日日")
    assert joined.T.tolist() == [encoding.ids, encoding.type_ids]


def test_an_unknown_activation_is_refused(reranker):
    with pytest.raises(lissom.ModelError, match="Tanh is not supported"):
        lissom.load(CrossEncoder(str(reranker), activation_fn=torch.nn.Tanh(), device="cpu"))


def test_every_form_of_pairs_gives_the_same_scores(reranker, tmp_path):
    model, expected = lissom.load(reranker, device="cpu"), upstream_logits(reranker, PAIRS[:3])
    table = pd.DataFrame(PAIRS[:3], columns=["query", "document"])
    table.to_csv(tmp_path / "a.csv", index=False)
    table.set_axis(["text", "text_pair"], axis=1).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for data in (
        [*map(list, PAIRS[:3])],
        np.array(PAIRS[:3]),
        [(*pair, 1) for pair in PAIRS[:3]],
        table,
        table[["document", "query"]],
        table.to_dict("records"),
        tmp_path / "a.csv",
        tmp_path / "a.jsonl",
    ):
        np.testing.assert_allclose(model.predict(data), expected, atol=1e-4)
    np.testing.assert_allclose(model.predict(PAIRS[0]), expected[:1], atol=1e-4)
    table.loc[1, "document"] = None
    rows = lissom.run(reranker, table.set_axis(["a", "b"], axis=1), text_column="a", pair_column="b")
    assert rows["error"].notna().tolist() == [False, True, False] and rows["text_pair"][2] == PAIRS[2][1]


@pytest.mark.parametrize(
    ("query", "documents", "top_k"), [("w1", "w2 w3", None), (["w1"], ["w2"], None), ("w1", ["w2"], -1)]
)
def test_rank_refuses_what_is_not_a_query_and_its_documents(query, documents, top_k, reranker):
    with pytest.raises(lissom.LissomError):
        lissom.load(reranker, device="cpu").rank(query, documents, top_k)


def test_ndcg_is_the_published_formula():
    # The example of Wikipedia's article on discounted cumulative gain, without its two unreturned documents.
    assert ndcg(-np.arange(6.0), np.array([3.0, 2, 3, 0, 1, 2])) == pytest.approx(0.961, abs=1e-3)
    assert ndcg(np.zeros(3), np.array([1.0, 0, 0])) == pytest.approx(0.5)


def test_a_query_loses_what_its_order_loses():
    original, queries = torch.tensor([[3.0], [1], [0], [2], [1], [0]]), np.repeat([0, 1], 3)
    truth, metric = Truth(original, np.array([1, 0, 0, 1, 0, 0]), None, queries), Reranker(original, queries)
    swapped, lost = original[[1, 0, 2, 3, 4, 5]], 1 - 1 / np.log2(3)
    np.testing.assert_allclose(metric.losses(swapped, truth), [lost] * 3 + [0] * 3)
    quality = metric.assess(swapped, truth)
    assert (quality.loss.value, quality.agreement.value) == pytest.approx((50 * lost, 50))
    assert not metric.losses(5 * original - 7, truth.unlabelled).any()


def pool_of(takes, table):
    inputs = [takes.prepare(Pair(*row)) for row in table.to_numpy()]
    return Pool(takes, [""] * len(inputs), inputs, np.full(len(inputs), -1))


def test_a_querys_rows_are_one_group_and_a_view_keeps_the_texts_apart(reranker):
    takes = lissom.load(reranker, device="cpu").source.for_pairs().preprocessing
    table = pd.DataFrame({"query": ["w1 w2 w3 w4", "w5 w6 w7 w8"] * 20, "document": "w20 w21 w22 w23 w24"})
    (groups,) = groups_of(pool := pool_of(takes, table))
    assert len({*groups[::2]}) == len({*groups[1::2]}) == 1 and groups[0] != groups[1]
    view = augment(pool.batch(range(40)), takes, np.random.default_rng(0))
    ids, is_word = view["input_ids"], view["input_ids"] >= toys.WORDS.index("w0")
    assert len({*view["attention_mask"].sum(1).tolist()}) > 2
    assert torch.equal((ids >= toys.WORDS.index("w20"))[is_word], view["token_type_ids"][is_word] > 0)


@pytest.fixture(scope="module")
def source(reranker):
    model, module = compressible(Loader().load(reranker).for_pairs())
    return model.with_module(
        module.changed(stem=replace(module.spec.stem, separator=toys.WORDS.index("[SEP]")))
    )


def test_a_cascade_passes_on_the_pairs_that_score_high_by_every_way_in(source, reranker, tmp_path):
    weak, batch = pruning.cut(source.module, {"blocks.1.mlp": range(8)}), tensors(reranker)
    first = weak(**batch).detach()
    cut = first.flatten().sort().values[3:5].mean()
    expected = torch.where(first > cut, upstream_logits(reranker), first)
    write_model(tmp_path, replace(source, earlier=(Stage(weak, float(cut.neg().exp())),)), exact=True)
    model, graph = lissom.load(tmp_path, device="cpu"), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for outputs in (
        model.predict(PAIRS),
        model(**batch),
        pickle.loads(pickle.dumps(model)).predict(PAIRS),
        graph.run(None, {name: x.numpy() for name, x in tensors(tmp_path).items()})[0],
    ):
        np.testing.assert_allclose(outputs, expected, atol=1e-3)
    with pytest.raises(lissom.DataError, match="takes pairs"):
        model.predict(["w1 w2"])
    with pytest.raises(lissom.DataError, match="give the token_type_ids"):
        model(batch["input_ids"], batch["attention_mask"])


def test_compare_scores_a_reranker_by_its_labels(reranker):
    table = candidates(30, seed=5).assign(label=np.tile([0, 1, 0, 0, 0], 30))
    scores = upstream_logits(reranker, table[["query", "document"]].to_numpy().tolist()).view(30, 5).numpy()
    places = (scores > scores[:, 1:2]).sum(1)
    compared = lissom.compare(reranker, reranker, data=table).table
    assert compared["ndcg_at_10"][0] == pytest.approx(100 * np.mean(1 / np.log2(2 + places)), abs=0.01)


def test_a_model_that_was_slimmed_on_single_texts_takes_no_pairs(reranker, tmp_path):
    lissom.slim(reranker, toys.sentences(30), out=tmp_path / "out", **QUIET)
    with pytest.raises(lissom.DataError, match="takes single"):
        lissom.load(tmp_path / "out").predict(PAIRS)


def test_a_querys_tokens_outlast_a_documents_in_every_runtime(source, reranker, tmp_path):
    module = reduce_tokens(source.module, Schedule(1.5, methods(source.module.spec)[0]))
    batch, layouts = dict(tensors(reranker, [("w1 w2 w3", LONG), ("w4", LONG[:150])])), []
    for block in module.blocks[:-1]:
        block.attention.register_forward_hook(lambda _, __, given: layouts.append(given[1].text.mask))
    expected = module(**batch).detach()
    assert layouts[-1].sum() < 0.7 * batch["attention_mask"].sum()
    assert layouts[-1][0, :4].all() and layouts[-1][1, :2].all()
    write_model(tmp_path, source.with_module(module), exact=True)
    for runtime in ("openvino", "onnxruntime"):
        np.testing.assert_allclose(lissom.load(tmp_path, runtime=runtime)(**batch), expected, atol=1e-3)


def test_a_search_a_student_and_an_inspection_take_pairs(reranker, tmp_path):
    table = candidates(120)
    result = lissom.slim(reranker, table, min_agreement=80, students="none", **QUIET)
    assert result.summary["quality"]["bound"] <= 20 and len(result.summary["attempts"]) > 1
    assert result.summary["quality"]["measure"] == "ranking kept" and result.summary["data"]["check"] % 5 == 0
    config = hf.BertConfig(**toys._BERT | {"num_labels": 1, "num_hidden_layers": 1})
    student = saved(hf.BertForSequenceClassification(config), tmp_path / "student")
    taught = lissom.distill(reranker, student, table, epochs=1, **QUIET)
    with torch.no_grad():
        expected = taught.student.eval()(**tensors(reranker))
    np.testing.assert_allclose(taught.model.predict(PAIRS), expected, atol=0.02)
    assert len(lissom.inspect(reranker, table[:20], **QUIET).heads) == 16


def test_a_reranker_is_slimmed_by_its_labels(reranker):
    table = candidates(120)
    scores = upstream_logits(reranker, table.to_numpy().tolist()).view(120, 5)
    table["label"] = 2 * (scores == scores.amax(1, keepdim=True)).flatten().long().numpy()
    result = lissom.slim(reranker, table, max_drop=10, levers="int8", **QUIET)
    quality = result.summary["quality"]
    assert (quality["measure"], quality["original"]) == ("nDCG@10", 100) and quality["bound"] <= 10
    assert {one["label"] for one in result.examples["changes"]} <= {"0", "2"}


def test_a_prompt_is_for_one_call():
    model = lissom.load(toys.upstream("bert").bert, tokenizer=toys.tokenizer(), device="cpu")
    plain = model.predict(["w1 w2"])
    np.testing.assert_allclose(model.predict(["w1 w2"], prompt="query: "), model.predict(["query: w1 w2"]))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(["w1 w2"]), plain)
