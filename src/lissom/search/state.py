"""What the strategies share, and what a strategy is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from lissom.compress.compressor import Compressed, Step
from lissom.compress.shape import SkipUnused
from lissom.models.model import Model
from lissom.search.candidate import Candidate
from lissom.search.stage_evaluator import StageEvaluator

CASCADE = "escalation"  # the lever that no one strategy has


class SearchState:
    """The candidates so far. It is whole after each one, so a search can be stopped at any point."""

    def __init__(
        self,
        evaluator: StageEvaluator,
        levers: Collection[str],
        named: bool = False,
        students: Sequence[object] | None = None,
    ) -> None:
        self.evaluator, self.job, self.budget = evaluator, evaluator.job, evaluator.budget
        self.levers, self.named = levers, named  # those that may be used, and whether the user named them
        self.students = students  # the user's own, in place of the listed ones
        self.candidates: list[Candidate] = []
        self.notes: list[str] = []  # for the summary
        self.original = evaluator.compressor.original
        self.uncut = evaluator.apply(self.original, SkipUnused())
        self.best = self.original  # the float model that later strategies build on
        self.finishing: tuple[Step, ...] = ()  # what every model goes through last

    def add(self, model: Compressed, *steps: Step, **predicted: float) -> Candidate:
        """Finishes and measures a model, after any `steps`."""
        self.candidates.append(self.evaluator.evaluate(model, (*steps, *self.finishing), predicted))
        return self.candidates[-1]

    @property
    def finished_uncut(self) -> Candidate:
        """The original, once it is finished as every model is."""
        return next(one for one in self.candidates if one.model.steps == (*self.uncut.steps, *self.finishing))

    @property
    def ms_to_beat(self) -> float:
        fitting = (one.ms for one in self.candidates if one.budget_used <= 1 and not one.model.is_student)
        return min(fitting, default=self.job.baseline.teacher_ms)

    def constraint_ratio(self, candidate: Candidate) -> float:
        return float(self.budget.constraint_ratio(candidate.speedup, candidate.size, candidate.budget_used))


class Strategy(ABC):
    """A source of candidates. It proposes steps, and leaves making and measuring them to the evaluator."""

    levers: ClassVar[tuple[str, ...]]  # as `--levers` names them
    adaptive: ClassVar = False  # whether it is tried only with `--adaptive`, or by name
    shrinks: ClassVar = False  # whether it removes parameters
    replaces: ClassVar = False  # whether it makes other models, rather than cuts of the original
    time_share: ClassVar[float] = 1  # for `propose`, beside the others'

    def __init__(self, state: SearchState) -> None:
        self.state, self.evaluator, self.job, self.budget = state, state.evaluator, state.job, state.budget

    @classmethod
    @abstractmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        """For each of its levers that does not apply to this model, what it needs."""

    def propose_quickly(self) -> None:  # noqa: B027 - optional
        """Adds candidates that need no training. These come first, so even a short run has them."""

    def propose(self) -> None:  # noqa: B027 - optional
        """Adds candidates in its share of the time."""

    def propose_first_stage(self, thorough: bool) -> None:  # noqa: B027 - optional
        """Adds a candidate that is too cheap to trust alone, if that takes more than `propose` does."""

    @property
    def trains_first_stage(self) -> bool:
        """Whether it has one that is worth the time, given the candidates so far."""
        return False

    def ablation(self, final: Compressed) -> Iterator[tuple[str, Compressed]]:
        """Float models with one more of its levers each, on the way to `final`, by the lever's title."""
        return iter(())
