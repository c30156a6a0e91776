"""Reading a sentence-transformers folder: its pooling, dense layers, prompts and maximum length."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lissom.errors import ModelError
from lissom.families import from_timm, parts
from lissom.families.bert import SentenceModel
from lissom.nn import DenseSpec, HeadSpec
from lissom.nn.spec import Pool

MODULES_FILE = "modules.json"
SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
# Each mode's name, and its switch in older files, in the order in which those are joined.
_POOLS: list[tuple[str, str, Pool | None]] = [
    ("cls", "cls_token", "class"),
    ("max", "max_tokens", "max"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "root_mean"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "lasttoken", None),
]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def modules(folder: Path) -> list[tuple[str, str]]:
    """The kind and subfolder of each module."""
    return [(module["type"].rpartition(".")[2], module["path"]) for module in _read(folder / MODULES_FILE)]


@dataclass(frozen=True)
class Settings:
    max_length: int | None
    lower_case: bool
    prompts: dict[str, str]
    prompt: str

    @classmethod
    def of(cls, folder: Path) -> "Settings":
        own, shared = (_read(folder / name) for name in SETTINGS_FILES)
        if shared.get("truncate_dim"):
            raise ModelError("truncate_dim is not supported; remove it, and cut the embeddings afterwards")
        prompts = {name: text or "" for name, text in (shared.get("prompts") or {}).items()}
        default = prompts.get(shared.get("default_prompt_name"), "")
        return cls(own.get("max_seq_length"), bool(own.get("do_lower_case")), prompts, default)


def _pools(config: dict[str, Any]) -> tuple[Pool, ...]:
    modes = config.get("pooling_mode") or [
        name for name, old, _ in _POOLS if config.get(f"pooling_mode_{old}")
    ]
    known = {name: kind for name, _, kind in _POOLS if kind}
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes) - set(known):
        raise ModelError(f"{min(unknown)} pooling is not supported; {', '.join(known)} are")
    return tuple(known[mode] for mode in modes)


def assemble(body: Any, folder: Path | None, prompt_tokens: int) -> SentenceModel:
    """`body` with the modules that `folder` lists. With none, it is mean pooled."""
    head, weights = HeadSpec("embedding", ("mean",), "none"), []
    for place, (kind, path) in enumerate(modules(folder) if folder else ()):
        assert folder
        config = _read(folder / path / "config.json")
        if (place, kind) == (1, "Pooling") and config:
            head = replace(
                head, pools=_pools(config), skip=0 if config.get("include_prompt", True) else prompt_tokens
            )
            if head.skip and "class" in head.pools:
                raise ModelError("cls pooling with include_prompt=False is not supported; use mean pooling")
        elif place > 1 and kind == "Dense" and not head.normalise and not config.get("use_residual"):
            activation = parts.activation_named(config["activation_function"].rpartition(".")[2])
            head = replace(head, dense=(*head.dense, DenseSpec(config["out_features"], activation)))
            weights.append(from_timm.read_weights(from_timm.weights_in(folder / path)))
        elif place > 1 and kind == "Normalize":
            head = replace(head, normalise=True)
        elif (place, kind) != (0, "Transformer"):
            raise ModelError(
                f"module {place}, {kind}, is not supported there; "
                "a Transformer, a Pooling, any plain Dense layers and a Normalize are, in that order"
            )
    model = SentenceModel(body, head)
    for linear, own in zip(model.head, weights, strict=True):
        weight = own["linear.weight"]
        linear.load_state_dict({"weight": weight, "bias": own.get("linear.bias", torch.zeros(len(weight)))})
    return model
