"""The launch path as native code.

Once a kernel has been launched often, one of its launches is recorded as a recipe: the tests that the Python
path made on the way to a compiled kernel, and how the arguments became numbers. A native function replays
the recipes of a kernel. If none fits it calls the Python path, which stays the definition of what is right.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.host.locks import unforked

if TYPE_CHECKING:
    from terrazzo.runtime.arguments.placement import Placement
    from terrazzo.runtime.autotuner import Autotuner, Config
    from terrazzo.runtime.jit import JITFunction
    from terrazzo.runtime.kernel import CompiledKernel
    from terrazzo.runtime.replay.recipe import Recipe

#: Launches through Python between two recordings: enough to repay one. It is prime, so that the variants
#: of a kernel that are used in turn each get theirs.
LAUNCHES_PER_RECORDING = 211
_MAX_RECIPES = 8


class Shortcut:
    """One function's recipes. `launch(grid, *args, **kwargs)` replays them, once there are any."""

    def __init__(self) -> None:
        self.launch: Callable[..., Any] | None = None
        self._recipes: list[Recipe] = []
        self._launches = 0

    def is_due(self) -> bool:
        self._launches += 1
        return not self._launches % LAUNCHES_PER_RECORDING

    @unforked()
    def record_tuned(
        self,
        tuning: tuple[Autotuner, Config, Any],
        kernel: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Record what an autotuner's `run` has just done, as a launch of the function under it."""
        from terrazzo.runtime.jit import _RUN, JITFunction

        (tuner, config, _), fn = tuning, tuning[0].fn
        if type(fn) is not JITFunction or type(fn).run is not _RUN or config.pre_hook or "run" in vars(tuner):
            return
        kwargs = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        parts, _, arguments, _ = fn._bind(*args, **kwargs, **config.all_kwargs())
        at, variant = fn._place(parts, arguments), fn.specialize(*args, **kwargs, **config.all_kwargs())[1]
        kernels = fn.device_caches[variant.device_index][0]
        if variant.key in kernels and kernels[variant.key] is kernel:
            home = (fn.device_caches, variant.device_index), (kernels, variant.key)
            self.record(fn, kernel, at, (args, kwargs), parts, home, tuning)

    @unforked()
    def record(
        self,
        fn: JITFunction,
        kernel: CompiledKernel,
        at: Placement,
        call: tuple[Sequence[Any], Mapping[str, Any]],
        parts: Sequence[Any],
        home: Sequence[tuple[dict[Any, Any], Any]],
        tuning: tuple[Autotuner, Config, Any] | None = None,
    ) -> None:
        launcher = kernel.module.launchers.get(at.device) if kernel.module else None
        entry = launcher.native_entry() if launcher and hasattr(launcher, "native_entry") else None
        if entry is None or at.device is None or at.is_doubtful or "run" in vars(fn):
            return
        from terrazzo.runtime.replay.launcher import native_launcher
        from terrazzo.runtime.replay.recipe import Recipe, Unsupported

        try:
            recipe = Recipe(fn, kernel, entry, call, parts, home, tuning)
        except Unsupported:
            return

        called = tuning[0] if tuning else fn

        def python_path(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            return called.run(*args, grid=grid, warmup=False, **kwargs)

        self._recipes = [recipe, *(old for old in self._recipes if old.code != recipe.code)][:_MAX_RECIPES]
        self.launch = native_launcher(self._recipes, python_path)
