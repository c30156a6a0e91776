"""Loading transformers models, and reading what they state about themselves."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, normalizers
from torch import nn

from lissom.data.images import ImagePreprocessing, Interpolation
from lissom.data.labels import Classes
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, some
from lissom.families import from_timm, sentence
from lissom.families.convert import FAMILIES, TEXT_BODIES, unsupported
from lissom.families.decoder import is_decoder
from lissom.families.hub import Place

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", "tokenizer.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_PROCESSORS = ("ViT", "DeiT", "Bit", "CLIP", "Siglip", "ConvNext", "MobileNet")


@contextmanager
def quiet() -> Iterator[None]:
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


def class_name(config: dict[str, Any], embeds: bool = False, any_head: bool = False) -> str:
    """The class to load for a `config.json`. Code that comes with a checkpoint is never run."""
    kind = next(
        iter(config.get("architectures") or ()), config.get("model_type", "a model of no stated type")
    )
    if is_decoder(config.get("model_type"), kind):
        raise ModelError(
            f"{kind} generates text, so only inspect, slim and distill take it; "
            "run it with transformers' AutoModelForCausalLM"
        )
    body = kind.partition("For")[0].removesuffix("Model") + "Model"
    # A sentence-transformers folder uses the bare encoder, whatever head it was pretrained with.
    if embeds or (any_head and body in TEXT_BODIES and f"transformers.{kind}" not in FAMILIES):
        kind = body
    if kind not in TEXT_BODIES and (embeds or f"transformers.{kind}" not in FAMILIES):
        raise unsupported(kind)
    return kind


def _needed(keys: Iterable[str], kind: str, any_head: bool = False) -> list[str]:
    spare: tuple[str, ...] = ("position_ids", "mask_token", "num_batches_tracked", "relative_position_index")
    spare += () if kind == "BertForSequenceClassification" else ("pooler.",)
    if kind in TEXT_BODIES:
        spare += ("cls.", "lm_head.", "vocab_", *(("classifier.", "qa_outputs.") if any_head else ()))
    return sorted(key for key in keys if not any(part in key for part in spare))


def from_folder(folder: Path, kind: str, any_head: bool = False) -> nn.Module:
    with quiet():
        model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    # transformers would fill the gaps with random numbers.
    if missing := _needed(report["missing_keys"], kind):
        raise ModelError(f"the checkpoint lacks {some(missing)}; give the whole fine-tuned model")
    if unknown := _needed(report["unexpected_keys"], kind, any_head):
        raise ModelError(f"the checkpoint has tensors that lissom does not understand, {some(unknown)}")
    return model


def any_from_folder(folder: Path, kind: str) -> nn.Module:
    """A classifier whole, and of anything else the bare model."""
    task = kind.rpartition("For")[2]
    auto = f"AutoModelFor{task}" if task in ("ImageClassification", "SequenceClassification") else "AutoModel"
    with quiet():
        model, report = getattr(transformers, auto).from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False
        )
    if missing := _needed(report["missing_keys"], kind):
        raise ModelError(f"the checkpoint lacks {some(missing)}; give the whole model")
    return model


def from_weights(path: Path, folder: Path, kind: str) -> nn.Module:
    """The architecture in `folder`, with the weights and the number of classes of the file."""
    weights, model_class = from_timm.read_weights(path), getattr(transformers, kind)
    settings = model_class.config_class.from_pretrained(folder)
    for name in ("classifier.weight", "cls_classifier.weight", "classifier.out_proj.weight"):
        if name in weights and len(weights[name]) != settings.num_labels:
            settings.num_labels = len(weights[name])
    with quiet():
        model, report = model_class.from_pretrained(
            None, config=settings, state_dict=weights, output_loading_info=True
        )
    for problem, keys in (("lacks", "missing_keys"), ("also holds", "unexpected_keys")):
        if names := _needed(report[keys], kind):
            raise ModelError(f"{path.name} does not fit the architecture: it {problem} {some(names, 3)}")
    return model


def _size(size: Any) -> tuple[int, int]:
    if size.get("height"):
        return size["height"], size["width"]
    if size.get("shortest_edge") and not size.get("longest_edge"):
        return size["shortest_edge"], size["shortest_edge"]
    raise ModelError(f"the image processor's size {size} is not supported; give a height and a width")


def image_preprocessing(place: Place | None, channels: int, image: tuple[int, int]) -> ImagePreprocessing:
    if place is None or not any(map(place.fetch, PROCESSOR_FILES)):
        return ImagePreprocessing(channels, image, image)
    with quiet():
        processor = transformers.AutoImageProcessor.from_pretrained(place.folder, trust_remote_code=False)
    if not type(processor).__name__.startswith(_PROCESSORS):
        raise ModelError(
            f"the image processor {type(processor).__name__} is not supported; use the base model's"
        )
    resize = _size(processor.size) if processor.do_resize else image
    size = _size(processor.crop_size) if getattr(processor, "do_center_crop", False) else resize
    if type(processor).__name__.startswith("ConvNext") and processor.do_resize:
        # Below 384 pixels it crops, though it states no crop.
        resize = (int(size[0] / processor.crop_pct),) * 2 if size[0] < 384 else size
    # Any rescaling is stated on lissom's scale, where pixels run from 0 to 1.
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = (tuple((np.resize(numbers, channels) / scale).tolist()) for numbers in statistics)
    interpolation = cast(Interpolation, Image.Resampling(processor.resample).name.lower())
    crop = processor.do_resize and processor.size.get("shortest_edge")
    crop = crop and not (type(processor).__name__.startswith("ConvNext") and resize == size)
    return ImagePreprocessing(
        channels, size, resize, "crop" if crop else "squash", interpolation, mean, std, round_down=True
    )


def tokenizer_of(place: Place | None, tokenizer: Any) -> Any:
    """`tokenizer` is a loaded one, its name or folder, or None for any in the model's `place`."""
    if isinstance(tokenizer, str | os.PathLike):
        place = Place.of(os.fspath(tokenizer))
    elif tokenizer is not None or place is None:
        return tokenizer
    for file in TOKENIZER_FILES:
        place.fetch(file)
    source = place.folder
    # Given a folder with none, transformers makes up a tokenizer that knows no words.
    if any((source / name).exists() for name in VOCABULARY_FILES):
        with quiet():
            return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if tokenizer is not None:
        raise ModelError(f"there is no tokenizer in {source}; give --tokenizer the base model's name")
    return None


