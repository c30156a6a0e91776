"""The tasks of photos."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import small
import timm
import torch
import transformers
from PIL import Image
from scipy import stats
from sklearn.linear_model import LogisticRegression
from tasks import Arrays, Case, Pixels, Task, unit

NEIGHBOURS = 10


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


def neighbour_accuracy(case: Case, data: Path) -> Task:
    """Each test photo takes the commonest label among its nearest training photos."""
    train, test = _photos(data / case.train), _photos((data / case.train).with_name("test"))
    _, labels = np.unique([path.parent.name for path in train + test], return_inverse=True)
    model = Pixels(transformers.AutoModel.from_pretrained(case.model), lambda out: out.pooler_output)

    def outcomes(vectors: np.ndarray) -> np.ndarray:
        gallery, queries = np.split(unit(vectors), [len(train)])
        nearest = np.argsort(-queries @ gallery.T, axis=1)[:, :NEIGHBOURS]
        return stats.mode(labels[nearest], axis=1).mode == labels[len(train) :]

    return Task(model, image_encoder(case.model, model.model), train, train + test, outcomes)
