"""The probe: synthetic inputs with known outputs, by which a runtime is checked before it is used."""

from dataclasses import dataclass

import numpy as np

from lissom.data.batch import Arrays, as_array
from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.runtime.backends import Runner, run_all

EXACT_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.05


def relative_error(outputs: object, expected: object) -> float:
    """For rows (N, ...). A median, since rounding can tip a near-tie between two tokens."""
    own, right = (x.reshape(len(x), -1) for x in map(as_array, (outputs, expected)))
    errors = np.sort(np.sqrt(np.square(own - right, dtype=float).sum(1)))
    scale = max(np.sqrt(np.square(right, dtype=float).sum(1).mean()), 1e-12)
    return float(errors[(len(errors) - 1) // 2] / scale) if np.isfinite(errors).all() else float("inf")


@dataclass(frozen=True)
class Probe:
    """Inputs whose right outputs are known."""

    inputs: Arrays
    outputs: np.ndarray
    tolerance: float

    def first(self, count: int) -> Probe:
        return Probe(
            {name: x[:count] for name, x in self.inputs.items()}, self.outputs[:count], self.tolerance
        )

    def batches(self, size: int) -> list[Arrays]:
        """The inputs in full batches, repeated as needed."""
        count = len(self.outputs)
        rows = np.arange(-(-count // size) * size) % count
        return [{name: x[part] for name, x in self.inputs.items()} for part in rows.reshape(-1, size)]

    def error(self, runner: Runner, batch_size: int) -> float:
        """Of its outputs, without any hidden features that follow them."""
        count, width = len(self.outputs), self.outputs.shape[-1]
        return relative_error(run_all(runner, self.batches(batch_size))[:count, ..., :width], self.outputs)


def _enlarged(x: np.ndarray, size: int, axis: int) -> np.ndarray:
    """By linear interpolation between the middles of pixels, along an `axis` that is -1 or -2."""
    count = x.shape[axis]
    places = ((np.arange(size) + 0.5) * count / size - 0.5).clip(0, count - 1)
    before = places.astype(int)
    shares = (places - before).astype(np.float32).reshape(-1, *[1] * (-1 - axis))
    return x.take(before, axis) * (1 - shares) + x.take(before + 1, axis, mode="clip") * shares


def inputs_from_seeds(seeds: np.ndarray, takes: Preprocessing) -> Arrays:
    """Texts of several lengths, or blotches at several scales."""
    if isinstance(takes, TextPreprocessing):
        lengths = np.linspace(seeds.shape[1], 3, len(seeds), dtype=np.float32)
        mask, first = (np.arange(seeds.shape[1]) < share * lengths[:, None] for share in (1, 0.5))
        tensors = seeds, mask.astype(np.int64), (mask & ~first).astype(np.int64)
        return dict(zip(takes.input_names, tensors, strict=False))
    if not isinstance(takes, ImagePreprocessing):
        return {"pixel_values": seeds}
    (height, width), noises = takes.size, seeds / np.float32(128) - 1
    scales = (noise[..., : 4 << level, : 4 << level] for level, noise in enumerate(noises))
    first, *others = (_enlarged(_enlarged(noise, width, -1), height, -2) for noise in scales)
    return {"pixel_values": sum(others, first)}
