"""`slim`: make a model faster, within a budget."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lissom.api.language_options import LanguageOptions, refuse_given
from lissom.api.load import LoadedModel, Overrides, PathLike, find_language_model, open_model
from lissom.api.outputs import Inputs, checked_folder
from lissom.api.result import ModelResult, in_new_folder
from lissom.compress.decoder.corpus import read_texts
from lissom.compress.students.catalogue import Student
from lissom.data.images import ImagePreprocessing
from lissom.data.sources import Example, TableOptions, queries_of, source_for
from lissom.data.tensors import TensorPreprocessing
from lissom.errors import DataError, OptionError
from lissom.models.loading import compressible
from lissom.models.model import Model
from lissom.nn import Encoder, PatchSpec
from lissom.nn.survivors import surviving_patches
from lissom.report import figures, pages
from lissom.report.progress import showing_progress
from lissom.runtime import folder
from lissom.runtime.interrupts import Interrupts
from lissom.runtime.workload import Workload, torch_threads
from lissom.search import ablation
from lissom.search.budget import DecoderBudget
from lissom.search.decoder.evaluator import DecoderEvaluator, DecoderPlan
from lissom.search.decoder.pipeline import DecoderRun
from lissom.search.evaluator import Clock
from lissom.search.job import Job, prepare
from lissom.search.levers import Levers
from lissom.search.pipeline import StageRun
from lissom.search.plan import Plan, read_plan
from lissom.search.request import DEFAULT_CONFIDENCE, Request
from lissom.search.stage_check import StageCheck
from lissom.training.processes import joined

if TYPE_CHECKING:
    from lissom.models.language import LanguageModel

_SAMPLE_PHOTOS = 4
# Starting Python and importing PyTorch come before this module can look at a clock.
_START_UP_SECONDS = 6
Finish = Callable[[Path], ModelResult]  # the final evaluation, which fills that folder


def slim(
    model: object,
    data: object,
    *,
    out: PathLike | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    no_fallback: bool = False,
    speedup: float | None = None,
    size: float | None = None,
    compute: float | None = None,
    adaptive: bool = False,
    levers: Sequence[str] | str | None = None,
    students: object = "auto",
    protect: Sequence[str | int] | str = (),
    keep_index: bool = False,
    only_classes: bool = False,
    no_labels: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    label_column: str | None = None,
    eval_data: object | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    device: str | None = None,
    threads: int | None = None,
    runtime: str | None = None,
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
    of answers unchanged (95), and it holds with `confidence` percent. Inputs that are unlike `data` go to the
    original, unless `no_fallback` leaves that out. `speedup` or `size` asks for the best quality that reaches
    that instead, and `compute` for gates that use that share of the multiply-adds. `adaptive` adds gates to
    the search, and `levers` names all that it may use. `students` are small pretrained models to try in the
    original's place: "auto" for a short list, which is downloaded, "none", or some of your own.
    `runtime="onnxruntime"` searches for the one that most loaders of an export use.
    For a causal language model `max_drop` is the rise in perplexity, in percent (10). The result is a
    `ModelResult`. `overrides` are as for `load`; docs/slimming.md describes every option.
    """
    protected = [protect] if isinstance(protect, str) else list(protect or ())
    request = Request(
        max_drop, min_agreement, speedup, size, protected, keep_index, compute, confidence, no_fallback
    )
    allowed, workload = (
        Levers.of(levers, adaptive, bool(compute)).with_students(students),
        Workload.of(batch_size, threads, device, runtime),
    )
    if runtime == "pytorch" and workload.device == "cpu":
        raise OptionError("on a CPU, --runtime is openvino or onnxruntime")
    minutes = allowed.default_minutes if minutes is None else minutes
    if not 0 < minutes < math.inf or (limit is not None and limit < 1) or (seed or 0) < 0:
        raise OptionError("--minutes and --limit must be above zero, and --seed must not be negative")
    if only_classes and no_labels:
        raise OptionError("--only-classes reads the classes from the labels; drop it or --no-labels")
    reading, stated = LanguageOptions(precision, no_special_tokens, chat_template), Overrides.of(overrides)
    target, replay = (None if path is None else Path(path).expanduser() for path in (out, plan))
    table = TableOptions(text_column, image_column, label_column, encoding, pair_column)
    inputs = Inputs.of([model, plan, *(allowed.students or ()), *overrides.values()], [data, eval_data])
    options = asdict(request) | asdict(workload) | {"only_classes": only_classes, "no_labels": no_labels}
    options |= {"limit": limit, "minutes": minutes, "levers": sorted(allowed.chosen)}

    def search_decoder(language: LanguageModel) -> Finish:
        unfit = {
            "min_agreement": min_agreement,
            "protect": protected,
            "keep_index": keep_index,
            "compute": compute,
            "no_fallback": no_fallback,
            "runtime": runtime,
            "students": allowed.students,
        }
        refuse_given(
            "a language model",
            **unfit,
            adaptive=adaptive,
            levers=levers,
            only_classes=only_classes,
            label_column=label_column,
        )
        if target:
            checked_folder(target, "language model", inputs)
        documents = reading.documents(language, stated)
        replayed = read_plan(replay, folder.SUMMARY, partial(folder.parse, DecoderPlan)) if replay else None
        examples, set_aside = source_for(documents, table, labels=False).read_with_check(data, eval_data)
        options["seed"] = own_seed = seed if seed is not None else replayed.seed if replayed else 0
        texts = read_texts(examples, set_aside, documents, limit, own_seed, workload.threads)
        dtype = reading.dtype(language.dtype, workload.device)
        evaluator = DecoderEvaluator(language, dtype, texts, workload, own_seed, clock, processes)
        run = DecoderRun(evaluator, DecoderBudget.of(request), replayed)

        def finish(place: Path) -> ModelResult:
            summary, decoder = run.finish(place, options)
            return ModelResult(place, "language model", inputs, summary, decoder.model, language.tokenizer)

        return finish

    def search_stages() -> Finish:
        reading.refuse_for_encoder()
        refuse_given("an encoder, whose precision is searched", precision=precision)
        if target:
            checked_folder(target, "slimmed model", inputs)
        original = open_model(model, stated, served=False)
        source = source_for(
            original.preprocessing, table, task=original.task, classes=original.classes, labels=not no_labels
        )
        examples, set_aside = source.read_with_check(data, eval_data)
        queries = queries_of(examples)
        if set_aside and (queries is None) != (queries_of(set_aside) is None):
            raise DataError("only one of DATA and --eval-data holds pairs of texts; give inputs of one kind")
        original = original if queries is None else original.for_pairs()
        original, module = compressible(stated.settled(_taking(original, examples[0])))
        own_workload = workload if original.anatomy else _on_cpu(workload, device)
        usable = allowed.for_model(original, request, original.ranks(queries))
        own_students = [Student.named(one, place) for place, one in enumerate(usable.students or ())]
        if misfit := [one.name for one in own_students if one.model.is_text != original.is_text]:
            raise OptionError(f"the student {misfit[0]} takes other inputs than the model; name another")
        for name in protected if original.classes and original.task != "entities" else ():
            original.classes.find(name)
        replayed = read_plan(replay, folder.MANIFEST, Plan.from_json) if replay else None
        own_seed = seed if seed is not None else replayed.seed if replayed else 0
        options.update(seed=own_seed, device=own_workload.device)
        job = prepare(
            original,
            module,
            examples,
            set_aside,
            only_classes=only_classes,
            request=request,
            limit=limit,
            seed=own_seed,
            workload=own_workload,
            clock=clock,
            most=replayed.inputs if replayed else None,
            teacher_runtime=replayed.teacher if replayed else None,
        )
        job = replace(job, processes=processes)
        run = StageRun(job, request, usable, own_students, replayed, clock)

        def finish(place: Path) -> ModelResult:
            summary, check = run.finish(place, options, lambda: bool(interrupts.received))
            loaded = LoadedModel.of(check.model)
            return ModelResult(
                place, "slimmed model", inputs, summary, loaded, pictures=_pictures(job, check)
            )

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
                        finish = search_decoder(language) if language else search_stages()
                    result = in_new_folder(finish, target)
                result.deliver(target, interrupts)
        finally:
            # The same signal may have ended the other processes.
            with suppress(RuntimeError):
                processes.dismiss()
    return result


