"""How much a model's output depends on each head and neuron, and how they overlap."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch, batch_size
from lissom.metrics.metric import Divergence
from lissom.models.anatomy import Sublayer
from lissom.models.hooks import watching

# Runs the model on a batch, and gives a random scalar whose squared change measures their divergence.
FisherSample = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Usage:
    """Of one sublayer, whose last projection has `channels` inputs."""

    fisher: Tensor  # (units,) estimated divergence without each unit
    whole: float  # the same, without all of them
    pull: (
        Tensor  # (channels,) the squared gradient at each of those inputs, summed over tokens, for one input
    )
    gram: Tensor  # (channels + 1, channels + 1) summed products of those inputs and a constant one


def sensitivities(
    layers: Mapping[str, nn.Module], fisher_sample: FisherSample, batch: Batch, at_input: bool = False
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each linear layer: its name, its input (B, N, in), and the gradient (B, N, out) at its output.

    Texts that are packed together come as (T, 1, ...): each token then counts as an input of its own.
    """
    seen: dict[str, tuple[Tensor, Tensor]] = {}
    with torch.enable_grad(), watching(layers, lambda name, x, y: seen.update({name: (x, y)})):
        total = fisher_sample(batch)
    places = [x if at_input else output for x, output in seen.values()]
    gradients = torch.autograd.grad(total, places, materialize_grads=True)
    for (name, (x, _)), gradient in zip(seen.items(), gradients, strict=True):
        shape = (-1, 1) if len(x) < batch_size(batch) else (batch_size(batch), -1)
        yield (
            name,
            x.detach().float().reshape(*shape, x.shape[-1]),
            gradient.float().reshape(*shape, gradient.shape[-1]),
        )


def _gram(rows: Tensor) -> Tensor:
    # NumPy sees that the product is symmetric, and does half of the work.
    return torch.from_numpy(rows.numpy().T @ rows.numpy()) if rows.is_cpu else rows.T @ rows


def measure_usage(
    sublayers: Mapping[str, Sublayer],
    fisher_sample: FisherSample,
    batches: Iterable[Batch],
    gram: bool = True,
) -> dict[str, Usage]:
    """Streams over the batches. Gradients are squared for each input: their mean is zero before a cut."""
    sums: dict[str, dict[str, Tensor]] = defaultdict(lambda: defaultdict(lambda: torch.tensor(0.0)))
    layers, inputs = {name: sublayer.down for name, sublayer in sublayers.items()}, 0
    for batch in batches:
        inputs += batch_size(batch)
        for name, x, pull in sensitivities(layers, fisher_sample, batch, at_input=True):
            by_unit = (x * pull).sum(1).unflatten(1, (-1, sublayers[name].unit_width)).sum(2)
            total = sums[name]
            total["fisher"] = total["fisher"] + by_unit.square().sum(0)
            total["whole"] = total["whole"] + by_unit.sum(1).square().sum()
            total["pull"] = total["pull"] + pull.square().sum((0, 1))
            if gram:
                rows = nn.functional.pad(x.flatten(0, 1), (0, 1), value=1.0)
                total["gram"] = total["gram"] + _gram(rows)
    return {
        name: Usage(
            total["fisher"].cpu() / inputs,
            float(total["whole"]) / inputs,
            total["pull"].cpu() / inputs,
            total["gram"].cpu(),
        )
        for name, total in sums.items()
    }


@torch.no_grad()
def ablations(
    sublayer: Sublayer, outputs: Callable[[Batch], Tensor], metric: Divergence, batch: Batch, original: Tensor
) -> Tensor:
    """The divergence (units,) from the `original` outputs with each unit's output set to zero in turn."""
    divergences = []
    for unit in range(sublayer.units):

        def silence(_: nn.Module, inputs: tuple[Tensor, ...], unit: int = unit) -> Tensor:
            x = inputs[0].clone()
            x[..., unit * sublayer.unit_width : (unit + 1) * sublayer.unit_width] = 0
            return x

        with sublayer.down.register_forward_pre_hook(silence):
            divergences.append(metric.divergence(outputs(batch), original))
    return torch.stack(divergences).cpu()
