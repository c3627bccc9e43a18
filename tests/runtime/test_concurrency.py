import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import AsyncCompileMode, FutureKernel, knobs
from terrazzo.errors import CompileTimeAssertionFailure
from terrazzo.host.workers import WorkerError
from terrazzo.runtime import CompileWorkers
from terrazzo.runtime.compile import pipeline


def dask_executor():
    distributed = pytest.importorskip("distributed", reason="Dask is not installed")
    options = {
        "n_workers": 1,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client.get_executor()


@pytest.fixture(params=["threads", "processes", "workers", "dask"])
def executor(request):
    if request.param == "dask":
        yield from dask_executor()
        return
    pools = {
        "threads": lambda: ThreadPoolExecutor(2),
        "processes": lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
        "workers": lambda: CompileWorkers(2),
    }
    with pools[request.param]() as pool:
        yield pool


@pytest.fixture
def workers():
    with CompileWorkers(1) as pool:
        yield pool


def test_kernels_compile_on_any_executor(executor, add, compiled, monkeypatch):
    threads, lower = [], pipeline.lower
    monkeypatch.setattr(
        pipeline, "lower", lambda *args: threads.append(threading.get_ident()) or lower(*args)
    )
    x = np.zeros(30)
    with AsyncCompileMode(executor):
        futures = [add.warmup(x, x, 30, block, grid=(1,)) for block in (8, 16, 32)]
        assert all(isinstance(future, FutureKernel) for future in futures)
        add[(4,)](x, x, 30, 8)
    assert add[(2,)](x, x, 30, 16) is futures[1].result()
    futures[2][(1,)](x, x, 30)
    assert x.tolist() == [3] * 30 and len(compiled) == 3 and threading.get_ident() not in threads


@pytest.mark.parametrize("ignore_errors", [False, True])
def test_an_error_waits_for_the_end_of_the_block(ignore_errors):
    @terrazzo.jit
    def kernel(N: tl.constexpr):
        tl.static_assert(N > 1)

    try:
        with ThreadPoolExecutor(1) as pool, AsyncCompileMode(pool, ignore_errors=ignore_errors):
            bad, good = kernel.warmup(1, grid=(1,)), kernel.warmup(2, grid=(1,))
        assert ignore_errors
    except CompileTimeAssertionFailure:
        assert not ignore_errors
    assert bad.result(ignore_errors=True) is None and [*kernel.device_caches[0][0].values()] == [
        good.result()
    ]
    with pytest.raises(CompileTimeAssertionFailure):
        kernel[(1,)](1)


def test_a_kernel_left_waiting_by_an_interrupt_still_runs(add):
    x, gate = np.zeros(4), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gate.wait)
        with pytest.raises(KeyboardInterrupt), AsyncCompileMode(pool):
            add.warmup(x, x, 4, grid=(1,))
            raise KeyboardInterrupt
        gate.set()
    add[(1,)](x, x, 4)
    assert x.tolist() == [1] * 4


def test_an_interrupted_compilation_leaves_nothing_behind(add):
    def interrupt(*args):
        raise KeyboardInterrupt

    x = np.zeros(4)
    with knobs.runtime.scope(), pytest.raises(KeyboardInterrupt):
        knobs.runtime.add_stages_inspection_hook = lambda backend, stages, *_: stages.update(obj=interrupt)
        add[(1,)](x, x, 4)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add[(1,)], x, x, 4).result(60)
    assert x.tolist() == [1] * 4


def test_many_threads_on_a_cold_kernel_compile_and_load_it_once(add, compiled):
    barrier, loads = threading.Barrier(16), []
    knobs.runtime.kernel_load_end_hook.add(lambda *_: loads.append(1))

    def work(index):
        x = np.full(100, index, np.float32)
        barrier.wait()
        for _ in range(20):
            add[(13,)](x, x, 100, 8 << index % 2)
        return x.tolist()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(16))) == [[index + 20] * 100 for index in range(16)]
    assert len(compiled) == len(loads) == 2


