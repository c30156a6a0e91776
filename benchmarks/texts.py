"""The tasks of texts."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import small
import torch
import transformers
from scipy import stats
from sklearn.metrics import ndcg_score
from tasks import Arrays, Case, Pairs, Task, Words, unit
from transformers.pipelines.token_classification import AggregationStrategy


def _text_encoder(name: str, length: int = 256) -> Callable[[list], Arrays]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "truncation": True, "max_length": length, "return_token_type_ids": False}
    return lambda texts: dict(tokenizer(texts, return_tensors="np", **options))


def _embedder(name: str) -> Words:
    def mean_pool(out: transformers.utils.ModelOutput, mask: torch.Tensor) -> torch.Tensor:
        return (out.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return Words(transformers.AutoModel.from_pretrained(name), mean_pool)


def _by_length(encode: Callable[[list], Arrays], inputs: list) -> np.ndarray:
    """An order in which each 8 inputs are of like length, as sentence-transformers would batch them."""
    order = encode(inputs)["attention_mask"].sum(1).argsort()
    full, rest = np.split(order, [len(order) // 8 * 8])
    return np.append(np.random.default_rng(0).permutation(full.reshape(-1, 8)), rest)


def fine_tuned(case: Case, data: Path, place: Path) -> Case:
    """A classifier that is trained for one epoch on other texts than `slim` gets."""
    if not place.exists():
        table, encode = pd.read_csv((data / case.train).with_stem("finetune")), _text_encoder(case.model)
        names, labels = np.unique(table["label"], return_inverse=True)
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            case.model, id2label=dict(enumerate(names))
        )
        steps, optimiser = torch.randperm(len(table)).split(16), torch.optim.AdamW(model.train().parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-4, len(steps), pct_start=0.1)
        for rows in map(np.array, steps):
            batch = {name: torch.from_numpy(x) for name, x in encode([*table["text"][rows]]).items()}
            model(**batch, labels=torch.from_numpy(labels[rows])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        model.save_pretrained(place)
        transformers.AutoTokenizer.from_pretrained(case.model).save_pretrained(place)
    return replace(case, model=str(place))


def sentence_accuracy(case: Case, data: Path) -> Task:
    train, test = (pd.read_csv((data / case.train).with_stem(part)) for part in ("train", "test"))
    upstream = transformers.AutoModelForSequenceClassification.from_pretrained(case.model)
    places = {name.upper(): place for place, name in upstream.config.id2label.items()}
    known, labels = (own["label"].str.upper().map(places).to_numpy() for own in (train, test))
    model, encode = Words(upstream, lambda out, mask: out.logits), _text_encoder(case.model)
    fitted = lambda: small.fitted(small.SmallTexts(), encode, train["text"].tolist(), known)  # noqa: E731
    return Task(
        model,
        encode,
        train["text"].tolist(),
        test["text"].tolist(),
        lambda logits: logits.argmax(1) == labels,
        small=fitted if upstream.config.vocab_size == small.VOCABULARY else None,
    )


def similarity_spearman(case: Case, data: Path) -> Task:
    pairs = pd.read_csv((data / case.train).with_name("test.csv"))

    def outcomes(vectors: np.ndarray) -> np.ndarray:
        first, second = np.split(unit(vectors), 2)
        return np.stack([(first * second).sum(1), pairs["score"]], axis=1)

    return Task(
        _embedder(case.model),
        _text_encoder(case.model),
        (data / case.train).read_text("utf-8").splitlines(),
        [*pairs["sentence1"], *pairs["sentence2"]],
        outcomes,
        lambda rows: 100 * float(stats.spearmanr(rows[:, 0], rows[:, 1]).statistic),
    )


def ranking_ndcg(case: Case, data: Path) -> Task:
    train, test = (pd.read_parquet((data / case.train).with_stem(part)) for part in ("train", "test"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    upstream = transformers.AutoModelForSequenceClassification.from_pretrained(case.model)

    def encode(pairs: list) -> Arrays:
        made = tokenizer(
            *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, return_tensors="np"
        )
        return {name: made[name] for name in ("input_ids", "attention_mask", "token_type_ids")}

    known, pairs = (own[["query", "document"]].to_numpy().tolist() for own in (train, test))
    order = _by_length(encode, pairs)

    def outcomes(scores: np.ndarray) -> np.ndarray:
        queries = test.assign(score=scores[order.argsort(), 0]).groupby("query")
        return np.array(
            [ndcg_score([own["label"]], [own["score"]], k=10) for _, own in queries if own["label"].any()]
        )

    return Task(
        Pairs(upstream, lambda out: out.logits), encode, known, [pairs[row] for row in order], outcomes
    )


def retrieval_ndcg(case: Case, data: Path) -> Task:
    """Among all documents. With a kept index, only the queries are timed."""
    tables = [pd.read_parquet((data / case.train).with_stem(part)) for part in ("train", "test")]
    known, grades = (own.pivot_table("label", "query", "document", "max", fill_value=0) for own in tables)
    model, encode, keeps = (
        _embedder(case.model),
        _text_encoder(case.model, 512),
        "--keep-index" in case.options,
    )
    queries, documents = [*"query: " + grades.index], [*"passage: " + grades.columns]
    with torch.no_grad():
        batches = ({name: torch.from_numpy(x) for name, x in encode([one]).items()} for one in documents)
        index = [model(**batch).numpy() for batch in (batches if keeps else ())]
    texts = queries + documents * (not keeps)
    order = _by_length(encode, texts)

    def outcomes(vectors: np.ndarray) -> np.ndarray:
        asked, found = np.split(unit(np.concatenate([vectors[order.argsort()], *index])), [len(queries)])
        rows = zip(grades.to_numpy(), asked @ found.T, strict=True)
        return np.array([ndcg_score([wanted], [cosines], k=10) for wanted, cosines in rows if wanted.any()])

    calibration = [*"query: " + known.index] + [*"passage: " + known.columns] * (not keeps)
    return Task(model, encode, calibration, [texts[row] for row in order], outcomes)


def entity_f1(case: Case, data: Path) -> Task:
    train, test = (
        pd.read_json((data / case.train).with_stem(part), lines=True) for part in ("train", "test")
    )
    tagger, encode = transformers.pipeline("ner", case.model, device="cpu"), _text_encoder(case.model)
    test = test.iloc[_by_length(encode, [*test["text"]])]
    prepared = [next(tagger.preprocess(text, is_split_into_words=False)) for text in test["text"]]

    def outcomes(logits: np.ndarray) -> np.ndarray:
        """Each text's part in the numerator and the denominator of F1."""
        rows = []
        for own, given, labels in zip(torch.from_numpy(logits), prepared, test["entities"], strict=True):
            outputs = given | {"logits": own[None, : given["input_ids"].shape[1]]}
            found = tagger.postprocess([outputs], AggregationStrategy.SIMPLE)
            wanted = {(one["start"], one["end"], one["label"]) for one in labels}
            hits = sum((one["start"], one["end"], one["entity_group"]) in wanted for one in found)
            rows.append((2 * hits, len(found) + len(wanted)))
        return np.array(rows)

    model = Words(tagger.model, lambda out, mask: out.logits)
    return Task(
        model, encode, [*train["text"]], [*test["text"]], outcomes, lambda rows: 100 * np.divide(*rows.sum(0))
    )
