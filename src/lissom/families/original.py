"""A model as the user brought it, with what is known about it."""

from dataclasses import dataclass

from torch import Tensor, nn

from lissom.data.images import Preprocessing
from lissom.data.labels import Classes


class Logits(nn.Module):
    """An upstream model behind lissom's signature, optionally limited to some of its outputs."""

    def __init__(self, model: nn.Module, only: list[int] | None = None) -> None:
        super().__init__()
        self.model, self.only = model, only

    def forward(self, pixel_values: Tensor) -> Tensor:
        """(B, C, height, width) -> (B, outputs)."""
        output = self.model(pixel_values)
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        return logits if self.only is None else logits[:, self.only]


@dataclass(frozen=True)
class Original:
    model: nn.Module  # lissom's own copy: fp32, in evaluation mode
    name: str
    revision: str | None
    preprocessing: Preprocessing
    classes: Classes
