"""The configuration files by which the ecosystem's loaders know what an exported graph takes and gives."""

import json
from typing import Any

from PIL import Image

from lissom.data.images import ImagePreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.models.interface import Interface
from lissom.runtime import folder
from lissom.runtime.writing import tokenizer_settings

PROCESSOR = "preprocessor_config.json"
_PROBLEMS = {
    "classes": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
_POOLINGS = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens")


def _config(model: Interface) -> dict[str, Any]:
    """Loaders need a type that they know. To them "bert" and "vit" only say which tensors go in."""
    takes, names, family = model.preprocessing, model.classes.names, "Bert" if model.is_text else "ViT"
    head = "Token" if model.task == "entities" else "Sequence" if model.is_text else "Image"
    config: dict[str, Any] = {
        "model_type": family.lower(),
        "architectures": [f"{family}For{head}Classification" if names else f"{family}Model"],
        "hidden_size": model.signature.shape[-1],
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "transformers.js_config": {"dtype": "fp32", "use_external_data_format": True},
    }
    if isinstance(takes, TextPreprocessing):
        config |= {"max_position_embeddings": takes.max_length, "pad_token_id": takes.pad_id}
        config |= {"vocab_size": takes.vocabulary}
    elif isinstance(takes, ImagePreprocessing):
        config |= {"image_size": takes.size[0], "num_channels": takes.channels}
    if names:
        config |= {
            "id2label": dict(enumerate(names)),
            "label2id": {name: at for at, name in enumerate(names)},
        }
    if model.task in _PROBLEMS:
        # For both, a pipeline gives the sigmoid.
        config["problem_type"] = _PROBLEMS["multi-label" if model.sigmoid else model.task]
        activation = "activation.Sigmoid" if model.sigmoid else "linear.Identity"
        config["sentence_transformers"] = {"activation_fn": f"torch.nn.modules.{activation}"}
    return config


def _tokenizer_files(takes: TextPreprocessing) -> dict[str, Any]:
    settings, stated = tokenizer_settings(takes), json.loads(takes.tokenizer)
    normaliser, specials = stated["normalizer"] or {}, {one["content"] for one in stated["added_tokens"]}
    is_berts = normaliser.get("type") == "BertNormalizer" and specials >= {
        "[CLS]",
        "[SEP]",
        "[UNK]",
        "[MASK]",
    }
    if "token_type_ids" in takes.input_names and is_berts:
        # transformers.js makes token types only for a class that it knows to have them.
        settings |= {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": normaliser["lowercase"],
            "strip_accents": normaliser["strip_accents"],
            "tokenize_chinese_chars": normaliser["handle_chinese_chars"],
        }
    specials_map = {"pad_token": settings["pad_token"]}
    return {folder.TOKENIZER_SETTINGS: settings, "special_tokens_map.json": specials_map}


def _embedder_files(takes: TextPreprocessing, width: int) -> dict[str, Any]:
    prompts = takes.prompts | ({"default": takes.prompt} if takes.prompt else {})
    # sentence-transformers would give a side that has no prompt of its own an empty one.
    prompts.setdefault("query", takes.prompt)
    prompts.setdefault("document", prompts.get("passage", prompts.get("corpus", takes.prompt)))
    modules = (("", "Transformer"), ("1_Pooling", "Pooling"))
    return {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(modules)
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            **{f"pooling_mode_{mode}": mode == "cls_token" for mode in _POOLINGS},
        },
        "sentence_bert_config.json": {"max_seq_length": takes.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": "default" if takes.prompt else None,
            "similarity_fn_name": "cosine",
        },
    }


def _processor(takes: ImagePreprocessing) -> dict[str, Any] | None:
    """None if no stock processor does the same."""
    (high, wide), (height, width) = takes.resize, takes.size
    if not (
        takes.mean
        and takes.channels == 3
        and (takes.fit == "squash" or (takes.fit == "crop" and high == wide))
    ):
        return None
    return {
        "image_processor_type": "CLIPImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"shortest_edge": high} if takes.fit == "crop" else {"height": high, "width": wide},
        "resample": Image.Resampling[takes.interpolation.upper()].value,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": takes.mean,
        "image_std": takes.std,
    }


def stock_files(model: Interface) -> dict[str, Any]:
    """The content of each JSON file, by its path."""
    files, takes = {"config.json": _config(model)}, model.preprocessing
    if isinstance(takes, TextPreprocessing) and takes.tokenizer:
        files |= _tokenizer_files(takes)
        files |= _embedder_files(takes, model.signature.shape[0]) if model.task == "embedding" else {}
    elif isinstance(takes, ImagePreprocessing) and (processor := _processor(takes)):
        files[PROCESSOR] = processor
    return files
