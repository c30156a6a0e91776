"""The one wrapper of a model, whatever it came from and whatever it is for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.texts import TextPreprocessing
from lissom.errors import LissomError, ModelError, first_line
from lissom.models.anatomy import Anatomy, of_encoder
from lissom.models.families import parts
from lissom.models.families.bert import SentenceModel
from lissom.models.families.decoder import Decoder
from lissom.models.interface import Interface, Signature
from lissom.nn import Encoder, EncoderSpec


@dataclass(frozen=True)
class Stage:
    """A module that takes the original's tensors. An input whose margin is under the `threshold` goes on."""

    module: nn.Module
    threshold: float | None = None  # None for the last


@dataclass(frozen=True, kw_only=True)
class Model(Interface):
    """A module with its preprocessing, task and labels; and an anatomy, if its family has a table."""

    module: nn.Module  # takes a batch's tensors by name, and gives one tensor. Of a cascade, the last stage.
    anatomy: Anatomy | None = None
    # The anatomy of a language model, whose module stops at its last hidden state.
    decoder: Decoder | None = None
    tokenizer: Any = None  # a language model's own
    earlier: tuple[Stage, ...] = ()  # of a cascade
    notes: tuple[str, ...] = ()  # choices that the loader made, which the user should know of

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

    @property
    def spec(self) -> EncoderSpec | None:
        return self.anatomy.spec if self.anatomy else None

    @property
    def is_cascade(self) -> bool:
        return bool(self.earlier)

    @property
    def int8_stages(self) -> list[bool]:
        return [isinstance(one.module, Encoder) and bool(one.module.spec.int8) for one in self.stages]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return *self.earlier, Stage(self.module)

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
