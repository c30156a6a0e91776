"""Training gates by which each input skips tokens, heads and sublayers, after AdaViT (Meng et al.)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lissom.compress.compressor import Compressor, Step, Stop, TrainingStep
from lissom.compress.distillation import Distiller, Student
from lissom.compress.token_reduction import MAX_STRENGTH, Schedule, with_counts
from lissom.data.batch import Batch
from lissom.nn import Encoder, EncoderSpec, GateSpec
from lissom.nn.gates.policy import TokenGate
from lissom.nn.gates.skipping import Masking, Visit
from lissom.nn.packing import HIDDEN
from lissom.nn.work import Use, relative_work
from lissom.training.losses import StudentOutput

# The logit of a gate that starts open: noise closes it now and then, which shows what closing costs.
_OPEN = 5.0
_BUDGET_WEIGHT = 10.0
# Compacting the tokens takes time of its own, so tokens decide before every other block.
_STRIDE = 2


@dataclass(frozen=True)
class ComputeTarget:
    """The mean `share` of the multiply-adds of the `original` that gates are trained to use."""

    original: EncoderSpec
    share: float

    def work(self, spec: EncoderSpec, visits: Sequence[Visit]) -> Tensor:
        with torch.autocast(visits[0].entering.device.type, enabled=False):
            return relative_work(spec, Use.chosen(spec, visits), self.original)

    def loss(self, work: Tensor) -> Tensor:
        return _BUDGET_WEIGHT * (work.mean() / self.share - 1).square()


def learning_rates(model: Encoder) -> dict[str, float]:
    """Of the gates' own weights, which have far to go in few steps."""
    rates = {}
    for name, weight in model.policies.named_parameters("policies"):
        if name.endswith("head_weights"):
            rates[name] = 0.01
        elif ".query." not in name and not name.endswith(".key"):
            rates[name] = (
                0.05 if name.endswith("bias") else (0.05 if ".own." in name else 0.4) / weight.shape[1]
            )
    return rates


@torch.no_grad()
def with_open_gates(model: Encoder) -> Encoder:
    """Adds gates that start open, so the answers stay the same. The first block gets none."""
    spec, own, weights, gates = model.spec, model.state_dict(), dict[str, Tensor](), list[GateSpec]()
    for index, layer in enumerate(spec.layers):
        reads = any(later.heads for later in spec.layers[index + 1 :]) or not spec.head.reads_only_class
        tokens = bool(layer.heads and reads and index % _STRIDE == 1)
        gates.append(GateSpec(bool(index and layer.heads), bool(index and layer.neurons), tokens))
        zeros, place = torch.zeros(1 + layer.heads, layer.width, device=model.device), f"policies.{index}"
        for name, outputs in (("attention", zeros), ("mlp", zeros[:1])):
            weights |= {
                f"{place}.{name}.weight": outputs.clone(),
                f"{place}.{name}.bias": outputs[:, 0] + _OPEN,
            }
        if tokens:
            up, bias = own[f"blocks.{index}.attention.up.weight"], own[f"blocks.{index}.attention.up.bias"]
            if not spec.is_text:
                bias = bias + up @ own[f"blocks.{index}.attention.norm.bias"]
                up = up * own[f"blocks.{index}.attention.norm.weight"]
            query, key, _ = up.chunk(3)
            parts = {
                "query.weight": query,
                "query.bias": bias.chunk(3)[0],
                "key": key.unflatten(0, (layer.heads, -1)),
                "own.weight": zeros[:1],
                "head_weights": zeros[1:, :1],
                "bias": zeros[0, :1] - HIDDEN / 10,
            }
            weights |= {f"{place}.tokens.{name}": x.clone() for name, x in parts.items()}
    return model.changed(weights, gates=tuple(gates))


@torch.no_grad()
def mean_work(model: Encoder, batches: Sequence[Batch], target: ComputeTarget) -> float:
    return float(torch.cat([target.work(model.spec, model.visit(batch)[1]) for batch in batches]).mean())


def _scheduled_counts(spec: EncoderSpec, target: ComputeTarget) -> list[int]:
    """The patches for each block to read, on the mildest fixed schedule that keeps to the target."""
    plain, patches = replace(spec, gates=()), spec.stem.patches
    length = torch.tensor([float(spec.stem.prefix + patches)])
    for strength in np.linspace(0.05, MAX_STRENGTH, 60):
        counts = Schedule(strength, stride=_STRIDE).counts(patches, len(spec.layers))
        leaving = [
            0 if layer.tokens == 0 else count for layer, count in zip(plain.layers, counts, strict=True)
        ]
        fixed = replace(plain, layers=with_counts(plain, leaving, merge=True))
        use = Use.fixed(fixed, length)
        use = use._replace(read=torch.tensor([counts]) + float(spec.stem.prefix))
        if float(relative_work(fixed, use, target.original)) <= target.share:
            break
    return counts


