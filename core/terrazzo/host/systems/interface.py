"""What terrazzo needs of an operating system."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from terrazzo.errors import TargetError

T = TypeVar("T")

#: How each system is spelt in messages, by its name.
TITLES = {"linux": "Linux", "macos": "macOS", "windows": "Windows"}
#: What asks Linux's `syscall` for AMX's registers: `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`.
REQUEST_TILES = 158, 0x1023, 18


class Region(NamedTuple):
    """Addresses that this process can read."""

    start: int
    end: int
    is_writable: bool


class System(abc.ABC):
    name: str
    #: The kind of processor that this process runs on, as LLVM names it: "x86_64" or "aarch64".
    machine: str
    #: What the name of a program's file ends with.
    program_suffix: str
    #: The environment variable that lists folders of shared libraries.
    library_path_variable: str
    #: Options of `Popen` that keep a terminal's Ctrl-C from a child, whose parent decides its fate.
    detached: dict[str, Any]
    #: Options of `mmap` for memory that costs nothing until it is touched, and that no child shares.
    private_mapping: dict[str, Any]

    def pick(self, what: str, **by_system: T) -> T:
        """This system's entry. If it has none, the `TargetError` says that `what` is for the others."""
        if self.name not in by_system:
            others = " and ".join(TITLES[name] for name in by_system)
            raise TargetError(f"{what} exists only on {others}, and this is {TITLES[self.name]}")
        return by_system[self.name]

    # The processor

    @abc.abstractmethod
    def cores(self) -> int:
        """How many this process may use."""

    def cpu_features(self) -> frozenset[str]:
        """Those that programs may use, as LLVM names them."""
        import llvmlite.binding as llvm

        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)

    @abc.abstractmethod
    def reset_floating_point(self) -> Any:
        """Make this thread round to nearest and keep denormals. Returns the state that it had."""

    @abc.abstractmethod
    def restore_floating_point(self, state: Any) -> None: ...

    # Memory

    def total_memory(self) -> int:
        import psutil

        return psutil.virtual_memory().total

    def free_memory(self) -> float:
        """The bytes that this process can take before it or the machine runs out."""
        import psutil

        return psutil.virtual_memory().available

    @abc.abstractmethod
    def regions(self) -> Iterable[Region]:
        """From the lowest address to the highest."""

    @abc.abstractmethod
    def accessible(self, address: int, writing: bool) -> bool: ...

    @abc.abstractmethod
    def watch_faults(self, handler: int, previous: ctypes.Array[ctypes.c_void_p]) -> None:
        """Have invalid accesses call `handler`, made by `OS.fault_handler` with `previous`. Repeatable."""

    # Libraries

    @property
    @abc.abstractmethod
    def c_library(self) -> ctypes.CDLL: ...

    @abc.abstractmethod
    def function_address(self, symbol: str) -> int | None:
        """Of a function or a variable of Python, of the C library, or of the system."""

    @abc.abstractmethod
    def loaded_libraries(self) -> list[str]:
        """The paths of this process's shared libraries. Other files that it has mapped may be among them."""

    @abc.abstractmethod
    def openmp_functions(self, extension: str) -> tuple[int, ...]:
        """What `OS.run_in_openmp` needs of the OpenMP runtime that a loaded extension module uses, or ()."""

    # Processes

    @abc.abstractmethod
    def kill_detached(self, process: Any) -> None:
        """Kill a `Popen` that was started `detached`, and the programs that it has started."""

    @abc.abstractmethod
    def describe_exit(self, status: int) -> str:
        """A child process's return code in words."""

    @abc.abstractmethod
    def exit_status(self, status: int) -> int:
        """What to give `sys.exit`, for a shell to see what it would of a child with this return code."""

    @abc.abstractmethod
    def become(self, command: Sequence[str]) -> int:
        """Run a program in place of this one. If this returns, the result is the status to exit with."""

    # Files

    @abc.abstractmethod
    def replace_file(self, source: str, destination: str) -> None:
        """`os.replace`, even though another process may be reading `destination`."""

    def file_name(self, name: str) -> str:
        """`name`, or if no file can have it, one that stands for it and for no other."""
        return name


def addresses_in(library: ctypes.CDLL, symbols: Iterable[str]) -> tuple[int, ...]:
    """Those of all the symbols, or () if one is missing."""
    try:
        return tuple(ctypes.cast(library[symbol], ctypes.c_void_p).value or 0 for symbol in symbols)
    except AttributeError:
        return ()
