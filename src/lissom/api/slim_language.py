"""`slim`, once the model turns out to be a causal language model."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lissom.api.result import Files, Result, new_files
from lissom.report import pages, text
from lissom.runtime import folder
from lissom.runtime.workload import Workload
from lissom.slimming.causal import pipeline
from lissom.slimming.causal.corpus import Texts
from lissom.slimming.causal.search import Aim, Plan
from lissom.slimming.clock import Clock
from lissom.training.crew import Crew

if TYPE_CHECKING:
    import torch

    from lissom.families.language import LanguageModel

KIND = "language model"
own_files = partial(folder.listed_files, KIND)


class LanguageResult(Result):
    """`model` and `tokenizer` are transformers' own. The model was saved, reloaded and checked."""

    def __init__(
        self, model: Any, tokenizer: Any, summary: dict[str, Any], printed: str, files: Files
    ) -> None:
        super().__init__(summary, printed, files, own_files)
        self.model, self.tokenizer = model, tokenizer


def slim_language(
    language: "LanguageModel",
    dtype: "torch.dtype",
    texts: Texts,
    aim: Aim,
    plan: Plan | None,
    workload: Workload,
    clock: Clock,
    crew: Crew,
    options: dict[str, Any],
) -> LanguageResult:
    place: Path
    with new_files() as (files, place):
        summary, decoder = pipeline.slim(
            language, dtype, texts, aim, plan, workload, place, clock, crew, options
        )
        headline = text.language_headline(summary)
        (place / folder.REPORT).write_text(
            pages.render("language.html", summary=summary, headline=headline), "utf-8"
        )
        listed = folder.write_listing(place, KIND, asdict(summary))
    printed = text.aligned([*headline, *(("Note", note) for note in summary.notes)])
    return LanguageResult(decoder.model, language.tokenizer, listed, printed, files)