def test_many_threads_make_the_first_launch_of_a_process(python):
    code = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    sys.setswitchinterval(1e-5)
    barrier, misses = threading.Barrier(8), count_compilations()
    with ThreadPoolExecutor(8) as pool:
        print(all(pool.map(lambda index: barrier.wait() + 1 and filled(index % 2), range(8))), len(misses))
    """
    assert python(code) == "True 2"


def test_a_driver_loads_one_kernel_at_a_time(python):
    code = """
    import threading, time
    from concurrent.futures import ThreadPoolExecutor
    from terrazzo_cpu.driver import CPUDriver

    load, inside = CPUDriver.load, threading.Lock()

    def slowly(*args):
        assert inside.acquire(blocking=False)
        time.sleep(0.5)
        inside.release()
        return load(*args)

    CPUDriver.load = slowly
    with ThreadPoolExecutor(2) as pool:
        print(all(pool.map(filled, range(2))))
    """
    assert python(code) == "True"


@pytest.mark.needs("fork")
def test_fork_while_another_thread_compiles_and_after_workers_started(python):
    code = """
    import signal, threading, time
    from terrazzo.runtime import compile_workers

    parents_worker = compile_workers().submit(os.getpid).result()
    compiling, misses = threading.Event(), count_compilations()
    knobs.runtime.jit_cache_hook = lambda **_: compiling.set() or time.sleep(0.3)
    thread = threading.Thread(target=filled, args=[1])
    thread.start()
    compiling.wait()
    if os.fork() == 0:
        signal.alarm(60)
        assert misses, "the fork did not wait"
        with terrazzo.AsyncCompileMode(compile_workers()):
            assert filled(1) and filled(2)
        assert compile_workers().submit(os.getppid).result() == os.getpid()
        sys.exit(0)
    print(os.wait()[1], compile_workers().submit(os.getpid).result() == parents_worker, filled(3))
    """
    assert python(code) == "0 True True"


@pytest.mark.needs("fork")
def test_a_child_forked_after_a_launch_has_threads_of_its_own(python):
    code = """
    import signal

    @terrazzo.jit
    def meet(arrived):
        tl.atomic_add(arrived, 1)
        while tl.atomic_add(arrived, 0) < 3:
            pass

    meet[(3,)](np.int32([0]), launch_cooperative_grid=True)
    if os.fork() == 0:
        signal.alarm(30)
        meet[(3,)](np.int32([0]), launch_cooperative_grid=True)
        os._exit(0)
    print(os.wait()[1])
    """
    assert python(code, TERRAZZO_NUM_THREADS=3) == "0"


@pytest.mark.needs("fork")
def test_a_forked_child_does_not_wait_for_its_parents_executor(python):
    code = """
    import signal, threading
    from concurrent.futures import ThreadPoolExecutor

    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool, terrazzo.AsyncCompileMode(pool):
        pool.submit(gate.wait)
        fill.warmup(np.int32, 1, grid=(1,))
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if filled(1) else 1)
        print(os.wait()[1])
        gate.set()
    """
    assert python(code) == "0"


def test_workers_do_not_run_the_users_script_and_end_with_it(python, tmp_path):
    code = f"""
    from terrazzo.runtime import compile_workers
    with open({str(tmp_path / "runs")!r}, "a") as file:
        file.write("once")
    compile_workers().submit(print, "noise").result()
    print(compile_workers().submit(os.getpid).result())
    """
    worker = int(python(code))
    assert (tmp_path / "runs").read_text() == "once"
    assert not psutil.pid_exists(worker)


def test_a_worker_is_reused_and_passes_errors_on(workers):
    first = workers.submit(os.getpid).result()
    with pytest.raises(ZeroDivisionError):
        workers.submit(divmod, 1, 0).result()
    assert workers.submit(len, bytes(1 << 20)).result() == 1 << 20
    assert workers.submit(os.getpid).result() == first != os.getpid()


def test_a_worker_that_was_killed_is_replaced(workers):
    first = workers.submit(os.getpid).result()
    os.kill(first, 9)
    assert workers.submit(os.getpid).result() != first


def test_a_call_that_ends_its_worker_fails_with_the_last_words(workers):
    with pytest.raises(WorkerError, match="status 3\nLLVM ERROR"):
        workers.submit(exec, "import os; os.write(2, b'LLVM ERROR'); os._exit(3)").result()
    assert workers.submit(abs, -1).result() == 1


def test_a_worker_that_hangs_is_stopped(workers):
    with knobs.compilation.scope(), pytest.raises(WorkerError, match="TERRAZZO_COMPILE_TIMEOUT"):
        knobs.compilation.timeout = 0.2
        workers.submit(time.sleep, 600).result()
    assert workers.submit(abs, -1).result() == 1


def test_a_worker_with_another_compiler_is_not_believed(workers, add):
    workers.submit(exec, "import terrazzo; terrazzo.__version__ = 'other'").result()
    x = np.zeros(4)
    with pytest.warns(RuntimeWarning, match="another version"), AsyncCompileMode(workers):
        add[(1,)](x, x, 4)
    assert x.tolist() == [1] * 4


FIRST_USES = {
    "launch": "for _ in range(300): filled(1)",
    "interpreter": "knobs.runtime.interpret = True; filled(1)",
    "simulator": "knobs.runtime.simulate, knobs.runtime.override_arch = True, 'sm90'; filled(1)",
    "tuning": "terrazzo.autotune([terrazzo.Config({'VALUE': k}) for k in (1, 2)], [])(fill)[(1,)](out)",
    "compile": "terrazzo.compile(terrazzo.ASTSource(fill, {'out': '*i32'}, {'VALUE': 1}))[(1,)](out)",
    "driver": "terrazzo.runtime.driver.active.get_current_target()",
    "DLPack": "fill[(1,)](Exporter(), 1)",
    "ufunc": "for _ in range(40): negated(out)",
}


@pytest.mark.parametrize("use", FIRST_USES)
@pytest.mark.needs("fork")
def test_no_fork_can_catch_a_first_use_in_an_import(python, use):
    """The child would wait for ever for that module's lock."""
    python(f"""
        from terrazzo.host import locks
        out = np.zeros(8, np.int32)

        class Exporter:
            __dlpack__, __dlpack_device__ = out.__dlpack__, out.__dlpack_device__

        @terrazzo.ufunc
        def negated(x):
            return -x

        class Spy:
            def find_spec(self, name, path, target):
                if not locks._state.busy:
                    exposed.append(name)

        exposed = []
        sys.meta_path.insert(0, Spy())
        {FIRST_USES[use]}
        assert not exposed, exposed
    """)
