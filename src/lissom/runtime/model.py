"""A model that is ready to answer."""

import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from lissom.data.batch import Batch, batch_size
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing, windows
from lissom.data.sources import Example, source_for
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, ModelError, OptionError, UnreadableError
from lissom.models.anatomy import Upstream, of_encoder
from lissom.models.model import Opaque, Original
from lissom.nn import Encoder
from lissom.results import Task
from lissom.runtime import backends, folder, limits
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.cascade import Cascade, later_workload
from lissom.runtime.selection import BackendSelection, select_backend
from lissom.runtime.stage_use import Decided, passages
from lissom.runtime.workload import Workload, machine


class Answer(NamedTuple):
    output: np.ndarray
    truncated: bool


class Model:
    """A model on its runtime, with its preprocessing and labels."""

    def __init__(
        self,
        source: Original | Opaque,
        runner: Runner,
        runtime: Runtime,
        workload: Workload,
        saved: folder.Saved | None = None,  # what its folder held, which may be gone
    ) -> None:
        self.source, self.runner, self.engine, self.workload = source, runner, runtime, workload
        self.saved = saved

    def __getstate__(self) -> bytes:
        # An anatomy holds local functions, which pickle itself refuses.
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    @property
    def is_adaptive(self) -> bool:
        """Whether some inputs take longer than others of their size."""
        return isinstance(self.source, Original) and self.source.is_adaptive

    @property
    def labels(self) -> list[str]:
        """The name of each output. An embedder has none."""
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
        return self.source.signature.int8

    @property
    def is_text(self) -> bool:
        return isinstance(self.preprocessing, TextPreprocessing)

    @property
    def task(self) -> Task:
        return self.source.signature.task

    @property
    def output_shape(self) -> tuple[int, ...]:
        """For one input."""
        return self.source.signature.shape

    @cached_property
    def encoders(self) -> list[Encoder]:
        """Of a slimmed model, each stage in float."""
        if not (isinstance(source := self.source, Original) and isinstance(source.anatomy.model, Encoder)):
            raise ModelError(f"{source.name} makes no decisions; give a folder that `lissom slim` wrote")
        return [stage.dequantised() for stage in (*source.scouts, source.anatomy.model)]

    def decide(self, batch: Batch) -> Decided:
        if isinstance(self.runner, Cascade):
            outputs, stages = (part.cpu() for part in self.runner.routed(batch))
        else:
            outputs, stages = self.runner(batch).cpu(), torch.zeros(batch_size(batch), dtype=torch.long)
        original = getattr(self.source, "uncut", None) or self.encoders[-1].spec
        return Decided(outputs, stages, passages(self.encoders, original, batch, stages))

    def examples_of(self, inputs: object, labels: bool = False) -> list[Example]:
        """For a model of text, a string is a text."""
        one_text = isinstance(inputs, str) and self.is_text
        return source_for(self.preprocessing, task=self.task, classes=self.classes, whole=not labels).read(
            [inputs] if one_text else inputs
        )

    def __repr__(self) -> str:
        return f"<lissom model {self.source.name!r}: {self.task}, on {self.runtime}>"

    def __call__(self, *tensors: Any, **named: Any) -> Tensor:
        """The original model's tensors -> logits or embeddings (B, ...), on the device that they came from.

        They are `pixel_values` (B, C, height, width), or `input_ids` and `attention_mask` (B, L).
        """
        try:
            batch = self.preprocessing.arguments(*tensors, **named)
        except TypeError as error:
            wanted = "input_ids and attention_mask" if self.is_text else "pixel_values"
            raise DataError(
                f"the model takes the tensors {wanted} ({error}); predict() takes raw inputs"
            ) from error
        device = next(iter(batch.values())).device
        return (
            self.runner(batch).to(device)
            if batch_size(batch)
            else torch.empty(0, *self.output_shape, device=device)
        )

    def predict(self, inputs: object) -> np.ndarray:
        """Paths, PIL images, strings or any other DATA -> logits or embeddings (N, ...), in the order given.

        For a model of text, a string is a text; give a file as a `Path`.
        """
        if isinstance(inputs, list | tuple) and not inputs:
            return np.empty((0, *self.output_shape), np.float32)
        examples = self.examples_of(inputs)
        outputs, truncated = np.empty((len(examples), *self.output_shape), np.float32), 0
        for row, answer in enumerate(self.answer(examples)):
            if isinstance(answer, UnreadableError):
                raise DataError(
                    f"cannot read {examples[row].name}: {answer}; mend it or leave it out"
                ) from answer
            outputs[row] = answer.output
            truncated += answer.truncated
        if truncated:
            warnings.warn(
                f"{truncated} input(s) were truncated: the model reads {self.preprocessing}", stacklevel=2
            )
        return outputs

    def answer(self, examples: Iterable[Example]) -> Iterator[Answer | UnreadableError]:
        """For each example in turn, the model's answer or why it could not be read."""
        preprocessing, workload = self.preprocessing, self.workload
        size = workload.batch_size
        if isinstance(preprocessing, ImagePreprocessing):
            # No more photos are held in memory than one call takes.
            size = min(size, limits.most_rows((preprocessing.channels, *preprocessing.size), False, workload))
        for window, batches in windows(examples, preprocessing, size, workload.threads):
            outputs: dict[int, np.ndarray] = {}
            for rows in batches:
                batch = preprocessing.collate([window[row] for row in rows])
                outputs.update(zip(rows, self.runner(batch).numpy(force=True), strict=True))
            for row, item in window.items():
                yield Answer(outputs[row], preprocessing.truncates(item)) if row in outputs else item


