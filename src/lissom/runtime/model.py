"""A model that is ready to answer."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lissom.data import sources
from lissom.data.images import Preprocessing, UnreadableError
from lissom.data.labels import Classes
from lissom.data.pool import decode
from lissom.errors import DataError, OptionError
from lissom.families.original import Logits, Original
from lissom.nn import Encoder
from lissom.runtime import backends, folder
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.selection import Race, race
from lissom.runtime.workload import Workload, machine


class Model:
    """A model on its runtime, with its preprocessing and labels."""

    def __init__(self, original: Original, runner: Runner, runtime: Runtime, workload: Workload) -> None:
        self.source, self.runner, self.engine, self.workload = original, runner, runtime, workload

    @property
    def labels(self) -> list[str]:
        """The name of each output."""
        return list(self.classes.names)

    @property
    def classes(self) -> Classes:
        return self.source.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.source.preprocessing

    @property
    def runtime(self) -> str:
        """Such as "OpenVINO int8+bf16"."""
        return self.engine.title(self.is_int8)

    @property
    def is_int8(self) -> bool:
        return isinstance(self.source.model, Encoder) and bool(self.source.model.spec.int8)

    def __repr__(self) -> str:
        return f"<lissom model {self.source.name!r}: {len(self.classes)} classes, on {self.runtime}>"

    def __call__(self, pixel_values: Tensor) -> Tensor:
        """The original model's input (B, C, height, width) -> logits (B, classes), on the input's device."""
        pixels = torch.as_tensor(pixel_values)
        shape = (self.preprocessing.channels, *self.preprocessing.size)
        if pixels.shape[1:] != shape or not pixels.is_floating_point():
            raise DataError(
                f"pixel_values is {pixels.dtype} of shape {tuple(pixels.shape)}; "
                f"give floats of shape (batch, {', '.join(map(str, shape))}), or use predict() for photos"
            )
        if not len(pixels):
            return torch.empty(0, len(self.classes), device=pixels.device)
        return self.runner({"pixel_values": pixels}).to(pixels.device)

    def predict(self, inputs: object) -> np.ndarray:
        """Paths, PIL images or any other DATA -> logits (N, classes), in the order given."""
        if isinstance(inputs, list | tuple) and not inputs:
            return np.empty((0, len(self.classes)), np.float32)
        examples = sources.read(inputs, whole=True)
        rows = []
        for example, row in zip(examples, self.answer(examples), strict=True):
            if isinstance(row, UnreadableError):
                raise DataError(f"cannot read {example.name}: {row}; mend it or leave it out") from row
            rows.append(row)
        return np.stack(rows)

    def answer(self, examples: Iterable[sources.Example]) -> Iterator[np.ndarray | UnreadableError]:
        """For each example in turn, its logits (classes,) or why it could not be read."""
        decoded = decode(examples, self.preprocessing, self.workload.threads)
        while chunk := list(islice(decoded, self.workload.batch_size)):
            good = [item for item in chunk if isinstance(item, np.ndarray)]
            rows = iter(self.runner(self.preprocessing.collate(good)).numpy(force=True) if good else ())
            yield from (next(rows) if isinstance(item, np.ndarray) else item for item in chunk)


def in_pytorch(original: Original, workload: Workload) -> Model:
    """An upstream model as it came."""
    return Model(original, backends.pytorch(Logits(original.model), workload), backends.PYTORCH, workload)


def as_original(saved: folder.Saved, path: Path) -> Original:
    return Original(saved.encoder, os.fspath(path), None, saved.manifest.preprocessing, saved.manifest.labels)


def open_folder(
    path: Path,
    batch_size: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    backend: str | None = None,
    retune: bool = False,
) -> tuple[Model, Race]:
    """Starts a saved model on the runtime that won on this machine, or finds the one that wins."""
    saved, tuning = folder.read_model(path), folder.read_tuning(path)
    workload = Workload.of(batch_size or (tuning and tuning.workload.batch_size) or None, threads, device)
    here = tuning if tuning and not retune and tuning.machine == machine() else None
    if here:
        threads = threads or min(here.workload.threads, workload.threads)
        workload = replace(
            workload, threads=threads, device=workload.device if device else here.workload.device
        )
    runtimes = backends.available(workload.device)
    if backend:
        names = dict.fromkeys(runtime.backend for runtime in runtimes)
        if backend not in names:
            raise OptionError(
                f"--runtime {backend} is not available on {workload.device}; use {' or '.join(names)}"
            )
        runtimes = [runtime for runtime in runtimes if runtime.backend == backend]
    result = Race()
    if here and here.workload.device == workload.device and here.runtime in runtimes:
        result = race(saved.program, [here.runtime], workload, saved.probe)
    if not result.runners:
        result = race(saved.program, runtimes, workload, saved.probe)
    model = Model(as_original(saved, path), result.runners[result.winner], result.winner, workload)
    if retune:
        folder.write_tuning(path, folder.Tuning(machine(), workload, result.winner))
    return model, result
