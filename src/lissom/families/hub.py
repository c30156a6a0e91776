"""Finding a model's folder, and downloading just the files of it that are needed."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from lissom.errors import LissomError, ModelError, OptionError, first_line
from lissom.families import from_timm, sentence


@contextmanager
def reading(name: str) -> Iterator[None]:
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


def _download(repository: str, file: str, revision: str | None) -> Path:
    if hub.try_to_load_from_cache(repository, file, revision=revision) is None:
        # With no network, the download itself would go on trying, aloud, for half a minute.
        address = hub.hf_hub_url(repository, file, revision=revision)
        try:
            with suppress(hub.errors.HfHubHTTPError):
                hub.get_hf_file_metadata(address)
        except Exception as error:  # of the Hub client's HTTP library, whichever that is
            raise hub.errors.LocalEntryNotFoundError(first_line(error)) from error
    return Path(hub.hf_hub_download(repository, file, revision=revision))


@dataclass(frozen=True)
class Place:
    """A local folder, or the cache's copy of one commit of a repository."""

    folder: Path
    repository: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Place":
        if (folder := Path(name).expanduser()).is_dir():
            if revision:
                raise OptionError(f"--revision goes with a name on the Hub, and {name} is a folder")
            return cls(folder)
        repository = from_timm.hub_name(name) or name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        return cls(_download(repository, "config.json", revision).parent, repository)

    @classmethod
    def of_loaded(cls, model: Any) -> "Place | None":
        """Where a loaded transformers model came from, if that can be told."""
        source = getattr(model, "name_or_path", "")
        if source and Path(source).is_dir():
            return cls.of(source)
        commit = getattr(model.config, "_commit_hash", None) if source else None
        return cls.of(source, commit) if commit else None

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.repository else None

    @property
    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise ModelError(
                f"{self.folder} has no config.json; give a model's folder, or a weights file with --arch"
            )
        return json.loads((self.folder / "config.json").read_bytes())

    def fetch(self, file: str, surely: bool = False) -> bool:
        """Whether the file is now in the folder. To know `surely`, a Hub that cannot be asked is an error."""
        # The cache also remembers the files that a commit does not have.
        if (
            self.repository
            and hub.try_to_load_from_cache(self.repository, file, revision=self.commit) is None
        ):
            try:
                _download(self.repository, file, self.commit)
            except hub.errors.RemoteEntryNotFoundError:
                pass
            except hub.errors.LocalEntryNotFoundError as error:
                # Mirrors answer "forbidden" for a file that they do not have.
                if surely and getattr(getattr(error.__cause__, "response", None), "status_code", 0) != 403:
                    raise
        return (self.folder / file).exists()

    def fetch_weights(self, subfolder: str = "") -> None:
        names = [f"{subfolder}/{name}".lstrip("/") for name in from_timm.WEIGHT_FILES]
        if self.repository and not any(map(self.fetch, names)):
            raise ModelError(f"cannot download {' or '.join(names)} of {self.repository}; check the network")

    def fetch_sharded_weights(self) -> None:
        index = "model.safetensors.index.json"
        if self.fetch("model.safetensors") or not self.fetch(index):
            return self.fetch_weights()
        for shard in set(json.loads((self.folder / index).read_bytes())["weight_map"].values()):
            if not self.fetch(shard):
                raise ModelError(
                    f"cannot find or download {shard} of {self.repository or self.folder}; check the network"
                )
        return None

    def fetch_sentence_modules(self) -> None:
        """Without these a sentence-transformers model would still run, and give other embeddings."""
        for file in sentence.SETTINGS_FILES if self.fetch(sentence.MODULES_FILE, surely=True) else ():
            self.fetch(file, surely=True)
        for kind, path in sentence.modules(self.folder):
            if kind in ("Pooling", "Dense"):
                self.fetch(f"{path}/config.json")
            if kind == "Dense":
                self.fetch_weights(path)
