"""What was done to a model, in enough detail to do it again."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lissom.compress.compressor import Compressed, Step, TrainingStep
from lissom.errors import BudgetError, OptionError, first_line
from lissom.runtime import folder
from lissom.runtime.backends import Runtime
from lissom.search.candidate import Proposal
from lissom.search.stage_evaluator import StageEvaluator


@dataclass(frozen=True)
class Plan:
    stages: tuple[tuple[Step, ...], ...]
    thresholds: tuple[float, ...]
    seed: int
    inputs: int  # how many of the data were drawn
    teacher: Runtime  # where the original's outputs came from

    def to_json(self) -> dict[str, Any]:
        stages = [[{"step": type(step).__name__, **asdict(step)} for step in steps] for steps in self.stages]
        return asdict(self) | {"stages": stages}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Plan:
        content = _from_rounds(content) if "rounds" in content else content
        stages = tuple(
            tuple(folder.parse(Step.kinds[step["step"]], step) for step in steps)
            for steps in content["stages"]
        )
        plan = replace(folder.parse(cls, content | {"stages": []}), stages=stages)
        if len(plan.thresholds) != len(stages) - 1:
            raise ValueError("each stage but the last needs a threshold")
        return plan


def _from_rounds(old: dict[str, Any]) -> dict[str, Any]:
    """Migrates the plan of a folder of format 3 or less."""
    steps: list[dict[str, Any]] = [] if old["rounds"] else [{"step": "SkipUnused"}]
    for one in old["rounds"]:
        training = {"step": "TrainGates" if one.get("compute") else "Distill", **one}
        steps += [{"step": "Prune", "shape": one["shape"]}, training]
    steps += [{"step": "ShiftGates", "compute": old.get("compute")}] * bool(old.get("compute"))
    steps += [{"step": "Quantize"}] * old["int8"]
    if not (earlier := old.get("earlier")):
        return old | {"stages": [steps], "thresholds": []}
    return old | {
        "stages": [*_from_rounds(earlier["plan"])["stages"], steps],
        "thresholds": [earlier["threshold"]],
    }


def read_plan[Parsed](path: Path, file: str, parse: Callable[[Any], Parsed]) -> Parsed:
    """The plan in an output folder, in the `file` of one that holds it, or in a file of its own."""
    try:
        content = json.loads((path / file if path.is_dir() else path).read_bytes())
        return parse(content.get("plan", content))
    except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
        raise OptionError(
            f"cannot use --plan {path} ({first_line(error)}); give an earlier run's {file}"
        ) from error


def replay(plan: Plan, evaluator: StageEvaluator) -> Proposal:
    def remade(steps: tuple[Step, ...]) -> Compressed:
        model = evaluator.compressor.original
        for number, step in enumerate(steps, 1):
            if not step.fits(model.module):
                raise OptionError("the --plan does not fit this model; give one that was made for it")
            if step.calibrates and not len(evaluator.job.train.pool):
                raise BudgetError(
                    "there are too few inputs to replay this --plan; give the data that it was made with"
                )
            evaluator.announce(f"Replaying the plan (step {number} of {len(steps)})")
            model = (
                evaluator.retrain(model, step)
                if isinstance(step, TrainingStep)
                else evaluator.apply(model, step)
            )
        return model

    return Proposal(tuple(map(remade, plan.stages)), plan.thresholds)
