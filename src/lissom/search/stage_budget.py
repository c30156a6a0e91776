"""The budget of a classifier or an embedder: the bound on a model's loss, and the forecast of that bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lissom.compress.compressor import Compressed, Split
from lissom.errors import DataError, OptionError, some
from lissom.metrics import bounds, guards
from lissom.metrics.metric import Forecast, Metric, Truth
from lissom.results import Perplexity, Quality
from lissom.search import constants
from lissom.search.budget import Budget
from lissom.search.job import Job
from lissom.search.request import Request


def _bearable_changes(allowed: float, lost: float, count: float, confidence: float) -> float:
    """The percent of answers that may change and likely be certified, if this share of them is `lost`."""
    changes = np.linspace(0, allowed / lost, 200)
    fits = [bounds.expected_bound(lost * one, 100 * one, count, confidence) <= allowed for one in changes]
    return float(changes[fits].max(initial=0))


@dataclass(frozen=True)
class StageBudget(Budget):
    """By labels, a model is also held to a `floor`: the points that it may lose by the other measure."""

    metric: Metric
    by_labels: bool
    floor: float | None
    protected: tuple[str, ...]
    groups: int  # the independent inputs of the final check
    labelled_groups: int
    backed: bool  # whether near-ties can be passed on to the original, so no one stage need be certified

    @classmethod
    def of(cls, request: Request, job: Job, cascades: bool) -> StageBudget:
        check, metric = job.check, job.metric
        labelled = metric.scored(check.pool.labels)
        by_labels = request.takes_labels(metric.labelled_measure) and labelled.sum() >= max(
            2, min(constants.MIN_INPUTS / 4, len(labelled))
        )
        if request.max_drop is not None and not by_labels:
            raise OptionError("--max-drop needs labels and a model that they can score; use --min-agreement")
        allowed = request.allowed(metric.measure, by_labels)
        wording = f"{metric.measure} of at least {100 - allowed:g}"
        if by_labels:
            wording = f"at most {allowed:g} point{'s' * (allowed != 1)} of {metric.labelled_measure} lost"
        floor = constants.FLOOR * max(allowed, 1)
        budget = cls(
            allowed=allowed if request.by_quality else None,
            speedup=request.speedup,
            size=request.size,
            compute=request.compute,
            confidence=request.confidence,
            wording=wording,
            metric=metric,
            by_labels=bool(by_labels),
            floor=floor if by_labels and request.by_quality else None,
            protected=tuple(job.classes.names[job.classes.find(name)] for name in request.protect),
            groups=len(set(check.groups)),
            labelled_groups=len(set(check.groups[labelled])),
            backed=cascades and request.keeps_original,
        )
        if rare := set(budget.protected) & set(budget.unchecked(job)):
            raise DataError(
                f"there are too few inputs of {some(sorted(rare))} to protect it; add more of them"
            )
        return budget

    def _truth(self, split: Split) -> Truth:
        usable = self.by_labels and self.metric.scored(split.pool.labels).sum() > 1
        return split.truth if usable else split.truth.unlabelled

    def assess(self, outputs: Tensor, split: Split) -> Quality:
        return self.metric.assess(outputs, self._truth(split))

    def _changes(self, pooled: bool, scale: float = 1) -> float:
        """By the labelled inputs alone, or `pooled` with the others, for which a change counts as a loss."""
        share = self.labelled_groups / self.groups if pooled else 1
        lost = 1 - share * (1 - constants.NET_LOSS) if self.by_labels else 1
        count = self.groups if pooled else self.labelled_groups
        return _bearable_changes(self.allowed or 1, lost, scale * count, self.confidence)

    @property
    def _pools(self) -> bool:
        """Whether unlabelled inputs count in the bound. Only their number decides that, so it is one test."""
        if not self.by_labels:
            return True
        return self.metric.labelled_measure == "accuracy" and self._changes(True) >= self._changes(False)

    @property
    def checked_on(self) -> int:
        return self.groups if self._pools else self.labelled_groups

    def bearable_changes(self, scale: float = 1) -> float:
        """The percent of answers that may change, with the check `scale` times as large."""
        changes = self._changes(self._pools, scale)
        return min(changes, _bearable_changes(self.floor or 100, 1, scale * self.groups, self.confidence))

    def room(self, scale: float = 1) -> float:
        """The points of the budget that are left once a model that changes nothing has been bounded."""
        return (self.allowed or 0) - bounds.expected_bound(0, 0, scale * self.checked_on, self.confidence)

    def is_independent(self, model: Compressed) -> bool:
        """Whether data that the original memorised is a fair check of this model.

        If the model has none of the original's weights, such data only overstates the accuracy that it loses.
        """
        return self.by_labels and not all(step.inherits for step in model.steps)

    def bounded(self, checks: Sequence[tuple[Tensor, Split]], exact: bool = False) -> Quality:
        """The quality on the first of the `checks`, with the worst bound on any, unless it is `exact`."""
        quality, worst, unlabelled = self.assess(*checks[0]), -math.inf, -math.inf
        for own, split in checks:
            losses = changes = self.metric.losses(own, split.truth.unlabelled)
            if self.by_labels:
                unlabelled = max(unlabelled, bounds.upper_bound(changes, split.groups, self.confidence))
                losses = self.metric.losses(own, self._truth(split))
                losses = np.where(np.isnan(losses), changes, losses) if self._pools else losses
            worst = max(worst, bounds.upper_bound(losses, split.groups, self.confidence))
        if exact:
            worst, unlabelled = max(quality.loss.value, 0), 0
        return replace(
            quality,
            bound=worst,
            confidence=self.confidence,
            groups=self.labelled_groups if self.by_labels else self.groups,
            unlabelled_bound=unlabelled if self.by_labels else None,
        )

    def unproven(self, quality: Quality | Perplexity) -> str | None:
        assert isinstance(quality, Quality)
        if self.floor and (bound := quality.unlabelled_bound or 0) > self.floor:
            return f"may lose {bound:.1f} points of {self.metric.measure}, of {self.floor:g} allowed"
        return super().unproven(quality)

    def unchecked(self, job: Job) -> list[str]:
        """The classes in the data whose collapse the final check is too small to show."""
        *others, final = (
            self.assess(part.outputs, part).classes
            for part in (job.train, job.search, job.check)
            if len(part.pool)
        )
        checked = {row.name for row in final if row.original >= guards.MIN_CLASS_INPUTS}
        seen = {row.name for rows in (*others, final) for row in rows} | {*self.protected}
        return [name for name in dict.fromkeys(job.classes.names) if name in seen - checked]

    def used_by(self, outputs: Tensor, split: Split) -> float:
        """The share of the budget that a model should use, with a margin that grows as the data shrinks."""
        if self.allowed is None:
            return 0.0
        used = self._used(self.metric.forecast(outputs, self._truth(split)), self.allowed, self.checked_on)
        if not self.floor:
            return used
        return max(
            used, self._used(self.metric.forecast(outputs, split.truth.unlabelled), self.floor, self.groups)
        )

    def _used(self, forecast: Forecast, allowed: float, count: int) -> float:
        loss = forecast.loss + constants.CAUTION * math.sqrt(forecast.variance / count)
        if self.backed:
            return loss / max(allowed, 1e-9)
        least = bounds.expected_bound(0, 0, count, self.confidence)
        bound = bounds.expected_bound(loss, forecast.variance, count, self.confidence)
        return (bound - least) / max(allowed - least, 1e-9)

    def lost_classes(self, quality: Quality) -> list[str]:
        allowed = max(quality.loss.value, 0) if self.allowed is None else self.allowed
        return guards.collapsed(quality, allowed, self.protected)
