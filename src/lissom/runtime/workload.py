"""The batch size, threads and device that a model is to be fast at, and the machine's abilities."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any, Literal, get_args

import joblib
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from lissom.errors import OptionError

Backend = Literal["openvino", "onnxruntime", "pytorch"]

MAX_BATCH_SIZE = 4096
_GPU_DRIVERS = ("libcuda.so.1", "nvcuda.dll", "libhsa-runtime64.so.1")


@dataclass(frozen=True)
class Workload:
    batch_size: int
    threads: int
    device: str  # "cpu", "cuda" or "cuda:1"
    runtime: Backend | None = None  # the only one that may be used

    @classmethod
    def of(
        cls,
        batch_size: int | None = None,
        threads: int | None = None,
        device: str | None = None,
        runtime: Any = None,
    ) -> Workload:
        """The workload that the user's options state; by default, CUDA where it works."""
        if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise OptionError(f"--batch-size must be from 1 to {MAX_BATCH_SIZE}")
        if threads is not None and threads < 1:
            raise OptionError("--threads must be at least 1")
        if runtime not in (None, *get_args(Backend)):
            raise OptionError(f"--runtime must be one of {', '.join(get_args(Backend))}")
        if runtime not in (None, "pytorch"):
            if device not in (None, "cpu"):
                raise OptionError(f"--runtime {runtime} is not available on {device}; use pytorch")
            device = "cpu"
        gpus = [f"cuda:{index}" for index in range(0 if device == "cpu" else _gpu_count())]
        device = str(device or ("cuda" if gpus else "cpu"))
        if device not in ("cpu", *gpus) and not (gpus and device == "cuda"):
            raise OptionError(f"this machine has no --device {device}; use {' or '.join(['cpu', *gpus])}")
        return cls(batch_size or 8, threads or _default_threads(), device, runtime)

    @property
    def streams(self) -> int:
        """The most equal shares of a batch that can each have a thread."""
        return max(count for count in range(1, self.threads + 1) if self.batch_size % count == 0)

    @property
    def hardware(self) -> str:
        import torch

        if self.device != "cpu":
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()


def usable_cores() -> int:
    """Within the process's affinity, and a container's quota."""
    return joblib.cpu_count()


def _default_threads() -> int:
    """PyTorch's own count, which ignores a quota; or what that would be."""
    if torch := sys.modules.get("torch"):
        return min(torch.get_num_threads(), usable_cores())
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return min(
        (stated.isdecimal() and int(stated)) or joblib.cpu_count(only_physical_cores=True), usable_cores()
    )


def _has_gpu_driver() -> bool:
    for name in _GPU_DRIVERS:
        with suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False


def _gpu_count() -> int:
    """PyTorch's own count includes those that it cannot use, as with a driver that is too old."""
    if "torch" not in sys.modules and not (find_spec("torch") and _has_gpu_driver()):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _gpu_names() -> list[str]:
    try:
        return [sys.modules["torch"].cuda.get_device_name(index) for index in range(_gpu_count())]
    except RuntimeError:  # CUDA does not start in the child of a fork, which can still use the CPU
        return []


def versions(*names: str) -> dict[str, str]:
    found = {}
    for name in names or ("lissom", "torch", "transformers", "timm", "onnxruntime", "openvino"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@cache
def machine(device: str) -> dict[str, object]:
    """All that decides which runtime is the fastest on a `device`."""
    gpus = [] if device == "cpu" else _gpu_names()
    return {
        "cpu": platform.machine(),
        "cores": os.cpu_count(),
        "features": sorted(name for name, has in __cpu_features__.items() if has),
        "gpus": gpus,
        **versions("onnxruntime", "openvino", *["torch"] * bool(gpus)),
    }


def has_fast_bf16(device: Any) -> bool:
    import torch

    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def return_free_memory() -> None:
    """After work on tensors of many sizes, glibc keeps a gigabyte or more that nothing can use again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_working_memory() -> None:
    """glibc holds on to twice the largest block that it has seen freed, up to 32 MB.

    Until then a small model maps its activations afresh for each batch, which takes longer than its work.
    """
    np.empty(31 << 20, np.uint8)
