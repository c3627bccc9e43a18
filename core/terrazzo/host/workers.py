"""A pool of warm processes that compile.

LLVM compiles under one lock and ends its process on an error, so parallel and risky compilations go here.
The children are fresh interpreters, not `multiprocessing`'s, which would run the user's script again.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import IO, Any

from terrazzo import knobs
from terrazzo.errors import CompilationError
from terrazzo.host.processes import on_fork, usable_cores
from terrazzo.host.systems import system

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; import terrazzo.host.workers as w; w.serve()"
_MOST_BY_DEFAULT = 8
_is_worker = False
#: The names of the pool's own threads start with this.
THREAD_NAME = "terrazzo-compile"


class WorkerError(CompilationError):
    """A compile worker died, or was stopped for taking too long."""


def _send(pipe: IO[bytes], message: bytes) -> None:
    rest = memoryview(len(message).to_bytes(8, "little") + message)
    while rest:
        rest = rest[pipe.write(rest) :]


def _read(pipe: IO[bytes], count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (chunk := pipe.read(count - len(data))):
            raise EOFError
        data += chunk
    return bytes(data)


def _receive(pipe: IO[bytes]) -> bytes:
    return _read(pipe, int.from_bytes(_read(pipe, 8), "little"))


def serve() -> None:
    """A worker's main loop: answer calls until the parent closes the pipe, or dies."""
    global _is_worker
    _is_worker = True
    with open(os.dup(0), "rb", buffering=0) as requests, open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(2, 1)  # what a stage prints must not get into a reply
        with contextlib.suppress(EOFError, OSError):
            while True:
                _send(replies, _answer(_receive(requests)))


def _answer(request: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(request)
        return pickle.dumps((function(*args, **kwargs), None, ""))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            return pickle.dumps((None, pickle.loads(pickle.dumps(error)), trace))
        except Exception:
            return pickle.dumps((None, CompilationError(f"{type(error).__name__}: {error}"), trace))


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # The pipes have no buffers, and so no locks that a fork could inherit.
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            **system.detached,
        )
        self.timed_out = False

    def call(self, request: bytes, timeout: float) -> bytes:
        watchdog = threading.Timer(timeout, self._time_out)
        watchdog.daemon, watchdog.name = True, f"{THREAD_NAME}-watchdog"
        watchdog.start()
        try:
            _send(self.process.stdin, request)
            return _receive(self.process.stdout)
        except (EOFError, OSError):
            fate = system.describe_exit(self.process.wait())
            if self.timed_out:
                fate = f"was stopped after {timeout:g} s (TERRAZZO_COMPILE_TIMEOUT)"
            self._log.seek(0)
            last_words = self._log.read()[-2000:].decode(errors="replace").strip()
            raise WorkerError(f"a compile worker {fate}\n{last_words}".strip()) from None
        finally:
            watchdog.cancel()

    def _time_out(self) -> None:
        self.timed_out = True
        system.kill_detached(self.process)

    def stop(self) -> None:
        system.kill_detached(self.process)
        self.process.wait()
        self.disown()

    def disown(self) -> None:
        for file in (self.process.stdin, self.process.stdout, self._log):
            file.close()
        self.process.returncode = self.process.returncode or 0


class CompileWorkers(Executor):
    """An executor whose processes start when needed and then stay. One that dies is replaced."""

    def __init__(self, max_workers: int | None = None) -> None:
        self.max_workers = max_workers or knobs.compilation.workers or min(usable_cores(), _MOST_BY_DEFAULT)
        self._begin()
        _pools.add(self)

    def _begin(self) -> None:
        self._threads = ThreadPoolExecutor(self.max_workers, THREAD_NAME)
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, pickle.dumps((fn, args, kwargs)), knobs.compilation.timeout)

    def call(self, fn: Callable[..., Any], /, *args: Any) -> Any:
        """Have a worker make the call now, ahead of those that are queued, and wait for it."""
        return self._call(pickle.dumps((fn, args, {})), knobs.compilation.timeout)

    def _call(self, request: bytes, timeout: float, may_retry: bool = True) -> Any:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker()
            self._workers.add(worker)
        try:
            reply = worker.call(request, timeout)
        except BaseException as failure:  # after Ctrl-C too, the worker's reply would go to the next call
            was_dismissed = worker not in self._workers
            self._workers.discard(worker)
            worker.stop()
            # The death may have nothing to do with this call: the system kills processes for memory.
            if isinstance(failure, WorkerError) and may_retry and not (worker.timed_out or was_dismissed):
                return self._call(request, timeout, may_retry=False)
            raise
        self._idle.append(worker)
        result, error, trace = pickle.loads(reply)
        if error is not None:
            raise error from RuntimeError(f"in a compile worker:\n{trace}")
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop the processes, even in mid-call unless `wait`. The pool can be used again afterwards."""
        threads, workers = self._threads, self._workers
        threads.shutdown(wait, cancel_futures=cancel_futures or not wait)
        self._begin()
        for worker in list(workers):
            system.kill_detached(worker.process)
        threads.shutdown()
        for worker in list(workers):
            worker.stop()

    def _after_fork(self) -> None:
        for worker in self._workers:
            worker.disown()
        self._begin()


_pools: weakref.WeakSet[CompileWorkers] = weakref.WeakSet()


def _each_pool(action: Callable[[CompileWorkers], None]) -> None:
    for pool in list(_pools):
        action(pool)


on_fork(after_in_child=functools.partial(_each_pool, CompileWorkers._after_fork))
atexit.register(_each_pool, functools.partial(CompileWorkers.shutdown, wait=False))


@functools.cache
def compile_workers() -> CompileWorkers:
    """The pool that this process shares."""
    return CompileWorkers()


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that may end its process. If it does, that is a worker, and `WorkerError` is raised."""
    return function(*args) if _is_worker else compile_workers().call(function, *args)
