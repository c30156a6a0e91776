"""A model as the user brought it, with what is known about it."""

from dataclasses import dataclass

from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.families.anatomy import Anatomy
from lissom.nn import EncoderSpec


@dataclass(frozen=True)
class Original:
    anatomy: Anatomy  # of lissom's own copy: fp32, in evaluation mode
    name: str
    revision: str | None
    preprocessing: Preprocessing
    classes: Classes  # none for an embedder

    @property
    def spec(self) -> EncoderSpec:
        return self.anatomy.spec
