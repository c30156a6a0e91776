"""The cases. Models, inputs and scores come from the upstream libraries, and not from lissom."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import small
import timm
import torch
import transformers
from PIL import Image
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import ndcg_score

Arrays = dict[str, np.ndarray]

NEIGHBOURS = 10


@dataclass(frozen=True)
class Task:
    model: torch.nn.Module
    encode: Callable[[list], Arrays]
    calibration: list
    inputs: list
    # A value (rows, ...) for each scored row, from the outputs (inputs, width); and the score of some rows.
    outcomes: Callable[[np.ndarray], np.ndarray]
    score: Callable[[np.ndarray], float] = lambda hits: 100 * float(hits.mean())
    small: Callable[[], torch.nn.Module] | None = None  # makes a small classifier for the same tensors


@dataclass(frozen=True)
class Case:
    model: str
    train: str
    options: tuple[str, ...]
    task: Callable[[Case, Path], Task]
    # Makes a model and its data in a folder, and gives the case that names them.
    prepared: Callable[[Case, Path, Path], Case] = lambda case, data, place: case


class Pixels(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, read: Callable) -> None:
        super().__init__()
        self.model, self.read = model, read
        # The wrapper too: the ONNX exporter leaves all of its parts in the wrapper's mode.
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.read(self.model(pixel_values))


class Words(Pixels):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.read(self.model(input_ids=input_ids, attention_mask=attention_mask), attention_mask)


class Pairs(Pixels):
    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.read(self.model(input_ids, attention_mask, token_type_ids))


def _photos(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.jpg"))


def image_encoder(name: str, model: torch.nn.Module) -> Callable[[list], Arrays]:
    if name.startswith("timm/"):
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        transform = lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0]  # noqa: E731
    return lambda paths: {
        "pixel_values": np.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    }


def _small_photos(name: str, model: torch.nn.Module) -> torch.nn.Module:
    if name.startswith("timm/"):
        return small.SmallPhotos(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return small.SmallPhotos(processor.image_mean, processor.image_std)


def _text_encoder(name: str) -> Callable[[list], Arrays]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "truncation": True, "max_length": 256, "return_token_type_ids": False}
    return lambda texts: dict(tokenizer(texts, return_tensors="np", **options))


def imagenet_accuracy(case: Case, data: Path) -> Task:
    train, test = _photos(data / case.train), _photos((data / case.train).with_name("test"))
    wordnet = timm.data.ImageNetInfo().label_names()
    labels = np.array([wordnet.index(path.parent.name) for path in test])
    classes = np.unique(labels) if "--only-classes" in case.options else np.arange(len(wordnet))
    if case.model.startswith("timm/"):
        model = Pixels(timm.create_model(f"hf-hub:{case.model}", pretrained=True), lambda logits: logits)
    else:
        model = Pixels(
            transformers.AutoModelForImageClassification.from_pretrained(case.model), lambda out: out.logits
        )

    def outcomes(logits: np.ndarray) -> np.ndarray:
        return (
            classes[(logits if logits.shape[1] == len(classes) else logits[:, classes]).argmax(1)] == labels
        )

    encode = image_encoder(case.model, model.model)
    return Task(model, encode, train, test, outcomes, small=lambda: _small_photos(case.model, model.model))


def with_fitted_head(case: Case, data: Path, place: Path) -> Case:
    """A classifier whose head is fitted on a third of the training photos. `slim` gets the others."""
    if not (place / "model").exists():
        photos = _photos(data / case.train)
        names, labels = np.unique([path.parent.name for path in photos[::3]], return_inverse=True)
        model = transformers.AutoModelForImageClassification.from_pretrained(
            case.model, id2label=dict(enumerate(names.tolist()))
        )
        encode, features = image_encoder(case.model, model), []
        model.classifier.register_forward_pre_hook(lambda _, given: features.append(given[0]))
        with torch.no_grad():
            for part in np.array_split(photos[::3], 50):
                model(torch.from_numpy(encode(part)["pixel_values"]))
        head = LogisticRegression(C=0.1, max_iter=1000).fit(torch.cat(features), labels)
        model.classifier.load_state_dict(
            {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
        )
        for path in set(photos) - set(photos[::3]):
            (folder := place / "train" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
        shutil.copytree((data / case.train).with_name("test"), place / "test", dirs_exist_ok=True)
        model.save_pretrained(place / "model")
        transformers.AutoImageProcessor.from_pretrained(case.model).save_pretrained(place / "model")
    return replace(case, model=str(place / "model"), train=str(place / "train"))


def folder_accuracy(case: Case, data: Path) -> Task:
    train, test = _photos(data / case.train), _photos((data / case.train).with_name("test"))
    upstream = transformers.AutoModelForImageClassification.from_pretrained(case.model)
    names, encode = [*upstream.config.id2label.values()], image_encoder(case.model, upstream)
    known, labels = (np.array([names.index(path.parent.name) for path in own]) for own in (train, test))
    return Task(
        Pixels(upstream, lambda out: out.logits),
        encode,
        train,
        test,
        lambda logits: logits.argmax(1) == labels,
        small=lambda: small.fitted(_small_photos(case.model, upstream), encode, train, known),
    )


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def neighbour_accuracy(case: Case, data: Path) -> Task:
    """Each test photo takes the commonest label among its nearest training photos."""
    train, test = _photos(data / case.train), _photos((data / case.train).with_name("test"))
    _, labels = np.unique([path.parent.name for path in train + test], return_inverse=True)
    model = Pixels(transformers.AutoModel.from_pretrained(case.model), lambda out: out.pooler_output)

    def outcomes(vectors: np.ndarray) -> np.ndarray:
        gallery, queries = np.split(_unit(vectors), [len(train)])
        nearest = np.argsort(-queries @ gallery.T, axis=1)[:, :NEIGHBOURS]
        return stats.mode(labels[nearest], axis=1).mode == labels[len(train) :]

    return Task(model, image_encoder(case.model, model.model), train, train + test, outcomes)


def sentence_accuracy(case: Case, data: Path) -> Task:
    train, test = (pd.read_csv((data / case.train).with_stem(part)) for part in ("train", "test"))
    upstream = transformers.AutoModelForSequenceClassification.from_pretrained(case.model)
    known, labels = (
        own["label"].str.upper().map(upstream.config.label2id).to_numpy() for own in (train, test)
    )
    model, encode = Words(upstream, lambda out, mask: out.logits), _text_encoder(case.model)
    return Task(
        model,
        encode,
        train["text"].tolist(),
        test["text"].tolist(),
        lambda logits: logits.argmax(1) == labels,
        small=lambda: small.fitted(small.SmallTexts(), encode, train["text"].tolist(), known),
    )


def similarity_spearman(case: Case, data: Path) -> Task:
    pairs = pd.read_csv((data / case.train).with_name("test.csv"))

    def mean_pool(out: transformers.utils.ModelOutput, mask: torch.Tensor) -> torch.Tensor:
        return (out.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def outcomes(vectors: np.ndarray) -> np.ndarray:
        first, second = np.split(_unit(vectors), 2)
        return np.stack([(first * second).sum(1), pairs["score"]], axis=1)

    return Task(
        Words(transformers.AutoModel.from_pretrained(case.model), mean_pool),
        _text_encoder(case.model),
        (data / case.train).read_text("utf-8").splitlines(),
        [*pairs["sentence1"], *pairs["sentence2"]],
        outcomes,
        lambda rows: 100 * float(stats.spearmanr(rows[:, 0], rows[:, 1]).statistic),
    )


def ranking_ndcg(case: Case, data: Path) -> Task:
    """Each batch of 8 has pairs of like length, as sentence-transformers makes them."""
    train, test = (pd.read_parquet((data / case.train).with_stem(part)) for part in ("train", "test"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    upstream = transformers.AutoModelForSequenceClassification.from_pretrained(case.model)

    def encode(pairs: list) -> Arrays:
        made = tokenizer(
            *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, return_tensors="np"
        )
        return {name: made[name] for name in ("input_ids", "attention_mask", "token_type_ids")}

    known, pairs = (own[["query", "document"]].to_numpy().tolist() for own in (train, test))
    by_length = encode(pairs)["attention_mask"].sum(1).argsort().reshape(-1, 8)
    order = np.random.default_rng(0).permutation(by_length).ravel()

    def outcomes(scores: np.ndarray) -> np.ndarray:
        queries = test.assign(score=scores[order.argsort(), 0]).groupby("query")
        return np.array(
            [ndcg_score([own["label"]], [own["score"]], k=10) for _, own in queries if own["label"].any()]
        )

    return Task(
        Pairs(upstream, lambda out: out.logits), encode, known, [pairs[row] for row in order], outcomes
    )


DEIT = "timm/deit_small_patch16_224.fb_in1k"
CASES = {
    "dogs": Case(DEIT, "dogs/train", ("--only-classes",), imagenet_accuracy),
    "general": Case(DEIT, "general/train", (), imagenet_accuracy),
    "flowers": Case("facebook/dinov2-small", "flowers/train", (), neighbour_accuracy),
    "flowers-head": Case("facebook/dinov2-small", "flowers/train", (), folder_accuracy, with_fitted_head),
    "swin": Case(
        "microsoft/swin-tiny-patch4-window7-224", "dogs/train", ("--only-classes",), imagenet_accuracy
    ),
    "resnet50": Case("timm/resnet50.a1_in1k", "dogs/train", ("--only-classes",), imagenet_accuracy),
    "vit-base": Case("google/vit-base-patch16-224", "dogs/train", ("--only-classes",), imagenet_accuracy),
    "dinov2-base": Case("facebook/dinov2-base", "flowers/train", (), neighbour_accuracy),
    "sst2": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2/train.csv", (), sentence_accuracy
    ),
    "rerank": Case("cross-encoder/ms-marco-MiniLM-L6-v2", "search/train.parquet", (), ranking_ndcg),
    "stsb": Case(
        "sentence-transformers/all-MiniLM-L6-v2",
        "stsb/train.txt",
        ("--min-agreement", "90"),
        similarity_spearman,
    ),
}
