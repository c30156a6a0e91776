"""The one loader: from whatever the user calls a MODEL to a `Model`.

transformers takes seconds to import, which users of timm are spared: hence the imports within functions.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.data.tensors import UNSTATED
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, OptionError, UnsupportedError
from lissom.models import adapters, cross_encoder, from_timm, sentence
from lissom.models.adapted import Adapted, token_logits
from lissom.models.checkpoint import Checkpoint, not_an_embedder, quantised
from lissom.models.convert import (
    FAMILIES,
    TEXT_BODIES,
    anatomy_of,
    convert,
    lineage,
    refuse_too_large,
    unsupported,
)
from lissom.models.families import parts
from lissom.models.families.bert import SentenceModel
from lissom.models.hub import MODULES_FILE, Place, reading
from lissom.models.interface import Signature
from lissom.models.language import LanguageModel
from lissom.models.model import Model
from lissom.models.parity import check_parity
from lissom.models.sharing import copied, sharing_tensors
from lissom.models.weights import read_weights
from lissom.nn import Encoder, PatchSpec


class _Mismatch(ModelError):
    """The model cannot take what its own preprocessing makes, with an anatomy or without."""


@dataclass(frozen=True)
class Loader:
    """Reads a Hub or timm name, a folder, a weights file or a loaded model.

    The preprocessing that it finds is checked against the upstream library's, from raw texts or photos.
    """

    revision: str | None = None
    arch: str | None = None
    tokenizer: Any = None  # a name, a folder or a loaded one
    prompt: str | None = None
    any_head: bool = False  # whether a model with a head that is not supported is taken without it
    weights_key: str | None = None  # which of a checkpoint's several sets of weights

    def load(self, model: object, needs_anatomy: bool = False) -> Model:
        """lissom's own copy, in fp32 and evaluation mode, with any adapter merged.

        With no anatomy, the copy of a loaded model shares its tensors, which must not be written to.
        """
        with _loading(model):
            found = self._read(model, needs_anatomy)
            try:
                return _with_anatomy(found)
            except ModelError as error:
                if needs_anatomy or isinstance(error, _Mismatch):
                    raise
                return found if isinstance(error, UnsupportedError) else _without_anatomy(found, error)

    def language_model(self, model: object) -> LanguageModel | None:
        """Finds a causal language model without reading its weights, which may not fit in memory twice."""
        inner = (
            adapters.unwrapped(getattr(model, "_orig_mod", model)) if isinstance(model, nn.Module) else None
        )
        if self.arch or (inner is not None and not _is_transformers(inner)):
            return None
        return LanguageModel.find(model, self.revision, self.tokenizer)

    def describe(self, model: nn.Module) -> Model:
        """The loaded model itself, to be trained, with what its library states about it."""
        with _loading(model):
            if _is_cross_encoder(model):
                module = cross_encoder.classifier_of(model)
                return replace(self._read(model, False), module=Adapted(module))
            found = self._described(adapters.unwrapped(model))
        return (
            found
            if _is_sentence_transformer(model)
            else replace(found, module=Adapted(model, cast(Adapted, found.module).read))
        )

    def _read(self, model: Any, needs_anatomy: bool) -> Model:
        is_file = not isinstance(model, nn.Module) and Path(model).expanduser().is_file()
        name = _name_of(model)
        for option, value in (("--arch", self.arch), ("--weights-key", self.weights_key)):
            if value is not None and not is_file:
                raise OptionError(f"{option} goes with a weights file, and {name} is not one")
        if isinstance(model, nn.Module) and _is_cross_encoder(model):
            module = self._copy(cross_encoder.classifier_of(model), needs_anatomy)
            found = replace(self, tokenizer=self.tokenizer or model.tokenizer)._described(module)
            return self._following(sharing_tensors(model), found, module)
        if isinstance(model, nn.Module):
            return self._described(self._copy(model, needs_anatomy))
        if is_file and not self.arch:
            raise OptionError(
                f"{name} is a file; name its architecture with --arch, such as deit_small_patch16_224"
            )
        module, source, notes = self._from_name(name, needs_anatomy)
        found = self._described(module.float().eval(), source)
        if source and source.is_cross_encoder:
            found = self._following(cross_encoder.read(source), found, module)
        elif source and found.is_text and found.classes:
            found = replace(found, sigmoid=cross_encoder.ends_in_sigmoid(module.config))
        return replace(found, name=name, revision=source.place.commit if source else None, notes=notes)

    def _from_name(
        self, name: str, needs_anatomy: bool
    ) -> tuple[nn.Module, Checkpoint | None, tuple[str, ...]]:
        """The module, the checkpoint that describes it, and notes."""
        path = Path(name).expanduser()
        weights, notes = read_weights(path, self.weights_key) if self.arch else ({}, ())
        if self.arch and from_timm.is_architecture(arch := self.arch.removeprefix("timm/")):
            return from_timm.from_weights(path, weights, arch), None, notes
        with reading(f"--arch {self.arch}" if self.arch else name):
            source = Checkpoint.of(Place.of(self.arch or name, self.revision))
        if self.arch and source.adapter:
            raise OptionError(f"--arch {self.arch} has an adapter; name its base model")
        if "architecture" in source.config:
            weights, notes = (weights, notes) if self.arch else read_weights(source.base.fetch_weights())
            module = from_timm.from_folder(source.configured.folder, weights)
            return adapters.applied(module, source.own) if source.adapter else module, source, notes
        from lissom.models import from_transformers

        from_transformers.refuse_unsupported(source, self.any_head, needs_anatomy)
        kind = from_transformers.class_to_load(source)
        if self.arch:
            module = from_transformers.from_weights(path, weights, source, kind)
        else:
            module = from_transformers.from_checkpoint(source, kind, dtype=torch.float32)
        if type(module).__name__ != source.class_name and not source.embeds:
            notes += (f"The head of {source.class_name} was left off.",)
        return module, source, notes

    def _copy(self, model: Any, needs_anatomy: bool) -> Any:
        """Without wrappers or adapters, in fp32 and evaluation mode."""
        model = getattr(model, "_orig_mod", model)  # under torch.compile
        is_pipeline = _is_sentence_transformer(model)
        inner = adapters.unwrapped(sentence.body_of(model) if is_pipeline else model)
        inner = getattr(inner, "timm_model", inner)  # inside transformers' wrapper
        known = bool(FAMILIES.keys() & lineage(inner)) and not is_pipeline
        headless = self.any_head and not known and _is_text_body(getattr(inner, "base_model", inner))
        if not (has_table := known or headless or _is_text_body(inner)) and needs_anatomy:
            raise unsupported(type(inner).__name__)
        if getattr(getattr(inner, "config", None), "quantization_config", None):
            raise quantised()
        model = (copied(model).cpu() if has_table else sharing_tensors(model)).float().eval()
        if is_pipeline:
            model[0].model = adapters.merged(model[0].model)
            return model
        if _is_timm(inner) or _is_transformers(inner):
            model = adapters.merged(model)
        return model.base_model if headless else getattr(model, "timm_model", model)

    def _described(self, model: Any, source: Checkpoint | None = None) -> Model:
        name, takes = _name_of(model), cast(Preprocessing, UNSTATED)
        if _is_timm(model):
            count = getattr(model, "num_classes", 0)
            signature = Signature(parts.task_of(count) if count else "embedding")
            takes, classes = from_timm.preprocessing(model), from_timm.classes(model, count)
            return Model(name, None, takes, signature, classes, module=Adapted(model))
        if _is_sentence_transformer(model):
            return self._embedder(model, sentence.body_of(model), name)
        if not _is_transformers(model):
            return Model(name, preprocessing=self._of_tokenizer(), module=Adapted(model))
        from lissom.models import from_transformers, processors

        if source is None and (place := Place.of_loaded(model, self.revision)):
            source = Checkpoint.beside_loaded(place)
        places, commit = (source.places, source.place.commit) if source else ((), None)
        config, bare = model.config, model.base_model is model
        classifies = any(kind.endswith(from_transformers.CLASSIFIERS) for kind in lineage(model))
        if model.main_input_name == "pixel_values" or hasattr(config, "vision_config"):
            takes = processors.image_preprocessing(places, config)
        elif model.main_input_name == "input_ids":
            # Without its modules, a sentence-transformers model would still run, and give other embeddings.
            if bare and source and source.place.fetch(MODULES_FILE, surely=True):
                pipeline = sentence.read(Checkpoint.of(source.place), self.tokenizer)
                return replace(self._embedder(pipeline, model, name), revision=commit)
            tokenizer = processors.tokenizer_of(places, self.tokenizer)
            takes = processors.text_preprocessing(model, tokenizer).overridden(self.prompt)
            processors.check_tokenizer(takes, tokenizer)
            if any(kind.endswith(from_transformers.TAGGERS) for kind in lineage(model)):
                tags = from_transformers.classes(config, _output_count(model))
                signature = Signature("entities", (len(tags),))
                return Model(name, commit, takes, signature, tags, module=Adapted(model, token_logits))
            takes = processors.allowing_pairs(takes, tokenizer) if classifies else takes
        count = _output_count(model) if classifies else 0
        task = parts.task_of(count, config.problem_type) if count else "embedding" if bare else "classes"
        classes = from_transformers.classes(config, count)
        return Model(name, commit, takes, Signature(task), classes, module=Adapted(model))

    def _embedder(self, pipeline: Any, body: Any, name: str) -> Model:
        from lissom.models import processors

        module, text = sentence.converted(
            pipeline, body, processors.tokenizer_of((), self.tokenizer), self.prompt
        )
        return Model(name, None, text, Signature("embedding"), module=Adapted(module))

    def _following(self, pipeline: Any, found: Model, classifier: Any) -> Model:
        from lissom.models import processors

        tokenizer = processors.tokenizer_of((), self.tokenizer)
        return cross_encoder.following(pipeline, found, classifier, tokenizer, self.prompt)

    def _of_tokenizer(self) -> Preprocessing:
        """The preprocessing of a user's own module, which takes text if they give a tokenizer."""
        if self.tokenizer is None:
            return UNSTATED
        from lissom.models import processors

        tokenizer = processors.tokenizer_of((), self.tokenizer)
        length = tokenizer.model_max_length if tokenizer.model_max_length < 1e6 else 512
        text = TextPreprocessing(length, length, len(tokenizer), tokenizer.pad_token_id or 0)
        processors.check_tokenizer(text := processors.with_tokenizer(text, tokenizer), tokenizer)
        return text


