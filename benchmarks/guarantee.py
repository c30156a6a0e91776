"""The budget, on data that a plain check is misled by. Every run has default options.

python benchmarks/guarantee.py DATA [CASE ...]
"""

import json
from functools import partial
from pathlib import Path

import harness

# isort: split
import numpy as np
import pandas as pd
from cases import CASES as SPEED_CASES
from scipy import stats
from sklearn.metrics import ndcg_score

import lissom

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"


def slimmed(name: str, model: str, table: pd.DataFrame, out: Path, reuse: bool) -> tuple:
    """The original and the result, loaded."""
    table.to_parquet(file := out / f"{name}.parquet")
    made = harness.make(("slim", model, file, "--device", "cpu", "--quiet"), out / name, reuse)
    summary = json.loads((out / name / "summary.json").read_text())
    speed = summary["speed"]["over_pytorch"]
    print(f"\n{name}: {summary['description']}, {speed:.1f}x PyTorch, {made}\n{summary['verdict']}")
    return lissom.load(model, device="cpu"), lissom.load(out / name)


def unit(model: object, texts: object) -> np.ndarray:
    vectors = model.predict(list(texts))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def pairs_of(model: str, file: Path) -> pd.DataFrame:
    pairs = pd.read_parquet(file)
    if model == E5:
        return pairs.assign(query="query: " + pairs["query"], document="passage: " + pairs["document"])
    return pairs


def ndcg(model: object, pairs: pd.DataFrame) -> tuple[float, float]:
    """nDCG@10 among each query's candidates, and among all the documents."""
    relevance = pairs.pivot_table("label", "query", "document")
    scores, gains = unit(model, relevance.index) @ unit(model, relevance.columns).T, relevance.fillna(0)
    among = np.where(relevance.notna(), scores, -9), scores
    return tuple(100 * ndcg_score(gains, own, k=10) for own in among)


def retrieval(model: str, columns: list[str], name: str, data: Path, out: Path, reuse: bool) -> None:
    train, test = (pairs_of(model, data / "search" / f"{part}.parquet") for part in ("train", "test"))
    models = slimmed(name, model, pd.DataFrame({"text": pd.unique(train[columns].stack())}), out, reuse)
    before, after = (ndcg(one, test) for one in models)
    for title, old, new in zip(("among the candidates", "among all documents"), before, after, strict=True):
        print(f"nDCG@10 {title}: {old:.2f}, lost {old - new:.2f}")
    print(dict(models[1].counts))


def spearman_lost(models: tuple, data: Path) -> None:
    pairs = pd.read_csv(data / "stsb" / "test.csv")
    before, after = (
        100
        * stats.spearmanr(
            (unit(one, pairs["sentence1"]) * unit(one, pairs["sentence2"])).sum(1), pairs["score"]
        )[0]
        for one in models
    )
    print(f"STS-B: {before:.2f}, lost {before - after:.2f}")


def sentences(data: Path, count: int) -> np.ndarray:
    lines = (data / "stsb" / "train.txt").read_text("utf-8").splitlines()
    return np.random.default_rng(0).choice(lines, count, replace=False)


def templates(name: str, data: Path, out: Path, reuse: bool) -> None:
    numbers = np.random.default_rng(0).integers(10**5, 10**6, (40, 30))
    texts = [
        f"{text} Reference {one}."
        for text, own in zip(sentences(data, 40), numbers, strict=True)
        for one in own
    ]
    spearman_lost(slimmed(name, MINILM, pd.DataFrame({"text": texts}), out, reuse), data)


def lopsided(name: str, data: Path, out: Path, reuse: bool) -> None:
    """Labels of 96% and 4%, which the original tells apart perfectly, and so say little of the rest."""
    questions = pd.read_csv(data / "banking" / "train.csv")["text"].sample(80, random_state=0)
    table = pd.DataFrame(
        {"text": [*sentences(data, 1920), *questions], "label": ["other"] * 1920 + ["bank"] * 80}
    )
    spearman_lost(slimmed(name, MINILM, table, out, reuse), data)


def reviews(name: str, data: Path, out: Path, reuse: bool) -> None:
    """Of the `sst2` model that speed.py made."""
    models = lissom.load(SPEED_CASES["sst2"].model, device="cpu"), lissom.load(out / "sst2")
    before, after = (one.predict(data / "text" / "reviews.jsonl").argmax(1) for one in models)
    print(f"\n{name}: {np.mean(before == after):.1%} of answers the same; {dict(models[1].counts)}")


CASES = {
    "reviews": reviews,
    "search-minilm": partial(retrieval, MINILM, ["query", "document"]),
    "search-e5": partial(retrieval, E5, ["query", "document"]),
    "queries-minilm": partial(retrieval, MINILM, ["query"]),
    "queries-e5": partial(retrieval, E5, ["query"]),
    "templates": templates,
    "lopsided": lopsided,
}

if __name__ == "__main__":
    harness.main(harness.parser(__doc__, CASES), CASES, lambda name, **options: CASES[name](name, **options))
