"""What was done to a model, in enough detail to do it again."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from lissom.compress.pruning import widths
from lissom.compress.resolution import middle_seen, stem_with_grid
from lissom.errors import OptionError, first_line
from lissom.nn import Encoder, EncoderSpec, LayerSpec, PatchSpec
from lissom.runtime import folder
from lissom.runtime.backends import Runtime
from lissom.runtime.cascade import Scout

_GATES = {"tokens": "tokens", "attention": "heads", "mlp": "MLPs"}


@dataclass(frozen=True)
class Shape:
    """All that the levers can change in a spec."""

    grid: tuple[int, int]
    layers: tuple[LayerSpec, ...]
    patch: tuple[int, int] | None = None  # if the grid covers only the middle of the image

    @classmethod
    def of(cls, spec: EncoderSpec) -> "Shape":
        stem = spec.stem
        return cls(
            stem.grid, spec.layers, stem.patch if isinstance(stem, PatchSpec) and middle_seen(stem) else None
        )

    def applied_to(self, spec: EncoderSpec) -> EncoderSpec:
        return replace(spec, stem=stem_with_grid(spec.stem, self.grid, self.patch), layers=self.layers)

    def fits_in(self, other: "Shape") -> bool:
        """Whether a model of the other shape can be cut to this one."""
        own, theirs = widths(self.layers), widths(other.layers)
        narrower = own.keys() == theirs.keys() and all(0 <= own[name] <= theirs[name] for name in own)
        alike = [(a.width, a.head_width) for a in self.layers] == [
            (b.width, b.head_width) for b in other.layers
        ]
        return (
            alike
            and narrower
            and all(0 < side <= most for side, most in zip(self.grid, other.grid, strict=True))
        )


@dataclass(frozen=True)
class Round:
    """Cut to a shape, then recover."""

    shape: Shape
    steps: int  # the length of the learning-rate schedule
    taken: int  # fewer than `steps` if the clock ran out
    compute: float | None = (
        None  # if it adds gates, the share of the multiply-adds that they learn to keep to
    )


@dataclass(frozen=True)
class Plan:
    rounds: tuple[Round, ...]
    int8: bool
    seed: int
    inputs: int  # how many of the data were drawn
    teacher: Runtime  # where the original's outputs came from
    compute: float | None = None  # what any gates are held to in the end
    earlier: "Earlier | None" = None


@dataclass(frozen=True)
class Earlier:
    """A stage that answers first."""

    plan: Plan
    threshold: float


def read_plan(path: Path, spec: EncoderSpec) -> Plan:
    """The plan in an output folder, in its lissom.json, or in a file of its own."""
    try:
        content = json.loads((path / folder.MANIFEST if path.is_dir() else path).read_bytes())
        plan = folder.parse(Plan, content.get("plan", content))
        for own in (plan, plan.earlier.plan) if plan.earlier else (plan,):
            shape = Shape.of(spec)
            for step in own.rounds:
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
        if middle := middle_seen(spec.stem):
            parts[-1] += " from the middle {}x{} pixels".format(*middle)
    for index, (layer, before) in enumerate(zip(spec.layers, original.layers, strict=True)):
        if layer.pooled and not before.pooled:
            parts.append(f"grid halved at layer {index}")
    if reducing := [layer for layer in spec.layers if layer.tokens]:
        unit = "% of the tokens" if spec.is_text else " tokens"
        parts.append(f"{'merged' if reducing[-1].merge else 'dropped'} down to {reducing[-1].tokens}{unit}")
    for kind in ("heads", "neurons"):
        now, all_of_them = (sum(getattr(layer, kind) for layer in side.layers) for side in (spec, original))
        if now < all_of_them:
            parts.append(f"{100 * now // all_of_them}% of the {kind}")
    if kinds := [name for field, name in _GATES.items() if any(getattr(one, field) for one in spec.gates)]:
        parts.append(f"gates on {' and '.join(kinds)}")
    return ", ".join([*(parts or ["uncut"]), *(["int8"] if spec.int8 else [])])


def describe_stages(model: Encoder, scout: Scout | None, original: EncoderSpec) -> str:
    last = describe(model.spec, original)
    return f"{describe(scout.model.spec, original)}; if unsure, {last}" if scout else last
