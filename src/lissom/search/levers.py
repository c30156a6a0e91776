"""Which levers a search may use."""

from collections.abc import Sequence
from dataclasses import dataclass

from lissom.errors import OptionError
from lissom.nn import EncoderSpec
from lissom.runtime.cascade import DECIDING

CUTTING = ("resolution", "tokens", "heads", "neurons")
ADAPTIVE = ("gates", "escalation")
ALL = (*CUTTING, "int8", *ADAPTIVE)


@dataclass(frozen=True)
class Levers:
    """If the user `named` them, one that cannot be used is an error, and the adaptive ones are preferred."""

    chosen: frozenset[str] = frozenset(ALL) - {"gates"}
    named: bool = False

    @classmethod
    def of(cls, names: Sequence[str] | str | None, adaptive: bool, by_compute: bool) -> "Levers":
        if names is None and not by_compute:
            return cls(frozenset(ALL)) if adaptive else cls()
        words = ["gates"] if names is None else names.split(",") if isinstance(names, str) else names
        chosen = frozenset(word.strip().lower() for word in words)
        if not chosen or not chosen <= set(ALL):
            raise OptionError(f"--levers takes some of {','.join(ALL)}, not {','.join(words)!r}")
        if by_compute and chosen - {"int8"} != {"gates"}:
            raise OptionError("--compute is a budget for gates; use --levers gates or gates,int8")
        if chosen == {"escalation"}:
            raise OptionError("escalation needs a cheaper model to go first; name a lever that makes one too")
        return cls(chosen, named=True)

    def __contains__(self, name: str) -> bool:
        return name in self.chosen

    @property
    def cut(self) -> bool:
        return not self.chosen.isdisjoint(CUTTING)

    def for_model(self, spec: EncoderSpec, by_quality: bool) -> "Levers":
        """Without those that do not apply."""
        unfit = {}
        if not spec.can_be_gated:
            unfit["gates"] = "a plain ViT or a text encoder whose tokens were not reduced before"
        if spec.head.task not in DECIDING or not by_quality:
            unfit["escalation"] = "a classifier, and a budget of --max-drop or --min-agreement"
        if self.named and (refused := self.chosen & unfit.keys()):
            raise OptionError(f"--levers {min(refused)} needs {unfit[min(refused)]}; leave it out")
        return Levers(self.chosen - unfit.keys(), self.named)
