"""Name the kernel when one crashes the process."""

from __future__ import annotations

import ctypes
import functools
import signal
import sys
from typing import Any

from terrazzo.plugin import Metadata

from terrazzo_cpu.pool.abi import SignalAction

_SA_SIGINFO, _SA_ONSTACK, _SA_NODEFER = 0x4, 0x08000000, 0x40000000

_watched: set[int] = set()


@functools.cache
def _sigaction() -> Any:
    function = ctypes.PyDLL(None).sigaction
    function.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p
    return function


def watch(handler: int, previous: ctypes.Array[SignalAction]) -> None:
    """Put `handler` in front of those for faults of memory, and keep them in `previous`.

    A handler that is installed later passes the signal on to ours, so ours goes in a second time only if
    nothing is left: `faulthandler.disable()` restores what it found.
    """
    if sys.platform != "linux":
        return
    # Without SA_NODEFER, a previous handler that raises the signal again would return to the fault first.
    current, ours = SignalAction(), SignalAction(handler, flags=_SA_SIGINFO | _SA_ONSTACK | _SA_NODEFER)
    for number in (signal.SIGSEGV, signal.SIGBUS):
        _sigaction()(number, None, ctypes.byref(current))
        if current.handler != handler and (number not in _watched or not current.handler):
            _watched.add(number)
            previous[number] = current
            _sigaction()(number, ctypes.byref(ours), None)


def message(metadata: Metadata) -> bytes:
    place = f" of {file}" if (file := metadata.get("source_file")) else ""
    advice = "" if metadata.get("checked") else " Run with TERRAZZO_CHECK=1 to find the line."
    text = f"terrazzo: the kernel {metadata['name']}{place} made an invalid memory access.{advice}\n"
    return text.encode(errors="backslashreplace").replace(b"\0", b"\\0")
