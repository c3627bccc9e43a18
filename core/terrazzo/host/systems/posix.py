"""What Linux and macOS share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

from terrazzo.host.systems.interface import System, addresses_in

_MAP_PRIVATE = 2
#: Larger than any system's `fenv_t`.
_Environment = ctypes.c_uint64 * 8


class Posix(System):
    program_suffix = ""
    #: `struct sigaction`, and its flags SA_SIGINFO, SA_ONSTACK and SA_NODEFER together. Without the last, a
    #: previous handler that raises the signal again would return to the fault first.
    _signal_action: type[ctypes.Structure]
    _fault_flags: int
    #: `FE_DFL_ENV`.
    _default_environment: ctypes.c_void_p

    def __init__(self) -> None:
        self.machine = os.uname().machine.replace("arm64", "aarch64")
        self.detached = {"start_new_session": True}
        self.private_mapping = {"flags": _MAP_PRIVATE}
        self._watched: set[int] = set()

    def reset_floating_point(self) -> Any:
        self.c_library.fegetenv(state := _Environment())
        self.c_library.fesetenv(self._default_environment)
        return state

    def restore_floating_point(self, state: Any) -> None:
        self.c_library.fesetenv(state)

    def accessible(self, address: int, writing: bool) -> bool:
        """Pass the byte through a pipe, and back if `writing`: a system call fails where we would crash."""
        byte = (ctypes.c_char * 1).from_address(address)
        reader, writer = os.pipe()
        try:
            os.write(writer, byte)
            if writing:
                os.readv(reader, [byte])
        except OSError:
            return False
        finally:
            os.close(reader)
            os.close(writer)
        return True

    def watch_faults(self, handler: int, previous: ctypes.Array[ctypes.c_void_p]) -> None:
        """A handler that is installed later passes the signal on to ours, so ours goes in a second time only
        if nothing is left: `faulthandler.disable()` restores what it found.
        """
        import signal

        current, ours = self._signal_action(), self._signal_action(handler, flags=self._fault_flags)
        for number in (signal.SIGSEGV, signal.SIGBUS):
            self._sigaction(number, None, ctypes.byref(current))
            if current.handler != handler and (number not in self._watched or not current.handler):
                self._watched.add(number)
                previous[number] = current.handler
                self._sigaction(number, ctypes.byref(ours), None)

    @functools.cached_property
    def _sigaction(self) -> Any:
        """It keeps the GIL, so that no other thread comes between reading an action and replacing it."""
        return ctypes.PyDLL(None).sigaction

    @functools.cached_property
    def c_library(self) -> ctypes.CDLL:
        """Python itself is linked with it, and with the maths library."""
        return ctypes.CDLL(None)

    def function_address(self, symbol: str) -> int | None:
        return next(iter(addresses_in(self.c_library, [symbol])), None)

    def openmp_functions(self, extension: str) -> tuple[int, ...]:
        """LLVM's and Intel's runtimes have GCC's interface too. A lookup goes on to what a library needs."""
        try:
            return addresses_in(ctypes.CDLL(extension), ["GOMP_parallel", "omp_get_thread_num"])
        except OSError:
            return ()

    def kill_detached(self, process: Any) -> None:
        import signal

        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()

    def describe_exit(self, status: int) -> str:
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    def exit_status(self, status: int) -> int:
        return status if status >= 0 else 128 - status

    def become(self, command: Sequence[str]) -> int:
        os.execv(command[0], list(command))

    def replace_file(self, source: str, destination: str) -> None:
        os.replace(source, destination)
