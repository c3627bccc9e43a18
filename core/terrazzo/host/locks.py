"""Keeping threads from doing the same work twice, and `fork` from catching one in the middle of it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator

from terrazzo.host.processes import on_fork

#: A fork waits no longer than this, in case the thread that it waits for is waiting for it.
_FORK_PATIENCE = 30.0


class _State:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        #: A thread's id, once for each `unforked` block that it is in.
        self.busy: list[int] = []
        self.locks: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()


_state = _State()


@contextlib.contextmanager
def unforked() -> Iterator[None]:
    """Hold back other threads' forks. A child would inherit LLVM's lock, or an import's, held for ever."""
    state, thread = _state, threading.get_ident()
    with state.changed:
        state.busy.append(thread)
    try:
        yield
    finally:
        with state.changed:
            state.busy.remove(thread)
            state.changed.notify_all()


@contextlib.contextmanager
def exclusive(key: Hashable) -> Iterator[None]:
    """Let one thread at a time work on `key`."""
    with _state.changed:
        lock = _state.locks.setdefault(key, threading.RLock())
    with unforked(), lock:
        yield


def _before_fork() -> None:
    _state.changed.acquire()
    _state.changed.wait_for(lambda: set(_state.busy) <= {threading.get_ident()}, _FORK_PATIENCE)


def _in_child() -> None:
    global _state
    _state.changed.release()
    _state = _State()


on_fork(before=_before_fork, after_in_parent=lambda: _state.changed.release(), after_in_child=_in_child)
