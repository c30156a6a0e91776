"""`slim`: make a model faster, within a budget."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lissom.api.load import LoadedModel, Overrides, PathLike, open_original
from lissom.api.outputs import Inputs, checked_folder
from lissom.api.result import ModelResult, in_new_folder
from lissom.api.subjects import Reading, find_language_model, refuse_given
from lissom.compress.decoder.corpus import read_texts
from lissom.data.images import ImagePreprocessing
from lissom.data.sources import TableOptions, source_for
from lissom.errors import OptionError
from lissom.nn import PatchSpec
from lissom.nn.survivors import surviving_patches
from lissom.report import figures, pages
from lissom.report.progress import showing_progress
from lissom.runtime.interrupts import Interrupts
from lissom.runtime.workload import Workload, torch_threads
from lissom.search import ablation, pipeline
from lissom.search.budget import Goal, Request
from lissom.search.clock import Clock
from lissom.search.decoder import evaluator as causal
from lissom.search.decoder import pipeline as causal_pipeline
from lissom.search.final_evaluation import Verdict
from lissom.search.job import Job, prepare
from lissom.search.levers import Levers
from lissom.search.plan import read_plan
from lissom.training.processes import joined

if TYPE_CHECKING:
    from lissom.models.language import LanguageModel

_SAMPLE_PHOTOS = 4
# Starting Python and importing PyTorch come before this module can look at a clock.
_START_UP_SECONDS = 6


def slim(
    model: object,
    data: object,
    *,
    out: PathLike | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    speedup: float | None = None,
    size: float | None = None,
    compute: float | None = None,
    adaptive: bool = False,
    levers: Sequence[str] | str | None = None,
    protect: Sequence[str | int] | str = (),
    keep_index: bool = False,
    only_classes: bool = False,
    no_labels: bool = False,
    text_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    label_column: str | None = None,
    eval_data: object | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    device: str | None = None,
    threads: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    plan: PathLike | None = None,
    precision: str | None = None,
    no_special_tokens: bool = False,
    chat_template: bool = False,
    quiet: bool = False,
    **overrides: Any,
) -> Any:
    """The fastest version of `model` that stays within a quality budget on `data`.

    The budget is `max_drop` points of accuracy (1 by default) or, without labels, `min_agreement` percent
    of answers unchanged (95). `speedup` or `size` asks for the best quality that reaches that instead, and
    `compute` for gates that use that share of the multiply-adds. `adaptive` adds gates to the search, and
    `levers` names all that it may use.
    For a causal language model `max_drop` is the rise in perplexity, in percent (10). The result is a
    `ModelResult`. `overrides` are as for `load`; docs/slimming.md describes every option.
    """
    request = Request(
        max_drop,
        min_agreement,
        speedup,
        size,
        [protect] if isinstance(protect, str) else list(protect or ()),
        keep_index,
        compute,
    )
    allowed = Levers.of(levers, adaptive, bool(compute))
    minutes = (30 if adaptive or "gates" in allowed else 15) if minutes is None else minutes
    workload = Workload.of(batch_size, threads, device)
    if not 0 < minutes < math.inf or (limit is not None and limit < 1) or (seed or 0) < 0:
        raise OptionError("--minutes and --limit must be above zero, and --seed must not be negative")
    if only_classes and no_labels:
        raise OptionError("--only-classes reads the classes from the labels; drop it or --no-labels")
    reading, stated = Reading(precision, no_special_tokens, chat_template), Overrides.of(overrides)
    table = TableOptions(text_column, image_column, label_column, encoding)
    target, replay = (None if path is None else Path(path).expanduser() for path in (out, plan))
    inputs = Inputs.of([model, plan, *overrides.values()], [data, eval_data])
    options = asdict(request) | asdict(workload) | {"only_classes": only_classes, "no_labels": no_labels}
    options |= {"limit": limit, "minutes": minutes, "levers": sorted(allowed.chosen)}

    def of_language(language: "LanguageModel") -> Callable[[Path], ModelResult]:
        unfit = {
            "min_agreement": min_agreement,
            "protect": request.protect,
            "keep_index": keep_index,
            "adaptive": adaptive,
            "levers": levers,
            "compute": compute,
        }
        refuse_given("a language model", **unfit, only_classes=only_classes, label_column=label_column)
        if target:
            checked_folder(target, "language model", inputs)
        documents, replayed = reading.documents(language, stated), replay and causal.read_plan(replay)
        examples, set_aside = source_for(documents, table, labels=False).read_with_check(data, eval_data)
        options["seed"] = seed if seed is not None else replayed.seed if replayed else 0
        texts = read_texts(examples, set_aside, documents, limit, options["seed"], workload.threads)
        rise = None if speedup or size else causal.DEFAULT_RISE if max_drop is None else max_drop
        dtype, aim = reading.dtype(language.dtype, workload.device), causal.Aim(rise, speedup, size)
        found = causal_pipeline.search(
            language, dtype, texts, aim, replayed or None, workload, clock, processes, options["seed"]
        )

        def finish(place: Path) -> ModelResult:
            summary, decoder = causal_pipeline.finish(*found, dtype, aim, replayed or None, place, options)
            return ModelResult(place, "language model", inputs, summary, decoder.model, language.tokenizer)

        return finish

    def of_encoder() -> Callable[[Path], ModelResult]:
        reading.refuse_for_encoder()
        refuse_given("an encoder, whose precision is searched", precision=precision)
        if target:
            checked_folder(target, "slimmed model", inputs)
        original = open_original(model, stated)
        usable = allowed.for_model(original.spec, request.by_quality)
        source = source_for(
            original.preprocessing,
            table,
            task=original.signature.task,
            classes=original.classes,
            labels=not no_labels,
        )
        examples, set_aside = source.read_with_check(data, eval_data)
        for name in request.protect if original.classes else ():
            original.classes.find(name)
        replayed = None if replay is None else read_plan(replay, original.spec)
        options["seed"] = seed if seed is not None else replayed.seed if replayed else 0
        job = prepare(
            original,
            examples,
            set_aside,
            only_classes=only_classes,
            keep_index=keep_index,
            limit=limit,
            seed=options["seed"],
            workload=workload,
            clock=clock,
            plan=replayed,
        )
        job = replace(job, processes=processes)
        goal = Goal.of(request, job)
        found = pipeline.search(job, goal, usable, replayed, clock)

        def finish(place: Path) -> ModelResult:
            summary, verdict = pipeline.finish(
                job, goal, found, place, clock, options, lambda: bool(interrupts.received)
            )
            own = LoadedModel.of(verdict.model)
            return ModelResult(place, "slimmed model", inputs, summary, own, pictures=_pictures(job, verdict))

        return finish

    clock = Clock(60 * minutes - _START_UP_SECONDS)
    with joined(workload.device, any_group=False) as processes, torch_threads(workload.threads):
        if not processes.is_main:
            return processes.serve(processes.device(workload.device))
        try:
            with Interrupts() as interrupts:
                with showing_progress(not quiet, lambda: clock.left) as clock.announce:
                    with interrupts.allowed():
                        clock.announce("Loading the model")
                        language = find_language_model(model, stated)
                        finish = of_language(language) if language else of_encoder()
                    result = in_new_folder(finish, target)
                result.deliver(target, interrupts)
        finally:
            # The same signal may have ended the other processes.
            with suppress(RuntimeError):
                processes.dismiss()
    return result


def _pictures(job: Job, verdict: Verdict) -> pages.Pictures | None:
    pool, model = job.check.pool, verdict.entry.model
    stem, photos = model.spec.stem, pool.preprocessing
    if not (isinstance(stem, PatchSpec) and isinstance(photos, ImagePreprocessing)):
        return None
    samples = range(min(_SAMPLE_PHOTOS, len(pool)))
    masks = surviving_patches(model, pool.batch(samples, model.device)["pixel_values"])
    views = [
        figures.token_views(
            photos.picture(pool.inputs[row]), {layer: mask[row] for layer, mask in masks.items()}, stem
        )
        for row in (samples if masks else ())
    ]
    changed = list(ablation.changes(job, verdict))[: pages.MAX_CHANGES_SHOWN]
    return pages.Pictures(views, [figures.thumbnail(photos.picture(pool.inputs[row])) for row in changed])
