"""One run of `slim` on a language model, from its texts to a checked checkpoint and its summary."""

import gc
import math
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lissom.compress.decoder.corpus import Texts
from lissom.errors import BudgetError, ModelError
from lissom.models import language as languages
from lissom.models.families.decoder import Decoder
from lissom.models.language import LanguageModel
from lissom.results import Generation, LanguageAttempt, LanguageSpeed, LanguageSummary, Perplexity
from lissom.runtime.backends import precision_name
from lissom.runtime.workload import Workload, versions
from lissom.search.clock import SEARCH_STOPS, Clock, stopped_early
from lissom.search.decoder import throughput
from lissom.search.decoder.evaluator import Aim, Attempt, Plan, Search
from lissom.training.processes import ProcessGroup

# A cut never adds work, but the two models are timed one after the other, and a machine drifts.
_DRIFT = 0.8


def _shortlist(search: Search, aim: Aim, replayed: bool) -> list[Attempt]:
    """The best that is expected to meet the aim, and one safer."""
    attempts = search.attempts
    if replayed:
        return attempts
    if aim.rise is None:
        fitting = [one for one in attempts if (one.speedup or 1) >= 0.97 * (aim.speedup or 1)]
        return sorted(fitting, key=lambda one: one.quality.divergence)[:2]
    fitting = [one for one in attempts if search.cautious_rise(one) <= math.log1p(aim.rise / 100)]
    return sorted(fitting, key=lambda one: one.size)[:2]


def _objection(aim: Aim, quality: Perplexity, speedup: float, size: float) -> str | None:
    if aim.rise is not None and not quality.loss.value <= aim.rise + 1e-6:
        return f"raised perplexity by {quality.loss.value:.1f}%"
    if speedup < (aim.speedup or _DRIFT):
        return f"was {speedup:.2f}x as fast as the original"
    return f"had {size:.0%} of the parameters" if size > (aim.size or 1) else None


def search(
    language: LanguageModel,
    dtype: torch.dtype,
    texts: Texts,
    aim: Aim,
    plan: Plan | None,
    workload: Workload,
    clock: Clock,
    processes: ProcessGroup,
    seed: int,
) -> tuple[Search, list[str]]:
    """Searches, or replays `plan`. Also gives notes for the summary."""
    if getattr(language.config, "quantization_config", None):
        raise ModelError(f"{language.name} is quantised; slim its bf16 release, and quantise the result")
    search = Search(language, dtype, texts, workload, seed, clock, processes)
    try:
        search.replay(plan) if plan else search.run(aim)
    except (*SEARCH_STOPS, OSError) as stop:
        if not search.attempts:
            raise
        return search, [stopped_early(stop)]
    return search, []


def finish(
    search: Search,
    notes: list[str],
    dtype: torch.dtype,
    aim: Aim,
    plan: Plan | None,
    place: Path,
    options: dict[str, Any],
) -> tuple[LanguageSummary, Decoder]:
    """Leaves the checkpoint that passes the final check in `place`, and returns it, loaded from there."""
    language, texts, workload, clock, notes = (
        search.language,
        search.texts,
        search.workload,
        search.clock,
        [*notes],
    )
    clock.announce("Timing the original")
    original, prompts = search.take_original(), throughput.sample_prompts(texts.check)
    written, before = (
        throughput.continuations(original, prompts),
        throughput.measure_throughput(original, texts.check, workload.batch_size),
    )
    del original

    failures: dict[Path, str] = {}
    may_stay_uncut = (
        plan.outline == search.whole if plan else aim.rise is not None or (aim.size, aim.speedup) == (1, None)
    )
    for attempt in [*_shortlist(search, aim, bool(plan)), *[None] * may_stay_uncut]:
        clock.announce("Reloading and checking")
        for file in place.iterdir():
            file.unlink()
        if attempt is None:
            languages.save(search.open(), language.tokenizer, place, language.dtype)
        for file in attempt.place.iterdir() if attempt else ():
            shutil.move(file, place)
        saved = LanguageModel.find(place)
        assert saved
        gc.collect()
        decoder = saved.open(dtype, workload.device)
        quality, after = (
            search.check.perplexity(decoder),
            throughput.measure_throughput(decoder, texts.check, workload.batch_size),
        )
        if attempt is None or not (
            objection := _objection(aim, quality, before.seconds / after.seconds, attempt.size)
        ):
            break
        failures[attempt.place] = objection
        notes.append(
            f"A model ({attempt.plan.outline.describe(search.whole)}) {objection} in the final check."
        )
        decoder.blocks.to("meta")  # frees them before the next model is read
    else:
        reason = f"the best one {next(iter(failures.values()))}" if failures else "none came close"
        raise BudgetError(f"no model was found with {aim}: {reason}; ask for less, or give more --minutes")

    if attempt:
        notes.append(
            "The model is now specialised to texts like these, and will be worse at everything else."
        )
        if attempt.plan.outline.experts < search.whole.experts:
            notes.append("Fewer experts save memory, and little time: each token still runs as many of them.")
    else:
        notes.append(
            "No cut stayed within the budget, so this is the original; "
            "loosen it, or give more data or --minutes."
        )
    final = attempt.plan if attempt else Plan(search.whole, search.tokens, 0, 0, search.seed)
    spelt = (
        partial(language.tokenizer.decode, clean_up_tokenization_spaces=False) if language.tokenizer else str
    )
    summary = LanguageSummary(
        model=language.name,
        revision=language.revision,
        goal=str(aim),
        description=final.outline.describe(search.whole),
        quality=quality,
        speed=LanguageSpeed(
            workload.batch_size,
            workload.threads,
            workload.hardware,
            f"PyTorch {precision_name(dtype)}",
            before,
            after,
            before.seconds / after.seconds,
        ),
        parameters=(decoder.model.num_parameters(), search.parameters),
        preprocessing=str(texts.train.preprocessing),
        data=search.use,
        notes=[*notes, *search.use.notes(texts.train.preprocessing)],
        attempts=[
            LanguageAttempt(
                one.plan.outline.describe(search.whole),
                one.size,
                one.when_cut.loss.value,
                one.quality.loss.value,
                one.plan.taken,
                "chosen"
                if one is attempt
                else "failed the final check"
                if one.place in failures
                else "tried",
            )
            for one in search.attempts
        ],
        generations=[
            Generation(*map(spelt, sample))
            for sample in zip(prompts, written, throughput.continuations(decoder, prompts), strict=True)
        ],
        plan=asdict(final),
        kept=attempt.kept if attempt else {},
        provenance={"data_fingerprint": texts.fingerprint, "versions": versions()},
        options=options,
        seconds=clock.elapsed,
    )
    return summary, decoder
