"""Compiling on an executor: threads, processes, or a cluster.

The front end runs in the caller, which alone has the kernel's Python. The executor is sent IR.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.host.locks import exclusive

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from terrazzo.runtime.compile.compiler import Compilation
    from terrazzo.runtime.kernel import CompiledKernel

active_mode: contextvars.ContextVar[AsyncCompileMode | None] = contextvars.ContextVar(
    "async_compile_mode", default=None
)


class FutureKernel:
    """A kernel that is being compiled. Using it as a `CompiledKernel` waits for that."""

    def __init__(
        self, wait: Callable[[], CompiledKernel], settle: Callable[[CompiledKernel | None], None]
    ) -> None:
        self._wait: Callable[[], CompiledKernel] | None = wait
        self._settle = settle
        self._kernel: CompiledKernel | None = None
        self._error: Exception | None = None

    def result(self, ignore_errors: bool = False) -> CompiledKernel | None:
        """The kernel. If it failed to compile, the error is raised, or ignored and None returned."""
        if self._wait is not None:
            self._resolve()
        if self._error is not None and not ignore_errors:
            raise _copy_of(self._error)
        return self._kernel

    def _resolve(self) -> None:
        with exclusive(id(self)):
            if self._wait is None:
                return
            try:
                self._kernel = self._wait()
            except Exception as error:
                self._error = _without_frames(error)
            self._wait = None
            self._settle(self._kernel)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.result(), name)

    def __getitem__(self, grid: Any) -> Any:
        return self.result()[grid]  # type: ignore[index]


class AsyncCompileMode:
    """Within this block, `kernel.warmup` returns a `FutureKernel` at once. Leaving it waits for them all."""

    def __init__(self, executor: Executor, *, ignore_errors: bool = False) -> None:
        self.executor = executor
        self.ignore_errors = ignore_errors
        self._kernels: list[FutureKernel] = []
        self._futures: dict[str, Any] = {}

    def submit(
        self, compilation: Compilation, settle: Callable[[CompiledKernel | None], None]
    ) -> FutureKernel:
        """Start a compilation. Whoever first waits for it calls `settle`, with None if it failed."""
        try:
            wait = self._start(compilation)
        except Exception as error:
            wait = _raising(_without_frames(error))
        self._kernels.append(FutureKernel(wait, settle))
        return self._kernels[-1]

    def _start(self, compilation: Compilation) -> Callable[[], CompiledKernel]:
        if compilation.is_watched:
            return _returning(compilation.run())
        if kernel := compilation.cached():
            return _returning(kernel)
        job = compilation.job()
        from terrazzo.runtime.compile.pipeline import lower_if_able

        if compilation.hash not in self._futures:
            self._futures[compilation.hash] = self.executor.submit(lower_if_able, job)
        future, process = self._futures[compilation.hash], os.getpid()

        def wait() -> CompiledKernel:
            if future.cancelled() or os.getpid() != process:  # a forked child has no executor to wait for
                return compilation.finish(compilation.lower(job))
            lowered = future.result()
            if lowered is None:
                message = "a worker has another version of terrazzo or its plugins, so this process compiles"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return compilation.finish(lowered or compilation.lower(job))

        return wait

    def __enter__(self) -> AsyncCompileMode:
        self._token = active_mode.set(self)
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        active_mode.reset(self._token)
        kernels, futures, self._kernels, self._futures = self._kernels, self._futures, [], {}
        try:
            if exc_type is None:
                for kernel in kernels:
                    kernel.result(ignore_errors=True)
                for kernel in kernels:
                    kernel.result(self.ignore_errors)
        finally:
            # After an error or Ctrl-C, what has not started is compiled only if someone asks for it.
            for future in futures.values():
                if not future.done():
                    future.cancel()


def _returning(kernel: CompiledKernel) -> Callable[[], CompiledKernel]:
    return lambda: kernel


def _raising(error: Exception) -> Callable[[], CompiledKernel]:
    def fail() -> CompiledKernel:
        raise _copy_of(error)

    return fail


def _without_frames(error: Exception) -> Exception:
    """A traceback holds every frame up the stack, and with them the arguments of the launch."""
    pending: list[BaseException | None] = [] if knobs.compilation.front_end_debugging else [error]
    while pending:
        if (link := pending.pop()) is not None and link.__traceback__ is not None:
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__]
    return error


def _copy_of(error: Exception) -> Exception:
    """Raising an error that is kept would give it frames again."""
    with contextlib.suppress(Exception):  # its class may not take back its own `args`
        twin = copy.copy(error)
        twin.__cause__ = error.__cause__
        return twin.with_traceback(error.__traceback__)
    return error
