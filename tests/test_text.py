"""Text models, from raw text and from files as people have them."""

import json

import numpy as np
import pandas as pd
import pytest
import sentence_transformers
import torch
import toys
import transformers
from sentence_transformers.sentence_transformer import modules

import lissom
from lissom.compress.distillation import Distill
from lissom.compress.quantization import with_int8_words
from lissom.compress.shape import Prune
from lissom.data.augment import augment
from lissom.models.convert import anatomy_of, convert
from lissom.models.loading import Loader
from lissom.runtime import folder
from lissom.runtime.saving import write_model

TEXTS = [*toys.sentences(11), "", "  W3 W4  ", " ".join(toys.WORDS[7:] * 2)]
QUIET = {"quiet": True, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*were truncated")


def saved(model, folder):
    model.save_pretrained(folder)
    toys.tokenizer().save_pretrained(folder)
    return folder


def sentence_model(folder, pooling="mean", dense=False, include_prompt=True, **options):
    body = modules.Transformer(str(saved(toys.upstream("bert").bert, folder / "body")), max_seq_length=24)
    pool = modules.Pooling(32, pooling, include_prompt=include_prompt)
    rest = [
        modules.Dense(pool.get_embedding_dimension(), 12),
        modules.Dense(12, 9, bias=False),
        modules.Normalize(),
    ]
    return sentence_transformers.SentenceTransformer(
        modules=[body, pool, *rest * dense], device="cpu", **options
    )


PROMPTED = {"prompts": {"question": "query : "}, "default_prompt_name": "question"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pooling": "cls", "dense": True},
        {"pooling": ("max", "mean_sqrt_len_tokens", "weightedmean"), **PROMPTED},
        {"include_prompt": False, "dense": True, **PROMPTED},
    ],
)
def test_an_embedder_equals_sentence_transformers_from_raw_text(options, tmp_path):
    reference = sentence_model(tmp_path, **options)
    reference.save(str(tmp_path / "model"))
    expected = reference.encode(TEXTS)
    for model in (tmp_path / "model", reference):
        np.testing.assert_allclose(lissom.load(model).predict(TEXTS), expected, atol=2e-5)
    original = Loader().load(tmp_path / "model")
    batch = original.preprocessing.collate([*map(original.preprocessing.prepare, TEXTS)])
    np.testing.assert_allclose(convert(original.anatomy)(**batch).detach(), expected, atol=5e-5)


def test_a_prompt_is_chosen_by_name(tmp_path):
    reference = sentence_model(tmp_path, prompts={"question": "query : "})
    expected = reference.encode(TEXTS, prompt_name="question")
    np.testing.assert_allclose(lissom.load(reference, prompt="question").predict(TEXTS), expected, atol=2e-5)


def test_a_module_that_is_not_understood_is_named(tmp_path):
    model = sentence_model(tmp_path)
    model.append(modules.LayerNorm(32))
    with pytest.raises(lissom.ModelError, match="LayerNorm"):
        lissom.load(model)


def test_a_classifier_equals_upstream_and_counts_what_it_truncates(tmp_path):
    upstream = toys.upstream("bert")
    model = lissom.load(saved(upstream, tmp_path))
    tensors = toys.tokenizer()(TEXTS, padding=True, truncation=True, return_tensors="pt")
    with pytest.warns(UserWarning, match=r"1 input\(s\) were truncated"):
        np.testing.assert_allclose(model.predict(TEXTS), upstream(**tensors).logits.detach(), atol=2e-5)
    torch.testing.assert_close(model(**tensors), upstream(**tensors).logits)
    with pytest.raises(lissom.DataError, match="pair of texts"):
        lissom.load(upstream.bert, tokenizer=toys.tokenizer())(
            **toys.tokenizer()(["w1"], ["w2"], return_tensors="pt")
        )


def test_a_missing_tokenizer_is_not_made_up(tmp_path):
    toys.upstream("bert").save_pretrained(tmp_path)
    with pytest.raises(lissom.OptionError, match="`tokenizer`"):
        lissom.load(tmp_path).predict("w1 w2")
    assert lissom.load(tmp_path, tokenizer=toys.tokenizer()).predict("w1 w2").shape == (1, 5)


