"""`load` and `tune`, and opening any MODEL for the other functions."""

# So that `inspect.signature` works without the imports that only type checkers make.
from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lissom.data.images import ImagePreprocessing
from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, OptionError, require_pytorch
from lissom.models.interface import Interface
from lissom.runtime import atomic, folder
from lissom.runtime.backends import PYTORCH, Runner
from lissom.runtime.cascade import Cascade
from lissom.runtime.opening import open_folder, start_saved
from lissom.runtime.saved import SavedModel, read_model
from lissom.runtime.serving import ServedModel
from lissom.runtime.workload import Workload, machine

if TYPE_CHECKING:
    import pandas as pd

    from lissom.api.decisions import Decisions
    from lissom.models.language import LanguageModel
    from lissom.models.loading import Loader
    from lissom.models.model import Model

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Overrides:
    """What the user says about an upstream model, in place of what it says itself."""

    revision: str | None = None
    arch: str | None = None
    weights_key: str | None = None
    labels: PathLike | Sequence[str] | None = None
    output: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    resize: int | None = None
    fit: str | None = None
    interpolation: str | None = None
    tokenizer: Any = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    max_length: int | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> Overrides:
        if unknown := options.keys() - cls.__dataclass_fields__.keys():
            raise OptionError(f"there is no option {min(unknown)!r}; check its spelling")
        return cls(**options)

    def refuse_loading_options(self) -> None:
        """For a model that lissom saved or loaded, whose weights and tokenizer are settled."""
        for name in ("revision", "arch", "weights_key", "tokenizer"):
            if getattr(self, name) is not None:
                raise OptionError(
                    f"--{name.replace('_', '-')} does not apply to a model that lissom saved or loaded; "
                    "drop it, or give it with the original model"
                )

    def of_preprocessing[Own: Preprocessing](self, preprocessing: Own) -> Own:
        is_text = isinstance(preprocessing, TextPreprocessing)
        photo = {name: getattr(self, name) for name in ("mean", "std", "resize", "fit", "interpolation")}
        text = {name: getattr(self, name) for name in ("prompt", "max_length")}
        own, others = (text, photo) if is_text else (photo, text)
        if misplaced := [name.replace("_", "-") for name, value in others.items() if value is not None]:
            raise OptionError(
                f"--{misplaced[0]} does not apply to a model of {'text' if is_text else 'photos'}; drop it"
            )
        return preprocessing.overridden(**own)  # type: ignore[return-value]

    def loader(self, any_head: bool = False) -> Loader:
        require_pytorch("A model that is not in a folder of lissom's")
        from lissom.models.loading import Loader  # slow to import, and a slimmed model does not need it

        return Loader(self.revision, self.arch, self.tokenizer, self.prompt, any_head, self.weights_key)

    def applied_to[Own: Interface](self, model: Own) -> Own:
        stated = model.preprocessing
        if not stated and self.resize:
            # A module of the user's own states no size, so it takes photos at this one.
            stated = ImagePreprocessing(3, (self.resize,) * 2, (self.resize,) * 2)
        preprocessing = self.of_preprocessing(stated)
        if self.output not in (None, "pooled", "tokens"):
            raise OptionError(
                f"--output is pooled or tokens, not {str(self.output)!r}; a path to write goes in -o"
            )
        if self.prompt is not None:
            model.prompted(self.prompt)
        for side, prompt in (("query", self.query_prompt), ("document", self.document_prompt)):
            if prompt is not None:
                if model.task != "embedding" or not isinstance(preprocessing, TextPreprocessing):
                    raise OptionError(f"--{side}-prompt is for embedders of text; drop it")
                prompts = preprocessing.prompts | {side: model.prompted(prompt).prompt}
                preprocessing = replace(preprocessing, prompts=prompts)
        if self.output == "tokens" and model.task != "tokens":
            if not (whole := _with_modules(model)).anatomy:
                raise OptionError("--output tokens needs a vision transformer; drop the option")
            whole = whole.with_anatomy(whole.anatomy.giving_tokens())
            model = cast(Own, replace(whole, classes=model.classes.only(())))
        model = replace(model, preprocessing=preprocessing)
        # A module that states no classes gets its names once its outputs have been counted.
        return self.named(model) if model.classes or model.task != "classes" else model

    def named[Own: Interface](self, model: Own) -> Own:
        return model if self.labels is None else replace(model, classes=model.classes.renamed(self.labels))

    def settled(self, model: Model) -> Model:
        """A classifier or embedder with its outputs' shape known, which may take running it."""
        if model.signature.shape:
            return model
        if not model.preprocessing:
            raise ModelError(
                f"{model.name} does not state what it takes; give --tokenizer for text, "
                "or --resize, --mean and --std for photos"
            )
        model.module.cpu()
        if (outputs := model.try_on(model.example())).ndim != 2:
            raise ModelError(
                f"{model.name} gives outputs of shape {tuple(outputs.shape[1:])}; "
                "lissom takes classifiers and embedders, which give one vector for each input"
            )
        return self.named(model.with_outputs(outputs))


class LoadedModel(ServedModel):
    @classmethod
    def of(cls, model: ServedModel) -> LoadedModel:
        return cls(model.source, model.runner, model.engine, model.workload, model.later_engines)

    def decisions(self, inputs: object) -> Decisions:
        """What a slimmed model uses of each layer for each of `inputs`, which are as for `predict`."""
        require_pytorch("decisions()")
        from lissom.api.decisions import Decisions

        return Decisions(self, self.examples_of(inputs, labels=True))


def _with_modules(model: Interface) -> Model:
    if not isinstance(model, SavedModel):
        return cast("Model", model)
    require_pytorch("--output tokens")
    from lissom.runtime.saving import in_pytorch

    return in_pytorch(model)


