"""Loading transformers models, and reading what they state about themselves."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from lissom.data.labels import Classes
from lissom.errors import ModelError, some
from lissom.models import adapters, from_timm
from lissom.models.checkpoint import GENERATION_FILE, Checkpoint, needs_code, quantised
from lissom.models.convert import FAMILIES, TEXT_BODIES, unsupported
from lissom.models.families.decoder import is_decoder
from lissom.models.weights import Weights, content_of

TAGGERS = "ForTokenClassification"
CLASSIFIERS = (
    "ForImageClassification",
    "ForImageClassificationWithTeacher",
    "ForSequenceClassification",
    TAGGERS,
)
# Tensors that a model computes for itself, or reads only in pretraining.
_NOT_READ = (
    "position_ids",
    "mask_token",
    "num_batches_tracked",
    "relative_position_index",
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
)
_PRETRAINING_HEADS = ("cls.", "lm_head.", "vocab_")
_LAST_LAYERS = ("classifier", "cls_classifier", "classifier.out_proj", "classifier.1", "score")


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


def refuse_unsupported(source: Checkpoint, any_head: bool, needs_anatomy: bool) -> None:
    """Refuses, before the long download, a head that lissom cannot serve, or a family that has no table."""
    kind = source.class_name
    if is_decoder(source.config.get("model_type"), kind) and not source.embeds:
        raise ModelError(
            f"{kind} generates text, so only inspect, slim and distill take it; "
            "run it with transformers' AutoModelForCausalLM"
        )
    body = kind.partition("For")[0].removesuffix("Model") + "Model"
    has_table = f"transformers.{kind}" in FAMILIES and not source.embeds
    is_bare = kind == body and not kind.endswith("HeadModel")
    if not (has_table or is_bare or kind.endswith(CLASSIFIERS) or source.embeds or any_head):
        raise ModelError(
            f"{kind} is not supported; lissom takes classifiers and embedders of photos or texts, and taggers"
        )
    if needs_anatomy and not (has_table or (body in TEXT_BODIES and (is_bare or any_head or source.embeds))):
        raise unsupported(kind)


def class_to_load(source: Checkpoint) -> str:
    """A classifier whole, and of anything else the bare model."""
    kind = source.class_name
    if source.config.get("quantization_config"):
        raise quantised()
    if any(name.startswith("AutoModel") for name in source.config.get("auto_map", ())):
        raise needs_code("the model", "config.json")
    # sentence-transformers uses the bare encoder, whatever head it was pretrained with.
    if source.embeds:
        return "AutoModel"
    if kind.endswith(CLASSIFIERS) and not hasattr(transformers, kind):
        raise ModelError(
            f"{kind} is not a class of transformers; load it yourself, and give the loaded model"
        )
    return kind if f"transformers.{kind}" in FAMILIES or kind.endswith(CLASSIFIERS) else "AutoModel"


def config_of(source: Checkpoint, weights: Weights | None = None) -> Any:
    """The configuration, with as many classes as any classifier in `weights` has."""
    config = transformers.AutoConfig.from_pretrained(source.configured.folder, trust_remote_code=False)
    for layer in _LAST_LAYERS:
        if (weight := (weights or {}).get(f"{layer}.weight")) is not None and len(
            weight
        ) != config.num_labels:
            config.num_labels = len(weight)
    return config


def _lacking(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of the tensors that a checkpoint did not fill which an answer depends on."""
    bare = model.base_model is model
    known = f"transformers.{type(model).__name__}" in FAMILIES
    spare = (*_NOT_READ, *["pooler."] * (bare and (known or model.main_input_name == "input_ids")))
    return sorted(key for key in keys if not any(part in key for part in spare))


def _unknown(model: Any, keys: Iterable[str], stated_class: str) -> list[str]:
    """Those of the tensors that the model has no place for, other than a head that was left off."""
    keys = [key for key in keys if not any(part in key for part in (*_NOT_READ, "pooler."))]
    if type(model).__name__ != stated_class:
        parts = {name for name, _ in model.base_model.named_children()}
        prefix = f"{model.base_model_prefix}."
        keys = [key for key in keys if key.removeprefix(prefix).partition(".")[0] in parts]
    bare = model.base_model is model
    return sorted(key for key in keys if not (bare and key.startswith(_PRETRAINING_HEADS)))


def _loaded(kind: str, config: Any, origin: Path | Weights, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model from a folder or from tensors, and transformers' report of those that did not fit."""
    model_class = (
        transformers.MODEL_MAPPING[type(config)] if kind == "AutoModel" else getattr(transformers, kind)
    )
    folder, weights = (origin, None) if isinstance(origin, Path) else (None, origin)
    with quiet():
        # On a GPU, transformers would fetch kernels from the Hub and run their code.
        return model_class.from_pretrained(
            folder, config=config, state_dict=weights, output_loading_info=True, use_kernels=False, **options
        )


def from_checkpoint(source: Checkpoint, kind: str, **options: Any) -> nn.Module:
    """The model as the class `kind`, with any adapter merged into it."""
    file, folder = source.fetch_weights(), source.base.folder
    supplied = adapters.weights_of(source.own) if source.adapter else {}
    # Given a folder with an adapter, transformers adds that, and reports nothing about the weights under it.
    origin = content_of(file) if source.adapter and source.base == source.own else folder
    model, report = _loaded(
        kind, config_of(source, supplied), origin, ignore_mismatched_sizes=True, **options
    )
    if origin is not folder:
        model.name_or_path = model.config.name_or_path = str(folder)
        if (folder / GENERATION_FILE).exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    # transformers fills the gaps with random numbers.
    if misshapen := sorted({key for key, *_ in report["mismatched_keys"]} - supplied.keys()):
        raise ModelError(f"{some(misshapen)} are not of the size that config.json states; correct it")
    if missing := _lacking(model, set(report["missing_keys"]) - supplied.keys()):
        raise ModelError(f"the checkpoint lacks {some(missing)}; give the whole fine-tuned model")
    if unknown := _unknown(model, report["unexpected_keys"], source.base_class_name):
        raise ModelError(
            f"the checkpoint has tensors that lissom does not understand, {some(unknown)}; "
            "give the plain model"
        )
    return adapters.applied(model, source.own) if source.adapter else model


def from_weights(path: Path, weights: Weights, source: Checkpoint, kind: str) -> nn.Module:
    """The architecture of `source`, with the weights of `path` and their number of classes."""
    model, report = _loaded(kind, config_of(source, weights), weights)
    missing = _lacking(model, report["missing_keys"])
    unknown = _unknown(model, report["unexpected_keys"], source.class_name)
    if missing or unknown:
        problem = f"lacks {some(missing, 3)}" if missing else f"also holds {some(unknown, 3)}"
        raise ModelError(f"{path.name} does not fit the architecture: it {problem}")
    return model


def classes(config: Any, count: int) -> Classes:
    if not count or count != config.num_labels:
        return Classes.named(map(str, range(count)))
    if unnamed := [index for index in range(count) if index not in config.id2label]:
        raise ModelError(f"id2label in config.json has no name for output {unnamed[0]}; number them from 0")
    names = [str(config.id2label[index]) for index in range(count)]
    known = from_timm.imagenet()
    # Checkpoints word a few of ImageNet's names differently.
    same = sum(
        ours.split(",")[0] == theirs.split(",")[0] for ours, theirs in zip(names, known.names, strict=False)
    )
    return Classes.named(
        names, known.wordnet if len(names) == len(known) and same > 0.9 * len(known) else None
    )
