"""sentence-transformers models: their pooling, dense layers, prompts and maximum length.

The library itself reads a folder, and lissom takes the settings from the model that it makes.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tokenizers import normalizers

from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError
from lissom.models import parity
from lissom.models.checkpoint import Checkpoint
from lissom.models.families import parts
from lissom.models.families.bert import SentenceModel
from lissom.models.hub import CONFIG_FILE, MODULES_FILE, SENTENCE_SETTINGS, TRANSFORMER_SETTINGS
from lissom.nn import DenseSpec, HeadSpec
from lissom.spec import Pool

_POOLS: dict[str, Pool] = {
    "cls": "class",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "root_mean",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}


def _any_value(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ...)


# Settings that are understood or harmless: with any value (...), with one of a list, or with nested settings.
_CALL = _any_value("max_length padding padding_side pad_to_multiple_of return_tensors") | {
    "truncation": [True, "longest_first", "only_first"],
    "add_special_tokens": [True],
}
_LOADING = _any_value("trust_remote_code dtype torch_dtype attn_implementation add_pooling_layer use_cache")
TRANSFORMER = {
    **_any_value("max_seq_length do_lower_case unpad_inputs"),
    # They reach the tokenizer, which is checked by its tokens.
    **_any_value("tokenizer_args processor_kwargs"),
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), _LOADING),
    "transformer_task": ["feature-extraction"],
    "module_output_name": ["token_embeddings"],
    "modality_config": {"text": {"method": ["forward"], "method_output_name": ["last_hidden_state"]}},
    "processing_kwargs": {"text": _CALL, "common": _CALL, **_any_value("image audio video")},
}
MODEL = _any_value(
    "__version__ model_type prompts default_prompt_name similarity_fn_name truncate_dim requirements"
)
_ROUTING = {name: ["sentence_embedding"] for name in ("module_input_name", "module_output_name")}
_MODULES = {
    "Transformer": TRANSFORMER,
    "Pooling": _any_value(
        "embedding_dimension word_embedding_dimension pooling_mode include_prompt pooling_mode_cls_token "
        "pooling_mode_max_tokens pooling_mode_mean_tokens pooling_mode_mean_sqrt_len_tokens "
        "pooling_mode_weightedmean_tokens pooling_mode_lasttoken"
    ),
    "Dense": _any_value("in_features out_features bias activation_function")
    | _ROUTING
    | {"use_residual": [False]},
    "Normalize": _ROUTING,
    "Dropout": _any_value("dropout"),
}


def check_settings(settings: Mapping[str, Any], known: Mapping[str, Any], where: str) -> None:
    for name, value in settings.items():
        allowed = known.get(name, [])
        if isinstance(allowed, Mapping) and isinstance(value, Mapping):
            check_settings(value, allowed, f"{where}'s {name}")
        elif not (allowed is ... or value is None or value in allowed):
            raise ModelError(f"{name}={value!r} in {where} is not supported; give the model without it")


def _kind(class_path: str, index: int) -> str:
    """A module's class, if lissom knows that one at this place."""
    kind = class_path.rpartition(".")[2]
    expected = [["Transformer"], ["Pooling"], ["Dense", "Normalize", "Dropout"]][min(index, 2)]
    if kind not in expected or not class_path.startswith("sentence_transformers."):
        raise _misplaced(index, kind)
    return kind


def _misplaced(index: int, kind: str) -> ModelError:
    return ModelError(
        f"module {index}, {kind}, is not supported there; sentence-transformers' own Transformer, Pooling, "
        "any plain Dense layers and Normalize are, in that order"
    )


def read(source: Checkpoint, tokenizer: Any) -> Any:
    """The SentenceTransformer of a folder, once every setting in its files is known."""
    from lissom.models.processors import has_tokenizer

    place = source.place
    check_settings(place.read(SENTENCE_SETTINGS), MODEL, SENTENCE_SETTINGS)
    for index, module in enumerate(place.read(MODULES_FILE)):
        kind, own = _kind(module["type"], index), place.inside(module["path"])
        file = CONFIG_FILE if index else next(filter(own.read, TRANSFORMER_SETTINGS), TRANSFORMER_SETTINGS[0])
        settings = own.read(file, surely=kind in ("Transformer", "Pooling", "Dense"))
        check_settings(settings, _MODULES[kind], f"{own.subfolder}/{file}".lstrip("/"))
        if kind == "Dense":
            # The library would import a class of any other name, or fall back on tanh.
            if not (activation := settings.get("activation_function", "torch.")).startswith("torch."):
                raise ModelError(f"the activation {activation} is not supported; use one of torch.nn")
            own.fetch_weights()
    if not has_tokenizer(source.own) and tokenizer is None:
        raise ModelError(f"there is no tokenizer in {source.own}; give --tokenizer the base model's name")
    return opened("SentenceTransformer", source)


