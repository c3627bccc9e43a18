"""What a launch through heuristics and autotuners comes to at the `@jit` function under them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.relaunch import follow
from terrazzo.runtime.binder import complete_grid
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.sources import walk_types
from terrazzo.runtime.tuning.allocations import Stretch, leaves_in, reach, unwrapped
from terrazzo.runtime.tuning.config import Config, with_config
from terrazzo.runtime.tuning.heuristics import Heuristics

if TYPE_CHECKING:
    from terrazzo.runtime.autotuner import Autotuner


class Launch(NamedTuple):
    kernel: JITFunction
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        """One for each parameter, in order."""
        keywords = {name: value for name, value in self.kwargs.items() if name in self.kernel.arg_names}
        bound = self.kernel.signature.bind(*self.args, **keywords)
        bound.apply_defaults()
        return bound.arguments

    def is_empty(self) -> bool:
        grid = self.kwargs["grid"]
        return 0 in complete_grid(grid(self.arguments()) if callable(grid) else grid)

    def compile(self) -> Any:
        return self.kernel.run(*self.args, **self.kwargs | {"warmup": True})

    def pointers(self, compiled: Any) -> dict[int, Stretch]:
        """What is known to lie behind each pointer among the compiled kernel's flat parameters."""
        arguments, found, position = [*self.arguments().values()], {}, 0
        for path, type in walk_types(compiled.src.types()):
            if type != "constexpr":
                argument = follow(arguments, path)
                if type.startswith(("*", "tensordesc")):
                    found[position] = reach(unwrapped(argument))
                position += 2 * len(argument.shape) + 2 if isinstance(argument, TensorDescriptor) else 1
        return found


def launches(
    tuner: Autotuner, config: Config, args: Sequence[Any], kwargs: dict[str, Any], hooks: bool = False
) -> Iterator[Launch]:
    """One for each config of the autotuners further in. With `hooks`, each follows its configs' `pre_hook`.

    A wrapper of another kind is taken to pass its arguments on.
    """
    if hooks and config.pre_hook is not None:
        config.pre_hook(tuner._named(args, kwargs, config))
    kernel, kwargs = tuner.fn, with_config(kwargs, config)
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
    return any(isinstance(leaf, TensorDescriptor) for leaf in leaves_in([*args, *kwargs.values()]))


def is_plain(kernel: Any) -> bool:
    """Whether `launches` tells all. A wrapper of another kind might even launch when asked to compile."""
    while isinstance(kernel, Heuristics) or is_tuner(kernel):
        kernel = kernel.fn
    return isinstance(kernel, JITFunction)


def is_tuner(kernel: Any) -> bool:
    return hasattr(kernel, "_launch_of")