def text_preprocessing(
    place: Place | None, tokenizer: Any, config: Any, vocabulary: int, positions: int
) -> TextPreprocessing:
    tokenizer = tokenizer_of(place, tokenizer)
    settings = sentence.Settings.of(place.folder) if place else sentence.Settings(None, False, {}, "")
    length, pad_id, content = settings.max_length or positions, config.pad_token_id or 0, ""
    if tokenizer is not None:
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        if backend.get_vocab_size() > vocabulary:
            raise ModelError(
                f"the tokenizer has more tokens than the model's {vocabulary}; give the model's own"
            )
        if settings.lower_case:
            backend.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            )
        length, content = settings.max_length or tokenizer.model_max_length, backend.to_str()
    length = min(length, positions)
    return TextPreprocessing(
        length, positions, vocabulary, pad_id, settings.prompt, settings.prompts, content
    )


def classes(config: Any, count: int) -> Classes:
    names = [str(config.id2label[index]) for index in range(count)]
    known = from_timm.imagenet()
    # Checkpoints word a few of ImageNet's names differently.
    same = sum(
        ours.split(",")[0] == theirs.split(",")[0] for ours, theirs in zip(names, known.names, strict=False)
    )
    return Classes.named(
        names, known.wordnet if len(names) == len(known) and same > 0.9 * len(known) else None
    )
