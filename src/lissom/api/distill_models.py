"""Opens a TEACHER and a STUDENT."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from lissom.api.language_options import LanguageOptions
from lissom.api.load import Overrides, find_language_model, is_lissoms, open_model
from lissom.errors import ModelError
from lissom.models import adapters
from lissom.models.families.decoder import Decoder
from lissom.models.loading import compressible
from lissom.models.model import Model
from lissom.nn import Encoder


def _language_model(model: object, overrides: Overrides, device: str, trained: bool) -> Model | None:
    if not (language := find_language_model(model, overrides)):
        return None
    if trained and isinstance(model, nn.Module) and adapters.has_adapter(model):
        raise ModelError(
            "a loaded language model is trained whole, and this one has an adapter; merge it first"
        )
    options = LanguageOptions()
    if trained and language.loaded:
        decoder = Decoder(language.loaded.to(device))
    else:
        decoder = language.open(options.dtype(language.dtype, device), device)
    return language.as_model(decoder, options.documents(language, overrides))


def open_teacher(model: Any, overrides: Overrides, device: str) -> Model:
    """lissom's own copy, whose tensors may be the user's, and are never written to."""
    # A tokenizer is also the student's, so a teacher that has its own is no mistake.
    overrides = replace(overrides, tokenizer=None) if is_lissoms(model) else overrides
    if found := _language_model(model, overrides, device, trained=False):
        return found
    found = open_model(model, overrides, any_head=not isinstance(model, nn.Module), served=False)
    if isinstance(found.module, Encoder):
        found = found.with_module(copy.deepcopy(found.module.dequantised()))
    found.module.to(device)
    return found


def open_student(model: Any, tokenizer: Any, device: str) -> Model:
    """A loaded module is itself trained. Of any other, lissom's own encoder is, if it can be converted."""
    overrides = Overrides(tokenizer=tokenizer)
    if found := _language_model(model, overrides, device, trained=True):
        return found
    if isinstance(model, nn.Module):
        return overrides.loader().describe(model.to(device))
    found, module = compressible(open_model(model, Overrides(), any_head=True, served=False), "trained")
    return found.with_module(module.to(device))


def reading_as(student: Model, teacher: Model, pairs: bool) -> Model:
    """The student of pairs or of single texts, with a cross-encoder's activation."""
    student = replace(student, sigmoid=teacher.sigmoid)
    if pairs:
        return replace(student, preprocessing=student.preprocessing or teacher.preprocessing).for_pairs()
    return student


def check_compatible(teacher: Model, student: Model) -> None:
    storage = {tensor.data_ptr() for tensor in student.module.parameters() if tensor.requires_grad}
    if storage & {tensor.data_ptr() for tensor in teacher.module.parameters()}:
        raise ModelError(
            "the student shares weights with the teacher, which training would change; give a deep copy"
        )
    if bool(teacher.decoder) != bool(student.decoder):
        raise ModelError("only one of the two is a causal language model; give two, or neither")
    if (
        teacher.tokenizer
        and student.tokenizer
        and teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab()
    ):
        raise ModelError(
            "the two language models have different vocabularies; give a student of the teacher's family"
        )
    if teacher.preprocessing and student.preprocessing and teacher.is_text != student.is_text:
        raise ModelError("one model takes text and the other photos; give two of a kind")