def test_padding_on_either_side_changes_nothing():
    model = toys.encoder("mpnet-embedder")
    inputs = toys.inputs_for(model, 4)
    padded = {name: torch.nn.functional.pad(x, (5, 3)) for name, x in inputs.items()}
    torch.testing.assert_close(model(**padded), model(**inputs), atol=1e-5, rtol=0)


def test_a_reworded_text_keeps_its_opening_and_closing_tokens():
    batch = dict(
        toys.tokenizer()(toys.sentences(64), padding=True, return_token_type_ids=False, return_tensors="pt")
    )
    view = augment(batch, toys.as_model(toys.encoder("bert")).preprocessing, np.random.default_rng(0))
    assert 10 < (view["input_ids"] != batch["input_ids"]).any(1).sum() < 50
    for ids, mask in zip(*view.values(), strict=True):
        first, *words, last = ids[mask > 0].tolist()
        assert (first, last) == (2, 3) and min(words) >= 7


@pytest.mark.parametrize(
    ("family", "measure", "column"),
    [
        ("bert", "agreement", "label"),
        ("distilbert", "equal label sets", "labels"),
        ("xlm-roberta", "correlation", "value"),
    ],
)
def test_each_kind_of_head_is_slimmed_by_its_own_measure(family, measure, column, tmp_path):
    upstream = toys.upstream(family)
    upstream.config.pad_token_id = 0
    folder, texts = saved(upstream, tmp_path / "model"), toys.sentences(400)
    steps = Prune(toys.fewer_neurons(toys.encoder(family).spec, 0.99)), Distill(1, 1)
    # The random classifier's answers are all near-ties, which a single step of training tips.
    plan = toys.saved_plan(tmp_path / "plan.json", steps[:1] if family == "bert" else steps)
    result = lissom.slim(
        folder, [*texts, TEXTS[-1]], out=tmp_path / "out", plan=plan, min_agreement=75, **QUIET
    )
    assert result.summary["quality"]["measure"] == measure and result.summary["quality"]["score"] >= 75
    assert result.summary["data"]["truncated"] == 1
    table = lissom.run(tmp_path / "out", "w1 w2", TEXTS[-1])
    assert column in table and table["truncated"].tolist() == [False, True]
    assert lissom.compare(folder, tmp_path / "out", data=toys.sentences(200, seed=1)).table.iloc[1, 2] > 70


def test_an_embedder_keeps_its_index_and_its_folder_stands_alone(tmp_path):
    reference, out = sentence_model(tmp_path, dense=True), tmp_path / "out"
    summary = lissom.slim(
        reference, toys.sentences(400), out=out, keep_index=True, min_agreement=80, **QUIET
    ).summary
    assert summary["quality"]["score"] == summary["quality"]["recall"]["value"] >= 80
    model = lissom.load(out)
    tensors = transformers.AutoTokenizer.from_pretrained(out)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    vectors = model.predict(TEXTS)
    np.testing.assert_allclose(model(**tensors), vectors, atol=0.05)
    assert (vectors * reference.encode(TEXTS)).sum(1).mean() > 0.95 and model.labels == []
    for name in ("v.csv", "v.jsonl"):
        lissom.run(out, TEXTS, out=tmp_path / name)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "v.csv").filter(like="embedding_"), vectors, atol=1e-6)
    rows = map(json.loads, (tmp_path / "v.jsonl").read_text().splitlines())
    np.testing.assert_allclose([row["embedding"] for row in rows], vectors, atol=1e-6)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime", "pytorch"])
def test_a_large_table_of_words_is_stored_in_8_bits(runtime, tmp_path):
    config = transformers.BertConfig(**toys._BERT | {"vocab_size": 20_000})
    upstream = toys.shaken(transformers.BertForSequenceClassification(config))
    small, inputs = with_int8_words(convert(anatomy_of(upstream))), toys.inputs_for(upstream, 8)
    write_model(tmp_path, toys.as_model(small))
    assert all(
        (tmp_path / name).stat().st_size < 2 * small.parameter_count
        for name in (folder.GRAPH, folder.WEIGHTS)
    )
    outputs = lissom.load(tmp_path, runtime=runtime, device="cpu")(**inputs)
    torch.testing.assert_close(outputs, upstream(**inputs).logits.detach(), atol=0.05, rtol=0)
    assert not with_int8_words(toys.encoder("bert")).spec.stem.int8
