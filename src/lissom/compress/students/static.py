"""A static student for text: the original's own word table, one convolution, and pooling."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.compress.compressor import Compressor, Stop, TrainingStep
from lissom.compress.students.fitting import teach
from lissom.nn import Encoder
from lissom.training.loop import TrainingConfig

_WIDTH, _WINDOW = 128, 3


def word_table(original: nn.Module) -> Tensor | None:
    """(V, D), which is a text model's largest table."""
    if isinstance(original, Encoder):
        return original.stem.state_dict().get("words")
    tables = (one.weight.detach() for one in original.modules() if isinstance(one, nn.Embedding))
    return max(tables, key=len, default=None)


class StaticStudent(nn.Module):
    """The table stays as it is, so words that the data lacks keep their meaning. Its projection learns."""

    def __init__(self, words: Tensor, outputs: int, unit: bool = False) -> None:
        super().__init__()
        self.unit = unit
        self.words = nn.Parameter(functional.layer_norm(words - words.mean(0), words.shape[1:]), False)
        self.projection: nn.Module = nn.Linear(words.shape[1], _WIDTH)
        self.window, self.head = nn.Linear(_WINDOW * _WIDTH, _WIDTH), nn.Linear(3 * _WIDTH, outputs)

    @torch.no_grad()
    def fold(self) -> None:
        """Applies the projection to the table, once and for all."""
        self.words, self.projection = nn.Parameter(self.projection(self.words), False), nn.Identity()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """(B, L) each -> (B, outputs)."""
        real = (attention_mask > 0)[..., None].to(self.words.dtype)
        x = self.projection(self.words[input_ids]) * real
        padded = functional.pad(x, (0, 0, 1, 1))
        local = self.window(torch.cat([padded[:, :-2], x, padded[:, 2:]], 2)).relu() * real
        count = real.sum(1)
        outputs = self.head(torch.cat([x.sum(1) / count, local.sum(1) / count, local.amax(1)], 1))
        return functional.normalize(outputs) if self.unit else outputs


@dataclass(frozen=True)
class Static(TrainingStep):
    """Puts a static student in the original's place, and teaches it on spans of the user's texts."""

    passes: int = 4
    replaces = True

    def fits(self, module: nn.Module) -> bool:
        return word_table(module) is not None and 0 <= self.taken <= self.steps and self.passes > 0

    def train(
        self, compressor: Compressor, module: nn.Module, views: int, stop: Stop
    ) -> tuple[nn.Module, int]:
        words = word_table(module)
        assert words is not None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(compressor.seed)
            student = StaticStudent(
                words, compressor.train_split.outputs.shape[1], compressor.gives_unit_vectors
            )
        taken = self.steps and teach(compressor, student, TrainingConfig(self.steps, 2e-3), self.passes, stop)
        student.fold()
        return student.eval(), taken

    def describe(self) -> str:
        return "a static student"
