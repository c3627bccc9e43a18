"""What generated code needs of an operating system. Each method writes the code for it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from ctypes import c_int64

from terrazzo.codegen.llvm.arithmetic import ArithmeticWriter
from terrazzo.codegen.llvm.clike import Function, Value
from terrazzo.codegen.llvm.clike.writer import current
from terrazzo.codegen.llvm.text import Reg


class SystemCalls(abc.ABC):
    # For kernels, which have a writer of their own

    @abc.abstractmethod
    def print(self, w: ArithmeticWriter, format: str, args: Sequence[Reg]) -> None:
        """C's `printf` of numbers, in one write, which keeps the lines of different threads apart."""

    @abc.abstractmethod
    def clock(self, w: ArithmeticWriter) -> Reg:
        """Nanoseconds on a clock that never goes back."""

    # Time

    def now(self) -> Value:
        """`clock`, for `clike`."""
        return Value(c_int64, self.clock(current.get()))

    @abc.abstractmethod
    def yield_core(self) -> None: ...

    @abc.abstractmethod
    def nap(self, microseconds: int) -> None: ...

    # Threads

    @abc.abstractmethod
    def spawn(self, body: Value, argument: Value) -> Value:
        """Whether a new thread, which nobody joins, calls `body(argument)`."""

    @abc.abstractmethod
    def thread_id(self) -> Value:
        """What `threading.get_ident` gives."""

    @abc.abstractmethod
    def make_key(self, key: Value, owns_memory: bool) -> None:
        """Put in a word the key of a new thread-local pointer, which may own memory from `allocate`."""

    @abc.abstractmethod
    def get_local(self, key: Value) -> Value: ...

    @abc.abstractmethod
    def set_local(self, key: Value, pointer: Value | None) -> None: ...

    @abc.abstractmethod
    def run_in_openmp(self, functions: Value, body: Function, argument: Value, threads: Value) -> None:
        """Call `body(argument)` on a team. `functions` are those of `System.openmp_functions`.

        On every system the second of them is `omp_get_thread_num`.
        """

    # Locks, whose memory is an `Opaque`

    @abc.abstractmethod
    def initialize(self, mutex: Value, condition: Value) -> None: ...

    @abc.abstractmethod
    def lock(self, mutex: Value) -> None: ...

    @abc.abstractmethod
    def unlock(self, mutex: Value) -> None: ...

    @abc.abstractmethod
    def wait(self, condition: Value, mutex: Value) -> None: ...

    @abc.abstractmethod
    def wake_all(self, condition: Value) -> None: ...

    # Memory

    @abc.abstractmethod
    def allocate(self, size: Value, alignment: int) -> Value:
        """Null if there is no room. `size` is a multiple of `alignment`."""

    @abc.abstractmethod
    def free(self, pointer: Value) -> None: ...

    # The floating-point environment, which is kept in an `Opaque`

    @abc.abstractmethod
    def get_environment(self, environment: Value) -> None: ...

    @abc.abstractmethod
    def set_environment(self, environment: Value) -> None: ...

    # Faults

    @abc.abstractmethod
    def write_error(self, text: Value) -> None:
        """Write a C string to standard error, even in a fault's handler."""

    @abc.abstractmethod
    def fault_handler(self, report: Callable[[], Value], previous: Value) -> Function:
        """A handler for `System.watch_faults`. It calls `report`, which says whether the fault is ours.

        One that is ours ends the process, after other handlers have had their say. Others take their course.
        """
