"""From whatever the user calls a MODEL to a module with its preprocessing, and then to its anatomy.

transformers takes seconds to import, which users of timm are spared: hence the imports within functions.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.errors import ModelError, OptionError
from lissom.models import adapters, from_timm, sentence
from lissom.models.checkpoint import Checkpoint, not_an_embedder, quantised
from lissom.models.convert import FAMILIES, TEXT_BODIES, anatomy_of, lineage, unsupported
from lissom.models.families import parts
from lissom.models.foreign import Foreign
from lissom.models.hub import MODULES_FILE, Place, reading
from lissom.models.model import Original
from lissom.models.sharing import copied, sharing_tensors
from lissom.models.weights import read_weights
from lissom.nn import PatchSpec
from lissom.results import Task


@dataclass(frozen=True)
class Loader:
    """Reads a Hub or timm name, a folder, a weights file or a loaded model.

    The preprocessing that it finds is checked against the upstream library's, from raw texts or photos.
    """

    revision: str | None = None
    arch: str | None = None
    tokenizer: Any = None  # a name, a folder or a loaded one
    prompt: str | None = None
    any_head: bool = False  # whether a text encoder with a head that is not supported is taken without it
    weights_key: str | None = None  # which of a checkpoint's several sets of weights

    def load(self, model: object) -> Original:
        """lissom's own copy of a model, with its anatomy. Other architectures raise UnsupportedError."""
        with _loading(model):
            found = self._read(model, needs_anatomy=True)
            module, takes = found.model.requires_grad_(True), found.preprocessing
            module = sentence.assemble(module, None, 0) if _is_text_body(module) else module
            anatomy = anatomy_of(module, getattr(takes, "size", None))
        if isinstance(stem := anatomy.spec.stem, PatchSpec):
            takes = takes or ImagePreprocessing(stem.channels, stem.image, stem.image)
            if isinstance(takes, ImagePreprocessing) and takes.size != stem.image:
                raise ModelError(
                    f"its processor makes {takes.size} pixels, but the model takes {stem.image}; correct it"
                )
        if takes is None:
            raise unsupported(type(module).__name__)
        classes = found.classes or Classes.named(map(str, range(anatomy.spec.named_outputs)))
        return Original(anatomy, found.name, found.revision, takes, classes, notes=found.notes)

    def read(self, model: object) -> Foreign:
        """A model of any architecture, in fp32 and evaluation mode, with any adapter merged.

        The copy of a loaded model shares its tensors, which must not be written to.
        """
        with _loading(model):
            return self._read(model, needs_anatomy=False)

    def describe(self, model: nn.Module) -> Foreign:
        """The loaded model itself, to be trained, with what its library states about it."""
        with _loading(model):
            if _is_sentence_transformer(model):
                # It has a tokenizer, and is not to be given another.
                return replace(self, tokenizer=None)._described(model)
            return replace(self._described(adapters.unwrapped(model)), model=model)

    def _read(self, model: Any, needs_anatomy: bool) -> Foreign:
        is_file = not isinstance(model, nn.Module) and Path(model).expanduser().is_file()
        name = _name_of(model)
        for option, value in (("--arch", self.arch), ("--weights-key", self.weights_key)):
            if value is not None and not is_file:
                raise OptionError(f"{option} goes with a weights file, and {name} is not one")
        if isinstance(model, nn.Module):
            return self._described(self._copy(model, needs_anatomy))
        if is_file and not self.arch:
            raise OptionError(
                f"{name} is a file; name its architecture with --arch, such as deit_small_patch16_224"
            )
        module, source, notes = self._from_name(name, needs_anatomy)
        found = self._described(module.float().eval(), source)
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

        if needs_anatomy:
            from_transformers.refuse_unsupported(source, self.any_head)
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
        if needs_anatomy and not (known or headless or _is_text_body(inner)):
            anatomy_of(inner)
        if getattr(getattr(inner, "config", None), "quantization_config", None):
            raise quantised()
        model = (copied(model).cpu() if needs_anatomy else sharing_tensors(model)).float().eval()
        if is_pipeline:
            model[0].model = adapters.merged(model[0].model)
            return model
        if _is_timm(inner) or _is_transformers(inner):
            model = adapters.merged(model)
        return model.base_model if headless else getattr(model, "timm_model", model)

    def _described(self, model: Any, source: Checkpoint | None = None) -> Foreign:
        name = _name_of(model)
        if _is_timm(model):
            count = getattr(model, "num_classes", 0)
            task: Task | None = parts.task_of(count) if count else "embedding"
            return Foreign(
                model, name, None, from_timm.preprocessing(model), task, from_timm.classes(model, count)
            )
        if _is_sentence_transformer(model):
            return self._embedder(model, sentence.body_of(model), name)
        if not _is_transformers(model):
            return Foreign(model, name)
        from lissom.models import from_transformers, processors

        if source is None and (place := Place.of_loaded(model, self.revision)):
            source = Checkpoint.beside_loaded(place)
        places, commit = (source.places, source.place.commit) if source else ((), None)
        config, bare = model.config, model.base_model is model
        takes: Preprocessing | None = None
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
        classifies = any(kind.endswith(from_transformers.CLASSIFIERS) for kind in lineage(model))
        count = _output_count(model) if classifies else 0
        task = parts.task_of(count, config.problem_type) if count else "embedding" if bare else None
        return Foreign(model, name, commit, takes, task, from_transformers.classes(config, count))

    def _embedder(self, pipeline: Any, body: Any, name: str) -> Foreign:
        from lissom.models import processors

        module, text = sentence.converted(
            pipeline, body, processors.tokenizer_of((), self.tokenizer), self.prompt
        )
        return Foreign(module, name, None, text, "embedding", Classes.named(()))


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
