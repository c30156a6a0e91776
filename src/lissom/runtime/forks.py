"""Making it safe to fork a process that holds a model, as `gunicorn --preload` does.

A child inherits a thread pool without its threads, and waits for them for ever. So a fork first lets the
calls in progress finish, and ends every pool. Parent and child each start theirs again when next needed.
"""

# Imported first so that its own fork hook runs after ours: a call in progress may still need a thread.
import concurrent.futures.thread  # noqa: F401
import ctypes
import os
import sys
import threading
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Protocol
from weakref import WeakSet

_OMP_PAUSE_SOFT = 1


class Threaded(Protocol):
    def release(self) -> None:
        """Ends its threads, until it is next used."""


_own, _registry = threading.local(), threading.Lock()
# One for each thread, so that calls do not wait for one another.
_locks: WeakSet[threading.RLock] = WeakSet()
_threaded: WeakSet[Threaded] = WeakSet()


def postponed() -> AbstractContextManager[object]:
    """While this is held, another thread's fork waits."""
    if not hasattr(_own, "lock"):
        with _registry:
            _locks.add(lock := threading.RLock())
        _own.lock = lock
    return _own.lock


def release_first(threaded: Threaded) -> None:
    """Before each fork, for as long as it lives."""
    with postponed():
        _threaded.add(threaded)


def _before() -> None:
    _own.held = held = ExitStack()
    held.enter_context(_registry)
    for lock in list(_locks):
        held.enter_context(lock)
    for threaded in list(_threaded):
        threaded.release()
    # PyTorch's pool, unless it was never imported, or was built without OpenMP 5.
    with suppress(KeyError, AttributeError):
        ctypes.CDLL(sys.modules["torch._C"].__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _after() -> None:
    _own.held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
