"""Parts of Triton's runtime that other libraries import, and that terrazzo has no use for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from terrazzo import knobs
from terrazzo.cache.keys import digest, folder_name
from terrazzo.cache.managers import FileCacheManager
from terrazzo.compat._driver import Utils
from terrazzo.errors import TargetError
from terrazzo.plugin import Backend, Driver, Family, Options, Target, allocator
from terrazzo.plugin.registry import registry
from terrazzo.plugin.tools import ToolError
from terrazzo.runtime.arguments.paths import Path
from terrazzo.runtime.arguments.readers import readers
from terrazzo.runtime.compile.compiler import Compilation
from terrazzo.runtime.device_caches import kind_of
from terrazzo.runtime.driver import driver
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


def get_device_key() -> int:
    return driver.active.get_current_device()


def max_shared_mem(device: int) -> int:
    return Utils(driver.active).get_device_properties(device)["max_shared_mem"]


_DotSize = Callable[[Any, Any], tuple[int, int, int]]


def any_dot_size(target: Target) -> _DotSize:
    """The least M, N and K of a dot of two types. Every size compiles, for every target."""
    return lambda lhs_type, rhs_type: (1, 1, 1)


def min_dot_size(target: Target) -> _DotSize:
    """Tuners start their search here, so K is kept at the 256 bits that Triton demands on NVIDIA's GPUs."""
    return lambda lhs_type, rhs_type: (1, 1, 256 // lhs_type.scalar.primitive_bitwidth)


def get_dram_gbps(device: int | None = None) -> float:
    """The peak bandwidth of the device's memory, which moves data twice in a cycle."""
    facts = driver.active.get_device_properties(get_device_key() if device is None else device)
    if "mem_clock_rate" not in facts:
        backend = driver.active.get_current_target().backend
        raise TargetError(
            f"this {backend} device does not report its memory's speed; measure it with do_bench"
        )
    return 2 * facts["mem_clock_rate"] * facts["mem_bus_width"] / 8e6  # from kHz and bits


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """`do_bench`. No graph is captured, so the times include the cost of launching."""
    from terrazzo.testing import do_bench

    return do_bench(fn, 0, rep, grad_to_none, quantiles, return_mode)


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
