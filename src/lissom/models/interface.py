"""What a model takes and gives: all that is known of it without PyTorch."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.data.tensors import UNSTATED
from lissom.data.texts import TextPreprocessing
from lissom.errors import OptionError
from lissom.metrics.novelty import Detector
from lissom.results import Task
from lissom.spec import EncoderSpec


@dataclass(frozen=True)
class Signature:
    """What a model gives for one input."""

    task: Task = "classes"
    shape: tuple[int, ...] = ()  # empty until the model has been run

    @classmethod
    def of(cls, spec: EncoderSpec) -> Signature:
        shape = (math.prod(spec.head.grid), spec.width) if spec.head.task == "tokens" else (spec.outputs,)
        return cls(spec.head.task, shape)

    def giving(self, outputs: Any) -> Signature:
        """With the shape of these `outputs` (B, ...); of a token classifier's, that for one token."""
        return replace(self, shape=tuple(outputs.shape[1 + (self.task == "entities") :]))

    @property
    def named_outputs(self) -> int:
        return 0 if self.task in ("embedding", "tokens") else self.shape[-1]


@dataclass(frozen=True)
class Interface:
    """The base of a model in PyTorch, and of one in a saved folder."""

    name: str
    revision: str | None = None
    preprocessing: Preprocessing = UNSTATED
    signature: Signature = Signature()
    classes: Classes = field(default_factory=lambda: Classes.named(()))  # none for an embedder
    detector: Detector | None = None  # of inputs that are unlike those that it was specialised to
    uncut: EncoderSpec | None = None  # what a slimmed encoder was made from
    sigmoid: bool = False  # whether `predict` gives the sigmoid of its outputs, as a cross-encoder may

    @property
    def spec(self) -> EncoderSpec | None:
        """Of its last stage, if that has an anatomy."""
        raise NotImplementedError

    @property
    def is_cascade(self) -> bool:
        """Whether familiar inputs can reach a second stage."""
        raise NotImplementedError

    @property
    def int8_stages(self) -> list[bool]:
        raise NotImplementedError

    @property
    def task(self) -> Task:
        return self.signature.task

    @property
    def is_text(self) -> bool:
        return isinstance(self.preprocessing, TextPreprocessing)

    @property
    def is_adaptive(self) -> bool:
        """Whether some inputs take longer than others of their size."""
        return self.is_cascade or bool(self.spec and self.spec.gates)

    def prompted(self, prompt: str) -> TextPreprocessing:
        """Its preprocessing with another prompt: the name of one of its own, or the text itself."""
        if not isinstance(takes := self.preprocessing, TextPreprocessing):
            raise OptionError("--prompt does not apply to a model of photos; drop it")
        if prompt and self.task == "entities":
            raise OptionError("--prompt does not apply to a token classifier; drop it")
        own = takes.overridden(prompt)
        if self.spec and self.spec.head.skip and own.prompt != takes.prompt:
            raise OptionError(
                "this model leaves its own prompt out of the pooling; slim it again with this --prompt"
            )
        return own

    def for_pairs(self) -> Self:
        """As it is when all of its inputs are pairs of texts."""
        assert isinstance(self.preprocessing, TextPreprocessing)
        return replace(self, preprocessing=replace(self.preprocessing, pairs="expected"))

    def ranks(self, queries: np.ndarray | None) -> bool:
        """Whether its outputs order the candidates of these `queries` (N,), by having several for most."""
        is_score = self.task == "regression" and self.signature.shape == (1,)
        return is_score and queries is not None and len(queries) >= 2 * len(set(queries))
