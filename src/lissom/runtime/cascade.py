"""A cascade: a cheap model answers first, and an input that it is unsure of goes on to a stronger one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lissom.data.batch import Batch
from lissom.metrics.margins import margin
from lissom.results import Task
from lissom.runtime.backends import Runner
from lissom.runtime.workload import Workload

DECIDING: tuple[Task, ...] = ("classes", "multi-label")


def later_workload(workload: Workload) -> Workload:
    """A later stage gets about an eighth of each batch."""
    return replace(
        workload, batch_size=workload.streams * max(1, workload.batch_size // workload.streams // 8)
    )


@dataclass(frozen=True)
class Cascade:
    """Runs each stage on the inputs whose margin at the stage before was under its threshold."""

    task: Task
    runners: Sequence[Runner]
    thresholds: Sequence[float]
    effort: float = 1  # what they are multiplied by

    def __call__(self, batch: Batch) -> Tensor:
        return self.routed(batch)[0]

    def routed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The outputs (B, C), and the stage (B,) that gave each."""
        outputs = latest = self.runners[0](batch)
        rows = torch.arange(len(outputs), device=outputs.device)
        stages = torch.zeros_like(rows)
        for stage, threshold in enumerate(self.thresholds, 1):
            if not len(rows := rows[margin(self.task, latest) < self.effort * threshold]):
                break
            latest = self.runners[stage]({name: x[rows.to(x.device)] for name, x in batch.items()})
            outputs[rows], stages[rows] = latest, stage
        return outputs, stages
