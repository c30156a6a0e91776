"""How much a model's output depends on each head and neuron, and how they overlap."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lissom.analysis.watch import watching
from lissom.data.images import Batch
from lissom.families.anatomy import Anatomy

# Runs the model on a batch, and gives a random scalar whose squared change measures harm to its outputs.
OutputProbe = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Usage:
    """Of one sublayer, whose last projection has `channels` inputs."""

    fisher: Tensor  # (units,) estimated divergence without each unit
    whole: float  # the same, without all of them
    gram: Tensor  # (channels + 1, channels + 1) summed products of those inputs and a constant one


def sensitivities(
    layers: Mapping[str, nn.Module], probe: OutputProbe, batches: Iterable[Batch]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each batch and linear layer: its name, its input (B, N, in), and the gradient at its output."""
    for batch in batches:
        seen: dict[str, tuple[Tensor, Tensor]] = {}
        with torch.enable_grad(), watching(layers, lambda name, x, y, seen=seen: seen.update({name: (x, y)})):  # type: ignore[misc]
            total = probe(batch)
        gradients = torch.autograd.grad(
            total, [output for _, output in seen.values()], materialize_grads=True
        )
        for (name, (x, _)), gradient in zip(seen.items(), gradients, strict=True):
            yield name, x.detach().float(), gradient.float()


def measure_usage(anatomy: Anatomy, probe: OutputProbe, batches: Iterable[Batch]) -> dict[str, Usage]:
    """Streams over the batches. Gradients are squared for each input: their mean is zero before a cut."""
    sums: dict[str, dict[str, Tensor]] = defaultdict(lambda: defaultdict(lambda: torch.tensor(0.0)))
    inputs: dict[str, int] = defaultdict(int)
    layers = {name: sublayer.down for name, sublayer in anatomy.sublayers.items()}
    for name, x, gradient in sensitivities(layers, probe, batches):
        by_channel = (x * (gradient @ layers[name].weight.detach())).sum(1)
        by_unit = by_channel.unflatten(1, (-1, anatomy.sublayers[name].unit_width)).sum(2)
        rows = nn.functional.pad(x.flatten(0, 1), (0, 1), value=1.0)
        parts = {
            "fisher": by_unit.square().sum(0),
            "whole": by_unit.sum(1).square().sum(),
            "gram": rows.T @ rows,
        }
        for part, value in parts.items():
            sums[name][part] = sums[name][part] + value
        inputs[name] += len(x)
    return {
        name: Usage(
            (total["fisher"] / inputs[name]).cpu(),
            float(total["whole"]) / inputs[name],
            total["gram"].cpu(),
        )
        for name, total in sums.items()
    }
