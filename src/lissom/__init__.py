"""See what a transformer really uses on your data, then keep only that."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lissom.errors import (
    BudgetError,
    DataError,
    LissomError,
    ModelError,
    OptionError,
    OutputError,
    require_pytorch,
)

# These libraries report home, or ask a service to convert checkpoints, unless told before their import.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    DISABLE_SAFETENSORS_CONVERSION="1",
)
# PyTorch keeps a second copy of each CPU kernel, half a megabyte a shape, and texts have a thousand shapes.
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

if TYPE_CHECKING:
    from lissom.api.compare import compare
    from lissom.api.demo import demo
    from lissom.api.distill import distill
    from lissom.api.export import export
    from lissom.api.inspect import inspect
    from lissom.api.load import load, tune
    from lissom.api.run import run
    from lissom.api.slim import slim

__all__ = [
    "BudgetError",
    "DataError",
    "LissomError",
    "ModelError",
    "OptionError",
    "OutputError",
    "compare",
    "demo",
    "distill",
    "export",
    "inspect",
    "load",
    "run",
    "slim",
    "tune",
]

_SERVING = {"export": "export", "load": "load", "run": "run", "tune": "load"}
_MAKING = ("compare", "demo", "distill", "inspect", "slim")


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, so nothing that needs it loads before its first use.
    if name in _MAKING:
        require_pytorch(name)
    if name in _MAKING or name in _SERVING:
        return getattr(import_module(f"lissom.api.{_SERVING.get(name, name)}"), name)
    if name == "nn":
        return import_module("lissom.nn")
    raise AttributeError(f"module 'lissom' has no attribute {name!r}")