def _with_anatomy(found: Model) -> Model:
    module, takes = cast(Adapted, found.module).model, found.preprocessing
    module = sentence.assemble(module, None, 0) if _is_text_body(module) else module
    if isinstance(module, SentenceModel) and not _is_text_body(module.body):
        raise unsupported(type(module.body).__name__)
    anatomy = anatomy_of(module, getattr(takes, "size", None))
    if isinstance(stem := anatomy.spec.stem, PatchSpec):
        takes = takes or ImagePreprocessing(stem.channels, stem.image, stem.image)
        if isinstance(takes, ImagePreprocessing) and takes.size != stem.image:
            raise _Mismatch(
                f"its processor makes {takes.size} pixels, but the model takes {stem.image}; correct it"
            )
    module.requires_grad_(True)
    count = anatomy.spec.named_outputs
    classes = found.classes if len(found.classes) == count else Classes.named(map(str, range(count)))
    return replace(found.with_anatomy(anatomy), preprocessing=takes, classes=classes)


def compressible(model: Model, changed: str = "cut") -> tuple[Model, nn.Module]:
    """The model, and a module to be `changed`: lissom's encoder if that answers alike, or else its own."""
    if isinstance(module := model.module, Encoder) and not module.spec.gates:
        # It may be in int8, which PyTorch only simulates.
        return model.with_module(encoder := module.dequantised().clone()), encoder
    if not isinstance(module, Adapted):
        kind = "has gates" if isinstance(module, Encoder) else "is saved only as a graph"
        raise ModelError(
            f"{model.name} {kind}, and cannot be {changed} further; give the model that it came from"
        )
    if model.anatomy:
        try:
            encoder, inputs = convert(model.anatomy), model.example()
            check_parity(lambda: encoder(**inputs), lambda: module(**inputs))
            return model, encoder
        except ModelError as error:
            model = _without_anatomy(model, error)
    refuse_too_large(module.parameters())
    return model, module


