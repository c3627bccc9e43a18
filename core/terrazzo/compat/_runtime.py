"""Parts of Triton's runtime that other libraries import, and that terrazzo has no use for itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from terrazzo import knobs
from terrazzo.cache.keys import digest, folder_name
from terrazzo.cache.managers import FileCacheManager
from terrazzo.plugin import Backend, Driver, Family, Options, allocator
from terrazzo.plugin.registry import registry
from terrazzo.plugin.tools import ToolError
from terrazzo.runtime.arguments.paths import Path
from terrazzo.runtime.arguments.readers import readers
from terrazzo.runtime.compile.compiler import Compilation
from terrazzo.runtime.device_caches import kind_of
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.sources import Source


class BackendEntry:
    """A plugin as `triton.backends.backends` shows it."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self.compiler = family.make_backend

    @property
    def driver(self) -> type[Driver]:
        return self._family.driver_class()


backends = {family.name: BackendEntry(family) for family in registry().families}


#: Programs catch this around a launch.
PTXASError = ToolError


class InterpretedFunction(JITFunction):
    """Programs test for this class. `jit` never makes one, as any kernel can be interpreted."""


def find_paths_if(iterable: Any, pred: Callable[[Path, Any], bool], at: Path = ()) -> list[Path]:
    """The paths of the leaves of nested lists and tuples that `pred` accepts."""
    if not isinstance(iterable, list | tuple):
        return [at] if pred(at, iterable) else []
    return [path for index, item in enumerate(iterable) for path in find_paths_if(item, pred, (*at, index))]


def native_specialize_impl(
    backend: object, arg: Any, is_const: bool, specialize_value: bool, align: bool
) -> tuple[Any, Any]:
    """An argument's type, and what a kernel is specialised on."""
    read = readers("const" * is_const, specialize_value, align)[type(arg)]
    return kind_of(read(arg, []), arg, specialize_value)


def get_cache_invalidating_env_vars() -> dict[str, str]:
    """The settings that decide the generated code."""
    return {name: str(value) for name, value in knobs.code_settings().items()}


def get_cache_key(src: Source, backend: Backend, backend_options: Options, env_vars: dict[str, str]) -> str:
    """Text that changes whenever the compiled kernel does. It does not name the kernel's folder."""
    compilation = Compilation(src, backend.target, vars(backend_options))
    return digest(compilation.identify(), sorted(env_vars.items()))


def get_dump_manager(key: str) -> FileCacheManager:
    return FileCacheManager(folder_name(key), dump=True)


def get_override_manager(key: str) -> FileCacheManager:
    return FileCacheManager(folder_name(key), override=True)


class _AllocatorVariable:
    """The methods of the `ContextVar` that Triton keeps its allocator in. Ours is one for all threads."""

    def get(self) -> allocator.Allocator:
        return allocator._allocator

    def set(self, value: allocator.Allocator) -> allocator.Allocator:
        token = self.get()
        allocator.set_allocator(value)
        return token

    def reset(self, token: allocator.Allocator) -> None:
        allocator.set_allocator(token)


allocator_variable = _AllocatorVariable()
