"""Embedders that are given queries and documents, against sentence-transformers and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
import toys
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from sklearn.metrics import ndcg_score

import lissom
from lissom.api.load import Overrides, open_model
from lissom.data.sources import source_for
from lissom.models.loading import compressible
from lissom.runtime.workload import Workload
from lissom.search.evaluator import Clock
from lissom.search.job import prepare
from lissom.search.request import Request

QUIET = {"quiet": True, "device": "cpu"}
PROMPTS = {"query": "query : ", "document": "w0 : "}
BODIES = {
    "Bert": ("mean", toys._BERT | {"num_hidden_layers": 2}),
    "ModernBert": ("cls", toys.MODERN),
    "Qwen3": ("lasttoken", toys.GROUPED),
    "Llama": ("lasttoken", toys.GROUPED | {"attention_bias": True}),
}


def saved(name, place):
    (pooling, settings), _ = BODIES[name], torch.manual_seed(0)
    toys.shaken(getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**settings))).save_pretrained(place)
    toys.tokenizer().save_pretrained(place)
    modules = [Transformer(str(place)), Pooling(32, pooling), Normalize()]
    SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu").save(str(place))
    return place


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return saved("Bert", tmp_path_factory.mktemp("embedder"))


def collection(count, seed=0):
    """Each document has three queries, made of its own words, and each query one other candidate."""
    random, documents = np.random.default_rng(seed), toys.sentences(2 * count, seed)
    documents = [f"{a} {b}" for a, b in zip(documents[::2], documents[1::2], strict=True)]
    rows = [
        (query, documents[at - other], 1 - other)
        for at, document in enumerate(documents)
        for query in (" ".join(random.choice(document.split(), 5)) for _ in range(3))
        for other in (0, 1)
    ]
    return pd.DataFrame(rows, columns=["query", "document", "label"])


def true_ndcg(table, queries, documents):
    """From functions that embed texts."""
    grades = table.pivot_table("label", "query", "document", "max", fill_value=0)
    return 100 * ndcg_score(grades, queries([*grades.index]) @ documents([*grades.columns]).T, k=10)


@pytest.mark.parametrize("name", [*BODIES][1:])
def test_an_encoder_with_rotary_positions_equals_its_library_from_raw_text(name, tmp_path):
    texts, upstream = toys.sentences(6), SentenceTransformer(str(saved(name, tmp_path)), device="cpu")
    model, encoder = compressible(open_model(tmp_path, Overrides()))
    batch = model.preprocessing.collate([*map(model.prompted("query").prepare, texts)])
    assert encoder.spec.stem.rotary and encoder.spec.causal == (name != "ModernBert")
    np.testing.assert_allclose(encoder(**batch).detach(), upstream.encode_query(texts), atol=1e-4)
    assert len(lissom.inspect(tmp_path, texts, **QUIET).heads) == 4 * BODIES[name][1]["num_attention_heads"]


def test_compare_gives_ndcg_with_a_prompt_for_each_side(embedder):
    table, upstream = collection(30), SentenceTransformer(str(embedder), device="cpu")
    other = lissom.load(embedder, query_prompt="w7 w8 : ", document_prompt="")
    found = lissom.compare(embedder, other, data=table).table
    sides = [
        (upstream.encode_query, upstream.encode_document),
        (lambda texts: upstream.encode(texts, prompt="w7 w8 : "), upstream.encode),
    ]
    np.testing.assert_allclose(found["ndcg_at_10"], [true_ndcg(table, *own) for own in sides], atol=1e-3)
    assert found["same_first_result"][1] < 100


@pytest.mark.parametrize("keep_index", [False, True])
def test_no_query_of_the_check_finds_a_document_that_was_trained_on(keep_index, embedder):
    table, (model, module) = collection(60), compressible(open_model(embedder, Overrides()))
    examples = source_for(model.preprocessing, task="embedding").read(table)
    options = {"only_classes": False, "limit": None, "seed": 0, "workload": Workload.of(device="cpu")}
    job = prepare(
        model, module, examples, None, request=Request(keep_index=keep_index), clock=Clock(600), **options
    )
    relevant = table[(table["label"] > 0) & table["query"].isin(job.check.pool.names)]
    assert len(relevant) > 100 and not relevant["document"].isin(job.train.pool.names).any()
    assert relevant["document"].isin(job.check.pool.names).all() != keep_index
    assert table["document"].isin(job.train.pool.names).any() != keep_index

    def vectors(prompt):
        return lambda texts: lissom.load(embedder).predict(texts, prompt=prompt)

    # Other queries' rows only add their documents to the collection.
    grades = table.pivot_table("label", "query", "document", "max", fill_value=0).loc[relevant["query"]]
    cosines = vectors("query")([*grades.index]) @ vectors("document")([*grades.columns]).T
    quality = job.metric.assess(job.check.outputs, job.check.truth)
    assert quality.original == pytest.approx(100 * ndcg_score(grades, cosines, k=10), abs=0.1)
    # Vectors that all turn alike still find one another, and no longer find the original's.
    turned = job.metric.assess(job.check.outputs.flip(1), job.check.truth)
    assert (turned.score < quality.score / 2) == keep_index


@pytest.mark.parametrize("keep_index", [False, True])
def test_slim_bounds_ndcg(keep_index, embedder, tmp_path):
    options = {"keep_index": keep_index, "levers": "int8,neurons", "max_drop": 5, "query_prompt": "w9 : "}
    result = lissom.slim(embedder, collection(80), out=tmp_path / "out", **options, **QUIET)
    assert result.summary["quality"]["measure"] == "nDCG@10" and result.summary["quality"]["bound"] <= 5
    model, original, table = lissom.load(tmp_path / "out"), lissom.load(embedder), collection(60, 1)
    before, after = (
        true_ndcg(
            table,
            lambda texts, one=one, prompt=prompt: one.predict(texts, prompt=prompt),
            lambda texts, one=one: (original if keep_index else one).predict(texts, prompt="document"),
        )
        for one, prompt in ((original, "w9 : "), (model, "query"))
    )
    assert before - after <= 5
    with pytest.raises(lissom.DataError, match="takes single texts"):
        model.predict([("w1 w2 w3 w4 w5 w6", "w7 w8 w9 w10 w11 w12")] * 3)