def in_pytorch(original: Original, workload: Workload) -> Model:
    """An upstream model as it came."""
    return Model(original, backends.pytorch(Upstream(original.anatomy), workload), backends.PYTORCH, workload)


def as_source(saved: folder.Saved, path: Path) -> Original | Opaque:
    manifest, name = saved.manifest, os.fspath(path)
    if saved.encoder is None:
        return Opaque(
            manifest.stages[0].signature,
            name,
            manifest.preprocessing,
            manifest.labels,
            saved.stages[0].program.onnx,
        )
    scouts = tuple(scout.model for scout in saved.scouts)
    return Original(
        of_encoder(saved.encoder),
        name,
        None,
        manifest.preprocessing,
        manifest.labels,
        scouts,
        manifest.original,
    )


def _started(
    stages: list[folder.SavedStage], preferred: Runtime | None, runtimes: list[Runtime], workload: Workload
) -> list[BackendSelection]:
    """Each on the `preferred` runtime if that answers rightly, or else on the fastest that does."""
    workloads = [workload, *[later_workload(workload)] * (len(stages) - 1)]

    def on(choice: list[Runtime], number: int) -> BackendSelection:
        return select_backend(stages[number].program, choice, workloads[number], stages[number].probe)

    known, numbers = [one for one in runtimes if one == preferred], range(len(stages))
    # Most of a load is OpenVINO's compiling, on one core. A runtime that has no rival is not timed.
    with ThreadPoolExecutor() as pool:
        each = pool.map if preferred and preferred.backend == "openvino" else map
        races = list(each(partial(on, known), numbers))
    for number in numbers:
        if number and not races[number].runners:
            races[number] = on([races[0].winner], number)
        if not races[number].runners:
            races[number] = on(runtimes, number)
    return races


def open_folder(
    path: Path,
    batch_size: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    backend: str | None = None,
    retune: bool = False,
) -> tuple[Model, BackendSelection]:
    """Starts a saved model on the runtime that won on this machine, or finds the one that wins."""
    saved, tuning = folder.read_model(path), folder.read_tuning(path)
    return start_saved(saved, tuning, path, batch_size, threads, device, backend, retune)


def start_saved(
    saved: folder.Saved,
    tuning: folder.Tuning | None,
    path: Path,
    batch_size: int | None,
    threads: int | None,
    device: str | None,
    backend: str | None,
    retune: bool = False,
) -> tuple[Model, BackendSelection]:
    """As `open_folder`, for one that has been read."""
    if saved.encoder is None:
        if device not in (None, "cpu"):
            raise OptionError(
                f"{path} runs only on a CPU; for a GPU, load its {folder.WEIGHTS} into its own class"
            )
        device = "cpu"
    if batch_size is None and tuning:
        batch_size = tuning.workload.batch_size
    workload = Workload.of(batch_size, threads, device)
    here = tuning if tuning and not retune and tuning.machine == machine() else None
    if here:
        threads = threads or min(here.workload.threads, workload.threads)
        workload = replace(
            workload, threads=threads, device=workload.device if device else here.workload.device
        )
    runtimes = backends.available(
        workload, compiling=isinstance(saved.manifest.preprocessing, ImagePreprocessing)
    )
    if any(stage.encoder and stage.encoder.spec.gates for stage in saved.stages):
        # The shapes in a CUDA graph cannot depend on its inputs.
        runtimes = [runtime for runtime in runtimes if runtime.launch == "eager"]
    runtimes = [runtime for runtime in runtimes if saved.encoder is not None or runtime.backend != "pytorch"]
    if backend:
        names = dict.fromkeys(runtime.backend for runtime in runtimes)
        if backend not in names:
            raise OptionError(
                f"--runtime {backend} is not available on {workload.device}; use {' or '.join(names)}"
            )
        runtimes = [runtime for runtime in runtimes if runtime.backend == backend]
    tuned = here.runtime if here and here.workload.device == workload.device else None
    result, *races = _started(saved.stages, tuned, runtimes, workload)
    runner = result.runners[result.winner]
    if scouts := saved.scouts:
        later = [own.runners[own.winner] for own in races]
        for stage, started in zip(saved.stages[1:], later, strict=True):
            # An odd input out has a graph of its own, which no caller should have to wait for.
            started(stage.probe.batches(1)[0])
        runner = Cascade(scouts[0].model.spec.head.task, [runner, *later], [s.threshold for s in scouts])
    model = Model(as_source(saved, path), runner, result.winner, workload, saved)
    if retune:
        folder.write_tuning(path, folder.Tuning(machine(), workload, result.winner))
    return model, result
