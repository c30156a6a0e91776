"""Loading transformers models, and reading what they state about themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import transformers
from PIL import Image
from torch import nn

from lissom.data.images import Interpolation, Preprocessing
from lissom.data.labels import Classes
from lissom.errors import ModelError, some
from lissom.families import from_timm
from lissom.families.convert import FAMILIES, unsupported
from lissom.nn import PatchSpec

PROCESSOR_FILE = "preprocessor_config.json"


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def model_class(config: dict[str, Any]) -> Any:
    """The class that a `config.json` names. Code that comes with a checkpoint is never run."""
    kind = next(
        iter(config.get("architectures") or ()), config.get("model_type", "a model of no stated type")
    )
    if f"transformers.{kind}" not in FAMILIES:
        raise unsupported(kind)
    return getattr(transformers, kind)


def from_folder(folder: Path, config: dict[str, Any]) -> nn.Module:
    with _quiet():
        model, report = model_class(config).from_pretrained(folder, output_loading_info=True)
    # transformers would fill the gaps with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"the checkpoint lacks {some(missing)}; give the whole fine-tuned model")
    if unknown := sorted(key for key in report["unexpected_keys"] if ".pooler." not in key):
        raise ModelError(f"the checkpoint has tensors that lissom does not understand, {some(unknown)}")
    return model


def from_weights(path: Path, folder: Path, config: dict[str, Any]) -> nn.Module:
    """The architecture in `folder`, with the weights and the number of classes of the file."""
    weights = from_timm.read_weights(path)
    kind = model_class(config)
    settings = kind.config_class.from_pretrained(folder)
    head = next(
        (weights[name] for name in ("classifier.weight", "cls_classifier.weight") if name in weights), None
    )
    if head is not None and len(head) != settings.num_labels:
        settings.num_labels = len(head)
    with _quiet():
        model, report = kind.from_pretrained(
            None, config=settings, state_dict=weights, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{path.name} does not fit the architecture: it lacks {some(missing, 3)}")
    return model


def _size(size: Any) -> tuple[int, int]:
    if size.get("height"):
        return size["height"], size["width"]
    if size.get("shortest_edge") and not size.get("longest_edge"):
        return size["shortest_edge"], size["shortest_edge"]
    raise ModelError(f"the image processor's size {size} is not supported; give a height and a width")


def preprocessing(folder: Path | None, stem: PatchSpec) -> Preprocessing:
    if folder is None or not (folder / PROCESSOR_FILE).exists():
        return Preprocessing(stem.channels, stem.image, stem.image)
    with _quiet():
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    if not type(processor).__name__.startswith(("ViT", "DeiT", "Bit")):
        raise ModelError(
            f"the image processor {type(processor).__name__} is not supported; use ViT's or DeiT's"
        )
    resize = _size(processor.size) if processor.do_resize else stem.image
    size = _size(processor.crop_size) if getattr(processor, "do_center_crop", False) else resize
    if size != stem.image:
        raise ModelError(
            f"{PROCESSOR_FILE} makes images of {size}, but the model takes {stem.image}; correct it"
        )
    # Any rescaling is stated on lissom's scale, where pixels run from 0 to 1.
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = (tuple((np.resize(numbers, stem.channels) / scale).tolist()) for numbers in statistics)
    interpolation = cast(Interpolation, Image.Resampling(processor.resample).name.lower())
    crop = processor.do_resize and processor.size.get("shortest_edge")
    return Preprocessing(stem.channels, size, resize, "crop" if crop else "squash", interpolation, mean, std)


def classes(model: Any) -> Classes:
    config = model.config
    if config.problem_type not in (None, "single_label_classification"):
        raise ModelError(
            f"problem_type={config.problem_type!r} is not supported; only single-label classifiers are"
        )
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    known = from_timm.imagenet()
    # Checkpoints word a few of ImageNet's names differently.
    same = sum(
        ours.split(",")[0] == theirs.split(",")[0] for ours, theirs in zip(names, known.names, strict=False)
    )
    return Classes.named(
        names, known.wordnet if len(names) == len(known) and same > 0.9 * len(known) else None
    )
