"""A model on its runtime, ready to answer."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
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
from lissom.errors import DataError, ModelError, UnreadableError
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.results import Task
from lissom.runtime import folder, limits
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.cascade import Cascade
from lissom.runtime.graph import is_int8
from lissom.runtime.stage_use import Decided, passages
from lissom.runtime.workload import Workload


class Answer(NamedTuple):
    output: np.ndarray
    truncated: bool


class ServedModel:
    """A model on its runtime, with its preprocessing and labels."""

    def __init__(
        self,
        source: Model,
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
        return self.source.is_adaptive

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
        return is_int8(self.source.module)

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
        modules = [stage.module for stage in self.source.stages]
        if len(encoders := [one.dequantised() for one in modules if isinstance(one, Encoder)]) < len(modules):
            raise ModelError(
                f"{self.source.name} has no layers to report on; give an encoder that lissom slimmed"
            )
        return encoders

    def decide(self, batch: Batch) -> Decided:
        if isinstance(self.runner, Cascade):
            outputs, stages = (part.cpu() for part in self.runner.routed(batch))
        else:
            outputs, stages = self.runner(batch).cpu(), torch.zeros(batch_size(batch), dtype=torch.long)
        original = self.source.uncut or self.encoders[-1].spec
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