def _in_pytorch(model: Interface, workload: Workload) -> ServedModel:
    """An upstream model as it came."""
    from lissom.runtime.in_pytorch import pytorch

    return ServedModel(model, pytorch(_with_modules(model).module, workload), PYTORCH, workload)


def _at_effort(runner: Runner, effort: float | None) -> Runner:
    if effort is None:
        return runner
    if not effort >= 0:
        raise OptionError(f"--effort must be 0 or more, not {effort:g}")
    if not (isinstance(runner, Cascade) and any(runner.thresholds)):
        raise OptionError(
            "--effort is for a model that escalates, and this one has one stage; drop the option"
        )
    return replace(runner, effort=effort)


def _saved_folder(model: object) -> Path | None:
    if isinstance(model, str | os.PathLike) and folder.holds_model(path := Path(model).expanduser()):
        return path
    return None


def is_lissoms(model: object) -> bool:
    return isinstance(model, ServedModel) or _saved_folder(model) is not None


def find_language_model(model: object, overrides: Overrides) -> LanguageModel | None:
    return None if is_lissoms(model) else overrides.loader().language_model(model)


def open_model(
    model: object,
    overrides: Overrides,
    any_head: bool = False,
    needs_anatomy: bool = False,
    served: bool = True,
) -> Model:
    """Any MODEL but a language model. One that is to be `served` must state what it takes."""
    if not is_lissoms(model):
        found = overrides.applied_to(overrides.loader(any_head).load(model, needs_anatomy))
        return overrides.settled(found) if served else found
    overrides.refuse_loading_options()
    found = _with_modules(
        model.source if isinstance(model, ServedModel) else read_model(Path(str(model)).expanduser())
    )
    if needs_anatomy and not found.anatomy:
        raise ModelError(
            f"{found.name} has no anatomy, so it can only be run and compared; give a transformer"
        )
    return overrides.applied_to(found)


def _check_upstream_runtime(runtime: str | None) -> None:
    if runtime not in (None, "pytorch"):
        raise OptionError(
            f"--runtime {runtime} needs a folder that `lissom slim` or `distill` wrote; "
            "other models run in PyTorch"
        )


def _restarted(
    model: ServedModel, batch_size: int | None, threads: int | None, device: str | None, runtime: str | None
) -> ServedModel:
    """A loaded model started anew with the options that are given, and its own for the rest."""
    own = model.workload
    workload = Workload.of(
        own.batch_size if batch_size is None else batch_size,
        own.threads if threads is None else threads,
        device or own.device,
    )
    if workload == replace(own, runtime=None) and runtime in (None, model.engine.backend):
        return model
    if not isinstance(model.source, SavedModel):
        _check_upstream_runtime(runtime)
        return _in_pytorch(model.source, workload)
    tuning, path = (
        folder.Tuning(machine(own.device), own, model.engine, model.later_engines),
        Path(model.source.name),
    )
    started, _ = start_saved(
        model.source, tuning, path, workload.batch_size, workload.threads, workload.device, runtime
    )
    effort = model.cascade.effort if any(model.cascade.thresholds) else None
    return ServedModel(
        model.source,
        _at_effort(started.runner, effort),
        started.engine,
        workload,
        started.later_engines,
    )


def load(
    model: object,
    *,
    batch_size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    runtime: str | None = None,
    effort: float | None = None,
    **overrides: Any,
) -> LoadedModel:
    """A slimmed model on the fastest runtime that answers rightly here, or any other MODEL in PyTorch.

    `runtime` limits the choice to "openvino", "onnxruntime" or "pytorch". If the model escalates, an `effort`
    below 1 trades quality for speed, and one above 1 the reverse. `overrides` are `revision`, `arch`,
    `weights_key`, `labels` and `output`; for photos `mean`, `std`, `resize`, `fit` and `interpolation`; and
    for text `tokenizer`, `prompt`, `query_prompt`, `document_prompt` and `max_length`.
    A model that is already loaded keeps those not given.
    """
    options = Overrides.of(overrides)
    if is_lissoms(model):
        options.refuse_loading_options()
    if isinstance(model, ServedModel):
        model = _restarted(model, batch_size, threads, device, runtime)
    elif path := _saved_folder(model):
        model, _ = open_folder(path, batch_size, threads, device, runtime)
    if isinstance(model, ServedModel):
        source = options.applied_to(model.source)
        if source.signature != model.source.signature:
            model = _in_pytorch(source, model.workload)
    else:
        _check_upstream_runtime(runtime)
        source = upstream = open_model(model, options)
        model = _in_pytorch(upstream, Workload.of(batch_size, threads, device))
        for note in upstream.notes:
            warnings.warn(note, stacklevel=2)
    runner = _at_effort(model.runner, effort)
    return LoadedModel(source, runner, model.engine, model.workload, model.later_engines)


def tune(
    directory: PathLike,
    *,
    batch_size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> pd.DataFrame:
    """Picks the runtime again on this machine, and records it. Returns a row for each, the fastest first."""
    import pandas as pd

    path = Path(directory).expanduser()
    if not folder.holds_model(path):
        raise ModelError(
            f"{path} has no {folder.MANIFEST}; give a folder that `lissom slim` or `distill` wrote"
        )
    atomic.check_writable(path / folder.TUNING)
    model, selection = open_folder(path, batch_size, threads, device, retune=True)
    passed = dict.fromkeys([*selection.runners, *sorted(selection.ms, key=selection.ms.__getitem__)])
    rows = [(runtime, "chosen" if runtime == model.engine else "slower") for runtime in passed]
    return pd.DataFrame(
        {"runtime": runtime.title(model.is_int8), "ms": selection.ms.get(runtime), "outcome": outcome}
        for runtime, outcome in (*rows, *selection.refused.items())
    )
