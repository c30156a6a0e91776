"""The pretrained students that `slim` tries by default, and any that the user names."""

from dataclasses import dataclass

from lissom.errors import ModelError
from lissom.models import hub
from lissom.models.loading import Loader
from lissom.models.model import Model
from lissom.results import public_name


@dataclass(frozen=True)
class Listed:
    name: str
    revision: str
    licence: str
    is_text: bool
    parameters: float  # without its word table and its head
    sides: tuple[int, ...] = ()  # of the photos that it is tried on

    @property
    def is_cached(self) -> bool:
        return hub.is_cached(self.name, self.revision)

    def load(self) -> Student:
        """Raises ModelError at once if it is not on this machine and the Hub does not answer."""
        if not (self.is_cached or hub.answers_for(self.name, self.revision)):
            raise ModelError(f"{self.name} is not on this machine and cannot be downloaded")
        return Student(self.name, Loader(self.revision).load(self.name), self.licence, self.sides)


# MobileNetV3 is the fastest on a CPU of the models with over 75% on ImageNet. EfficientNet-B0 takes 2.5 times
# as long and passes fewer photos on. MiniLM is a quarter of DistilBERT's work, and has general features.
LISTED = (
    Listed(
        "timm/mobilenetv3_large_100.ra_in1k",
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        "Apache-2.0",
        False,
        4.2e6,
        (224, 160, 128),
    ),
    Listed(
        "timm/efficientnet_b0.ra_in1k",
        "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        "Apache-2.0",
        False,
        4e6,
        (224,),
    ),
    Listed(
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        "Apache-2.0",
        True,
        10.6e6,
    ),
)


@dataclass(frozen=True, eq=False)
class Student:
    """A pretrained model, under a `name` that may stand in a model's folder."""

    name: str
    model: Model
    licence: str | None = None
    sides: tuple[int, ...] = ()

    @classmethod
    def named(cls, given: object, place: int) -> Student:
        """A name, a folder or a loaded model of the user's choice."""
        if listed := next((one for one in LISTED if one.name == given), None):
            return listed.load()
        model = Loader(any_head=True).load(given)
        name = public_name(model.name, model.revision)
        return cls(name if name == model.name else f"local student {place + 1}", model)

    @property
    def credit(self) -> str:
        revision = f" at {self.model.revision[:7]}" if self.model.revision else ""
        return f"{self.name}{revision}, under {self.licence or 'its own licence'}"
