"""A model as the user brought it, with what is known about it."""

import math
from dataclasses import dataclass

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.models.anatomy import Anatomy
from lissom.nn import Encoder, EncoderSpec
from lissom.results import Task


@dataclass(frozen=True)
class Signature:
    """What a model gives for one input."""

    task: Task
    shape: tuple[int, ...]
    int8: bool = False

    @classmethod
    def of(cls, spec: EncoderSpec) -> "Signature":
        shape = (math.prod(spec.head.grid), spec.width) if spec.head.task == "tokens" else (spec.outputs,)
        return cls(spec.head.task, shape, bool(spec.int8))

    @property
    def named_outputs(self) -> int:
        return 0 if self.task in ("embedding", "tokens") else self.shape[0]


@dataclass(frozen=True)
class Original:
    anatomy: Anatomy  # of lissom's own copy: fp32, in evaluation mode
    name: str
    revision: str | None
    preprocessing: Preprocessing
    classes: Classes  # none for an embedder
    scouts: tuple[Encoder, ...] = ()  # of a slimmed model: the stages that answer before this one
    uncut: EncoderSpec | None = None  # and what it was slimmed from
    notes: tuple[str, ...] = ()  # choices that the loader made, which the user should know of

    @property
    def is_adaptive(self) -> bool:
        return bool(self.scouts or self.spec.gates)

    @property
    def spec(self) -> EncoderSpec:
        return self.anatomy.spec

    @property
    def signature(self) -> Signature:
        return Signature.of(self.spec)


@dataclass(frozen=True)
class Opaque:
    """A saved student of an architecture that lissom knows only by its graph."""

    signature: Signature
    name: str
    preprocessing: Preprocessing
    classes: Classes
    graph: bytes
