"""A compiler for tile kernels written in Triton's language."""

from __future__ import annotations

import importlib
from os import environ as _environ
from typing import TYPE_CHECKING, Any

from terrazzo import _survey, knobs
from terrazzo.compat.site._terrazzo_watch import Watcher as _Watcher
from terrazzo.errors import CompilationError, OutOfResources, TerrazzoError
from terrazzo.errors import LocatedError as InterpreterError
from terrazzo.errors import TerrazzoError as TritonError

if TYPE_CHECKING:
    from terrazzo import aot, compat, compiler, errors, language, plugin, runtime, testing, tools
    from terrazzo._ufunc import ufunc
    from terrazzo.language.aggregates import aggregate
    from terrazzo.language.builtins.core import must_use_result
    from terrazzo.language.function import constexpr_function
    from terrazzo.plugin import Target as GPUTarget
    from terrazzo.runtime import (
        AsyncCompileMode,
        FutureKernel,
        JITFunction,
        KernelInterface,
        MockTensor,
        TensorWrapper,
        reinterpret,
        set_allocator,
    )
    from terrazzo.runtime.autotuner import Config, autotune, heuristics
    from terrazzo.runtime.compile.compiler import compile
    from terrazzo.runtime.driver import driver
    from terrazzo.runtime.jit import jit
    from terrazzo.runtime.kernel import CompiledKernel
    from terrazzo.runtime.sizes import cdiv, next_power_of_2
    from terrazzo.runtime.sources import ASTSource

__version__ = "0.1.0"

__all__ = [
    "ASTSource",
    "AsyncCompileMode",
    "CompilationError",
    "CompiledKernel",
    "Config",
    "FutureKernel",
    "GPUTarget",
    "InterpreterError",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "OutOfResources",
    "TensorWrapper",
    "TerrazzoError",
    "TritonError",
    "aggregate",
    "aot",
    "autotune",
    "cdiv",
    "compat",
    "compile",
    "compiler",
    "constexpr_function",
    "driver",
    "errors",
    "heuristics",
    "jit",
    "knobs",
    "language",
    "must_use_result",
    "next_power_of_2",
    "plugin",
    "reinterpret",
    "runtime",
    "set_allocator",
    "testing",
    "tools",
    "ufunc",
]

# Each name is imported on first use, so that a program pays only for the parts that it needs.
_HOMES = {
    "_ufunc": "ufunc",
    "language.aggregates": "aggregate",
    "language.builtins.core": "must_use_result",
    "language.function": "constexpr_function",
    "compiler": "ASTSource CompiledKernel GPUTarget compile",
    "runtime": "AsyncCompileMode FutureKernel driver set_allocator",
    "runtime.autotuner": "Config autotune heuristics",
    "runtime.jit": "JITFunction KernelInterface MockTensor TensorWrapper jit reinterpret",
    "runtime.sizes": "cdiv next_power_of_2",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'terrazzo' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names.split()), None)
    from terrazzo.host.locks import unforked

    with unforked():
        module = importlib.import_module(f"terrazzo.{home or name}")
    globals()[name] = value = getattr(module, name) if home else module
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])


def _plugin_knobs() -> dict[str, knobs.base_knobs]:
    from terrazzo.plugin.registry import knob_groups

    return knob_groups()


def _plugin_extras() -> dict[str, str]:
    from terrazzo.plugin.registry import language_extras

    return language_extras()


knobs.group_sources.append(_plugin_knobs)
_Watcher("terrazzo.compat", {"terrazzo.plugin.interfaces": "_driver:add_members"}).start()
if _survey.VARIABLE in _environ:
    _Watcher("terrazzo._survey", {"terrazzo.runtime": "recorder:attach"}).start()
_Watcher("terrazzo.runtime.torch", {"torch._dynamo": "frames:adapt_dynamo"}).start()
