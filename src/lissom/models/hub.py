"""Finding a model's folder, and downloading just the files of it that are needed."""

import json
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub

from lissom.errors import LissomError, ModelError, OptionError, first_line, some
from lissom.models import from_timm
from lissom.models.weights import WEIGHT_FILES, shards_of

CONFIG_FILE, ADAPTER_FILE, MODULES_FILE = "config.json", "adapter_config.json", "modules.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
)
TOKENIZER_SETTINGS = "tokenizer_config.json"
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    TOKENIZER_SETTINGS,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
SENTENCE_SETTINGS = "config_sentence_transformers.json"
# The first that is there counts. All but the first are older names.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_NO_SUCH_REPOSITORY = (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError)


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
    except _NO_SUCH_REPOSITORY as error:
        raise ModelError(
            f"{name} is not a folder, a timm name or a model on the Hub; check its spelling"
        ) from error
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError, httpx2.TransportError) as error:
        raise ModelError(
            f"{name} is not on this machine and cannot be downloaded; check its spelling and the network"
        ) from error
    except pickle.UnpicklingError as error:
        raise ModelError(f"{name} is not a file of plain tensors; save the model's state_dict()") from error
    except Exception as error:  # a bad checkpoint can raise anything, from deep in another library
        raise ModelError(f"cannot load {name}: {first_line(error)}") from error


def is_cached(repository: str, revision: str) -> bool:
    return isinstance(hub.try_to_load_from_cache(repository, "model.safetensors", revision=revision), str)


def answers_for(repository: str, revision: str) -> bool:
    """Whether the Hub does, without the client's half a minute of retries."""
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, CONFIG_FILE, revision=revision), timeout=3)
    except OSError, httpx2.HTTPError:
        return False
    return True


@dataclass(frozen=True)
class Place:
    """A local folder, or the cache's copy of a folder in one commit of a repository."""

    root: Path
    repository: str | None = None
    listing: frozenset[str] | None = None  # the commit's files, if the Hub has ever listed them
    subfolder: str = ""

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> Place:
        if (folder := Path(name).expanduser()).is_dir():
            if revision:
                raise OptionError(f"--revision goes with a name on the Hub, and {name} is a folder")
            return cls(folder)
        repository = from_timm.hub_name(name) or name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        first = [CONFIG_FILE, ADAPTER_FILE, MODULES_FILE]
        try:
            with hub.utils.disable_progress_bars():
                folder = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=first))
        except hub.errors.LocalEntryNotFoundError as error:
            # A mirror may serve files and not list them.
            if not isinstance(error.__cause__, hub.errors.HfHubHTTPError):
                raise
            folder = Path(hub.hf_hub_download(repository, CONFIG_FILE, revision=revision)).parent
        try:
            files = hub.get_cached_repo_tree(repository, revision=folder.name)
        except hub.errors.CachedRepoTreeNotFoundError:
            return cls(folder, repository)
        return cls(folder, repository, frozenset(file.path for file in files))

    @classmethod
    def of_loaded(cls, model: Any, revision: str | None = None) -> Place | None:
        """Where a loaded transformers model came from, if that can be told."""
        if not (source := getattr(model, "name_or_path", "")):
            return None
        if Path(source).is_dir():
            return cls.of(source, revision)
        try:
            # The model does not record its commit, but loading it put that commit in the cache.
            commits = [revision] if revision else _cached_commits(source)
            places = [cls.of(source, commit) for commit in commits]
        except _NO_SUCH_REPOSITORY:
            return None
        except hub.errors.LocalEntryNotFoundError:
            # A bare text model's pooling is stated only there. Any other asks for what it lacks.
            if model.base_model is model and model.main_input_name == "input_ids":
                raise
            return None
        if not places:
            # It may be a folder that has gone, whose name is not the Hub's to hear or to answer for.
            return None
        if any(place._settings() != places[0]._settings() for place in places[1:]):
            raise OptionError(
                f"the model may be from any of {source}'s commits {some(commits, 3)}, "
                "whose preprocessing differs; say which with revision="
            )
        return places[0]

    def _settings(self) -> dict[str, bytes]:
        sentence = (MODULES_FILE, SENTENCE_SETTINGS, *TRANSFORMER_SETTINGS, "1_Pooling/config.json")
        files = filter(self.fetch, (*TOKENIZER_FILES, *PROCESSOR_FILES, *sentence))
        return {file: (self.folder / file).read_bytes() for file in files}

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    @property
    def commit(self) -> str | None:
        return self.root.name if self.repository else None

    def __str__(self) -> str:
        return f"{self.repository or self.root}/{self.subfolder}".rstrip("/")

    def inside(self, subfolder: str) -> Place:
        return replace(self, subfolder=subfolder)

    def read(self, file: str, surely: bool = False) -> Any:
        """The content of a JSON file, or {} if there is none."""
        return json.loads((self.folder / file).read_bytes()) if self.fetch(file, surely) else {}

    def fetch(self, file: str, surely: bool = False) -> bool:
        """Whether the file is now in the folder. One that fails to download is an error.

        With no network and no listing, the cache is taken to be whole, unless the caller must know `surely`.
        """
        if (self.folder / file).exists():
            return True
        path = Path(self.subfolder, file).as_posix()
        if not (self.repository and self._has(self.repository, path, surely)):
            return False
        hub.hf_hub_download(self.repository, path, revision=self.commit)
        return True

    def _has(self, repository: str, path: str, surely: bool) -> bool:
        if self.listing is not None:
            return path in self.listing
        # The cache also remembers the files that a commit does not have.
        if hub.try_to_load_from_cache(repository, path, revision=self.commit) is not None:
            return False
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, path, revision=self.commit))
        except hub.errors.HfHubHTTPError as error:
            # Mirrors answer "forbidden" for a file that they do not have.
            if isinstance(error, hub.errors.GatedRepoError) or error.response.status_code not in (403, 404):
                raise
            return False
        except (httpx2.ConnectError, hub.errors.OfflineModeIsEnabled) as error:
            if surely:
                raise hub.errors.LocalEntryNotFoundError(first_line(error)) from error
            return False
        return True

    def has_weights(self) -> bool:
        """Whether there are any, which may take no download to tell."""
        if self.listing is None:
            return any(map(self.fetch, WEIGHT_FILES))
        return any(Path(self.subfolder, file).as_posix() in self.listing for file in WEIGHT_FILES)

    def fetch_weights(self, names: Sequence[str] = WEIGHT_FILES) -> Path:
        """The first of these files that there is, with any shards that it names."""
        if (name := next(filter(self.fetch, names), None)) is None:
            way_out = "check the network" if self.repository else f"it needs {names[0]}"
            raise ModelError(f"{self} has no weights here; {way_out}")
        for shard in shards_of(self.folder / name):
            if not self.fetch(shard, surely=True):
                raise ModelError(f"{self} lacks {shard}, which {name} names; give the whole model")
        return self.folder / name


def _cached_commits(repository: str) -> list[str]:
    """Those of which the cache has weights, the latest download first."""
    own = Path(hub.constants.HF_HUB_CACHE) / hub.file_download.repo_folder_name(
        repo_id=repository, repo_type="model"
    )
    files = [path for name in WEIGHT_FILES for path in own.glob(f"snapshots/*/{name}")]
    return list(dict.fromkeys(path.parent.name for path in sorted(files, key=lambda p: -p.lstat().st_mtime)))
