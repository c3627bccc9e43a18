"""The launch path as native code.

Once a kernel has been launched often, one of its launches is recorded as a recipe: the tests that the Python
path made on the way to a compiled kernel, and how the arguments became numbers. A native function replays
the recipes of a kernel. If none fits it calls the Python path, which stays the definition of what is right.

A recipe knows nothing of kernels' or tuners' state. Each layer declares what it reads as `Guards`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.host.locks import unforked

if TYPE_CHECKING:
    from terrazzo.dependencies import Guards
    from terrazzo.runtime.arguments.placement import Placement
    from terrazzo.runtime.binder import KernelParam
    from terrazzo.runtime.kernel import CompiledKernel
    from terrazzo.runtime.mode import Mode
    from terrazzo.runtime.replay.recipe import Recipe

#: Launches through Python between two recordings: enough to repay one. It is prime, so that the variants
#: of a kernel that are used in turn each get theirs.
LAUNCHES_PER_RECORDING = 67
_MAX_RECIPES = 8


class Route(NamedTuple):
    """Arguments that bind to `parts` go to `kernel`, while the mode stays and the guards hold."""

    params: Sequence[KernelParam]
    parts: Sequence[Any]
    mode: Mode
    guards: Guards
    kernel: CompiledKernel
    at: Placement


class Tuning(NamedTuple):
    """What an autotuner adds to a launch: `keywords`, chosen by the arguments that `keys` names."""

    keywords: Mapping[str, Any]
    keys: Collection[str]
    #: A dict, and the key and the value that each launch puts in it.
    assignment: tuple[dict[str, Any], str, Any]


class Shortcut:
    """One kernel's recipes. `launch(grid, *args, **kwargs)` replays them, once there are any."""

    def __init__(self) -> None:
        self.launch: Callable[..., Any] | None = None
        self._recipes: list[Recipe] = []
        self._launches = 0

    def is_due(self) -> bool:
        self._launches += 1
        return not self._launches % LAUNCHES_PER_RECORDING

    @unforked()
    def record(
        self,
        called: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        route: Route,
        tuning: Tuning | None = None,
    ) -> None:
        """Add a recipe for `called[grid](*args, **kwargs)`, if native code can do all that it does."""
        from terrazzo.runtime.replay.calls import record_call

        def python_path(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            return called.run(*args, grid=grid, warmup=False, **kwargs)

        self.add(lambda: record_call(args, kwargs, route, tuning), python_path)

    @unforked()
    def add(self, record: Callable[[], Recipe], python_path: Callable[..., Any]) -> None:
        """`python_path` takes what `launch` does, for the calls that fit no recipe."""
        from terrazzo.runtime.replay.builtin import native_launcher
        from terrazzo.runtime.replay.recipe import Unsupported

        try:
            self._recipes = [record(), *self._recipes][:_MAX_RECIPES]
        except Unsupported:
            return
        self.launch = native_launcher(self._recipes, python_path)
