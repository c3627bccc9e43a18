"""From a launch to running code: specialisation, the cache, devices, and tuning."""

from __future__ import annotations

import importlib
from typing import Any

from terrazzo import errors, knobs
from terrazzo.errors import LocatedError as InterpreterError
from terrazzo.errors import OutOfResources
from terrazzo.host.locks import unforked
from terrazzo.plugin.allocator import set_allocator
from terrazzo.runtime.cache import RedisRemoteCacheBackend, RemoteCacheBackend
from terrazzo.runtime.compile.asynchronous import AsyncCompileMode, FutureKernel
from terrazzo.runtime.driver import driver
from terrazzo.runtime.jit import JITFunction, KernelInterface, MockTensor, TensorWrapper, reinterpret

__all__ = [
    "AsyncCompileMode",
    "Autotuner",
    "CompileWorkers",
    "Config",
    "FutureKernel",
    "Heuristics",
    "InterpreterError",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "OutOfResources",
    "RedisRemoteCacheBackend",
    "RemoteCacheBackend",
    "TensorWrapper",
    "autotune",
    "compile_workers",
    "driver",
    "errors",
    "reinterpret",
    "set_allocator",
]

# What a plain launch does not need is imported on first use.
_LAZY = dict.fromkeys(["Autotuner", "Config", "Heuristics", "autotune"], "runtime.autotuner")
_LAZY |= dict.fromkeys(["CompileWorkers", "compile_workers"], "host.workers")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with unforked():
        return getattr(importlib.import_module(f"terrazzo.{_LAZY[name]}"), name)


if knobs.proton.record_dir:
    from terrazzo.runtime.profiler import Recorder

    Recorder(knobs.proton.record_dir).attach()