def _without_anatomy(model: Model, reason: ModelError) -> Model:
    """A model of a known family that its table does not describe, taken as any other module is."""
    note = f"The model's anatomy was not used: {str(reason).partition(';')[0]}."
    return replace(model, anatomy=None, notes=(*model.notes, note))


@contextmanager
def _loading(model: object) -> Iterator[None]:
    """Turns any failure into one line, and leaves the user's random numbers as they were."""
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise ModelError(f"a {type(model).__name__} is not a model; give a name, a path or a loaded model")
    with reading(_name_of(model)), torch.random.fork_rng(devices=[]):
        yield


def _name_of(model: Any) -> str:
    if isinstance(model, nn.Module):
        return getattr(model, "name_or_path", "") or type(model).__name__
    return os.fspath(model)


def _output_count(model: Any) -> int:
    """Users replace a classifier's layer and leave its configuration as it was."""
    head = getattr(model, "classifier", None)
    layers = [part for part in head.modules() if isinstance(part, nn.Linear)] if head is not None else []
    return layers[-1].out_features if layers else model.config.num_labels


def _is_timm(model: nn.Module) -> bool:
    is_model = hasattr(model, "forward_features") and any(name.startswith("timm.") for name in lineage(model))
    return is_model or hasattr(model, "pretrained_cfg")


def _is_transformers(model: nn.Module) -> bool:
    return "transformers.PreTrainedModel" in lineage(model)


def _is_cross_encoder(model: nn.Module) -> bool:
    return "sentence_transformers.CrossEncoder" in lineage(model)


def _is_sentence_transformer(model: nn.Module) -> bool:
    """That library's other kinds of model are refused."""
    kinds = lineage(model)
    if "sentence_transformers.SentenceTransformer" in kinds:
        return True
    if "sentence_transformers.BaseModel" in kinds:
        raise not_an_embedder(type(model).__name__)
    return False


def _is_text_body(model: nn.Module) -> bool:
    return any(name.removeprefix("transformers.") in TEXT_BODIES for name in lineage(model))
