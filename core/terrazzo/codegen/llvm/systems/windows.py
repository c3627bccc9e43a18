"""Generated code's calls on Windows: to kernel32, and to the C library that Python uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_uint32, c_void_p

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.arithmetic import ArithmeticWriter
from terrazzo.codegen.llvm.clike import C, External, Function, Value
from terrazzo.codegen.llvm.systems.interface import SystemCalls
from terrazzo.codegen.llvm.text import Reg, constant
from terrazzo.ir import ops, types
from terrazzo.ir.types import i32, i64, u8

_STDOUT, _STDERR = 1, 2
_INFINITE = -1
_HIGH_RESOLUTION, _TIMER_ALL_ACCESS = 0x2, 0x1F0003
_ACCESS_VIOLATION, _IN_PAGE_ERROR, _CONTINUE_SEARCH = 0xC0000005, 0xC0000006, 0
#: The most characters that a number becomes: `%f` of the greatest double has 317.
_LONGEST_NUMBER = 320
#: The start of OpenMP's `ident_t`, with the flag KMP_IDENT_KMPC. The place in the source follows it.
_LOCATION = bytes((c_int32 * 4)(0, 2, 0, 0))


class WindowsCalls(SystemCalls):
    def print(self, w: ArithmeticWriter, format: str, args: Sequence[Reg]) -> None:
        """There is no `dprintf`, and the DLL's `sprintf` takes a `va_list`, which is an array of words."""
        room = len(format.encode(errors="replace")) + _LONGEST_NUMBER * len(args)
        line, words = w.stack_bytes(room), w.stack_bytes(8 * len(args))
        for position, arg in enumerate(args):
            w.do(f"store {arg}, {w.byte_address(words, 8 * position)}")
        locale = Reg(types.pointer_to(u8), 1, "null")
        parts = constant(0, i64), line, constant(room, i64), w.string(format), locale, words
        length = w.call("__stdio_common_vsprintf", i32, 1, *parts)
        w.call("_write", i32, 1, constant(_STDOUT, i32), line, length)

    def clock(self, w: ArithmeticWriter) -> Reg:
        def query(function: str) -> Reg:
            w.call(function, i32, 1, (result := w.variable(i64)).address)
            return result.get()

        ticks, rate = query("QueryPerformanceCounter"), query("QueryPerformanceFrequency")
        seconds, rest = (w.divide_integers(name, ticks, rate) for name in ("div", "rem"))
        fraction = w.divide_integers("div", w.op(ops.mul, rest, 10**9), rate)
        return w.op(ops.add, w.op(ops.mul, seconds, 10**9), fraction)

    def yield_core(self) -> None:
        C.SwitchToThread()

    def nap(self, microseconds: int) -> None:
        """`Sleep` would take until the next tick, which may be 16 ms away."""
        timer = C.CreateWaitableTimerExW(None, None, _HIGH_RESOLUTION, _TIMER_ALL_ACCESS, returns=c_void_p)
        with c.if_(timer) as else_:
            with c.if_(C.SetWaitableTimer(timer, c.local(c_int64, -10 * microseconds), 0, None, None, 0)):
                C.WaitForSingleObject(timer, _INFINITE)
            C.CloseHandle(timer)
            else_()
            self.yield_core()

    def spawn(self, body: Value, argument: Value) -> Value:
        with c.if_(handle := External("_beginthreadex")(None, 0, body, argument, 0, None, returns=c_void_p)):
            C.CloseHandle(handle)
        return handle != 0

    def thread_id(self) -> Value:
        return C.GetCurrentThreadId(returns=c_uint32)

    def make_key(self, key: Value, owns_memory: bool) -> None:
        """Fibre-local storage is that of the thread, and unlike `TlsAlloc` it takes a destructor."""
        key.value = C.FlsAlloc(External("_aligned_free") if owns_memory else None, returns=c_uint32)

    def get_local(self, key: Value) -> Value:
        return C.FlsGetValue(key, returns=c_void_p)

    def set_local(self, key: Value, pointer: Value | None) -> None:
        C.FlsSetValue(key, pointer)

    def run_in_openmp(self, functions: Value, body: Function, argument: Value, threads: Value) -> None:
        """On Windows, Intel's and LLVM's runtimes have only their own interface."""
        fork, _, global_thread, request_threads = (functions[k] for k in range(4))

        def task(global_number: Value, number_in_team: Value, shared: Value) -> None:
            body(shared)

        location = c.Global("openmp_location", c_int64 * 3, _LOCATION, c.data(";unknown;unknown;0;0;;"))
        request_threads(location, global_thread(location), threads, returns=None)
        fork(location, 1, Function("openmp_task", task, [c_void_p] * 3, None), argument, returns=None)

    def initialize(self, mutex: Value, condition: Value) -> None:
        C.InitializeSRWLock(mutex, returns=None)
        C.InitializeConditionVariable(condition, returns=None)

    def lock(self, mutex: Value) -> None:
        C.AcquireSRWLockExclusive(mutex, returns=None)

    def unlock(self, mutex: Value) -> None:
        C.ReleaseSRWLockExclusive(mutex, returns=None)

    def wait(self, condition: Value, mutex: Value) -> None:
        C.SleepConditionVariableSRW(condition, mutex, _INFINITE, 0)

    def wake_all(self, condition: Value) -> None:
        C.WakeAllConditionVariable(condition, returns=None)

    def allocate(self, size: Value, alignment: int) -> Value:
        return External("_aligned_malloc")(size, c_size_t(alignment), returns=c_void_p)

    def free(self, pointer: Value) -> None:
        External("_aligned_free")(pointer, returns=None)

    def get_environment(self, environment: Value) -> None:
        """SSE's control register is all of it, and `fegetenv` is not documented to hold all its bits."""
        External("llvm.x86.sse.stmxcsr")(environment, returns=None)

    def set_environment(self, environment: Value) -> None:
        External("llvm.x86.sse.ldmxcsr")(environment, returns=None)

    def write_error(self, text: Value) -> None:
        External("_write")(_STDERR, text, C.strlen(text, returns=c_size_t).cast(c_uint32))

    def fault_handler(self, report: Callable[[], Value], previous: Value) -> Function:
        """Our code has no unwind tables, so a search for a handler among its callers would go astray."""

        def on_exception(pointers: Value) -> int:
            code = pointers.value.value
            with c.if_((code == _ACCESS_VIOLATION) | (code == _IN_PAGE_ERROR)), c.if_(report()):
                C.TerminateProcess(C.GetCurrentProcess(returns=c_void_p), code)
            return _CONTINUE_SEARCH

        return Function("on_fault", on_exception, [POINTER(POINTER(c_uint32))], c_int32)
