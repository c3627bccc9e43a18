"""Windows."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import sysconfig
import time
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

from terrazzo.host.systems.interface import Region, System, addresses_in

_THIS_PROCESS = c_void_p(-1)
_CREATE_NEW_PROCESS_GROUP = 0x200
#: The bits of `_control87` for rounding and for denormals. Zero is the default of both.
_ROUNDING_AND_DENORMALS = 0x300 | 0x3000000
_MEM_COMMIT, _PAGE_GUARD = 0x1000, 0x100
#: The protections that allow reading, and writing: with or without execution and copy on write.
_READABLE, _WRITABLE = 0xEE, 0xCC
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 9, 0x2000, 0x1000
#: The return codes that are an NTSTATUS of an error, such as 0xC0000005 for an access violation.
_EXCEPTIONS = range(0xC0000000, 0xD0000000)

#: Intel's runtime, which torch's wheels hold, and LLVM's.
_OPENMP_RUNTIMES = ("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll")
_OPENMP_FUNCTIONS = (
    "__kmpc_fork_call",
    "omp_get_thread_num",
    "__kmpc_global_thread_num",
    "__kmpc_push_num_threads",
)

#: A path has at most 260 characters, unless the system has been told otherwise.
_LONGEST_NAME = 80
_FORBIDDEN = r'[<>:"|?*\x00-\x1f]'
_DEVICE = r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)"
#: Seconds between tries at replacing a file.
_PAUSES = (0.001, 0.004, 0.02, 0.1, 0.4, 1.0)


class _MemoryInformation(ctypes.Structure):
    """`MEMORY_BASIC_INFORMATION`."""

    _fields_ = (
        ("start", c_uint64),
        ("allocation", c_uint64),
        ("first_protection", c_uint32),
        ("partition", c_uint16),
        ("size", c_uint64),
        ("state", c_uint32),
        ("protection", c_uint32),
        ("type", c_uint32),
    )

    def allows(self, protections: int) -> bool:
        is_present = self.state == _MEM_COMMIT and not self.protection & _PAGE_GUARD
        return is_present and bool(self.protection & protections)


class _JobLimits(ctypes.Structure):
    """`JOBOBJECT_EXTENDED_LIMIT_INFORMATION`."""

    _fields_ = (("times", c_int64 * 2), ("flags", c_uint32), ("rest", c_uint64 * 15))


class Windows(System):
    name = "windows"
    program_suffix = ".exe"
    library_path_variable = "PATH"

    def __init__(self) -> None:
        # `platform.machine` would start a process, and name the processor under an emulator.
        platform = sysconfig.get_platform()
        self.machine = {"win-amd64": "x86_64", "win-arm64": "aarch64"}.get(platform, platform)
        self.detached, self.private_mapping = {"creationflags": _CREATE_NEW_PROCESS_GROUP}, {}
        self._kernel32 = ctypes.CDLL("kernel32")
        for function in ("GetModuleHandleW", "CreateJobObjectW"):
            getattr(self._kernel32, function).restype = c_void_p
        self._watching: set[int] = set()

    def cores(self) -> int:
        """Affinity covers only one group of 64 processors, so it counts where there are no more."""
        installed, allowed = os.cpu_count() or 1, c_uint64()
        self._kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(allowed), byref(c_uint64()))
        return allowed.value.bit_count() if installed <= 64 and allowed.value else installed

    def reset_floating_point(self) -> int:
        state = self.c_library._control87(0, 0)
        self.c_library._control87(0, _ROUNDING_AND_DENORMALS)
        return state

    def restore_floating_point(self, state: int) -> None:
        self.c_library._control87(state, _ROUNDING_AND_DENORMALS)

    def _query(self, address: int) -> _MemoryInformation | None:
        info = _MemoryInformation()
        found = self._kernel32.VirtualQuery(c_void_p(address), byref(info), c_size_t(sizeof(info)))
        return info if found else None

    def regions(self) -> Iterator[Region]:
        address = 0
        while info := self._query(address):
            address = info.start + info.size
            if info.allows(_READABLE):
                yield Region(info.start, address, info.allows(_WRITABLE))

    def accessible(self, address: int, writing: bool) -> bool:
        info = self._query(address)
        return info is not None and info.allows(_WRITABLE if writing else _READABLE)

    def watch_faults(self, handler: int, previous: ctypes.Array[c_void_p]) -> None:
        """It ends the process, so it goes after the other handlers, such as `faulthandler`'s."""
        if handler not in self._watching:
            self._watching.add(handler)
            self._kernel32.AddVectoredExceptionHandler(0, c_void_p(handler))

    @functools.cached_property
    def c_library(self) -> ctypes.CDLL:
        """Python's own. A process may hold others, each with its own heap and file descriptors."""
        return ctypes.CDLL("ucrtbase")

    @functools.cached_property
    def _libraries(self) -> list[ctypes.CDLL]:
        """The last has `__chkstk`, which probes the stack for a function with a large frame."""
        return [ctypes.pythonapi, self.c_library, self._kernel32, ctypes.CDLL("ntdll")]

    def function_address(self, symbol: str) -> int | None:
        return next((at for library in self._libraries for at in addresses_in(library, [symbol])), None)

    def loaded_libraries(self) -> list[str]:
        needed = c_uint32()
        self._kernel32.K32EnumProcessModules(_THIS_PROCESS, None, 0, byref(needed))
        modules, path = (c_void_p * (needed.value // 8))(), ctypes.create_unicode_buffer(32768)
        self._kernel32.K32EnumProcessModules(_THIS_PROCESS, modules, sizeof(modules), byref(needed))
        name_into = self._kernel32.GetModuleFileNameW
        return [path.value for module in modules if module and name_into(c_void_p(module), path, len(path))]

    def openmp_functions(self, extension: str) -> tuple[int, ...]:
        """A lookup does not go on to what a library needs, so this takes the runtime that is loaded."""
        for name in _OPENMP_RUNTIMES:
            if handle := self._kernel32.GetModuleHandleW(name):
                return addresses_in(ctypes.CDLL(name, handle=handle), _OPENMP_FUNCTIONS)
        return ()

    def kill_detached(self, process: Any) -> None:
        import psutil

        descendants = []
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()

    def describe_exit(self, status: int) -> str:
        if status in _EXCEPTIONS:
            return f"was ended by exception 0x{status:X}"
        return f"exited with status {self.exit_status(status)}"

    def exit_status(self, status: int) -> int:
        return c_int32(status).value

    def become(self, command: Sequence[str]) -> int:
        """No process can be replaced, so this one waits. The console gives Ctrl-C to the child too."""
        import signal
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)
        child = subprocess.Popen(command)
        self._end_with_this_process(child)
        return self.exit_status(child.wait())

    def _end_with_this_process(self, child: Any) -> None:
        """The job closes when this process ends, however it does. The child's own children are not in it."""
        job = c_void_p(self._kernel32.CreateJobObjectW(None, None))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
        self._kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, byref(limits), sizeof(limits))
        self._kernel32.AssignProcessToJobObject(job, c_void_p(int(child._handle)))

    def replace_file(self, source: str, destination: str) -> None:
        """A file that is open cannot be replaced, but readers and virus scanners soon close it."""
        for pause in _PAUSES:
            with contextlib.suppress(PermissionError):
                return os.replace(source, destination)
            time.sleep(pause)
        return os.replace(source, destination)

    def file_name(self, name: str) -> str:
        if len(name) <= _LONGEST_NAME and not re.search(_FORBIDDEN, name) and not re.match(_DEVICE, name):
            return name
        digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
        stem, suffix = os.path.splitext(re.sub(_FORBIDDEN, "_", name))
        return f"{digest}-{stem[: _LONGEST_NAME // 2]}{suffix[:16]}"
