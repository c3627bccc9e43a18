"""Ctrl-C and other signals, during a launch and during a compilation."""

import pytest

ENDLESS = """
import faulthandler, threading

@terrazzo.jit
def spin(flag, first):
    if tl.program_id(0) >= first:
        while tl.load(flag, volatile=True) == 0:
            pass
    else:  # leave the later programs to the other threads
        while tl.load(flag + 1, volatile=True) == 0:
            pass

@terrazzo.jit
def count(out, n):
    v = tl.load(out + tl.arange(0, 64))
    for i in range(n):
        for j in range(3):
            v = v * v + j
    tl.store(out + tl.arange(0, 64), v)

@terrazzo.jit
def brief(out):
    tl.store(out, 1, tl.program_id(0) < 0)

def interrupted(launch, *args):
    ctrl_c = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        launch(*args)
    still_works()

signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.dump_traceback_later(200, exit=True)
flag, x = np.int32([0, 0]), np.zeros(64, np.int32)
spin.warmup(flag, 0, grid=(1,)), count.warmup(x, 2**62, grid=(1,)), brief.warmup(x, grid=(1,))
"""


@pytest.mark.parametrize("threads", ["own", "torch's"])
def test_a_launch_stops_and_the_process_goes_on(script, threads):
    if threads != "own":
        pytest.importorskip("torch")
    launches = """
interrupted(spin[(1,)], flag, 0)
interrupted(spin[(8,)], flag, 0)
interrupted(count[(2,)], x, 2**62)
interrupted(brief[2**30, 2**30], x)

for _ in range(500):  # from now on, launches take the native path
    brief[(1,)](x)
interrupted(brief[2**30, 2**30], x)

spin.warmup(flag, 1, grid=(1,))
threading.Timer(0.02, flag.__setitem__, [1, 1]).start()
interrupted(spin[(2,)], flag, 1)

if hasattr(os, "fork"):
    if not os.fork():
        signal.alarm(100)
        interrupted(spin[(8,)], flag, 0)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    script("import torch\n" * (threads != "own") + ENDLESS + launches, TERRAZZO_NUM_THREADS=3)


def test_handlers_run_during_a_launch_and_a_failure_frees_those_who_wait(script):
    launches = """
@terrazzo.jit
def keep(x, flag):
    kept = tl.load(x + tl.arange(0, 64))
    while tl.load(flag, volatile=True) == 0:
        pass
    tl.store(x + tl.arange(0, 64), kept + 1)

def release(*_):
    still_works()
    flag[0] = 1

keep.warmup(x, flag, grid=(1,))
signal.signal(signal.SIGTERM, release)
threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
keep[(1,)](x, flag)
assert (x == 1).all()

@terrazzo.jit(debug=True)
def never_unlocks(lock):
    while tl.atomic_cas(lock, 0, 1) != 0:
        pass
    while tl.atomic_add(lock + 1, 1) < 3_000_000:
        pass
    tl.device_assert(False, "with the lock held")

with pytest.raises(AssertionError, match="with the lock held"):
    never_unlocks[(3,)](np.int32([0, 0]))
"""
    script(ENDLESS + launches, TERRAZZO_NUM_THREADS=3)


@pytest.mark.needs("fork")
def test_a_first_compilation_can_be_interrupted_anywhere(script):
    """Each child raises at another call or return, as a signal handler would. Imports are among them."""
    script(
        """
        import itertools, llvmlite.binding, terrazzo.ir
        terrazzo.knobs.compilation.always_compile = True

        defines_an_op = terrazzo.ir.define(None).__code__

        def survives(stop, counts):
            events = itertools.count()

            def interrupt(frame, event, arg):
                if counts(frame.f_code, event) and next(events) == stop:
                    raise KeyboardInterrupt

            if not os.fork():
                sys.setprofile(interrupt)
                try:
                    still_works()
                except KeyboardInterrupt:
                    still_works()
                    os._exit(0)
                os._exit(2)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            assert status in (0, 2), stop
            return not status

        def is_call(code, event):  # before 3.12, Python turns what `__set_name__` raises into another error
            return event == "call" and "terrazzo" in code.co_filename and code.co_name != "__set_name__"

        assert survives(0, lambda code, event: event == "return" and code is defines_an_op)
        assert len(list(itertools.takewhile(lambda k: survives(50 * 4**k, is_call), itertools.count()))) > 3
        """
    )


@pytest.mark.needs("signals", "shell")
def test_ctrl_c_stops_a_worker_and_the_tool_that_it_runs(script):
    script(
        """
        import subprocess
        from terrazzo.runtime import compile_workers

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(100)
        os.mkfifo("alive")
        alive = os.open("alive", os.O_RDONLY | os.O_NONBLOCK)
        tool = ["sh", "-c", f"exec > alive; kill -INT {os.getpid()}; exec sleep 200"]
        with pytest.raises(KeyboardInterrupt):
            compile_workers().call(subprocess.run, tool)
        os.set_blocking(alive, True)
        assert os.read(alive, 1) == b""  # which waits for the tool to end
        assert compile_workers().call(abs, -3) == 3
        """
    )
