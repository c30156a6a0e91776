"""A cascade: a cheap model answers first, and an input that it is unsure of goes on to a stronger one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lissom.data.batch import AnyBatch, as_array, at_length, lengths_of, like, rows_of, zeros_like
from lissom.metrics import novelty
from lissom.metrics.margins import margin
from lissom.models.interface import Signature
from lissom.results import Task
from lissom.runtime.backends import Runner
from lissom.runtime.workload import Workload

if TYPE_CHECKING:
    from torch import Tensor

DECIDING: tuple[Task, ...] = ("classes", "multi-label", "entities")


def later_workload(workload: Workload) -> Workload:
    """A later stage gets about an eighth of each batch."""
    return replace(
        workload, batch_size=workload.streams * max(1, workload.batch_size // workload.streams // 8)
    )


class Routed(NamedTuple):
    outputs: Any  # (B, ...) as the runners give them
    stages: np.ndarray  # (B,) the one that gave each
    unfamiliar: np.ndarray  # (B,)
    reached: np.ndarray  # (stages, B) whether each ran on each input


@dataclass(frozen=True)
class Cascade:
    """Runs each stage on the inputs whose margin at the stage before was under its threshold.

    An input that the `detector` finds unfamiliar goes straight to the last. It reads the first's features.
    """

    signature: Signature
    runners: Sequence[Runner]
    thresholds: Sequence[float] = ()
    detector: novelty.Detector | None = None
    effort: float = 1  # what the thresholds are multiplied by

    def __call__(self, batch: AnyBatch) -> Any:
        return self.routed(batch).outputs

    def routed(self, batch: AnyBatch) -> Routed:
        routed = self.route(lengths_of(batch), lambda runner, rows: runner(rows_of(batch, rows)))
        if self.signature.task == "entities":
            return routed._replace(outputs=at_length(routed.outputs, batch["input_ids"].shape[1]))
        return routed

    def route(self, lengths: np.ndarray, run: Callable[[Runner, np.ndarray], Any]) -> Routed:
        """For inputs of these `lengths` (B,). `run` gives a runner's outputs for some of their rows."""
        (task, shape), last = (self.signature.task, self.signature.shape), len(self.runners) - 1
        unfamiliar = self.detector.has_odd_length(lengths) if self.detector else np.zeros(len(lengths), bool)
        stages, reached = last * unfamiliar, np.zeros((last + 1, len(lengths)), bool)
        outputs: Any = None
        for stage, runner in enumerate(self.runners):
            if not len(rows := np.flatnonzero(stages == stage)):
                continue
            own, reached[stage, rows] = run(runner, rows), True
            if self.detector and not stage:
                features = novelty.parted(task, shape[-1], as_array(own))[1]
                unfamiliar[rows] |= self.detector.is_far(features)
                own = own[..., : shape[-1]] + 0  # a copy, without the features
            if stage < last and self.thresholds[stage]:
                stages[rows] += margin(task, as_array(own)) < self.effort * self.thresholds[stage]
            stages[unfamiliar] = last
            if task == "entities":
                # Padding may come first, so the longest text does not say how many places there are.
                places = max(own.shape[1], 0 if outputs is None else outputs.shape[1])
                own, outputs = at_length(own, places), None if outputs is None else at_length(outputs, places)
            if len(rows) == len(lengths):
                outputs = own
            else:
                outputs = zeros_like(own, len(lengths), *own.shape[1:]) if outputs is None else outputs
                outputs[rows] = like(own, outputs)
        assert outputs is not None
        return Routed(outputs, stages, unfamiliar, reached)


def composed(
    task: Task, outputs: Sequence[Tensor], thresholds: Sequence[float], given: Sequence[Tensor] = ()
) -> Tensor:
    """What a cascade answers (N, ...) for familiar inputs, from every stage's `outputs` for all of them.

    Or, of other rows that are `given` for each stage, those of the stage that answers.
    """
    answers = (given := given or outputs)[-1]
    for own, rows, threshold in reversed([*zip(outputs, given, thresholds, strict=False)]):
        if threshold:
            unsure = like(margin(task, as_array(own)) < threshold, rows)
            answers = answers.where(unsure.view(-1, *[1] * (own.ndim - 1)), rows)
        else:
            answers = rows
    return answers
