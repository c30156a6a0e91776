"""Which levers a search may use, and so which strategies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lissom.errors import BudgetError, OptionError
from lissom.models.model import Model
from lissom.runtime.cascade import DECIDING
from lissom.search.request import Request
from lissom.search.state import CASCADE, Strategy
from lissom.search.strategies import STRATEGIES

STUDENTS = "students"
ALL = (*dict.fromkeys(lever for strategy in STRATEGIES for lever in strategy.levers), CASCADE)
_OPTIONAL = frozenset(lever for strategy in STRATEGIES if strategy.adaptive for lever in strategy.levers)


@dataclass(frozen=True)
class Levers:
    """If the user `named` them, an adaptive one that cannot be used is an error, and those are preferred."""

    chosen: frozenset[str]
    named: bool = False
    strategies: tuple[type[Strategy], ...] = ()
    not_applicable: dict[str, str] = field(default_factory=dict)  # what each of those needs
    students: tuple[object, ...] | None = None  # the user's own, in place of the listed ones

    @classmethod
    def of(cls, names: Sequence[str] | str | None, adaptive: bool, by_compute: bool) -> Levers:
        if names is None and not by_compute:
            return cls(frozenset(ALL) if adaptive else frozenset(ALL) - _OPTIONAL)
        words = ["gates"] if names is None else names.split(",") if isinstance(names, str) else names
        chosen = frozenset(word.strip().lower() for word in words)
        if not chosen or not chosen <= set(ALL):
            raise OptionError(f"--levers takes some of {','.join(ALL)}, not {','.join(words)!r}")
        if by_compute and chosen - {"int8"} != {"gates"}:
            raise OptionError("--compute is a budget for gates; use --levers gates or gates,int8")
        if chosen == {CASCADE}:
            raise OptionError("escalation needs a cheaper model to go first; name a lever that makes one too")
        return cls(chosen, named=True)

    def with_students(self, given: object) -> Levers:
        """`given` is "auto", "none", or some models: a sequence, or names between commas."""
        if isinstance(given, str):
            given = [name.strip() for name in given.split(",") if name.strip()]
        named = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
        if named == ("auto",):
            return self
        if named in ((), ("none",)):
            return replace(self, chosen=self.chosen - {STUDENTS})
        if "auto" in named or "none" in named:
            raise OptionError("--students takes auto, none, or the names of models, and not a mix of those")
        return replace(self, chosen=self.chosen | {STUDENTS}, students=named)

    @property
    def default_minutes(self) -> float:
        return 30 if self.chosen & _OPTIONAL else 15

    def for_model(self, model: Model, request: Request, ranks: bool = False) -> Levers:
        """Those that apply to this model and budget, with the strategies that use them."""
        needs, usable, strategies = dict[str, str](), set[str](), []
        for strategy in STRATEGIES:
            if wanted := self.chosen.intersection(strategy.levers):
                needs |= (obstacles := strategy.obstacles(model))
                usable |= (own := wanted - obstacles.keys())
                strategies += [strategy] * bool(own)
        if (model.task in DECIDING or ranks) and request.by_quality:
            usable |= self.chosen & {CASCADE}
        needs[CASCADE] = "a classifier, tagger or reranker, and a budget of --max-drop or --min-agreement"
        unusable = {lever: needs[lever] for lever in ALL if lever in self.chosen - usable}
        if self.named and (refused := unusable.keys() & {CASCADE, *_OPTIONAL}):
            raise OptionError(f"--levers {min(refused)} needs {unusable[min(refused)]}; leave it out")
        if self.students and STUDENTS in unusable:
            raise OptionError(f"--students needs {unusable[STUDENTS]}; leave it out")
        if (request.size or 1) < 1 and not any(strategy.shrinks for strategy in strategies):
            raise BudgetError(
                f"--size {request.size:g} is out of reach: no lever removes any of this model; drop it"
            )
        return Levers(frozenset(usable), self.named, tuple(strategies), unusable, self.students)