@torch.no_grad()
def with_first_thresholds(model: Encoder, batches: Sequence[Batch], target: ComputeTarget) -> Encoder:
    """Each token gate in turn is set to keep, on average, what a fixed schedule would."""
    model, counts, before = model.clone(), _scheduled_counts(model.spec, target), model.spec.stem.patches
    for policy, count in zip(model.policies, counts, strict=True):
        if isinstance(gate := policy.tokens, TokenGate):
            seen: list[Tensor] = []
            gate.bias.zero_()
            with gate.register_forward_hook(lambda _, __, logits, seen=seen: seen.append(logits.flatten())):
                for batch in batches:
                    model.visit(batch)
            logits = torch.cat(seen).float()
            if len(logits := logits[logits < -HIDDEN / 2]):
                gate.bias.sub_(logits.quantile(1 - count / before))
            before = count
    return model


def _shifted(model: Encoder, shift: float) -> Encoder:
    """With every gate's logit moved."""
    biases = {
        name: bias.detach() + shift
        for name, bias in model.policies.named_parameters("policies")
        if name.endswith("bias") and ".query." not in name
    }
    return model.changed(biases)


def held_to(model: Encoder, batches: Sequence[Batch], target: ComputeTarget) -> Encoder:
    """The model with all gate logits shifted so that its mean work meets the target."""
    low, high, shift, step = -math.inf, math.inf, 0.0, 1.0
    for _ in range(14):
        excess = mean_work(_shifted(model, shift), batches, target) - target.share
        if abs(excess) < 0.003:
            break
        low, high = (low, shift) if excess > 0 else (shift, high)
        shift = (low + high) / 2 if math.isfinite(high - low) else shift - math.copysign(step, excess)
        step *= 2
    return _shifted(model, shift)


@torch.no_grad()
def without_idle_gates(model: Encoder, batches: Sequence[Batch], rarely: float = 0.02) -> Encoder:
    """Removes the gates that hardly ever close, which take more time than they save."""
    visits, gates = [model.visit(batch)[1] for batch in batches], []
    for seen in zip(*visits, strict=True):

        def closes(parts: list[Tensor | None]) -> bool:
            used = [part.float().flatten() for part in parts if part is not None]
            return bool(used) and float(torch.cat(used).mean()) < 1 - rarely

        kept = [visit.present.float().sum(1) / visit.entering for visit in seen]
        gates.append(
            GateSpec(closes([one.heads for one in seen]), closes([one.mlp for one in seen]), closes([*kept]))
        )
    return model.changed(gates=tuple(gates))


class GatedStudent(Student):
    """An encoder whose gates are trained too, with a penalty for missing the `target`."""

    def __init__(self, model: Encoder, target: ComputeTarget, seed: int) -> None:
        super().__init__(model)
        self.encoder.policies.requires_grad_(True)
        self._target, self._noise = target, torch.Generator().manual_seed(seed)

    def own_rates(self) -> dict[str, float]:
        return learning_rates(self.encoder)

    def forward(self, **inputs: Tensor) -> StudentOutput:
        features, visits = self.encoder.visit(inputs, Masking(), self._noise)
        return StudentOutput(features, self._target.loss(self._target.work(self.encoder.spec, visits)))


def _sample(compressor: Compressor, most: int) -> list[Batch]:
    return list(compressor.batches(0, compressor.sample_size(2, most)))


@dataclass(frozen=True)
class TrainGates(TrainingStep):
    """Adds gates, and trains them to use this share of the original's multiply-adds."""

    compute: float = 1

    def train(self, compressor: Compressor, module: Encoder, views: int, stop: Stop) -> tuple[Encoder, int]:
        target = ComputeTarget(compressor.original.encoder.spec, self.compute)
        sample = _sample(compressor, 48)
        with compressor.autocast():
            module = with_first_thresholds(with_open_gates(module), sample, target)
        student = GatedStudent(module, target, compressor.seed + (views << 32))
        module, taken = Distiller.of(compressor).distill(student, self.steps, views, stop)
        with compressor.autocast():
            return without_idle_gates(held_to(module, sample, target), sample), taken


@dataclass(frozen=True)
class ShiftGates(Step):
    """Moves all gates' thresholds alike, until they use this share of the original's multiply-adds."""

    compute: float

    def apply(self, compressor: Compressor, module: Encoder) -> Encoder:
        target = ComputeTarget(compressor.original.encoder.spec, self.compute)
        with compressor.autocast():
            return held_to(module, _sample(compressor, 128), target)
