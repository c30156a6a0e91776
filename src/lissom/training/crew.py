"""The processes that `accelerate launch` or `torchrun` started, or this one alone."""

import atexit
import gc
import io
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

Value = TypeVar("Value")

# The others wait while the first searches, evaluates or writes.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class Crew:
    accelerator: Any = None
    kept: dict[str, Any] = field(default_factory=dict)  # by a process that serves, from one call to the next

    @property
    def rank(self) -> int:
        return self.accelerator.process_index if self.accelerator else 0

    @property
    def size(self) -> int:
        return self.accelerator.num_processes if self.accelerator else 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def device(self, asked: str) -> str:
        """Each process has a GPU of its own."""
        return str(self.accelerator.device) if self.accelerator and asked == "cuda" else asked

    def share(self, rows: Any) -> Any:
        return rows[self.rank :: self.size]

    def part(self, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """This process's rows of a step whose inputs have these `weights` (B,), and their share of it.

        One that is left with none takes the first, and counts it for nothing.
        """
        rows = self.share(np.arange(len(weights)))
        return rows if len(rows) else np.arange(1), float(weights[rows].sum() / weights.sum())

    def together(self, work: Callable[..., Value], *arguments: Any, **own: Any) -> Value:
        """Has the processes that `serve` call `work(crew, *arguments)` too.

        Only the leader's call gets `own`.
        """
        if self.accelerator:
            torch.save((work, arguments), message := io.BytesIO())
            self.leaders(message.getvalue())
        return work(self, *arguments, **own)

    def serve(self, device: str) -> None:
        """Works with the leader until it calls `dismiss`. Tensors on its GPU arrive on this `device`."""
        places = {f"cuda:{index}": device for index in range(torch.cuda.device_count())}
        while message := self.leaders(b""):
            # From a process of the same launch, and never from a file.
            work, arguments = torch.load(io.BytesIO(message), places, weights_only=False)
            work(self, *arguments)

    def dismiss(self) -> None:
        self.leaders(b"")

    def gather(self, value: Value) -> list[Value]:
        """Everyone's, in order of rank."""
        if not self.accelerator:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])

    def leaders(self, value: Value) -> Value:
        if not self.accelerator:
            return value
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0]

    def parallel(self, model: nn.Module) -> nn.Module:
        """A model whose gradients are averaged over the processes."""
        if not self.accelerator:
            return model
        self.accelerator.free_memory()  # of the model before it
        return self.accelerator.prepare(model)


SOLO = Crew()
_started: list[Callable[[], object]] = []  # the process groups that lissom itself started


def _is_ours() -> bool:
    return torch.distributed.is_initialized() and any(
        group() is torch.distributed.group.WORLD for group in _started
    )


def _disband() -> None:
    """A group whose threads outlive Python aborts the process, and the launcher then kills the rest."""
    if _is_ours():
        gc.collect()
        torch.distributed.destroy_process_group()


@contextmanager
def joined(device: str, any_group: bool = True) -> Iterator[Crew]:
    """Unless `any_group`, one that the user's script started is not joined: the others may never call."""
    launched = torch.distributed.is_available() and torch.distributed.is_initialized()
    size = torch.distributed.get_world_size() if launched else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or (launched and not any_group and not _is_ours()):
        yield SOLO
        return
    from accelerate import Accelerator, state, utils

    # Accelerate's state is one per process, and ours would fix the settings of the user's next run.
    theirs = state.is_initialized()
    handlers = [
        # A user's student may have parts that no output depends on.
        utils.DistributedDataParallelKwargs(find_unused_parameters=True),
        utils.InitProcessGroupKwargs("gloo" if device == "cpu" else "nccl", timeout=_PATIENCE),
    ]
    try:
        accelerator = Accelerator(False, cpu=device == "cpu" and not theirs, kwargs_handlers=handlers)
        if not launched:
            _started.append(weakref.ref(torch.distributed.group.WORLD))
            atexit.register(_disband)
        yield Crew(accelerator)
    finally:
        if not theirs:
            state.AcceleratorState._reset_state(reset_partial_state=True)
