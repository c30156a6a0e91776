"""sentence-transformers' cross-encoders: classifiers of pairs, with their own length and activation."""

from dataclasses import replace
from typing import Any

import torch

from lissom.data.pair_template import Pair
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError
from lissom.models import parity, sentence
from lissom.models.checkpoint import Checkpoint
from lissom.models.hub import MODULES_FILE, SENTENCE_SETTINGS, TRANSFORMER_SETTINGS
from lissom.models.model import Model

_ACTIVATIONS = {"Identity": False, "Sigmoid": True}
_TRANSFORMER = sentence.TRANSFORMER | {
    "transformer_task": ["sequence-classification"],
    "module_output_name": ["scores"],
    "modality_config": {"text": {"method": ["forward"], "method_output_name": ["logits"]}},
}
_MODEL = sentence.MODEL | {"activation_fn": ..., "keep_in_fp32_modules": ...}


def _is_sigmoid(class_path: str) -> bool:
    if not class_path.startswith("torch.") or (name := class_path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ModelError(f"the activation {class_path} is not supported; use torch.nn's Sigmoid or Identity")
    return _ACTIVATIONS[name]


def ends_in_sigmoid(config: Any) -> bool:
    """By the configuration in which older releases of the library saved a cross-encoder's activation."""
    stated = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    stated = stated or getattr(config, "sbert_ce_default_activation_function", None)
    return bool(stated) and _is_sigmoid(str(stated))


def _check_modules(kinds: list[str]) -> None:
    if kinds != ["Transformer"]:
        raise ModelError(
            f"a CrossEncoder's module {kinds[-1]} is not supported; give one that is a classifier"
        )


def read(source: Checkpoint) -> Any:
    """The CrossEncoder of a folder, once every setting in its files is known."""
    _check_modules([one["type"].rpartition(".")[2] for one in source.place.read(MODULES_FILE)])
    sentence.check_settings(settings := source.place.read(SENTENCE_SETTINGS), _MODEL, SENTENCE_SETTINGS)
    _is_sigmoid(settings.get("activation_fn") or "torch.nn.Identity")
    file = TRANSFORMER_SETTINGS[0]
    sentence.check_settings(source.own.read(file, surely=True), _TRANSFORMER, file)
    return sentence.opened("CrossEncoder", source)


def classifier_of(pipeline: Any) -> Any:
    """The transformers model of a CrossEncoder, once every setting of that is known."""
    _check_modules([type(module).__name__ for module in pipeline])
    sentence.check_settings(pipeline[0].get_config_dict(), _TRANSFORMER, "its Transformer module")
    return pipeline[0].model


def following(pipeline: Any, model: Model, classifier: Any, tokenizer: Any, prompt: str | None) -> Model:
    """The `model` of its `classifier`, made and checked to answer as `pipeline.predict` does."""
    text: TextPreprocessing = sentence.preprocessing_of(pipeline, classifier, tokenizer, prompt)[0]
    kind = type(pipeline.activation_fn)
    sigmoid, text = _is_sigmoid(f"{kind.__module__}.{kind.__name__}"), replace(text, pairs="allowed")
    if not parity.same_pairs(text, lambda pair: pipeline.preprocess([[*pair]], prompt=text.prompt)):
        raise ModelError(
            "the CrossEncoder joins or cuts pairs in a way that is not supported; give a plain one"
        )
    pairs = [Pair(*parity.SHORT_TEXTS[:2]), Pair(*parity.SHORT_TEXTS[1:])]
    logits = model.try_on(
        {name: x.to(classifier.device) for name, x in text.collate([*map(text.prepare, pairs)]).items()}
    )
    parity.check_parity(
        lambda: logits.sigmoid() if sigmoid else logits,
        lambda: torch.as_tensor(
            pipeline.predict([*map(list, pairs)], prompt=text.prompt, batch_size=1, show_progress_bar=False)
        ).view_as(logits),
        "lissom's scoring",
    )
    return replace(model, preprocessing=text, sigmoid=sigmoid)
