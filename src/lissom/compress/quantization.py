"""Static int8 for an encoder, smoothed as in SmoothQuant, with the most sensitive layers left in float."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lissom.compress.compressor import Compressor, Step
from lissom.data.batch import Batch, batch_size
from lissom.models.hooks import watching
from lissom.models.importance import FisherSample, sensitivities
from lissom.nn import Encoder, Int8Linear, WordSpec
from lissom.runtime.workload import has_fast_bf16, return_free_memory

_SMOOTHINGS = (0.0, 0.25, 0.5)
# Other levers buy a hundredth of the time for about this many hundredths of the divergence.
_EXCHANGE_RATE = 4.0


@dataclass(frozen=True)
class Range:
    """The range and the sum of each input channel of one layer."""

    low: Tensor
    high: Tensor
    total: Tensor
    rows: int

    @classmethod
    def of(cls, x: Tensor) -> Range:
        x = x.flatten(0, -2)
        return cls(x.amin(0).float(), x.amax(0).float(), x.sum(0, dtype=torch.float32), len(x))

    def __or__(self, other: Range) -> Range:
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return Range(low, high, self.total + other.total, self.rows + other.rows)

    def quantise(self, linear: nn.Linear, smoothing: float) -> Int8Linear:
        return Int8Linear.from_float(linear, self.low, self.high, self.total / self.rows, smoothing)


def _linear_layers(model: Encoder) -> dict[str, nn.Linear]:
    """Those after the last block do too little work to be worth any error."""
    linears = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return {name: layer for name, layer in linears if name.startswith(("stem.", "blocks."))}


def _with_layers(model: Encoder, layers: Mapping[str, Int8Linear]) -> Encoder:
    weights = {
        f"{name}.{part}": x for name, layer in layers.items() for part, x in layer.state_dict().items()
    }
    return model.changed(weights, int8=tuple(layers))


def _changes(layer: nn.Linear, options: list[Int8Linear], x: Tensor, gradient: Tensor) -> list[Tensor]:
    """Each option's change (B, N) to the Fisher sample, from the input `x` and the output's `gradient`.

    The errors of the inputs and of the weights are taken apart, so bf16 is precise enough for each.
    """
    dtype = torch.bfloat16 if has_fast_bf16(x.device) else torch.float32
    rounded, changes = gradient.to(dtype), []
    pull, bias = rounded @ layer.weight.to(dtype), 0 if layer.bias is None else layer.bias
    for option in options:
        seen = option.rounded(x) / option.input_scale
        by_weights = seen * (rounded @ (option.float_weight() - layer.weight).to(dtype))
        changes.append(((seen - x) * pull + by_weights).sum(-1) + gradient @ (option.bias - bias))
    return changes


@torch.no_grad()
def quantise(
    model: Encoder,
    fisher_sample: FisherSample,
    calibration: Iterable[Batch],
    trial: Iterable[Batch],
    divergence: float = 0.0,
) -> Encoder:
    """An int8 model. Ranges come from `calibration`; `trial` shows what they clip on other inputs.

    Each layer takes the smoothing that changes the output least. It stays in float if even that change
    is out of proportion to its work, given the `divergence` that the model already has.
    """
    layers, ranges = _linear_layers(model), dict[str, Range]()
    if not layers:
        return model

    def widen(name: str, x: Tensor, _: Tensor) -> None:
        ranges[name] = ranges[name] | Range.of(x) if name in ranges else Range.of(x)

    with watching(layers, widen):
        for batch in calibration:
            fisher_sample(batch)

    options = {name: [ranges[name].quantise(layer, s) for s in _SMOOTHINGS] for name, layer in layers.items()}
    errors: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(_SMOOTHINGS), device=model.device))
    inputs = 0
    for batch in trial:
        inputs += batch_size(batch)
        for name, x, gradient in sensitivities(layers, fisher_sample, batch):
            changes = _changes(layers[name], options[name], x, gradient)
            errors[name] += torch.stack(changes).square().sum((1, 2))

    least = {name: float(errors[name].min()) / inputs for name in layers}
    work = {name: ranges[name].rows * layer.weight.numel() for name, layer in layers.items()}
    price = _EXCHANGE_RATE * (divergence + sum(least.values())) / sum(work.values())
    worthwhile = [name for name in layers if least[name] <= price * work[name]]
    return _with_layers(model, {name: options[name][int(errors[name].argmin())] for name in worthwhile})


def with_int8_words(model: Encoder) -> Encoder:
    """If its table of words is a fifth of a model or more, with each word's vector in 8 bits."""
    stem, words = model.spec.stem, model.state_dict().get("stem.words", torch.empty(0))
    if not isinstance(stem, WordSpec) or 5 * words.numel() < model.parameter_count:
        return model
    steps = words.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
    weights = {"stem.words": (words / steps).round().to(torch.int8), "stem.word_steps": steps}
    return model.changed(weights, stem=replace(stem, int8=True))


def quantise_for_timing(model: Encoder) -> Encoder:
    """An int8 model with made-up ranges: as fast as a calibrated one, and of no other use."""

    def guess(layer: nn.Linear) -> Int8Linear:
        reach = torch.linspace(4, 8, layer.in_features, device=model.device)
        return Int8Linear.from_float(layer, -reach, reach, 0 * reach, _SMOOTHINGS[1])

    return _with_layers(model, {name: guess(layer) for name, layer in _linear_layers(model).items()})


@dataclass(frozen=True)
class Quantize(Step):
    """Calibrates an encoder's linear layers on training inputs, and rounds those that bear it."""

    cuts = False

    def describe(self) -> str:
        return "int8"

    def apply(self, compressor: Compressor, module: Encoder) -> Encoder:
        return_free_memory()
        calibration, trial = compressor.sample_size(3, 192), compressor.sample_size(20, 24)
        batches = compressor.batches(0, calibration), compressor.batches(calibration, trial)
        # With every gate open, each layer sees all that it ever can.
        plain = module.changed(gates=())
        quantised = quantise(
            plain, compressor.fisher_sample(plain), *batches, compressor.divergence(module, trial)
        )
        module = module.changed(quantised.state_dict(), int8=quantised.spec.int8)
        return with_int8_words(module) if module.spec.int8 else module
