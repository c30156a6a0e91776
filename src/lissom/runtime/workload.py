"""The batch size, threads and device that a model is to be fast at, and the machine's abilities."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata

import joblib
import torch

from lissom.errors import OptionError

MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Workload:
    batch_size: int
    threads: int
    device: str  # "cpu", "cuda" or "cuda:1"

    @classmethod
    def of(
        cls, batch_size: int | None = None, threads: int | None = None, device: str | None = None
    ) -> Workload:
        """The workload that the user's options state; by default, CUDA where it works."""
        if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise OptionError(f"--batch-size must be from 1 to {MAX_BATCH_SIZE}")
        if threads is not None and threads < 1:
            raise OptionError("--threads must be at least 1")
        gpus = [f"cuda:{index}" for index in range(0 if device == "cpu" else _gpu_count())]
        device = str(device or ("cuda" if gpus else "cpu"))
        if device not in ("cpu", *gpus) and not (gpus and device == "cuda"):
            raise OptionError(f"this machine has no --device {device}; use {' or '.join(['cpu', *gpus])}")
        # PyTorch counts the host's cores, whatever a container's quota.
        return cls(batch_size or 8, threads or min(torch.get_num_threads(), joblib.cpu_count()), device)

    @property
    def streams(self) -> int:
        """The most equal shares of a batch that can each have a thread."""
        return max(count for count in range(1, self.threads + 1) if self.batch_size % count == 0)

    @property
    def hardware(self) -> str:
        if self.device != "cpu":
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()


def _gpu_count() -> int:
    """PyTorch's own count includes those that it cannot use, as with a driver that is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _gpu_names() -> list[str]:
    try:
        return [torch.cuda.get_device_name(index) for index in range(_gpu_count())]
    except RuntimeError:  # CUDA does not start in the child of a fork, which can still use the CPU
        return []


def versions() -> dict[str, str]:
    found = {}
    for name in ("lissom", "torch", "transformers", "timm", "onnxruntime", "openvino"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@cache
def machine() -> dict[str, object]:
    """All that decides which runtime is the fastest."""
    capabilities = torch.cpu.get_capabilities()
    return {
        "cpu": capabilities.get("cpu_name"),
        "cores": capabilities.get("num_logical_cores"),
        "features": sorted(name for name, value in capabilities.items() if value is True),
        "gpus": _gpu_names(),
        **{
            name: version
            for name, version in versions().items()
            if name in ("torch", "onnxruntime", "openvino")
        },
    }


def has_fast_bf16(device: str | torch.device) -> bool:
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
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
    torch.empty(31 << 20, dtype=torch.uint8)
