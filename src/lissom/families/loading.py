"""From whatever the user calls a MODEL to an `Original`.

transformers takes seconds to import, which users of timm are spared: hence the imports within functions.
"""

import copy
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.errors import ModelError, OptionError
from lissom.families import from_timm, sentence
from lissom.families.anatomy import Anatomy
from lissom.families.convert import FAMILIES, TEXT_BODIES, anatomy_of, lineage
from lissom.families.hub import Place, reading
from lissom.families.original import Original
from lissom.nn import PatchSpec, WordSpec


@dataclass(frozen=True)
class Loader:
    revision: str | None = None
    arch: str | None = None
    tokenizer: Any = None  # a name, a folder or a loaded one
    prompt: str | None = None
    any_head: bool = False  # whether a text encoder with a head that is not supported is taken without it
    weights_key: str | None = None  # which of a checkpoint's several sets of weights

    def load(self, model: object) -> Original:
        """Loads a Hub or timm name, a folder or a weights file, or copies a loaded model."""
        if not isinstance(model, nn.Module | str | os.PathLike):
            raise ModelError(
                f"a {type(model).__name__} is not a model; give a name, a path or a loaded model"
            )
        name = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
        with reading(name), torch.random.fork_rng(devices=[]):
            return self._from_loaded(model) if isinstance(model, nn.Module) else self._from_name(name)

    def _from_name(self, name: str) -> Original:
        path = Path(name).expanduser()
        if path.is_file() != (self.arch is not None):
            raise OptionError(
                f"--arch goes with a weights file, and {name} is not one"
                if self.arch
                else f"{name} is a file; name its architecture with --arch, such as deit_small_patch16_224"
            )
        if self.arch and from_timm.is_architecture(arch := self.arch.removeprefix("timm/")):
            return self._describe(from_timm.from_weights(path, arch), name, None)
        with reading(f"--arch {self.arch}" if self.arch else name):
            place = Place.of(self.arch or name, self.revision)
        if "architecture" in place.config and not self.arch:
            place.fetch_weights()
            return self._describe(from_timm.from_folder(place.folder), name, place)
        from lissom.families import from_transformers

        # This refuses what is not supported before the long download.
        kind = from_transformers.class_name(place.config, place.fetch(sentence.MODULES_FILE), self.any_head)
        if self.arch:
            return self._describe(from_transformers.from_weights(path, place.folder, kind), name, place)
        place.fetch_weights()
        return self._describe(from_transformers.from_folder(place.folder, kind, self.any_head), name, place)

    def _from_loaded(self, model: Any) -> Original:
        model = getattr(model, "_orig_mod", model)  # under torch.compile
        model = getattr(model, "timm_model", model)  # inside transformers' wrapper
        if "sentence_transformers.SentenceTransformer" in lineage(model):
            with tempfile.TemporaryDirectory() as folder:
                model.save(folder, create_model_card=False)
                return replace(Loader(prompt=self.prompt)._from_name(folder), name=type(model).__name__)
        if (
            self.any_head
            and not FAMILIES.keys() & lineage(model)
            and _is_text_body(getattr(model, "base_model", model))
        ):
            model = model.base_model
        if not _is_text_body(model):
            anatomy_of(model)
        name = getattr(model, "name_or_path", "") or type(model).__name__
        return self._describe(copy.deepcopy(model), name, Place.of_loaded(model))

    def _describe(self, model: Any, name: str, place: Place | None) -> Original:
        model = model.to("cpu", torch.float32).eval().requires_grad_(True)
        preprocessing: Preprocessing
        if hasattr(model, "base_model"):
            anatomy, preprocessing, classes = self._of_transformers(model, place)
        else:
            anatomy = anatomy_of(model)
            assert isinstance(anatomy.spec.stem, PatchSpec)
            preprocessing = from_timm.preprocessing(
                model, anatomy.spec.stem.channels, anatomy.spec.stem.image
            )
            classes = from_timm.classes(model, anatomy.spec.named_outputs)
        return Original(anatomy, name, place.commit if place else None, preprocessing, classes)

    def _of_transformers(self, model: Any, place: Place | None) -> tuple[Anatomy, Preprocessing, Classes]:
        from lissom.families import from_transformers

        folder, embeds = place.folder if place else None, _is_text_body(model)
        anatomy = anatomy_of(sentence.assemble(model, None, 0) if embeds else model)
        stem, count = anatomy.spec.stem, anatomy.spec.named_outputs
        classes = from_transformers.classes(model.config, count)
        if isinstance(stem, WordSpec):
            if embeds and place:
                place.fetch_sentence_modules()
            text = from_transformers.text_preprocessing(
                place, self.tokenizer, model.config, stem.vocabulary, stem.positions
            )
            text = text.overridden(self.prompt)
            if embeds:
                # All of the prompt's tokens but the closing one.
                prompt_tokens = len(text.prepare("")) - 1 if text.prompt else 0
                anatomy = anatomy_of(sentence.assemble(model, folder, prompt_tokens).eval())
            return anatomy, text, classes
        images = from_transformers.image_preprocessing(place, stem.channels, stem.image)
        anatomy = anatomy_of(model, images.size)
        if getattr(anatomy.spec.stem, "image", None) != images.size:
            raise ModelError(
                f"its processor makes {images.size} pixels, but the model takes {stem.image}; correct it"
            )
        return anatomy, images, classes


def _is_text_body(model: nn.Module) -> bool:
    return any(name.removeprefix("transformers.") in TEXT_BODIES for name in lineage(model))
