"""The pool of this process."""

from __future__ import annotations

import ctypes
import functools
import threading

from terrazzo.host.processes import on_fork
from terrazzo.host.systems import system
from terrazzo.runtime.cache import load_native

from terrazzo_cpu.pool.abi import POLL, WAIT, PreviousHandlers, Settings

_EXPORTS = (
    *("launch_grid", "start", "reset", "settings", "poll", "wait"),
    *("check_signals", "reraise", "on_fault", "previous_handlers"),
)


class Pool:
    def __init__(self) -> None:
        at = load_native("terrazzo_cpu.pool.signals", _EXPORTS)
        self.entry, self._on_fault = at["launch_grid"], at["on_fault"]
        #: What to set each of a kernel's variables to.
        self.hooks = {POLL: at["poll"], WAIT: at["wait"]}
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)(self.entry)
        self.reraise = ctypes.PYFUNCTYPE(None)(at["reraise"])
        self._previous_handlers = PreviousHandlers.from_address(at["previous_handlers"])
        self._reset = ctypes.CFUNCTYPE(None)(at["reset"])
        ctypes.CFUNCTYPE(None)(at["start"])()
        self.settings = Settings.from_address(at["settings"])
        self.settings.main_thread = threading.main_thread().ident or 0
        self.settings.on_poll = at["check_signals"]
        self.borrows_threads = False
        on_fork(after_in_child=self._after_fork)

    def watch_faults(self) -> None:
        """Have a crash name its kernel."""
        system.watch_faults(self._on_fault, self._previous_handlers)

    def borrow_threads(self, openmp_functions: tuple[int, ...]) -> None:
        """Another thread may be launching, and takes the first function as a sign that all are there."""
        for position, function in reversed([*enumerate(openmp_functions)]):
            self.settings.openmp[position] = function
        self.borrows_threads = True

    def _after_fork(self) -> None:
        self._reset()
        self.borrows_threads = False
        self.settings.main_thread = threading.get_ident()


process_pool = functools.cache(Pool)
