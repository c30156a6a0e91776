"""The one wrapper of a model, whatever it came from and whatever it is for."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.data.tensors import UNSTATED
from lissom.data.texts import TextPreprocessing
from lissom.errors import LissomError, ModelError, OptionError, first_line
from lissom.metrics.novelty import Detector
from lissom.models.anatomy import Anatomy, of_encoder
from lissom.models.families import parts
from lissom.models.families.bert import SentenceModel
from lissom.models.families.decoder import Decoder
from lissom.nn import Encoder, EncoderSpec
from lissom.results import Task


@dataclass(frozen=True)
class Signature:
    """What a model gives for one input."""

    task: Task = "classes"
    shape: tuple[int, ...] = ()  # empty until the model has been run

    @classmethod
    def of(cls, spec: EncoderSpec) -> Signature:
        shape = (math.prod(spec.head.grid), spec.width) if spec.head.task == "tokens" else (spec.outputs,)
        return cls(spec.head.task, shape)

    def giving(self, outputs: Tensor) -> Signature:
        """With the shape of these `outputs` (B, ...); of a token classifier's, that for one token."""
        return replace(self, shape=tuple(outputs.shape[1 + (self.task == "entities") :]))

    @property
    def named_outputs(self) -> int:
        return 0 if self.task in ("embedding", "tokens") else self.shape[-1]


@dataclass(frozen=True)
class Stage:
    """A module that takes the original's tensors. An input whose margin is under the `threshold` goes on."""

    module: nn.Module
    threshold: float | None = None  # None for the last


@dataclass(frozen=True)
class Model:
    """A module with its preprocessing, task and labels; and an anatomy, if its family has a table."""

    module: nn.Module  # takes a batch's tensors by name, and gives one tensor. Of a cascade, the last stage.
    name: str
    revision: str | None = None
    preprocessing: Preprocessing = UNSTATED
    signature: Signature = Signature()
    classes: Classes = field(default_factory=lambda: Classes.named(()))  # none for an embedder
    anatomy: Anatomy | None = None
    decoder: Decoder | None = (
        None  # the anatomy of a language model, whose module stops at its last hidden state
    )
    tokenizer: Any = None  # a language model's own
    earlier: tuple[Stage, ...] = ()  # of a cascade
    detector: Detector | None = None  # of inputs that are unlike those that it was specialised to
    uncut: EncoderSpec | None = None  # what a slimmed encoder was made from
    notes: tuple[str, ...] = ()  # choices that the loader made, which the user should know of
    sigmoid: bool = False  # whether `predict` gives the sigmoid of its outputs, as a cross-encoder may

    def with_anatomy(self, anatomy: Anatomy) -> Model:
        return replace(self, module=anatomy.module, anatomy=anatomy, signature=Signature.of(anatomy.spec))

    def with_module(self, module: nn.Module) -> Model:
        """Another module that does the same job."""
        if isinstance(module, Encoder):
            return self.with_anatomy(of_encoder(module))
        return replace(self, module=module, anatomy=None)

    def with_outputs(self, outputs: Tensor) -> Model:
        """With all that it does not state taken from some of its `outputs` (B, ...)."""
        stated = self.classes or self.task != "classes"
        signature = Signature(self.task if stated else parts.task_of(outputs.shape[-1])).giving(outputs)
        count = signature.named_outputs
        classes = self.classes if len(self.classes) == count else Classes.named(map(str, range(count)))
        return replace(self, signature=signature, classes=classes)

    def prompted(self, prompt: str) -> TextPreprocessing:
        """Its preprocessing with another prompt: the name of one of its own, or the text itself."""
        if not isinstance(takes := self.preprocessing, TextPreprocessing):
            raise OptionError("--prompt does not apply to a model of photos; drop it")
        if prompt and self.task == "entities":
            raise OptionError("--prompt does not apply to a token classifier; drop it")
        own = takes.overridden(prompt)
        if self.anatomy and self.anatomy.spec.head.skip and own.prompt != takes.prompt:
            raise OptionError(
                "this model leaves its own prompt out of the pooling; slim it again with this --prompt"
            )
        return own

    def for_pairs(self) -> Model:
        """As it is when all of its inputs are pairs of texts."""
        assert isinstance(self.preprocessing, TextPreprocessing)
        return replace(self, preprocessing=replace(self.preprocessing, pairs="expected"))

    def ranks(self, queries: np.ndarray | None) -> bool:
        """Whether its outputs order the candidates of these `queries` (N,), by having several for most."""
        is_score = self.task == "regression" and self.signature.shape == (1,)
        return is_score and queries is not None and len(queries) >= 2 * len(set(queries))

    @property
    def task(self) -> Task:
        return self.signature.task

    @property
    def is_text(self) -> bool:
        return isinstance(self.preprocessing, TextPreprocessing)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return *self.earlier, Stage(self.module)

    @property
    def is_adaptive(self) -> bool:
        """Whether some inputs take longer than others of their size."""
        return bool(self.earlier or (self.anatomy and self.anatomy.spec.gates))

    @property
    def root(self) -> nn.Module:
        """The module as the user knows it, with the names that they know its parts by."""
        root: Any = getattr(self.module, "model", self.module)
        return root.body if isinstance(root, SentenceModel) else root

    @property
    def is_pretrained(self) -> bool:
        parts = self.module.modules()
        return any(
            isinstance(one, Encoder) or getattr(one, "name_or_path", "") or hasattr(one, "pretrained_cfg")
            for one in parts
        )

    def example(self) -> Batch:
        """Two made-up inputs of the kind that its preprocessing makes."""
        takes, random = self.preprocessing, np.random.default_rng(0)
        if isinstance(takes, TextPreprocessing):
            (before, after), ordinary = takes.framing(), takes.ordinary_tokens()
            if takes.pairs == "expected":
                pairs = (random.choice(ordinary, (2, count)).tolist() for count in (5, 2))
                return takes.collate([takes.template.joined(a, b, takes.max_length, False) for a, b in pairs])
            texts = ([*before, *random.choice(ordinary, count), *after] for count in (7, 3))
            return takes.collate([np.array(ids) for ids in texts])
        shape = (takes.channels, *takes.size) if isinstance(takes, ImagePreprocessing) else takes.shape
        values = torch.from_numpy(2 * random.random((2, *shape)))
        return {"pixel_values": values.to(getattr(torch, getattr(takes, "dtype", "float32")))}

    def try_on(self, batch: Batch, role: str = "model") -> Tensor:
        """Its outputs, or an error that names the inputs that it fails on."""
        try:
            with torch.no_grad():
                return self.module.eval()(**batch)
        except LissomError:
            raise
        except Exception as error:  # a user's own model can raise anything
            shapes = ", ".join(str(tuple(x.shape)) for x in batch.values())
            raise ModelError(
                f"the {role} fails on inputs of shape {shapes} ({first_line(error)}); give it what it takes"
            ) from error
