"""The checkpoint that a stopped run resumes from: one file, replaced whole, that holds no pickle."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from lissom.errors import OutputError, first_line
from lissom.results import Epoch
from lissom.runtime import atomic, folder

Tensors = dict[str, Tensor]


@dataclass
class Progress:
    run: str  # a digest of all that decides the result
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    steps: int = 0  # of the epoch under way
    loss: float = 0.0  # their sum
    interrupted: bool = False


def path_for(out: Path) -> Path:
    """Beside the output, which appears only when it is whole."""
    return out.with_name(f"{out.name}.checkpoint")


def write(path: Path, progress: Progress, parts: dict[str, Tensors]) -> None:
    tensors = {
        f"{part}/{name}": x.detach().to("cpu", copy=True).contiguous()
        for part, own in parts.items()
        for name, x in own.items()
    }
    with atomic.new_file(path) as file:
        try:
            safetensors.torch.save_file(tensors, file, {"lissom": json.dumps(asdict(progress))})
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def read(path: Path, run: str) -> tuple[Progress, dict[str, Tensors]] | None:
    if not path.exists():
        return None
    parts: dict[str, Tensors] = {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            progress = folder.parse(Progress, json.loads(file.metadata()["lissom"]))
            for key in file.keys():  # noqa: SIM118 - not a dict
                part, name = key.split("/", 1)
                parts.setdefault(part, {})[name] = file.get_tensor(key).clone()
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise OutputError(
            f"{path} is not a checkpoint ({first_line(error)}); remove it, or choose another output"
        ) from error
    if progress.run != run:
        raise OutputError(
            f"{path} is from a run with other models, data or options; "
            "repeat that run to resume it, or remove it"
        )
    return progress, parts