def opened(kind: str, source: Checkpoint) -> Any:
    """As that class of the library."""
    import sentence_transformers

    from lissom.models.from_transformers import quiet

    source.fetch_weights()
    log = logging.getLogger("sentence_transformers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with quiet():
            return getattr(sentence_transformers, kind)(
                str(source.place.folder),
                device="cpu",
                local_files_only=True,
                model_kwargs={"dtype": torch.float32},
            )
    finally:
        log.setLevel(level)


def assemble(body: Any, pipeline: Any, prompt_tokens: int) -> SentenceModel:
    """`body` with the modules that follow it in a SentenceTransformer. With none, it is mean pooled."""
    head, linears = HeadSpec("embedding", ("mean",), "none"), []
    for index, module in enumerate(() if pipeline is None else pipeline):
        kind = type(module).__name__
        if kind == "Pooling":
            modes = [module.pooling_mode] if isinstance(module.pooling_mode, str) else module.pooling_mode
            if unknown := set(modes) - set(_POOLS):
                raise ModelError(f"{min(unknown)} pooling is not supported; {', '.join(_POOLS)} are")
            pools = tuple(_POOLS[mode] for mode in modes)
            head = replace(head, pools=pools, skip=0 if module.include_prompt else prompt_tokens)
            if head.skip and "class" in head.pools:
                raise ModelError("cls pooling with include_prompt=False is not supported; use mean pooling")
        elif kind == "Dense":
            if head.normalise:
                raise _misplaced(index, kind)
            activation = parts.activation_of(module.activation_function)
            head = replace(head, dense=(*head.dense, DenseSpec(module.linear.out_features, activation)))
            linears.append(module.linear)
        elif kind == "Normalize":
            head = replace(head, normalise=True)
    model = SentenceModel(body, replace(head, truncate_dim=getattr(pipeline, "truncate_dim", None)))
    for index, linear in enumerate(linears):
        model.head[index] = linear
    return model.train(body.training)


def body_of(pipeline: Any) -> Any:
    """The transformers model of a SentenceTransformer, once every module and setting of that is known."""
    for index, module in enumerate(pipeline):
        kind = _kind(f"{type(module).__module__}.{type(module).__name__}", index)
        check_settings(module.get_config_dict(), _MODULES[kind], f"its {kind} module")
    if len(pipeline) < 2:
        raise ModelError("the model has no Pooling module, so it makes no sentence embedding; add one")
    return pipeline[0].model


def preprocessing_of(
    pipeline: Any, body: Any, tokenizer: Any, prompt: str | None
) -> tuple[TextPreprocessing, int]:
    """Gives `pipeline` the transformer `body`. Returns what it does to texts, and its stated length."""
    from lissom.models import processors

    first = pipeline[0]
    first.model = body
    if tokenizer is not None:
        first.processor = _in_place_of(first, tokenizer)
    stated = first.processing_kwargs.get("text", {}) | first.processing_kwargs.get("common", {})
    length = stated.get("max_length") or first.max_seq_length
    text = processors.text_preprocessing(body, first.tokenizer, length)
    # The library gives every model an empty "query" and "document".
    prompts = dict(pipeline.prompts) if any(pipeline.prompts.values()) else {}
    text = replace(text, prompts=prompts, prompt=prompts.get(pipeline.default_prompt_name, ""))
    return text.overridden(prompt), length


def converted(
    pipeline: Any, body: Any, tokenizer: Any, prompt: str | None
) -> tuple[SentenceModel, TextPreprocessing]:
    """What computes `pipeline.encode` with `body` as its transformer, checked against that from raw texts."""
    body_of(pipeline)
    text, length = preprocessing_of(pipeline, body, tokenizer, prompt)
    # All of the prompt's tokens but the closing one.
    model = assemble(body, pipeline, len(text.prepare("")) - len(text.framing()[1]) if text.prompt else 0)

    # Past the model's positions the library fails, so there is nothing to compare with.
    parity.check_tokens(
        text,
        lambda raw: pipeline.preprocess([raw], prompt=text.prompt),
        pipeline[0].tokenizer.all_special_tokens,
        over_long=length <= text.positions,
    )
    texts = list(parity.SHORT_TEXTS)
    batch = {name: x.to(body.device) for name, x in text.collate([*map(text.prepare, texts)]).items()}
    parity.check_parity(
        lambda: model.eval()(**batch),
        # One at a time, since padding on the left would move the positions.
        lambda: pipeline.encode(
            texts, prompt=text.prompt, batch_size=1, convert_to_tensor=True, show_progress_bar=False
        ),
        "lissom's pooling",
    )
    return model, text


def _in_place_of(transformer: Any, tokenizer: Any) -> Any:
    """A copy of the user's tokenizer, with the length and casing that a Transformer module gave its own."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = transformer.max_seq_length
    if transformer.do_lower_case:
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        )
    return tokenizer
