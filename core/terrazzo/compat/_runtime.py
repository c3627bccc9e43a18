"""Parts of Triton's runtime that other libraries import, and that terrazzo has no use for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from terrazzo.compat._driver import Utils
from terrazzo.plugin import Driver, Family
from terrazzo.plugin.registry import registry
from terrazzo.plugin.tools import ToolError
from terrazzo.runtime.arguments.paths import Path
from terrazzo.runtime.driver import driver
from terrazzo.runtime.jit import JITFunction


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
