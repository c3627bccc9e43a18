"""What a launch through heuristics and autotuners comes to at the `@jit` function under them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.plugin.interfaces import Grid
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.paths import follow, leaves
from terrazzo.runtime.arguments.placement import slots
from terrazzo.runtime.arguments.views import Extent
from terrazzo.runtime.binder import Bound, complete_grid
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.tuning.allocations import reach, unwrapped
from terrazzo.runtime.tuning.config import Config, with_config
from terrazzo.runtime.tuning.heuristics import Heuristics

if TYPE_CHECKING:
    from terrazzo.runtime.autotuner import Autotuner


class Launch(NamedTuple):
    kernel: JITFunction
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def grid(self) -> Grid:
        if callable(grid := self.kwargs["grid"]):
            _, _, arguments, _ = self._bound()
            grid = grid(dict(zip(self.kernel.arg_names, arguments, strict=True)))
        return complete_grid(grid)

    def is_empty(self) -> bool:
        return 0 in self.grid()

    def compile(self) -> Any:
        return self.kernel.run(*self.args, **self.kwargs | {"warmup": True})

    def pointers(self) -> dict[int, Extent]:
        """What is known to lie behind each pointer, by its position among the flat values."""
        parts, _, arguments, _ = self._bound()
        return {
            position: reach(unwrapped(follow(arguments, path)))
            for position, path, spec in slots(parts)
            if spec.type.startswith(("*", "tensordesc"))
        }

    def _bound(self) -> Bound:
        return self.kernel._bind(*self.args, **self.kwargs)


def launches(
    tuner: Autotuner, config: Config, args: Sequence[Any], kwargs: dict[str, Any], hooks: bool = False
) -> Iterator[Launch]:
    """One for each config of the autotuners further in. With `hooks`, each follows its configs' `pre_hook`.

    A wrapper of another kind is taken to pass its arguments on.
    """
    if hooks and config.pre_hook is not None:
        config.pre_hook(tuner._named(args, kwargs, config))
    yield from launches_through(tuner.fn, args, with_config(kwargs, config), hooks)


def launches_through(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], hooks: bool = False
) -> Iterator[Launch]:
    """Like `launches`, from any layer of a kernel. Heuristics alter `kwargs`."""
    while kernel is not None and not isinstance(kernel, JITFunction) and not is_tuner(kernel):
        if isinstance(kernel, Heuristics):
            kernel._apply(args, kwargs)
        kernel = getattr(kernel, "fn", None)
    if isinstance(kernel, JITFunction):
        yield Launch(kernel, args, kwargs)
    elif kernel is not None:
        with kernel._launch_of(args):
            configs = kernel.prune_configs(kwargs) if len(kernel.configs) > 1 else kernel.configs
        for inner in configs:
            yield from launches(kernel, inner, args, kwargs, hooks)


def needs_hooks(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether configs' hooks must run before compiling: they may set a descriptor's block shape."""
    return any(isinstance(leaf, TensorDescriptor) for leaf in leaves([*args, *kwargs.values()]).values())


def is_plain(kernel: Any) -> bool:
    """Whether `launches` tells all. A wrapper of another kind might even launch when asked to compile."""
    while isinstance(kernel, Heuristics) or is_tuner(kernel):
        kernel = kernel.fn
    return isinstance(kernel, JITFunction)


def is_tuner(kernel: Any) -> bool:
    return hasattr(kernel, "_launch_of")
