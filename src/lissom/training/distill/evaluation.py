"""Scoring a student against its teacher, on inputs that it was not trained on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lissom.data.batch import Batch, concatenated
from lissom.data.labels import UNLABELLED, Classes, match_labels
from lissom.metrics.language import PerplexityTally
from lissom.metrics.metric import Truth
from lissom.metrics.tasks import metric_of
from lissom.results import Perplexity, Quality, Task
from lissom.training.distill.feeds import FeedBatch


@dataclass(frozen=True)
class Scorer:
    task: Task
    classes: Classes
    by_token: bool  # whether the models predict the next token
    labelled: bool

    def assess(self, answers: Iterable[tuple[FeedBatch, Tensor, Tensor]]) -> Quality | Perplexity:
        """From each step, with the student's and the teacher's outputs."""
        if self.by_token:
            tally = PerplexityTally()
            for step, ours, theirs in answers:
                tally.add(*_on(step.student, ours), [(ours, theirs)])
            return tally.perplexity()
        steps, *sides = zip(
            *((step.labels, a.float().cpu(), b.float().cpu()) for step, a, b in answers), strict=True
        )
        named = [label if self.labelled else None for labels in steps for label in labels]
        ours, theirs = map(concatenated, sides)
        if self.task in ("classes", "multi-label", "regression"):
            ours, theirs = ours.flatten(0, -2), theirs.flatten(0, -2)
        classes, labels = match_labels(
            self.task, self.classes, named if len(named) == len(ours) else [None] * len(ours)
        )
        usable = np.count_nonzero(labels != UNLABELLED) > 1
        return metric_of(self.task, theirs, labels, classes.names, "cosine").assess(
            ours, Truth(theirs, labels if usable else None)
        )


def _on(batch: Batch, like: Tensor) -> tuple[Tensor, Tensor]:
    return batch["input_ids"].to(like.device), batch["attention_mask"].to(like.device)
