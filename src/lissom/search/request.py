"""What the user asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lissom.errors import OptionError
from lissom.results import Measure

DEFAULT_DROP, DEFAULT_AGREEMENT, DEFAULT_PERPLEXITY_RISE, DEFAULT_CONFIDENCE = 1.0, 95.0, 10.0, 90.0
_DEFAULTS: dict[Measure, float] = {
    # A point cost a pruned MiniLM 0.85 points of nDCG@10 on other articles, and e5-small-v2 under 0.1.
    "neighbours kept": 98.5,
    # Its gains are the original's chances of relevance, so a point is about a true one.
    "ranking kept": 99,
}


@dataclass(frozen=True)
class Request:
    """The budget options, as given."""

    max_drop: float | None = None
    min_agreement: float | None = None
    speedup: float | None = None
    size: float | None = None
    protect: Sequence[str | int] = ()
    keep_index: bool = False
    compute: float | None = None
    confidence: float = DEFAULT_CONFIDENCE
    no_fallback: bool = False

    def __post_init__(self) -> None:
        for option, value, low, high in (
            ("max-drop", self.max_drop, 0, 100),
            ("min-agreement", self.min_agreement, 2, 100),
            ("speedup", self.speedup, 1, math.inf),
            ("size", self.size, 0.001, 1),
            ("compute", self.compute, 0.05, 1),
            ("confidence", self.confidence, 50, 99.99),
        ):
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise OptionError(f"--{option} must be {bounds}, not {value:g}")
        budgets = self.max_drop, self.min_agreement, self.compute, self.speedup or self.size
        if sum(budget is not None for budget in budgets) > 1:
            raise OptionError(
                "give just one of --max-drop, --min-agreement, --compute, and --speedup or --size"
            )

    @property
    def by_quality(self) -> bool:
        return not (self.speedup or self.size or self.compute)

    @property
    def keeps_original(self) -> bool:
        """Whether the original may be a stage. It would break a budget on size."""
        return not (self.no_fallback or self.size)

    def takes_labels(self, measure: Measure | None) -> bool:
        """For a metric that has this `measure` by labels."""
        return self.min_agreement is None and not (self.keep_index and measure != "nDCG@10")

    @property
    def vector_measure(self) -> Measure:
        """An embedder's, without labels."""
        return "recall" if self.keep_index else "neighbours kept" if self.min_agreement is None else "cosine"

    def allowed(self, measure: Measure, by_labels: bool) -> float:
        """The points that may be lost, by a metric that has this `measure` without labels."""
        if by_labels:
            return DEFAULT_DROP if self.max_drop is None else self.max_drop
        return 100 - (self.min_agreement or _DEFAULTS.get(measure, DEFAULT_AGREEMENT))
