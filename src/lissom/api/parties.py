"""Opening a TEACHER and a STUDENT."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from lissom.api.load import Overrides, is_lissoms, open_original
from lissom.errors import ModelError, UnsupportedError
from lissom.models import adapters, foreign
from lissom.models.anatomy import Upstream
from lissom.models.families.bert import SentenceModel
from lissom.models.foreign import Adapted, Foreign
from lissom.models.loading import Loader
from lissom.models.parity import check_parity
from lissom.nn import Encoder
from lissom.training.distill.heads import Hidden, Party, encoder_refit, foreign_refit


def _is_upstream(model: object) -> bool:
    """Whether transformers, which takes seconds to import, has anything to say about it."""
    return not isinstance(model, nn.Module) or "transformers" in type(adapters.unwrapped(model)).__module__


def _language_model(model: object, overrides: Overrides, device: str, trained: bool) -> Party | None:
    if not _is_upstream(model):
        return None
    from lissom.api.subjects import Reading, find_language_model
    from lissom.models.families.decoder import Decoder

    if not (language := find_language_model(model, overrides)):
        return None
    if trained and isinstance(model, nn.Module) and adapters.has_adapter(model):
        raise ModelError(
            "a loaded language model is trained whole, and this one has an adapter; merge it first"
        )
    if trained and language.loaded:
        decoder = Decoder(language.loaded.to(device))
    else:
        decoder = language.open(Reading().dtype(language.dtype, device), device)
    documents = Reading().documents(language, overrides)
    module, pretrained = Hidden(decoder), foreign.is_pretrained(decoder.model)
    return Party(
        language.name,
        language.revision,
        module,
        decoder.model,
        documents,
        "classes",
        None,
        pretrained,
        None,
        decoder,
        language.tokenizer,
    )


def _of_foreign(found: Foreign, overrides: Overrides) -> Party:
    preprocessing = found.preprocessing and overrides.of_preprocessing(found.preprocessing)
    classes, model = found.classes, found.model
    classes = classes.renamed(overrides.labels) if classes and overrides.labels else classes
    return Party(
        found.name,
        found.revision,
        Adapted(model),
        model.body if isinstance(model, SentenceModel) else model,
        preprocessing,
        found.task,
        classes,
        foreign.is_pretrained(model),
    )


def open_teacher(model: Any, overrides: Overrides, device: str) -> Party:
    """A copy that shares the user's tensors and never writes to them, or one of lissom's own."""
    if party := _language_model(model, overrides, device, trained=False):
        return party
    try:
        original = open_original(model, overrides) if _is_upstream(model) else None
    except UnsupportedError:
        original = None
    if original is None:
        found = Loader(
            overrides.revision,
            overrides.arch,
            overrides.tokenizer,
            overrides.prompt,
            weights_key=overrides.weights_key,
        ).read(model)
        found.model.to(device)
        return _of_foreign(found, overrides)
    root = original.anatomy.model
    module = copy.deepcopy(root.dequantised()) if isinstance(root, Encoder) else Upstream(original.anatomy)
    root = module if isinstance(module, Encoder) else getattr(root, "body", root)
    return Party(
        original.name,
        original.revision,
        module.to(device),
        root,
        original.preprocessing,
        original.signature.task,
        original.classes,
        True,
    )


def open_student(model: Any, tokenizer: Any, device: str) -> Party:
    """A loaded module is itself trained, and keeps its head. Any other gets one that fits the teacher."""
    overrides = Overrides(tokenizer=tokenizer)
    if party := _language_model(model, overrides, device, trained=True):
        return party
    if isinstance(model, nn.Module):
        return _of_foreign(Loader(tokenizer=tokenizer).describe(model.to(device)), overrides)
    try:
        original = open_original(model, Overrides(), any_head=True)
    except UnsupportedError:
        found = Loader().read(model)
        found.model.to(device)
        return replace(_of_foreign(found, overrides), refit=lambda: foreign_refit(found.without_head()))
    if original.spec.gates:
        raise ModelError(f"{original.name} has gates, and cannot be trained further; give another student")
    from lissom.models.convert import convert

    encoder = convert(original.anatomy).to(device)
    if not is_lissoms(model):
        _check_conversion(encoder, original, device)
    return Party(
        original.name,
        original.revision,
        encoder,
        encoder,
        original.preprocessing,
        original.signature.task,
        original.classes,
        pretrained=True,
        refit=lambda: encoder_refit(encoder.changed(head=replace(encoder.spec.head, truncate_dim=None))),
    )


def _check_conversion(encoder: Encoder, original: Any, device: str) -> None:
    from lissom.runtime.folder import probe_inputs

    inputs = probe_inputs(original.preprocessing)
    check_parity(
        lambda: encoder(**{name: x.to(device) for name, x in inputs.items()}),
        lambda: Upstream(original.anatomy)(**inputs),
    )


def check_compatible(teacher: Party, student: Party) -> None:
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
    if teacher.preprocessing and student.preprocessing:
        kinds = [hasattr(party.preprocessing, "max_length") for party in (teacher, student)]
        if kinds[0] != kinds[1]:
            raise ModelError("one model takes text and the other photos; give two of a kind")
