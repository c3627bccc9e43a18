"""The pool in a Python process: signal handlers run during a long launch, and a crash names its kernel."""

from ctypes import c_void_p

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import Bool, C
from terrazzo.codegen.llvm.systems import calls_of
from terrazzo.codegen.llvm.systems.calls import OS
from terrazzo.host import systems

from terrazzo_cpu.pool.abi import INTERRUPTED, PreviousHandlers
from terrazzo_cpu.pool.entry import launch_grid
from terrazzo_cpu.pool.helpers import wait
from terrazzo_cpu.pool.programs import (
    LaunchPointer,
    current_launch,
    launch_key,
    now,
    poll,
    scratch_key,
    settings,
)
from terrazzo_cpu.pool.sharing import reset, start

#: Nanoseconds between two runs of Python's signal handlers.
_SIGNAL_INTERVAL = 50_000_000
#: A launch's `crash_report`, once a thread has crashed.
_WRITING, _WRITTEN = 1, 2

previous_handlers = c.Global("previous_handlers", PreviousHandlers)
#: The type, value and traceback of the exception that one of Python's handlers raised.
raised = c.Global("raised", c_void_p * 3)


@c.unoptimized
@c.function
def run_python_handlers() -> Bool:
    """Whether a handler raised. It may launch kernels, so this launch's scratch memory is put aside."""
    keys = scratch_key.value, launch_key.value
    saved = [OS.get_local(key) for key in keys]
    for key in keys:
        OS.set_local(key, None)
    gil = C.PyGILState_Ensure()
    with c.if_(failed := C.PyErr_CheckSignals()):
        C.PyErr_Fetch(raised, raised + 1, raised + 2, returns=None)
    C.PyGILState_Release(gil, returns=None)
    OS.free(OS.get_local(keys[0]))
    for key, pointer in zip(keys, saved, strict=True):
        OS.set_local(key, pointer)
    return failed


@c.unoptimized
@c.function
def check_signals(launch: LaunchPointer) -> None:
    """The pool's `on_poll`. The first call only sets the clock, so a short launch never waits for the GIL."""
    c.return_if(OS.thread_id() != settings.main_thread)
    c.return_if((time := now()) < (due := launch.signals_due))
    launch.signals_due = time + _SIGNAL_INTERVAL
    c.return_if((due == 0) | (launch.at.status.load("monotonic") == INTERRUPTED))
    with c.if_(run_python_handlers()):
        launch.at.status.store(INTERRUPTED, "monotonic")


@c.unoptimized
@c.function
def reraise() -> None:
    """Called with the GIL, after a launch that was interrupted."""
    exception = [raised[k] for k in range(3)]
    raised[0] = raised[1] = raised[2] = None
    C.PyErr_Restore(*exception, returns=None)


@c.unoptimized
@c.function
def report_crash() -> Bool:
    """Whether this thread is running a kernel. Its name is written once, however many threads crash."""
    with c.if_(launch := current_launch()):
        report = launch.at.crash_report
        with c.if_(report.atomic("umax", _WRITING, "acq_rel") == 0) as else_:
            OS.write_error(launch.kernel.crash_message)
            report.store(_WRITTEN, "release")
            else_()
            with c.loop():
                c.break_if(report.load("acquire") == _WRITTEN)
    return launch != 0


def module_text(system: str = systems.system.name) -> str:
    on_fault = c.unoptimized(calls_of(system).fault_handler(report_crash, previous_handlers))
    exported = launch_grid, start, reset, settings, check_signals, reraise, on_fault, previous_handlers
    return c.write_module(c.prefixed("terrazzo_", poll, wait, *exported), system=system)
