"""Which folders hold a model's configuration, weights, adapter and preprocessing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lissom.errors import ModelError
from lissom.models.hub import ADAPTER_FILE, CONFIG_FILE, MODULES_FILE, SENTENCE_SETTINGS, Place, reading

GENERATION_FILE = "generation_config.json"
_ADAPTED_HEADS = {"SEQ_CLS": "ForSequenceClassification", "FEATURE_EXTRACTION": "Model"}


def quantised() -> ModelError:
    return ModelError("the model has a quantization_config; give the one that it was quantised from")


def needs_code(what: str, file: str) -> ModelError:
    return ModelError(
        f"{what} comes with its own code, which lissom never runs; "
        f"if transformers' own class computes the same, remove auto_map from {file}"
    )


def not_an_embedder(kind: str) -> ModelError:
    return ModelError(
        f"a {kind} of sentence-transformers is not supported; give a SentenceTransformer or a CrossEncoder"
    )


@dataclass(frozen=True)
class Checkpoint:
    place: Place  # as the user named it
    own: Place  # the transformer's folder, which sentence-transformers may keep inside that
    base: Place  # has the weights, where `own` has only an adapter
    adapter: dict[str, Any] = field(default_factory=dict)  # its configuration, if there is one

    @classmethod
    def of(cls, place: Place) -> Checkpoint:
        modules = place.read(MODULES_FILE)
        if modules and (kind := place.read(SENTENCE_SETTINGS).get("model_type")) not in (
            None,
            "SentenceTransformer",
            "CrossEncoder",
        ):
            raise not_an_embedder(kind)
        if modules and (kind := modules[0]["type"].rpartition(".")[2]) != "Transformer":
            raise ModelError(
                f"module 0, {kind}, is not supported; give a model that starts with a Transformer"
            )
        own = base = place.inside(modules[0]["path"]) if modules else place
        if (adapter := own.read(ADAPTER_FILE)) and not own.has_weights():
            if not (name := adapter.get("base_model_name_or_path")):
                raise ModelError(
                    f"the adapter names no base model; set base_model_name_or_path in {ADAPTER_FILE}"
                )
            with reading(f"the adapter's base model {name}"):
                base = Place.of(name, adapter.get("revision"))
            if base.fetch(ADAPTER_FILE):
                raise ModelError(f"the adapter's base model {name} has an adapter too; merge that one first")
        if not base.fetch(CONFIG_FILE, surely=True):
            raise ModelError(
                f"{base} has no config.json; give a model's folder, or a weights file with --arch"
            )
        return cls(place, own, base, adapter)

    @classmethod
    def beside_loaded(cls, place: Place) -> Checkpoint:
        """For a model that is already loaded, and needs only what is stated beside its weights."""
        return cls(place, place, place)

    @property
    def places(self) -> tuple[Place, ...]:
        """Where to look for a tokenizer or an image processor, in order."""
        return self.own, self.base

    @property
    def configured(self) -> Place:
        return self.own if self.own.fetch(CONFIG_FILE) else self.base

    @property
    def config(self) -> dict[str, Any]:
        return self.configured.read(CONFIG_FILE)

    @property
    def embeds(self) -> bool:
        """Whether it is a sentence-transformers embedder."""
        return self.place.fetch(MODULES_FILE) and not self.is_cross_encoder

    @property
    def is_cross_encoder(self) -> bool:
        return (
            self.place.fetch(MODULES_FILE)
            and self.place.read(SENTENCE_SETTINGS).get("model_type") == "CrossEncoder"
        )

    @property
    def base_class_name(self) -> str:
        """The class that the weights were saved from."""
        return _stated_class(self.base.read(CONFIG_FILE))

    @property
    def class_name(self) -> str:
        """The class that the model is used as. An adapter may bring another head than its base model has."""
        stated, task = _stated_class(self.config), self.adapter.get("task_type")
        if named := (self.adapter.get("auto_mapping") or {}).get("base_model_class"):
            return str(named)
        if task is None or (task == "CAUSAL_LM" and stated.endswith(("ForCausalLM", "LMHeadModel"))):
            return stated
        if task not in _ADAPTED_HEADS:
            raise ModelError(
                f"an adapter for {task} on {stated} is not supported; give a classifier or an embedder"
            )
        return stated.partition("For")[0].removesuffix("Model").removesuffix("LMHead") + _ADAPTED_HEADS[task]

    def fetch_weights(self) -> Path:
        """The base model's file of weights, or its index of shards."""
        self.base.fetch(GENERATION_FILE)
        return self.base.fetch_weights()


def _stated_class(config: dict[str, Any]) -> str:
    return next(
        iter(config.get("architectures") or ()), config.get("model_type", "a model of no stated type")
    )
