"""The pool of this process."""

from __future__ import annotations

import ctypes
import functools
import threading

from terrazzo.host.processes import on_fork
from terrazzo.runtime.cache import load_native

from terrazzo_cpu.pool.abi import POLL, WAIT, PreviousActions, Settings

_EXPORTS = (
    *("launch_grid", "start", "reset", "settings", "poll", "wait"),
    *("check_signals", "reraise", "on_crash", "previous_actions"),
)


class Pool:
    def __init__(self) -> None:
        at = load_native("terrazzo_cpu.pool.signals", _EXPORTS)
        self.entry, self.on_crash = at["launch_grid"], at["on_crash"]
        #: What to set each of a kernel's variables to.
        self.hooks = {POLL: at["poll"], WAIT: at["wait"]}
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)(self.entry)
        self.reraise = ctypes.PYFUNCTYPE(None)(at["reraise"])
        self.previous_actions = PreviousActions.from_address(at["previous_actions"])
        self._reset = ctypes.CFUNCTYPE(None)(at["reset"])
        ctypes.CFUNCTYPE(None)(at["start"])()
        self.settings = Settings.from_address(at["settings"])
        self.settings.main_thread = threading.main_thread().ident or 0
        self.settings.on_poll = at["check_signals"]
        on_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._reset()
        self.settings.main_thread = threading.get_ident()


process_pool = functools.cache(Pool)
