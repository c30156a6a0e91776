"""`load` and `tune`, and opening any MODEL for the other functions."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lissom.data.pool import Preprocessing
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, OptionError
from lissom.models.model import Opaque, Original
from lissom.runtime import atomic, folder
from lissom.runtime.backends import Runner
from lissom.runtime.cascade import Cascade
from lissom.runtime.model import Model, as_source, in_pytorch, open_folder, start_saved
from lissom.runtime.workload import Workload, machine

if TYPE_CHECKING:
    import pandas as pd

    from lissom.api.decisions import Decisions

PathLike = str | os.PathLike[str]
Source = TypeVar("Source", bound=Original | Opaque)
Own = TypeVar("Own", bound=Preprocessing)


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
    max_length: int | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Overrides":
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

    def of_preprocessing(self, preprocessing: Own) -> Own:
        is_text = isinstance(preprocessing, TextPreprocessing)
        photo = {name: getattr(self, name) for name in ("mean", "std", "resize", "fit", "interpolation")}
        text = {name: getattr(self, name) for name in ("prompt", "max_length")}
        own, others = (text, photo) if is_text else (photo, text)
        if misplaced := [name.replace("_", "-") for name, value in others.items() if value is not None]:
            raise OptionError(
                f"--{misplaced[0]} does not apply to a model of {'text' if is_text else 'photos'}; drop it"
            )
        return preprocessing.overridden(**own)  # type: ignore[return-value]

    def applied_to(self, source: Source) -> Source:
        preprocessing = self.of_preprocessing(source.preprocessing)
        if self.output not in (None, "pooled", "tokens"):
            raise OptionError(
                f"--output is pooled or tokens, not {str(self.output)!r}; a path to write goes in -o"
            )
        if isinstance(source, Original):
            prompts = {getattr(one, "prompt", "") for one in (preprocessing, source.preprocessing)}
            if source.spec.head.skip and len(prompts) > 1:
                raise OptionError(
                    "this model leaves its own prompt out of the pooling; slim it again with this --prompt"
                )
            source = (
                replace(source, anatomy=source.anatomy.giving_tokens()) if self.output == "tokens" else source
            )
        elif self.output == "tokens":
            raise OptionError("--output tokens needs a vision transformer; drop the option")
        classes = source.classes.only(range(source.signature.named_outputs))
        classes = classes if self.labels is None else classes.renamed(self.labels)
        return replace(source, preprocessing=preprocessing, classes=classes)


class LoadedModel(Model):
    @classmethod
    def of(cls, model: Model) -> "LoadedModel":
        return cls(model.source, model.runner, model.engine, model.workload, model.saved)

    def decisions(self, inputs: object) -> "Decisions":
        """What a slimmed model uses of each layer for each of `inputs`, which are as for `predict`."""
        from lissom.api.decisions import Decisions

        return Decisions(self, self.examples_of(inputs, labels=True))


def _at_effort(runner: Runner, effort: float | None) -> Runner:
    if effort is None:
        return runner
    if not effort >= 0:
        raise OptionError(f"--effort must be 0 or more, not {effort:g}")
    if not isinstance(runner, Cascade):
        raise OptionError(
            "--effort is for a model that escalates, and this one has one stage; drop the option"
        )
    return replace(runner, effort=effort)


def _saved_folder(model: object) -> Path | None:
    if isinstance(model, str | os.PathLike) and folder.holds_model(path := Path(model).expanduser()):
        return path
    return None


def is_lissoms(model: object) -> bool:
    return isinstance(model, Model) or _saved_folder(model) is not None


def open_original(model: object, overrides: Overrides, any_head: bool = False) -> Original:
    if is_lissoms(model):
        overrides.refuse_loading_options()
    if path := _saved_folder(model):
        model = as_source(folder.read_model(path), path)
    if isinstance(source := model.source if isinstance(model, Model) else model, Original):
        return overrides.applied_to(source)
    if isinstance(source, Opaque):
        raise ModelError(
            f"{source.name} is saved only as a graph, which can be run and compared; give a transformer"
        )
    from lissom.models.loading import Loader  # slow to import, and a slimmed model does not need it

    loader = Loader(
        overrides.revision,
        overrides.arch,
        overrides.tokenizer,
        overrides.prompt,
        any_head,
        overrides.weights_key,
    )
    return overrides.applied_to(loader.load(model))


def _check_upstream_runtime(runtime: str | None) -> None:
    if runtime not in (None, "pytorch"):
        raise OptionError(
            f"--runtime {runtime} needs a folder that `lissom slim` or `distill` wrote; "
            "other models run in PyTorch"
        )


def _restarted(
    model: Model, batch_size: int | None, threads: int | None, device: str | None, runtime: str | None
) -> Model:
    """A loaded model started anew with the options that are given, and its own for the rest."""
    own = model.workload
    workload = Workload.of(
        own.batch_size if batch_size is None else batch_size,
        own.threads if threads is None else threads,
        device or own.device,
    )
    if workload == own and runtime in (None, model.engine.backend):
        return model
    if model.saved is None:
        _check_upstream_runtime(runtime)
        return in_pytorch(cast(Original, model.source), workload)
    tuning, path = folder.Tuning(machine(), own, model.engine), Path(model.source.name)
    started, _ = start_saved(
        model.saved, tuning, path, workload.batch_size, workload.threads, workload.device, runtime
    )
    effort = model.runner.effort if isinstance(model.runner, Cascade) else None
    return Model(model.source, _at_effort(started.runner, effort), started.engine, workload, model.saved)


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
    for text `tokenizer`, `prompt` and `max_length`. A model that is already loaded keeps those not given.
    """
    options = Overrides.of(overrides)
    if is_lissoms(model):
        options.refuse_loading_options()
    if isinstance(model, Model):
        model = _restarted(model, batch_size, threads, device, runtime)
    elif path := _saved_folder(model):
        model, _ = open_folder(path, batch_size, threads, device, runtime)
    if isinstance(model, Model):
        source = options.applied_to(model.source)
        if isinstance(source, Original) and source.signature != model.source.signature:
            model = in_pytorch(source, model.workload)
    else:
        _check_upstream_runtime(runtime)
        model = in_pytorch(source := open_original(model, options), Workload.of(batch_size, threads, device))
        for note in source.notes:
            warnings.warn(note, stacklevel=2)
    return LoadedModel(source, _at_effort(model.runner, effort), model.engine, model.workload, model.saved)


def tune(
    directory: PathLike,
    *,
    batch_size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> "pd.DataFrame":
    """Picks the runtime again on this machine, and records it. Returns a row for each, the fastest first."""
    import pandas as pd

    path = Path(directory).expanduser()
    if not folder.holds_model(path):
        raise ModelError(
            f"{path} has no {folder.MANIFEST}; give a folder that `lissom slim` or `distill` wrote"
        )
    atomic.check_writable(path / folder.TUNING)
    model, race = open_folder(path, batch_size, threads, device, retune=True)
    passed = dict.fromkeys([*race.runners, *sorted(race.ms, key=race.ms.__getitem__)])
    rows = [(runtime, "chosen" if runtime == model.engine else "slower") for runtime in passed]
    return pd.DataFrame(
        {"runtime": runtime.title(model.is_int8), "ms": race.ms.get(runtime), "outcome": outcome}
        for runtime, outcome in (*rows, *race.refused.items())
    )
