"""The processes that `accelerate launch` or `torchrun` started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import nn

Value = TypeVar("Value")

# The others wait while the first searches, evaluates or writes.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class Crew:
    accelerator: Any = None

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
        return self.accelerator.prepare(model) if self.accelerator else model


SOLO = Crew()


@contextmanager
def joined(device: str) -> Iterator[Crew]:
    launched = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (torch.distributed.get_world_size() if launched else int(os.environ.get("WORLD_SIZE", 1))) == 1:
        yield SOLO
        return
    from accelerate import Accelerator, state, utils

    # Accelerate's state is one per process, and ours would fix the settings of the user's next run.
    theirs = state.is_initialized()
    handlers = [
        utils.DistributedDataParallelKwargs(find_unused_parameters=True),
        utils.InitProcessGroupKwargs("gloo" if device == "cpu" else "nccl", timeout=_PATIENCE),
    ]
    try:
        yield Crew(Accelerator(False, cpu=device == "cpu" and not theirs, kwargs_handlers=handlers))
    finally:
        if not theirs:
            state.AcceleratorState._reset_state(reset_partial_state=True)
