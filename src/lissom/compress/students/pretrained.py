"""Makes a pretrained student take the original's tensors, and give as many outputs."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from lissom.compress.compressor import Compressor, Step
from lissom.compress.resizing import Resized
from lissom.compress.students.catalogue import LISTED, Student
from lissom.compress.token_reduction import skip_unused
from lissom.data.images import ImagePreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, OptionError
from lissom.models.loading import compressible
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.results import Task
from lissom.spec import DenseSpec, WordSpec


class PhotoStudent(nn.Module):
    """Renormalises photos (B, 3, H, W). A linear `head` reads the `body`, and may give `unit` vectors."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, body: nn.Module, head: nn.Linear, given: ImagePreprocessing, own: ImagePreprocessing, unit: bool
    ) -> None:
        super().__init__()
        self.body, self.head, self.unit = body, head, unit
        mean, std, own_mean, own_std = (
            torch.tensor(one).view(-1, 1, 1) for one in (given.mean, given.std, own.mean, own.std)
        )
        self.renormalises = not (torch.equal(mean, own_mean) and torch.equal(std, own_std))
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = pixel_values * self.scale + self.shift if self.renormalises else pixel_values
        outputs = self.head(self.body(pixel_values=x))
        return functional.normalize(outputs) if self.unit else outputs


def _without_head(student: Model) -> tuple[nn.Module, nn.Linear | None]:
    """A copy that gives its features, and the linear layer that read them."""
    body = copy.deepcopy(student.module)
    layers = [(name, one) for name, one in body.named_modules() if isinstance(one, nn.Linear)]
    if not (student.classes and layers and layers[-1][1].out_features == len(student.classes)):
        return body, None
    body.set_submodule(layers[-1][0], nn.Identity())
    return body, layers[-1][1]


def for_photos(
    student: Model, takes: ImagePreprocessing, side: int, rows: list[int], outputs: int, unit: bool = False
) -> nn.Module:
    """With these `rows` of its own head or, with none, a head that is yet to be fitted."""
    own = student.preprocessing
    if not (isinstance(own, ImagePreprocessing) and own.mean and own.channels == takes.channels):
        raise ModelError(f"the student {student.name} does not take such photos, or state how; name another")
    body, last = _without_head(student)
    size = (side, round(side * takes.size[1] / takes.size[0] / 16) * 16) if side else own.size
    features = replace(student, module=body).try_on(
        {"pixel_values": torch.zeros(1, own.channels, *size)}, "student"
    )
    head = nn.utils.skip_init(nn.Linear, features.shape[1], outputs)
    weights = {name: torch.zeros_like(x) for name, x in head.state_dict().items()}
    head.load_state_dict(
        weights | ({name: x[rows] for name, x in last.state_dict().items()} if last and rows else {})
    )
    return Resized(PhotoStudent(body, head, takes, own, unit), takes.size, takes.size, size).eval()


def _table_for(takes: TextPreprocessing, own: TextPreprocessing, words: Tensor) -> Tensor:
    """The student's `words` (V, D) for the original's vocabulary: each token is the mean of its pieces."""
    ours, theirs = (Tokenizer.from_str(one.tokenizer) for one in (takes, own))
    theirs.no_padding()
    known, specials = theirs.get_vocab(), dict[int, int]()
    for given, wanted in zip(takes.framing(), own.framing(), strict=True):
        specials |= dict.fromkeys(given, wanted[0]) if wanted else {}
    spelt = ours.decode_batch([[token] for token in range(takes.vocabulary)])
    same = type(ours.model) is type(theirs.model)

    def pieces(token: int, encoded: list[int]) -> list[int]:
        if token in specials:
            return [specials[token]]
        if same and (name := ours.id_to_token(token)) in known:
            return [known[name]]
        return encoded or [own.pad_id]

    encodings = theirs.encode_batch([text.removeprefix("##") for text in spelt], add_special_tokens=False)
    each = [pieces(token, one.ids) for token, one in enumerate(encodings)]
    starts = torch.tensor(np.cumsum([0, *map(len, each[:-1])]))
    return functional.embedding_bag(torch.tensor([piece for own in each for piece in own]), words, starts)


def for_texts(
    student: Model, takes: TextPreprocessing, task: Task, outputs: int, unit: bool = False
) -> Encoder:
    """With the original's vocabulary and length, and a head that is yet to be fitted."""
    own, encoder = student.preprocessing, compressible(student)[1]
    if not (isinstance(own, TextPreprocessing) and own.tokenizer and isinstance(encoder, Encoder)):
        raise ModelError(f"the student {student.name} is not a text encoder of a known family; name another")
    spec, stem = encoder.spec, encoder.stem.state_dict()
    assert isinstance(spec.stem, WordSpec)
    # Positions beyond its own repeat them. Texts that long are seldom familiar.
    places, table = (
        torch.arange(takes.positions) % spec.stem.positions,
        "rotations" if spec.stem.rotary else "positions",
    )
    weights = {
        "stem.words": _table_for(takes, own, stem["words"]),
        f"stem.{table}": stem[table][places],
        "stem.second_type": stem.get("second_type", torch.zeros(spec.layers[0].width)),
        "head.0.weight": torch.zeros(outputs, spec.features),
        "head.0.bias": torch.zeros(outputs),
    }
    head = replace(
        spec.head, task=task, dense=(DenseSpec(outputs),), normalise=unit, truncate_dim=None, skip=0
    )
    words = replace(spec.stem, vocabulary=takes.vocabulary, positions=takes.positions, types=True)
    return skip_unused(encoder.changed(weights, head=head, stem=words))


@dataclass(frozen=True)
class Pretrained(Step):
    """Puts a pretrained student in the original's place. A `side` is that of the photos that it reads."""

    name: str
    task: Task
    side: int = 0
    rows: tuple[int, ...] = ()  # of its own head, if that has the original's classes
    replaces, inherits = True, False

    def fits(self, module: nn.Module) -> bool:
        return True

    def student(self, compressor: Compressor) -> Student:
        if self.name not in compressor.students:
            if not (listed := next((one for one in LISTED if one.name == self.name), None)):
                raise OptionError(f"the --plan has the student {self.name}; name it with --students again")
            compressor.students[self.name] = listed.load()
        return compressor.students[self.name]

    def apply(self, compressor: Compressor, module: nn.Module) -> nn.Module:
        train, student = compressor.train_split, self.student(compressor).model
        takes, outputs = train.pool.preprocessing, train.outputs.shape[1]
        if isinstance(takes, TextPreprocessing):
            return for_texts(student, takes, self.task, outputs, compressor.gives_unit_vectors)
        assert isinstance(takes, ImagePreprocessing)
        return for_photos(student, takes, self.side, [*self.rows], outputs, compressor.gives_unit_vectors)

    def describe(self) -> str:
        return self.name.rpartition("/")[2] + f" at {self.side} pixels" * bool(self.side)
