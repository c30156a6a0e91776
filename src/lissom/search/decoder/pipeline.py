"""One run of `slim` on a language model, from its texts to a checked checkpoint and its summary."""

import gc
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lissom.models import language as languages
from lissom.models.families.decoder import Decoder
from lissom.results import Generation, LanguageAttempt, LanguageSpeed, LanguageSummary
from lissom.runtime.in_pytorch import precision_name
from lissom.runtime.workload import versions
from lissom.search.budget import DecoderBudget
from lissom.search.decoder import strategy, throughput
from lissom.search.decoder.evaluator import DecoderCandidate, DecoderEvaluator, DecoderPlan
from lissom.search.final_evaluation import first_passing
from lissom.search.search import SEARCH_STOPS, stopped_early

# An original with more weights than this is not held beside the result, and is timed before it.
_MAX_BYTES_BESIDE = 1_000_000_000


class DecoderCheck:
    """Puts a candidate's checkpoint in `place`, or with none the original's, and loads it again."""

    compute = None

    def __init__(
        self,
        evaluator: DecoderEvaluator,
        budget: DecoderBudget,
        place: Path,
        candidate: DecoderCandidate | None,
    ) -> None:
        language, texts, size = evaluator.language, evaluator.texts.check, evaluator.workload.batch_size
        for file in place.iterdir():
            file.unlink()
        if candidate:
            shutil.copytree(candidate.place, place, copy_function=_linked, dirs_exist_ok=True)
        else:
            languages.save(evaluator.take_original(), language.tokenizer, place, language.dtype)
        self.prompts, beside = throughput.sample_prompts(texts), [evaluator.take_original()]
        self.originally_written, earlier = throughput.continuations(beside[0], self.prompts), []
        if throughput.weight_bytes(beside[0]) > _MAX_BYTES_BESIDE:
            earlier = throughput.measure_throughput([beside.pop()], texts, size)
        gc.collect()
        self.decoder = languages.reopened(place, evaluator.dtype, evaluator.workload.device)
        self.quality = budget.bounded(evaluator.check.perplexity(self.decoder), not candidate)
        self.size = candidate.size if candidate else 1
        self.before, self.after = (
            *earlier,
            *throughput.measure_throughput([*beside, self.decoder], texts, size),
        )
        # The original is as fast as itself, whatever the noise.
        self.speedup = self.before.seconds / self.after.seconds if candidate else 1


def _linked(source: str, target: str) -> None:
    """A checkpoint may not fit on the disk twice, and must stay where it is in case this place fails."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


class DecoderRun:
    """Searches as it is made, or replays a `plan`. `finish` then does the rest."""

    def __init__(self, evaluator: DecoderEvaluator, budget: DecoderBudget, plan: DecoderPlan | None) -> None:
        self._evaluator, self._budget, self._notes = evaluator, budget, list[str]()
        try:
            evaluator.replay(plan) if plan else strategy.search(evaluator, budget)
        except (*SEARCH_STOPS, OSError) as stop:
            if not evaluator.candidates:
                raise
            self._notes.append(stopped_early(stop))
        finalists = evaluator.candidates if plan else strategy.finalists(evaluator.candidates, budget)
        by_budget = budget.allowed is not None or (budget.size, budget.speedup) == (1, None)
        self._finalists = [*finalists, *[None] * (plan.outline == evaluator.whole if plan else by_budget)]

    def _certified(self) -> list[DecoderCandidate | None]:
        """The smaller of two finalists is tested only if the safer passes, so they count as one test."""
        evaluator, finalists = self._evaluator, self._finalists
        if self._budget.allowed is None or len(finalists) < 3 or not (safer := finalists[1]):
            return finalists
        with evaluator.traced("Certifying", self._describe(safer)):
            evaluator.take_original()
            gc.collect()
            decoder = languages.reopened(safer.place, evaluator.dtype, evaluator.workload.device)
            quality = self._budget.bounded(evaluator.check.perplexity(decoder), False)
        return finalists[2:] if self._budget.unproven(quality) else finalists

    def _describe(self, candidate: DecoderCandidate | None) -> str:
        return candidate.plan.outline.describe(self._evaluator.whole) if candidate else "uncut"

    def finish(self, place: Path, options: dict[str, Any]) -> tuple[LanguageSummary, Decoder]:
        """Leaves the checkpoint that passes the final check in `place`, and returns it, loaded from there."""
        evaluator = self._evaluator
        language = evaluator.language
        workload = evaluator.workload
        takes = evaluator.texts.train.preprocessing
        final, check, failures = first_passing(
            self._certified(),
            partial(DecoderCheck, evaluator, self._budget, place),
            self._describe,
            self._budget,
            evaluator,
        )
        notes, failed = [*self._notes, *(note for _, note in failures)], [one for one, _ in failures]
        if not final:
            notes.append(
                "No cut stayed within the budget, so this is the original; "
                "loosen it, or give more data or --minutes."
            )
        else:
            notes.append(
                "The model is now specialised to texts like these, and will be worse at everything else."
            )
            if final.plan.outline.experts < evaluator.whole.experts:
                notes.append(
                    "Fewer experts save memory, and little time: each token still runs as many of them."
                )
        spelt = (
            partial(language.tokenizer.decode, clean_up_tokenization_spaces=False)
            if language.tokenizer
            else str
        )
        written = zip(
            check.prompts,
            check.originally_written,
            throughput.continuations(check.decoder, check.prompts),
            strict=True,
        )
        runtime = f"PyTorch {precision_name(evaluator.dtype)}"
        ratio = check.before.seconds / check.after.seconds
        summary = LanguageSummary(
            model=language.name,
            revision=language.revision,
            goal=str(self._budget),
            verdict=self._budget.verdict(check.quality),
            description=self._describe(final),
            quality=check.quality,
            speed=LanguageSpeed(
                workload.batch_size,
                workload.threads,
                workload.hardware,
                runtime,
                check.before,
                check.after,
                ratio,
            ),
            parameters=(check.decoder.model.num_parameters(), evaluator.parameters),
            preprocessing=str(takes),
            data=evaluator.use,
            notes=[*notes, *evaluator.use.notes(takes)],
            attempts=[
                LanguageAttempt(
                    self._describe(one),
                    one.size,
                    one.when_cut.loss.value,
                    one.quality.loss.value,
                    one.plan.taken,
                    "chosen" if one is final else "failed the final check" if one in failed else "tried",
                )
                for one in evaluator.candidates
            ],
            generations=[Generation(*map(spelt, sample)) for sample in written],
            plan=asdict(
                final.plan if final else DecoderPlan(evaluator.whole, evaluator.tokens, 0, 0, evaluator.seed)
            ),
            kept=final.kept if final else {},
            provenance={"data_fingerprint": evaluator.texts.fingerprint, "versions": versions()},
            trace=evaluator.trace,
            options=options,
            seconds=evaluator.seconds_spent,
        )
        return summary, check.decoder
