"""One run of `slim` on a classifier or embedder, from a prepared job to a checked folder and its summary."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lissom.errors import some
from lissom.nn import Encoder
from lissom.results import Attempt, EncoderSummary
from lissom.search import ablation, constants
from lissom.search.budget import StageBudget
from lissom.search.candidate import Proposal
from lissom.search.evaluator import Clock
from lissom.search.final_evaluation import first_passing
from lissom.search.job import Job
from lissom.search.levers import Levers
from lissom.search.plan import Plan, replay
from lissom.search.search import SEARCH_STOPS, finalists, search, stopped_early
from lissom.search.stage_check import StageCheck
from lissom.search.stage_evaluator import StageEvaluator
from lissom.search.state import SearchState


class StageRun:
    """Searches as it is made, or replays a `plan`. `finish` then does the rest."""

    def __init__(
        self, job: Job, budget: StageBudget, levers: Levers, plan: Plan | None, clock: Clock
    ) -> None:
        self.job = job
        self._budget = budget
        self._levers = levers
        self._timing_seconds = 0.015 * clock.seconds
        self._state = state = SearchState(StageEvaluator(job, budget, clock), levers.chosen, levers.named)
        self._strategies = [strategy(state) for strategy in levers.strategies]
        self._notes = [*job.original.notes]
        self._cut_short = False
        if plan:
            replayed = replay(plan, state.evaluator)
            as_it_came = not any(step.calibrates or step.cuts for steps in plan.stages for step in steps)
            self._finalists = [replayed, *[Proposal(replayed.models, exact=True)] * as_it_came]
            return
        if min(len(job.search.pool), len(job.check.pool)) < constants.MIN_INPUTS / 4:
            self._notes.append(
                f"Nothing was cut: it takes {constants.MIN_INPUTS} inputs to check a cut, "
                "and hundreds to cut much."
            )
        else:
            self._search()
        self._finalists = finalists(state)

    def _search(self) -> None:
        state = self._state
        try:
            search(state, self._strategies)
        except SEARCH_STOPS as stop:
            if not state.candidates and not isinstance(stop, KeyboardInterrupt):
                raise
            self._cut_short = True
            self._notes.append(stopped_early(stop))
            return
        could_cut = self._budget.allowed is not None and any(one.time_share for one in self._strategies)
        if could_cut and not any(one.proposal.is_cut for one in state.candidates):
            self._notes.append("There was no time to try any cut; give more --minutes.")

    def finish(
        self, place: Path, options: dict[str, Any], hurried: Callable[[], bool]
    ) -> tuple[EncoderSummary, StageCheck]:
        """Leaves the model that passes the final check in `place`. If `hurried`, there is no ablation."""
        job, state, budget = self.job, self._state, self._budget
        final, check, failures = first_passing(
            self._finalists,
            partial(StageCheck, job, budget, place, self._timing_seconds),
            lambda proposal: proposal.describe(job.module),
            budget,
            state.evaluator,
        )
        chosen = next((one for one in state.candidates if one.proposal is final), None)
        adaptation = check.adaptation()
        unchecked = budget.unchecked(job)
        failed = [one for one, _ in failures]
        explains = not (self._cut_short or hurried())
        gains = ablation.gains(state, self._strategies, chosen) if chosen and explains else []
        attempts = [
            Attempt(
                one.proposal.describe(job.module),
                one.ms,
                one.quality.score,
                one.quality.agreement.value,
                one.divergence,
                None if budget.allowed is None else one.budget_used,
                "chosen"
                if one is chosen
                else "failed the final check"
                if one.proposal in failed
                else "tried",
            )
            for one in state.candidates
        ]
        summary = EncoderSummary(
            model=job.original.name,
            revision=job.original.revision,
            task=job.original.task,
            text=job.original.is_text,
            goal=str(budget),
            description=final.describe(job.module),
            quality=check.quality,
            speed=check.speed,
            parameters=(final.parameters, job.parameters),
            preprocessing=str(job.original.preprocessing),
            data=job.use,
            unchecked_classes=unchecked,
            notes=[*self._notes, *(note for _, note in failures), *self._cautions(final, unchecked)],
            levers_not_applicable=self._levers.not_applicable,
            layers=ablation.layers(final.models[-1].module, job.module),
            gains=gains,
            attempts=attempts,
            changes=list(ablation.changes(job, check.outputs).values()),
            adaptation=adaptation,
            trace=state.evaluator.trace,
            options=options,
            seconds=state.evaluator.seconds_spent,
        )
        return summary, check

    def _cautions(self, final: Proposal, unchecked: list[str]) -> list[str]:
        job, notes = self.job, []
        encoders = [model.module for model in final.models if isinstance(model.module, Encoder)]
        if not job.original.anatomy and (unused := self._levers.not_applicable):
            notes.append(f"These levers do not apply to this model: {', '.join(unused)}.")
        if any(gates.attention for model in encoders for gates in model.spec.gates):
            notes.append(
                "Only PyTorch skips single heads: model.onnx, on any runtime, computes and masks them."
            )
        if unchecked:
            names = some(name.split(",")[0] if job.classes.wordnet else name for name in unchecked)
            notes.append(f"Too few inputs to check these classes one by one: {names}.")
        notes += job.use.notes(job.original.preprocessing)
        if not job.original.signature.named_outputs:
            notes.append(
                "The budget was put on searching the original's vectors, so an index of them can stay."
                if job.metric.measure == "recall"
                else "This is a new model: embed stored items again, and do not mix old and new vectors."
            )
        if len(job.classes) < len(job.original.classes):
            notes.append(
                f"The model knows only these {len(job.classes)} classes, and gives one of them for any input."
            )
        return notes
