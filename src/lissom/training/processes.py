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
from typing import Any

import numpy as np
import torch
from torch import nn

# The others wait while the first searches, evaluates or writes.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    state: Any = None  # Accelerate's `PartialState`
    kept: dict[str, Any] = field(default_factory=dict)  # by a process that serves, from one call to the next

    @property
    def rank(self) -> int:
        return self.state.process_index if self.state else 0

    @property
    def size(self) -> int:
        return self.state.num_processes if self.state else 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device(self, asked: str) -> str:
        """Each process has a GPU of its own."""
        return str(self.state.device) if self.state and asked == "cuda" else asked

    def share(self, rows: Any) -> Any:
        return rows[self.rank :: self.size]

    def part(self, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """This process's rows of a step whose inputs have these `weights` (B,), and their share of it.

        One that is left with none takes the first, and counts it for nothing.
        """
        rows = self.share(np.arange(len(weights)))
        return rows if len(rows) else np.arange(1), float(weights[rows].sum() / weights.sum())

    def together[Value](self, work: Callable[..., Value], *arguments: Any, **own: Any) -> Value:
        """Has the processes that `serve` call `work(processes, *arguments)` too.

        Only the main process's call gets `own`.
        """
        if self.state:
            torch.save((work, arguments), message := io.BytesIO())
            self.broadcast(message.getvalue())
        return work(self, *arguments, **own)

    def serve(self, device: str) -> None:
        """Works with the main process until it calls `dismiss`. Tensors on its GPU arrive on `device`."""
        places = {f"cuda:{index}": device for index in range(torch.cuda.device_count())}
        while message := self.broadcast(b""):
            # From a process of the same launch, and never from a file.
            work, arguments = torch.load(io.BytesIO(message), places, weights_only=False)
            work(self, *arguments)

    def dismiss(self) -> None:
        self.broadcast(b"")

    def gather[Value](self, value: Value) -> list[Value]:
        """Everyone's, in order of rank."""
        if not self.state:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])

    def broadcast[Value](self, value: Value) -> Value:
        if not self.state:
            return value
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0]

    def parallel(self, model: nn.Module) -> nn.Module:
        """A model whose gradients are averaged over the processes."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if not (self.state and trained):
            return model
        gc.collect()  # of the wrapper before it, whose hooks may be on the same weights
        device = trained[0].device
        # A user's student may have parts that no output depends on.
        return nn.parallel.DistributedDataParallel(
            model, [device] if device.type == "cuda" else None, find_unused_parameters=True
        )


ONE_PROCESS = ProcessGroup()
_started: list[Callable[[], object]] = []  # the process groups that lissom itself started


def _is_ours() -> bool:
    return torch.distributed.is_initialized() and any(
        group() is torch.distributed.group.WORLD for group in _started
    )


def _destroy_group() -> None:
    """A group whose threads outlive Python aborts the process, and the launcher then kills the rest."""
    if _is_ours():
        gc.collect()
        torch.distributed.destroy_process_group()


@contextmanager
def joined(device: str, any_group: bool = True) -> Iterator[ProcessGroup]:
    """Unless `any_group`, one that the user's script started is not joined: the others may never call."""
    launched = torch.distributed.is_available() and torch.distributed.is_initialized()
    size = torch.distributed.get_world_size() if launched else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or (launched and not any_group and not _is_ours()):
        yield ONE_PROCESS
        return
    # An `Accelerator` would also apply the launcher's settings: mixed precision, compiling, sharding.
    from accelerate import PartialState

    # Accelerate's state is one per process, and ours would fix the settings of the user's next run.
    theirs, on_cpu = bool(PartialState._shared_state), device == "cpu"
    try:
        state = PartialState(on_cpu, backend="gloo" if on_cpu else "nccl", timeout=_PATIENCE)
        if not launched:
            _started.append(weakref.ref(torch.distributed.group.WORLD))
            atexit.register(_destroy_group)
        yield ProcessGroup(state)
    finally:
        if not theirs:
            PartialState._reset_state()
