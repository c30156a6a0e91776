"""One run of `slim` on a classifier or embedder, from a prepared job to a checked folder and its summary."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lissom.compress.students.catalogue import Student
from lissom.errors import some
from lissom.nn import Encoder
from lissom.results import Attempt, EncoderSummary, Gain
from lissom.search import ablation, advice
from lissom.search.candidate import Candidate, Finalist, Proposal, describe_model
from lissom.search.certification import Choice, choose
from lissom.search.evaluator import Clock
from lissom.search.final_evaluation import first_passing
from lissom.search.job import Job
from lissom.search.levers import Levers
from lissom.search.plan import Plan, replay
from lissom.search.request import Request
from lissom.search.search import SEARCH_STOPS, search, stopped_early
from lissom.search.stage_budget import StageBudget
from lissom.search.stage_check import StageCheck
from lissom.search.stage_evaluator import StageEvaluator
from lissom.search.state import CASCADE, SearchState

_BY_ORIGINAL = "Met, by the original itself, whose bound is 0: nothing faster was certified on {:,} inputs."


class StageRun:
    """Searches as it is made, or replays a `plan`. `finish` then does the rest."""

    def __init__(
        self,
        job: Job,
        request: Request,
        levers: Levers,
        students: Sequence[Student],
        plan: Plan | None,
        clock: Clock,
    ) -> None:
        self.job, self._request, self._levers = job, request, levers
        self._budget = budget = StageBudget.of(request, job, CASCADE in levers.chosen)
        self._seconds = clock.seconds
        self._state = state = SearchState(
            StageEvaluator(job, budget, clock), levers.chosen, levers.named, levers.students
        )
        state.evaluator.compressor.students |= {one.name: one for one in students}
        self._strategies = [strategy(state) for strategy in levers.strategies]
        self._notes = [*job.original.notes]
        self._cut_short, self._replayed = False, replay(plan, state.evaluator) if plan else None
        if plan:
            return
        if shortage := advice.too_few_inputs(state):
            self._notes.append(shortage)
        else:
            self._search()

    @cached_property
    def _choice(self) -> Choice:
        if not (replayed := self._replayed):
            return choose(self._state)
        as_it_came = all(model.is_original for model in replayed.models)
        return Choice([], [replayed, *[Proposal(replayed.models, exact=True)] * as_it_came])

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
        if could_cut and not any(one.model.is_cut for one in state.candidates):
            self._notes.append("There was no time to try any cut; give more --minutes.")

    def finish(
        self, place: Path, options: dict[str, Any], hurried: Callable[[], bool]
    ) -> tuple[EncoderSummary, StageCheck]:
        """Leaves the model that passes the final check in `place`. If `hurried`, there is no ablation."""
        job, state, budget = self.job, self._state, self._budget
        state.evaluator.compressor.forget()
        final, check, failures = first_passing(
            self._choice.proposals,
            partial(StageCheck, state, self._request.keeps_original, place, self._seconds),
            lambda proposal: proposal.describe(job.module),
            budget,
            state.evaluator,
        )
        stages, unchecked = check.stages(), budget.unchecked(job)
        adaptation = check.adaptation(0 if hurried() else state.evaluator.seconds_left)
        # The report's layers, pictures and levers are those of the stage that answers most.
        main = check.models[check.main_stage]
        alone = next((one for one in state.candidates if one.model is main), None)
        explains = not (self._cut_short or hurried() or main.is_original)
        gains = ablation.gains(state, self._strategies, alone) if alone and explains else []
        attempts = [self._attempt(one, final, [one for one, _ in failures]) for one in state.candidates]
        if chosen := next(
            (one for one in self._choice.finalists if one.proposal is final and one.thresholds), None
        ):
            attempts.append(cascade := self._cascade_attempt(chosen, check.speed.slimmed.ms))
            gains += [Gain("Cascade", cascade.ms, cascade.agreement)] * bool(gains)
        summary = EncoderSummary(
            model=job.original.name,
            revision=job.original.revision,
            task=job.original.task,
            text=job.original.is_text,
            goal=str(budget),
            verdict=_BY_ORIGINAL.format(len(job.check.pool))
            if final.exact
            else budget.verdict(check.quality),
            limits=advice.limits(state, self._choice.certified) if self._choice.certified else [],
            stages=stages,
            students=check.students,
            unfamiliar=100 * float(check.routed.unfamiliar.mean()) if check.model.source.detector else None,
            altered=job.altered is not None,
            description=final.describe(job.module),
            quality=check.quality,
            speed=replace(check.speed, exported=None if hurried() else check.as_one_graph()),
            parameters=(final.parameters, job.parameters),
            preprocessing=str(job.original.preprocessing),
            data=job.use,
            unchecked_classes=unchecked,
            notes=[
                *self._notes,
                *state.notes,
                *(note for _, note in failures),
                *self._cautions(final, unchecked),
            ],
            levers_not_applicable=self._levers.not_applicable,
            layers=[] if main.is_student else ablation.layers(main.module, job.module),
            gains=gains,
            attempts=attempts,
            changes=list(ablation.changes(job, check.outputs).values()),
            adaptation=adaptation,
            trace=state.evaluator.trace,
            options=options,
            seconds=state.evaluator.seconds_spent,
        )
        return summary, check

    def _attempt(self, one: Candidate, final: Proposal, failed: list[Proposal]) -> Attempt:
        attempt = Attempt(
            describe_model(one.model, self.job.module),
            one.ms,
            one.quality.score,
            one.quality.agreement.value,
            one.divergence,
            None if self._budget.allowed is None else one.budget_used,
        )
        if final.models == (one.model,):
            return replace(attempt, role="chosen")
        lost = any(proposal.models == (one.model,) for proposal in failed)
        return replace(attempt, role="failed the final check") if lost else attempt

    def _cascade_attempt(self, chosen: Finalist, ms: float) -> Attempt:
        job = self.job
        outputs, split = chosen.steered(job.original.task)
        quality, divergence = (
            self._budget.assess(outputs, split),
            job.metric.divergence(outputs, split.outputs),
        )
        description = chosen.proposal.describe(job.module)
        return Attempt(
            description,
            ms,
            quality.score,
            quality.agreement.value,
            max(float(divergence), 1e-9),
            None,
            "chosen",
        )

    def _cautions(self, final: Proposal, unchecked: list[str]) -> list[str]:
        job, notes = self.job, []
        if job.altered:
            notes.append(
                "The original is so sure of this data that it was probably trained on it. So the bound "
                "holds on altered copies too, which are as hard for it as new inputs. With labels, an input "
                "that a pretrained student answers is not altered. Unseen inputs, as --eval-data, replace "
                "the copies."
            )
        if final.is_cut and not self._request.keeps_original:
            notes.append("The original is not in the folder, so inputs unlike the data get no safer answer.")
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
        if not (job.original.signature.named_outputs or final.exact):
            notes.append(
                "The budget was put on searching the original's vectors, so an index of them can stay."
                if self._request.keep_index
                else "This is a new model: embed stored items again, and do not mix old and new vectors."
            )
        if job.original.task == "classes" and len(job.classes) < len(job.original.classes):
            notes.append(
                f"The model knows only these {len(job.classes)} classes, and gives one of them for any input."
            )
        return notes
