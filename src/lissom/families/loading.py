"""From whatever the user calls a MODEL to an `Original`."""

import copy
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from torch import nn

from lissom.errors import LissomError, ModelError, OptionError, first_line
from lissom.families import from_timm
from lissom.families.convert import anatomy_of
from lissom.families.original import Original


def load_original(model: object, revision: str | None = None, arch: str | None = None) -> Original:
    """Loads a Hub or timm name, a folder or a weights file, or copies a loaded model."""
    if isinstance(model, nn.Module):
        return _from_loaded(model)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"a {type(model).__name__} is not a model; give a name, a path or a loaded model")
    name, path = os.fspath(model), Path(model).expanduser()
    if path.is_file() != (arch is not None):
        raise OptionError(
            f"--arch goes with a weights file, and {name} is not one"
            if arch
            else f"{name} is a file; name its architecture with --arch, such as deit_small_patch16_224"
        )
    with _reading(name), torch.random.fork_rng(devices=[]):
        if arch is not None:
            return _from_weights(path, arch, revision)
        folder, config, commit = _locate(name, revision, weights=True)
        if "architecture" in config:
            return _describe(from_timm.from_folder(folder), name, commit, folder)
        from lissom.families import from_transformers  # seconds to import, which timm's users are spared

        return _describe(from_transformers.from_folder(folder, config), name, commit, folder)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except LissomError:
        raise
    except hub.errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated; accept its terms on the Hub, then run `hf auth login`") from error
    except hub.errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no such revision; check --revision") from error
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise ModelError(
            f"{name} is not a folder, a timm name or a model on the Hub; check its spelling"
        ) from error
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        raise ModelError(
            f"{name} is not on this machine and cannot be downloaded; check its spelling and the network"
        ) from error
    except pickle.UnpicklingError as error:
        raise ModelError(f"{name} is not a file of plain tensors; save the model's state_dict()") from error
    except Exception as error:  # a bad checkpoint can raise anything, from deep in another library
        raise ModelError(f"cannot load {name}: {first_line(error)}") from error


def _locate(name: str, revision: str | None, weights: bool) -> tuple[Path, dict[str, Any], str | None]:
    """The folder that holds a model, downloading it if need be; its config; and its commit."""
    folder, commit = Path(name).expanduser(), None
    if folder.is_dir():
        if revision:
            raise OptionError(f"--revision goes with a name on the Hub, and {name} is a folder")
    else:
        repository = from_timm.hub_name(name) or name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        folder = Path(hub.hf_hub_download(repository, "config.json", revision=revision)).parent
        commit = folder.name
    if not (folder / "config.json").is_file():
        raise ModelError(f"{name} has no config.json; give a model's folder, or a weights file with --arch")
    config = json.loads((folder / "config.json").read_bytes())
    if commit:
        _download(repository, commit, config, weights)
    return folder, config, commit


def _download(repository: str, commit: str, config: dict[str, Any], weights: bool) -> None:
    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, file, revision=commit))
        except hub.errors.EntryNotFoundError:
            return None

    if "architecture" not in config:
        from lissom.families import from_transformers

        from_transformers.model_class(config)  # refuses before the long download
        fetch(from_transformers.PROCESSOR_FILE)
    if weights and not any(map(fetch, from_timm.WEIGHT_FILES)):
        raise ModelError(
            f"cannot download {' or '.join(from_timm.WEIGHT_FILES)} of {repository}; check the network"
        )


def _from_weights(path: Path, arch: str, revision: str | None) -> Original:
    if from_timm.is_architecture(name := arch.removeprefix("timm/")):
        return _describe(from_timm.from_weights(path, name), str(path), None, None)
    from lissom.families import from_transformers

    with _reading(f"--arch {arch}"):
        folder, config, _ = _locate(arch, revision, weights=False)
    return _describe(from_transformers.from_weights(path, folder, config), str(path), None, folder)


def _from_loaded(model: Any) -> Original:
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    model = getattr(model, "timm_model", model)  # inside transformers' wrapper
    anatomy_of(model)
    source, folder = getattr(model, "name_or_path", ""), None
    if source:
        commit = getattr(model.config, "_commit_hash", None)
        with _reading(source):
            if Path(source).is_dir():
                folder = Path(source)
            elif commit:
                folder, _, _ = _locate(source, commit, weights=False)
    return _describe(copy.deepcopy(model), source or type(model).__name__, None, folder)


def _describe(model: nn.Module, name: str, revision: str | None, folder: Path | None) -> Original:
    model = model.to("cpu", torch.float32).eval().requires_grad_(True)
    spec = anatomy_of(model).spec
    if spec.outputs < 2:
        raise ModelError(
            "a head with one output is not supported; lissom takes classifiers of two or more classes"
        )
    if not hasattr(model, "base_model"):
        return Original(
            model,
            name,
            revision,
            from_timm.preprocessing(model, spec.stem),
            from_timm.classes(model, spec.outputs),
        )
    from lissom.families import from_transformers

    preprocessing = from_transformers.preprocessing(folder, spec.stem)
    return Original(model, name, revision, preprocessing, from_transformers.classes(model))
