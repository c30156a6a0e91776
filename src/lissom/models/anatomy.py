"""Where a model keeps its parts, whatever its family calls them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lissom.errors import OptionError
from lissom.models.adapted import Adapted, Reading
from lissom.nn import Encoder, EncoderSpec, HeadSpec
from lissom.nn.block import Attention, Mlp


def matrix_of(layer: Any) -> Tensor:
    """The weight (out, in) of a linear layer, or of GPT-2's kind, which stores it transposed."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


@dataclass(frozen=True)
class Sublayer:
    """`scale * down(mix(up(x)))` and its norm: attention or an MLP, made of units that can be cut.

    The outputs of `up`, side by side, are the queries, keys and values; or the neurons, any gates first.
    The input of `down` is `unit_width` channels for each unit.
    """

    norm: nn.Module
    up: tuple[nn.Linear, ...]
    down: nn.Linear
    unit_width: int = 1
    scale: Tensor | None = None  # (D,) LayerScale

    @property
    def units(self) -> int:
        return matrix_of(self.down).shape[1] // self.unit_width


@dataclass(frozen=True)
class Anatomy:
    """A typed view of one model. It holds the model's own modules, and changes none of them."""

    model: nn.Module
    spec: EncoderSpec
    sublayers: dict[str, Sublayer]  # "blocks.0.attention", "blocks.0.mlp", ...
    # Every other weight, as lissom's encoder names and shapes it.
    others: Callable[[], dict[str, Tensor]]
    outputs: Reading  # what an encoder of `spec` returns
    patches: Reading | None = None  # the last block's patch features (B, patches, D)
    unused: tuple[str, ...] = ()  # parts of the names of tensors that no output depends on
    class_token: bool = False  # whether the first token of an image is one

    @property
    def module(self) -> nn.Module:
        """The model behind the signature of lissom's encoder."""
        return self.model if isinstance(self.model, Encoder) else Adapted(self.model, self.outputs)

    def giving_tokens(self) -> Anatomy:
        """The same model, read at its patch features."""
        spec = self.spec
        if spec.head.task == "tokens":
            return self
        if self.patches is None:
            raise OptionError(
                "--output tokens needs an image model that has not been slimmed; drop the option"
            )
        norm: Any = "before" if spec.head.norm == "before" else "none"
        head = HeadSpec("tokens", ("tokens",), norm, grid=spec.grids[-1])
        return replace(self, spec=replace(spec, head=head), outputs=self.patches)


def of_encoder(encoder: Encoder) -> Anatomy:
    """The anatomy of one of lissom's own encoders."""
    sublayers = {
        name: Sublayer(
            part.norm,
            (part.up,),
            part.down,
            part.layer.group * part.layer.head_width if "attention" in name else 1,
        )
        for name, part in encoder.named_modules()
        if isinstance(part, Attention | Mlp)
    }
    return Anatomy(
        encoder,
        encoder.spec,
        sublayers,
        encoder.state_dict,
        lambda model, **inputs: model(**inputs),
        class_token="class" in encoder.spec.head.pools,
    )
