"""Generated code's calls on Linux and macOS."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_int32, c_size_t, c_ssize_t, c_uint64, c_void_p

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.arithmetic import ArithmeticWriter
from terrazzo.codegen.llvm.clike import C, Function, Value
from terrazzo.codegen.llvm.systems.interface import SystemCalls
from terrazzo.codegen.llvm.text import Reg, constant
from terrazzo.ir import ops
from terrazzo.ir.types import i32, i64

_SIG_IGN, _STDERR = 1, 2


class _PosixCalls(SystemCalls):
    _clock_id: int

    def print(self, w: ArithmeticWriter, format: str, args: Sequence[Reg]) -> None:
        # The call must be known to be variadic: Apple passes such arguments on the stack.
        function = w.declare("dprintf", "i32", ["i32", "ptr", "..."])
        w.do(f"call i32 (i32, ptr, ...) {function}(i32 1, {', '.join(map(str, [w.string(format), *args]))})")

    def clock(self, w: ArithmeticWriter) -> Reg:
        w.call("clock_gettime", i32, 1, constant(self._clock_id, i32), timespec := w.stack_bytes(16))
        seconds, nanoseconds = (w.emit(i64, 1, f"load i64, {w.byte_address(timespec, at)}") for at in (0, 8))
        return w.op(ops.add, w.op(ops.mul, seconds, 10**9), nanoseconds)

    def yield_core(self) -> None:
        C.sched_yield()

    def nap(self, microseconds: int) -> None:
        C.usleep(microseconds)

    def spawn(self, body: Value, argument: Value) -> Value:
        with c.if_(started := C.pthread_create(handle := c.local(c_uint64), None, body, argument) == 0):
            C.pthread_detach(handle.value)
        return started

    def thread_id(self) -> Value:
        return C.pthread_self(returns=c_uint64)

    def make_key(self, key: Value, owns_memory: bool) -> None:
        """A key fills the word on macOS, and its low half on Linux."""
        C.pthread_key_create(key, C.free if owns_memory else None)

    def get_local(self, key: Value) -> Value:
        return C.pthread_getspecific(key, returns=c_void_p)

    def set_local(self, key: Value, pointer: Value | None) -> None:
        C.pthread_setspecific(key, pointer)

    def run_in_openmp(self, functions: Value, body: Function, argument: Value, threads: Value) -> None:
        functions[0](body, argument, threads, 0, returns=None)

    def initialize(self, mutex: Value, condition: Value) -> None:
        C.pthread_mutex_init(mutex, None)
        C.pthread_cond_init(condition, None)

    def lock(self, mutex: Value) -> None:
        C.pthread_mutex_lock(mutex)

    def unlock(self, mutex: Value) -> None:
        C.pthread_mutex_unlock(mutex)

    def wait(self, condition: Value, mutex: Value) -> None:
        C.pthread_cond_wait(condition, mutex)

    def wake_all(self, condition: Value) -> None:
        C.pthread_cond_broadcast(condition)

    def allocate(self, size: Value, alignment: int) -> Value:
        return C.aligned_alloc(c_size_t(alignment), size, returns=c_void_p)

    def free(self, pointer: Value) -> None:
        C.free(pointer, returns=None)

    def get_environment(self, environment: Value) -> None:
        C.fegetenv(environment)

    def set_environment(self, environment: Value) -> None:
        C.fesetenv(environment)

    def write_error(self, text: Value) -> None:
        C.write(_STDERR, text, C.strlen(text, returns=c_size_t), returns=c_ssize_t)

    def fault_handler(self, report: Callable[[], Value], previous: Value) -> Function:
        def on_signal(number: Value, info: Value, context: Value) -> None:
            report()
            with c.if_((handler := previous[number]) > _SIG_IGN) as else_:
                handler(number, info, context, returns=None)
                else_()
                C.signal(number, None, returns=c_void_p)
                getattr(C, "raise")(number)

        return Function("on_fault", on_signal, [c_int32, c_void_p, c_void_p], None)


class LinuxCalls(_PosixCalls):
    _clock_id = 1  # CLOCK_MONOTONIC


class MacOSCalls(_PosixCalls):
    _clock_id = 8  # CLOCK_UPTIME_RAW, since CLOCK_MONOTONIC counts only microseconds
