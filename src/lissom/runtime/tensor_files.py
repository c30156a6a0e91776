"""Safetensors files that a graph points into, and that are read a stage at a time."""

import hashlib
import json
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from lissom.errors import ModelError


class Place(NamedTuple):
    offset: int
    length: int
    dtype: np.dtype
    shape: list[int]


def _places(content: mmap.mmap) -> dict[str, Place]:
    start = 8 + int.from_bytes(content[:8], "little")
    header, places = json.loads(content[8:start]), {}
    header.pop("__metadata__", None)
    for name, own in header.items():
        (first, end), code = own["data_offsets"], own["dtype"]
        dtype = np.dtype("?" if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}")
        places[name] = Place(start + first, end - first, dtype, own["shape"])
    return places


def _mapped(number: int) -> mmap.mmap:
    # Unlike a read, this shares no position with a forked process.
    return mmap.mmap(number, 0, access=mmap.ACCESS_READ)


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, Place]:
    """Gives where each lies."""
    path.parent.mkdir(exist_ok=True)
    # A loaded model may hold an earlier file of this name open.
    path.unlink(missing_ok=True)
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(
            {name: np.require(x, requirements="C") for name, x in arrays.items()}, path
        )
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    # The library leaves a file that only its owner can read.
    path.chmod(mode)
    with path.open("rb") as file, _mapped(file.fileno()) as content:
        return _places(content)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Tensors:
    """Arrays by name."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays

    def read(self, prefix: str = "", checked: bool = False) -> dict[str, np.ndarray]:
        """Those whose names have the `prefix`, without it."""
        return {name.removeprefix(prefix): x for name, x in self._arrays.items() if name.startswith(prefix)}


class HeldTensors(Tensors):
    """Those of a file, which is kept open, so that its folder may be replaced or removed."""

    def __init__(self, path: Path, digest: str) -> None:
        self._path, self._digest = path, digest
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise ValueError(f"{path.name} was cut short or changed")
            self._number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._number)

    def read(self, prefix: str = "", checked: bool = False) -> dict[str, np.ndarray]:
        """The file must have its digest, unless that has just been `checked`."""
        if not (checked or self._is_unchanged()):
            raise ModelError(f"{self._path} was overwritten after the model was loaded; load it again")
        with _mapped(self._number) as content:
            return {
                name.removeprefix(prefix): np.ndarray(own.shape, own.dtype, content, own.offset).copy()
                for name, own in _places(content).items()
                if name.startswith(prefix)
            }

    def _is_unchanged(self) -> bool:
        if not os.fstat(self._number).st_size:
            return False
        with _mapped(self._number) as content:
            return hashlib.sha256(content).hexdigest() == self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensors, (self.read(),)
