"""The probe: synthetic inputs with known outputs, by which a runtime is checked before it is used."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.nn import Encoder
from lissom.runtime.backends import Runner, run_all
from lissom.runtime.graph import in_float, is_int8

EXACT_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.05


def relative_error(outputs: Tensor, expected: Tensor) -> float:
    """For rows (N, ...). A median, since rounding can tip a near-tie between two tokens."""
    outputs, expected = outputs.flatten(1), expected.flatten(1)
    errors = (outputs - expected).norm(dim=1)
    scale = expected.norm(dim=1).square().mean().sqrt().clamp_min(1e-12)
    return float(errors.median() / scale) if errors.isfinite().all() else float("inf")


@dataclass(frozen=True)
class Probe:
    """Inputs whose right outputs are known."""

    inputs: Batch
    outputs: Tensor
    tolerance: float

    @classmethod
    @torch.no_grad()
    def of(cls, module: nn.Module, inputs: Batch, exact: bool = False) -> Probe:
        """`exact` rules out half precision."""
        device = module.device if isinstance(module, Encoder) else torch.device("cpu")
        placed, floating = {name: x.to(device) for name, x in inputs.items()}, in_float(module)
        outputs = module(**placed).cpu()
        # Two correct int8 runs differ about as much as either does from float.
        rounding = relative_error(floating(**placed).cpu(), outputs) if is_int8(module) else 0
        if isinstance(module, Encoder) and (
            module.spec.gates or any(one.tokens for one in module.spec.layers)
        ):
            # Half precision tips the choice among tokens, in any runtime.
            with torch.autocast(device.type, torch.bfloat16):
                rounding = max(rounding, relative_error(floating(**placed).float().cpu(), outputs))
        return cls(inputs, outputs, EXACT_TOLERANCE if exact else max(HALF_TOLERANCE, 2.5 * rounding))

    def batches(self, size: int) -> list[Batch]:
        """The inputs in full batches, repeated as needed."""
        count = len(self.outputs)
        rows = torch.arange(-(-count // size) * size) % count
        return [{name: x[part] for name, x in self.inputs.items()} for part in rows.split(size)]

    def error(self, runner: Runner, batch_size: int) -> float:
        """Of its outputs, without any hidden features that follow them."""
        count, width = len(self.outputs), self.outputs.shape[-1]
        return relative_error(run_all(runner, self.batches(batch_size))[:count, ..., :width], self.outputs)


def probe_seeds(takes: Preprocessing) -> torch.Tensor:
    """Noise, so that no user's input is stored."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(takes, TextPreprocessing):
        return torch.randint(takes.vocabulary, (8, min(32, takes.positions)), generator=generator)
    if isinstance(takes, ImagePreprocessing):
        return torch.randint(256, (4, 8, takes.channels, 32, 32), generator=generator, dtype=torch.uint8)
    return (2 * torch.rand(8, *takes.shape, generator=generator)).to(getattr(torch, takes.dtype))


def inputs_from_seeds(seeds: torch.Tensor, takes: Preprocessing) -> Batch:
    """Texts of several lengths, or blotches at several scales."""
    if isinstance(takes, TextPreprocessing):
        lengths = torch.linspace(seeds.shape[1], 3, len(seeds))
        mask, first = (torch.arange(seeds.shape[1]) < share * lengths[:, None] for share in (1, 0.5))
        return dict(zip(takes.input_names, (seeds, mask.long(), (mask & ~first).long()), strict=False))
    if not isinstance(takes, ImagePreprocessing):
        return {"pixel_values": seeds}
    scales = (noise[..., : 4 << level, : 4 << level].float() / 64 - 2 for level, noise in enumerate(seeds))
    layers = [torch.nn.functional.interpolate(noise, takes.size, mode="bilinear") for noise in scales]
    return {"pixel_values": torch.stack(layers).sum(0) / 2}