def _taking(model: Model, first: Example) -> Model:
    """A model with no anatomy takes ready tensors of whatever shape the user gives it."""
    takes = model.preprocessing
    if model.anatomy or model.is_text or not isinstance(item := first.fetch(), torch.Tensor | np.ndarray):
        return model
    given = TensorPreprocessing.like(torch.as_tensor(item)[None])
    if isinstance(takes, ImagePreprocessing) and (
        given.dtype != "float32" or given.shape == (takes.channels, *takes.size)
    ):
        return model
    return replace(model, preprocessing=given)


def _on_cpu(workload: Workload, asked: str | None) -> Workload:
    if asked not in (None, "cpu"):
        raise OptionError(
            "a model with no anatomy becomes an ONNX graph, which lissom runs on a CPU; drop --device"
        )
    return replace(workload, device="cpu")


def _pictures(job: Job, check: StageCheck) -> pages.Pictures | None:
    pool, model, views = job.check.pool, check.models[check.main_stage].module, []
    if not isinstance(photos := pool.preprocessing, ImagePreprocessing):
        return None
    if isinstance(model, Encoder) and isinstance(stem := model.spec.stem, PatchSpec):
        samples = range(min(_SAMPLE_PHOTOS, len(pool)))
        masks = surviving_patches(model, pool.batch(samples)["pixel_values"])
        views = [
            figures.token_views(
                photos.picture(pool.inputs[row]), {layer: mask[row] for layer, mask in masks.items()}, stem
            )
            for row in (samples if masks else ())
        ]
    changed = list(ablation.changes(job, check.outputs))[: pages.MAX_CHANGES_SHOWN]
    return pages.Pictures(views, [figures.thumbnail(photos.picture(pool.inputs[row])) for row in changed])
