"""The exception family. Each message is one line that names the cause and the way out."""

import re
from collections.abc import Iterable
from contextvars import ContextVar
from importlib.util import find_spec

# Whether the options in a message are those of the command. Otherwise they are Python's keywords.
spelt_as_flags = ContextVar("spelt_as_flags", default=False)
# Quoted text is the user's own, or a command, and stays as it is.
_FLAG = re.compile(r"""(?<!\w)('[^']*'|"[^"]*"|`[^`]*`)|(?<![^\s(])(?:--([a-z][a-z-]*[a-z])|-(o))\b""")


def spelt(message: str) -> str:
    """With each flag, such as --max-drop, as the caller would write it."""
    if spelt_as_flags.get():
        return message
    return _FLAG.sub(lambda found: found[1] or f"`{(found[2] or 'out').replace('-', '_')}`", message)


class LissomError(Exception):
    """Base of every error that lissom raises on purpose."""

    def __str__(self) -> str:
        return spelt(super().__str__())


class ModelError(LissomError):
    """A model cannot be found, read or converted."""


class UnsupportedError(ModelError):
    """A model is not of a family that lissom can take apart."""


class DataError(LissomError):
    """Inputs or labels cannot be used as given."""


class UnreadableError(DataError):
    """One input is broken. The others may still be used."""


class OptionError(LissomError):
    """An option is out of range, or contradicts another."""


class BudgetError(LissomError):
    """No model meets what was asked for."""


class OutputError(LissomError):
    """A result cannot be written where it was asked for."""


def require_pytorch(what: str) -> None:
    if not find_spec("torch"):
        raise ModelError(f"{what} needs PyTorch, which lissom-serve leaves out; install lissom in its place")


def legible(text: object) -> str:
    """With the bytes of a file's name that are not UTF-8 spelt out, since no table or page can hold them."""
    return str(text).encode(errors="backslashreplace").decode()


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of ours."""
    return next(iter(legible(error).strip().splitlines()), type(error).__name__)[:240]


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
