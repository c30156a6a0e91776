"""What was done to a model, in enough detail to do it again."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from lissom.errors import OptionError, first_line
from lissom.nn import EncoderSpec, LayerSpec
from lissom.runtime import folder
from lissom.runtime.backends import Runtime
from lissom.slimming.resolution import with_grid
from lissom.slimming.width import widths


@dataclass(frozen=True)
class Shape:
    """All that the levers can change in a spec."""

    grid: tuple[int, int]
    layers: tuple[LayerSpec, ...]

    @classmethod
    def of(cls, spec: EncoderSpec) -> "Shape":
        return cls(spec.stem.grid, spec.layers)

    def applied_to(self, spec: EncoderSpec) -> EncoderSpec:
        return replace(spec, stem=with_grid(spec.stem, self.grid), layers=self.layers)

    def fits_in(self, other: "Shape") -> bool:
        """Whether a model of the other shape can be cut to this one."""
        own, theirs = widths(self.layers), widths(other.layers)
        narrower = own.keys() == theirs.keys() and all(0 <= own[name] <= theirs[name] for name in own)
        return narrower and all(0 < side <= most for side, most in zip(self.grid, other.grid, strict=True))


@dataclass(frozen=True)
class Round:
    """Cut to a shape, then recover."""

    shape: Shape
    steps: int  # the length of the learning-rate schedule
    taken: int  # fewer than `steps` if the clock ran out


@dataclass(frozen=True)
class Plan:
    rounds: tuple[Round, ...]
    int8: bool
    seed: int
    inputs: int  # how many of the data were drawn
    teacher: Runtime  # where the original's outputs came from


def read_plan(path: Path, spec: EncoderSpec) -> Plan:
    """The plan in an output folder, in its lissom.json, or in a file of its own."""
    try:
        content = json.loads((path / folder.MANIFEST if path.is_dir() else path).read_bytes())
        plan = folder.parse(Plan, content.get("plan", content))
        shape = Shape.of(spec)
        for step in plan.rounds:
            if not step.shape.fits_in(shape) or not 0 <= step.taken <= step.steps:
                raise ValueError("it does not fit this model")
            shape = Shape.of(step.shape.applied_to(spec))
    except (OSError, ValueError, AttributeError) as error:
        raise OptionError(
            f"cannot use --plan {path} ({first_line(error)}); give an earlier run's lissom.json"
        ) from error
    return plan


def describe(spec: EncoderSpec, original: EncoderSpec) -> str:
    """Such as "10x10 of 14x14 patches, merged down to 16 tokens, 81% of the neurons, int8"."""
    parts = []
    if spec.stem.grid != original.stem.grid:
        parts.append("{}x{} of {}x{} patches".format(*spec.stem.grid, *original.stem.grid))
    if reducing := [layer for layer in spec.layers if layer.tokens]:
        parts.append(f"{'merged' if reducing[-1].merge else 'dropped'} down to {reducing[-1].tokens} tokens")
    for kind in ("heads", "neurons"):
        now, before = (sum(getattr(layer, kind) for layer in side.layers) for side in (spec, original))
        if now < before:
            parts.append(f"{now / before:.0%} of the {kind}")
    return ", ".join([*(parts or ["uncut"]), *(["int8"] if spec.int8 else [])])
