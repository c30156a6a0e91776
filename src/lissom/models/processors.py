"""lissom's preprocessing from a transformers tokenizer or image processor, checked against it."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import transformers
from PIL import Image
from torch import Tensor

from lissom.data.images import Fit, ImagePreprocessing, Interpolation
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError
from lissom.models import parity
from lissom.models.checkpoint import needs_code
from lissom.models.families.bert import first_position
from lissom.models.from_transformers import quiet
from lissom.models.hub import PROCESSOR_FILES, TOKENIZER_FILES, TOKENIZER_SETTINGS, VOCABULARY_FILES, Place


def input_shape(config: Any) -> tuple[int, int, int]:
    """The channels, height and width that an image model was made for."""
    config = getattr(config, "vision_config", config)
    size = getattr(config, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    return getattr(config, "num_channels", 3), height, width


def _resizing(processor: Any, size: tuple[int, int]) -> tuple[tuple[int, int], Fit]:
    """How a photo is resized before the central `size` is taken."""
    if not processor.do_resize:
        return size, "squash"
    stated = processor.size
    if stated.get("height"):
        return (stated["height"], stated["width"]), "squash"
    if not (side := stated.get("shortest_edge")) or stated.get("longest_edge"):
        raise ModelError(f"the image processor's size {stated} is not supported; give a height and a width")
    if type(processor).__name__.startswith("ConvNext") and side >= 384:
        return size, "squash"
    side = int(side / (getattr(processor, "crop_pct", None) or 1))
    return (side, side), "crop"


def image_preprocessing(places: Sequence[Place], config: Any) -> ImagePreprocessing:
    """That of the first of `places` to have an image processor."""
    shape = input_shape(config)
    channels, image = shape[0], shape[1:]
    place = next((one for one in places if any([*map(one.fetch, PROCESSOR_FILES)])), None)
    if place is None or channels not in (1, 3):
        return ImagePreprocessing(channels, image, image)
    if "AutoImageProcessor" in place.read(PROCESSOR_FILES[0]).get("auto_map", ()):
        raise needs_code("the image processor", PROCESSOR_FILES[0])
    with quiet():
        processor = transformers.AutoImageProcessor.from_pretrained(
            place.folder, backend="pil", trust_remote_code=False
        )

    def upstream(photo: Image.Image) -> Tensor:
        return processor(photo, return_tensors="pt")["pixel_values"][0]

    # However it rescales and normalises, black and white tell the mean and deviation that do the same.
    mode = "L" if channels == 1 else "RGB"
    black, white = (upstream(Image.new(mode, image[::-1], colour)).double() for colour in ("black", "white"))
    size = black.shape[-2], black.shape[-1]
    low, high = (pixels[..., size[0] // 2, size[1] // 2].flatten()[:channels] for pixels in (black, white))
    mean, std = (tuple(float(f"{x:.6g}") + 0.0 for x in own / (high - low)) for own in (-low, 1))
    resize, fit = _resizing(processor, size)
    interpolation = cast(Interpolation, Image.Resampling(processor.resample).name.lower())
    own = ImagePreprocessing(channels, size, resize, fit, interpolation, mean, std, round_down=True)
    # These take one size, so a processor that leaves photos as they are works on no other.
    as_given = not (processor.do_resize or processor.do_center_crop) and config.model_type in ("vit", "deit")
    name = f"the image processor {type(processor).__name__.removesuffix('Pil')}"
    parity.check_photos(own, upstream, name, [size] if as_given else parity.PHOTO_SIZES)
    return own


def has_tokenizer(place: Place) -> bool:
    """Downloads its files. Given a folder with none, transformers makes up one that knows no words."""
    if not set(filter(place.fetch, TOKENIZER_FILES)) & set(VOCABULARY_FILES):
        return False
    if place.read(TOKENIZER_SETTINGS, surely=True).get("auto_map"):
        raise needs_code("the tokenizer", TOKENIZER_SETTINGS)
    return True


def tokenizer_of(places: Sequence[Place], tokenizer: Any) -> Any:
    """`tokenizer` is a loaded one, its name or folder, or None for the first that `places` have."""
    if isinstance(tokenizer, str | os.PathLike):
        places = [Place.of(os.fspath(tokenizer))]
    elif tokenizer is not None:
        return tokenizer
    if place := next(filter(has_tokenizer, places), None):
        with quiet():
            return transformers.AutoTokenizer.from_pretrained(place.folder, trust_remote_code=False)
    if tokenizer is not None:
        raise ModelError(f"there is no tokenizer in {places[0]}; give --tokenizer the base model's name")
    return None


def with_tokenizer[Text: TextPreprocessing](text: Text, tokenizer: Any) -> Text:
    if tokenizer is None:
        return text
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(
            f"the tokenizer {type(tokenizer).__name__} has no tokenizer.json form; "
            "give --tokenizer a fast tokenizer of transformers"
        )
    if len(tokenizer) > text.vocabulary:
        raise ModelError(
            f"the tokenizer has more tokens than the model's {text.vocabulary}; give the model's own"
        )
    text = replace(
        text, tokenizer=tokenizer.backend_tokenizer.to_str(), truncation_side=tokenizer.truncation_side
    )
    return replace(
        text, token_types="token_type_ids" in tokenizer.model_input_names and any(text.template.types)
    )


def allowing_pairs(text: TextPreprocessing, tokenizer: Any) -> TextPreprocessing:
    """If lissom joins two texts as the tokenizer does."""
    if tokenizer is None:
        return text
    own, settings = copy.deepcopy(tokenizer), {"truncation": True, "max_length": text.max_length}
    same = parity.same_pairs(text, lambda pair: own(text.prompt + pair.first, pair.second, **settings))
    return replace(text, pairs="allowed") if same else text


def check_tokenizer(text: TextPreprocessing, tokenizer: Any) -> None:
    if tokenizer is not None:
        # A call leaves its truncation set in the tokenizer, which may be the user's, or be saved later.
        own = copy.deepcopy(tokenizer)
        parity.check_tokens(
            text,
            lambda raw: own(text.prompt + raw, truncation=True, max_length=text.max_length),
            own.all_special_tokens,
        )


def text_preprocessing(model: Any, tokenizer: Any, max_length: int | None = None) -> TextPreprocessing:
    """That of an encoder or classifier, not yet checked. With no tokenizer, it takes only token ids."""
    config = model.config
    stated = getattr(config, "max_position_embeddings", None) or 0
    positions = stated - first_position(model.base_model) if stated > 0 else 512
    # A classifier on a language model finds a text's end by its configuration's id. Others read the mask.
    pad_ids = [getattr(one, "pad_token_id", None) for one in (tokenizer, config)]
    pad_ids = pad_ids[::-1] if hasattr(model, "score") else pad_ids
    text = TextPreprocessing(
        min(positions, max_length or getattr(tokenizer, "model_max_length", positions)),
        positions,
        len(model.get_input_embeddings().weight),
        next((one for one in pad_ids if one is not None), 0),
    )
    return with_tokenizer(text, tokenizer)
