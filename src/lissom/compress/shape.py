"""An encoder's shape, and the step that prunes it to one: fewer patches, tokens, heads and neurons."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from lissom.compress import pruning
from lissom.compress.compressor import Compressor, Step
from lissom.compress.quantization import quantise_for_timing
from lissom.compress.resolution import Grid, lower_resolution, middle_seen, stem_with_grid
from lissom.compress.token_reduction import skip_unused, with_layers
from lissom.models.anatomy import of_encoder
from lissom.models.importance import Usage, measure_usage
from lissom.nn import Encoder, EncoderSpec, LayerSpec, PatchSpec

_GATES = {"tokens": "tokens", "attention": "heads", "mlp": "MLPs"}


@dataclass(frozen=True)
class Shape:
    """All that the levers can change in a spec."""

    grid: tuple[int, int]
    layers: tuple[LayerSpec, ...]
    patch: tuple[int, int] | None = None  # if the grid covers only the middle of the image

    @classmethod
    def of(cls, spec: EncoderSpec) -> Shape:
        stem = spec.stem
        return cls(
            stem.grid, spec.layers, stem.patch if isinstance(stem, PatchSpec) and middle_seen(stem) else None
        )

    def applied_to(self, spec: EncoderSpec) -> EncoderSpec:
        return replace(spec, stem=stem_with_grid(spec.stem, self.grid, self.patch), layers=self.layers)

    def fits_in(self, other: Shape) -> bool:
        """Whether a model of the other shape can be cut to this one."""
        own, theirs = pruning.widths(self.layers), pruning.widths(other.layers)
        narrower = own.keys() == theirs.keys() and all(0 <= own[name] <= theirs[name] for name in own)
        alike = [(a.width, a.head_width) for a in self.layers] == [
            (b.width, b.head_width) for b in other.layers
        ]
        return (
            alike
            and narrower
            and all(0 < side <= most for side, most in zip(self.grid, other.grid, strict=True))
        )


class Importance(NamedTuple):
    """The Fisher scores and the ranking of each sublayer's units, by its name."""

    usage: dict[str, Usage]
    rankings: dict[str, pruning.Ranking]


def importance(compressor: Compressor, model: Encoder) -> Importance:
    """The Fisher scores and Gram matrices of the model's units, on training inputs."""

    def measure() -> Importance:
        batches = compressor.batches(0, compressor.sample_size(6, 96))
        usage = measure_usage(of_encoder(model).sublayers, compressor.fisher_sample(model), batches)
        return Importance(usage, {name: pruning.rank(one) for name, one in usage.items()})

    return compressor.cached(model, "importance", measure)


def _narrower(model: Encoder, shape: Shape) -> dict[str, int]:
    before = pruning.widths(model.spec.layers)
    return {name: units for name, units in pruning.widths(shape.layers).items() if units < before[name]}


def _lowered(compressor: Compressor, model: Encoder, grid: Grid, patch: Grid | None) -> Encoder:
    """Lowers the resolution, with position embeddings stretched or cut, whichever diverges less."""
    if grid == model.spec.stem.grid or model.spec.stem.window:
        return lower_resolution(model, grid, patch)
    original, inputs = compressor.original.encoder, compressor.sample_size(6, 48)

    def divergence(central: bool) -> float:
        return compressor.divergence(skip_unused(lower_resolution(original, grid, patch, central)), inputs)

    central = compressor.cached(original, (grid, patch), lambda: divergence(True) < divergence(False))
    return lower_resolution(model, grid, patch, central)


@dataclass(frozen=True)
class SkipUnused(Step):
    """Leaves out the work that no output depends on, which only an encoder's spec shows."""

    cuts = calibrates = False

    def fits(self, module: nn.Module) -> bool:
        return True

    def apply(self, compressor: Compressor, module: nn.Module) -> nn.Module:
        return skip_unused(module) if isinstance(module, Encoder) else module


@dataclass(frozen=True)
class Prune(Step):
    """Gives an encoder another shape. Its least needed units are removed, and the rest are refitted."""

    shape: Shape

    def fits(self, module: nn.Module) -> bool:
        return isinstance(module, Encoder) and self.shape.fits_in(Shape.of(module.spec))

    def apply(self, compressor: Compressor, module: Encoder) -> Encoder:
        if narrower := _narrower(module, self.shape):
            usage, rankings = importance(compressor, module)
            keep = {name: rankings[name].order[:units].tolist() for name, units in narrower.items()}
            module = pruning.cut(module, keep, usage)
        return with_layers(_lowered(compressor, module, self.shape.grid, self.shape.patch), self.shape.layers)

    def describe(self) -> str:
        return "pruned"


@dataclass(frozen=True)
class PruneForTiming(Step):
    """Gives an encoder as fast as one that was pruned to `shape`, at once, and of no other use."""

    shape: Shape
    int8: bool

    def apply(self, compressor: Compressor, module: Encoder) -> Encoder:
        module = pruning.cut(module, {name: range(n) for name, n in _narrower(module, self.shape).items()})
        module = with_layers(lower_resolution(module, self.shape.grid), self.shape.layers)
        return quantise_for_timing(module) if self.int8 else module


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
