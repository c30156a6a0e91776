"""Run by test_export.py, where there is no lissom: what each loader answers for each exported folder."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import transformers
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from fastembed.rerank.cross_encoder import TextCrossEncoder
from optimum import onnxruntime as optimum
from sentence_transformers import CrossEncoder, SentenceTransformer


def piped(task, kind, folder, **options):
    model = getattr(optimum, f"ORTModelFor{kind}").from_pretrained(folder)
    if task.startswith("image"):
        options["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder)
    else:
        options["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.pipeline(task, model=model, **options)


def by_label(answers):
    return [{one["label"]: one["score"] for one in answer} for answer in answers]


def classifier(folder, texts):
    classify = piped("text-classification", "SequenceClassification", folder, top_k=None)
    return {"optimum": by_label(classify(texts, batch_size=4, truncation=True))}


def photos(folder, paths):
    return {
        "optimum": by_label(piped("image-classification", "ImageClassification", folder)(paths, batch_size=2))
    }


def tagger(folder, texts):
    found = piped("token-classification", "TokenClassification", folder, aggregation_strategy="simple")(texts)
    return {"optimum": [[[one["start"], one["end"], one["entity_group"]] for one in own] for own in found]}


def embedder(folder, texts):
    model, prompted = SentenceTransformer(folder, backend="onnx"), ["query: " + text for text in texts]
    TextEmbedding.add_custom_model(
        "own/embedder", PoolingType.MEAN, False, ModelSource(hf="own/embedder"), model.encode("a").size
    )
    extract = piped("feature-extraction", "FeatureExtraction", folder, truncation=True)
    return {
        "sentence-transformers": model.encode(texts),
        "sentence-transformers, queries": model.encode_query(texts),
        "fastembed": np.array([*TextEmbedding("own/embedder", specific_model_path=folder).embed(prompted)]),
        "optimum": [one[0][0] for one in extract(prompted)],
    }


def reranker(folder, pairs):
    TextCrossEncoder.add_custom_model("own/reranker", ModelSource(hf="own/reranker"))
    pairs, score = [*map(tuple, pairs)], piped("text-classification", "SequenceClassification", folder)
    logits = np.array([*TextCrossEncoder("own/reranker", specific_model_path=folder).rerank_pairs(pairs)])
    rows = [{"text": query, "text_pair": document} for query, document in pairs]
    return {
        "sentence-transformers": CrossEncoder(folder, backend="onnx").predict(pairs),
        "fastembed": 1 / (1 + np.exp(-logits)),
        "optimum": [one["score"] for one in score(rows, truncation=True)],
    }


if __name__ == "__main__":
    assert not find_spec("lissom")
    answers = {}
    for kind, (folder, inputs) in json.loads(Path(sys.argv[1]).read_text()).items():
        (snippet,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
        exec(snippet, {"FOLDER": folder})
        answers[kind] = globals()[kind](folder, inputs)
    Path(sys.argv[2]).write_text(json.dumps(answers, default=lambda x: x.tolist()))
