"""`@jit`: a function that is compiled, for each kind of arguments, when it is launched."""

from __future__ import annotations

import collections
import functools
import importlib
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

from terrazzo import knobs
from terrazzo.dependencies import Guards
from terrazzo.errors import CompilationError
from terrazzo.host.locks import exclusive, unforked
from terrazzo.language.function import MISSING, ConstexprFunction, DeviceFunction, constexpr_function
from terrazzo.runtime.arguments.placement import Placement
from terrazzo.runtime.arguments.readers import mangle_type
from terrazzo.runtime.arguments.tensors import MockTensor, TensorWrapper, reinterpret
from terrazzo.runtime.arguments.validity import Validity, check_global_constants
from terrazzo.runtime.binder import Binder, KernelParam, make_binder
from terrazzo.runtime.compile.asynchronous import FutureKernel, active_mode
from terrazzo.runtime.compile.compiler import Compilation, trimmed
from terrazzo.runtime.compile.specialization import Specialization, live_functions
from terrazzo.runtime.device_caches import DeviceCaches, StagedLaunch
from terrazzo.runtime.driver import active_device
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.mode import Mode, launch_mode
from terrazzo.runtime.replay import Route, Shortcut

__all__ = [
    "ConstexprFunction",
    "JITFunction",
    "KernelInterface",
    "KernelParam",
    "MockTensor",
    "TensorWrapper",
    "constexpr_function",
    "jit",
    "mangle_type",
    "reinterpret",
]

T = TypeVar("T")

_HISTORY_LENGTH = 8
_BOUND_TO_PROCESS = ("fn", "__globals__", "used_global_vals", "_hash_lock", "_repr", "launch_metadata")


class KernelInterface(Generic[T]):
    """Anything that can be launched as `kernel[grid](*args)`. A subclass needs only `run`."""

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        raise NotImplementedError

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Compile for these arguments and do not launch. An element type stands for a tensor of that type."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)


class _Plan(NamedTuple):
    """What a launch's key leads to: a place to run, and the kernel's name in `device_caches`."""

    mode: Mode
    at: Placement
    device_index: int
    kernel_key: str
    follows_active_device: bool


class JITFunction(DeviceFunction, StagedLaunch, KernelInterface[T]):
    """A kernel, or a function for kernels to call."""

    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[[Any], str] | None = None,
        launch_metadata: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(fn, noinline)
        self.module = fn.__module__
        self.version = version
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self.debug = debug
        self.launch_metadata = launch_metadata
        self._repr = repr
        self._fn_name = f"{fn.__module__}.{fn.__qualname__}"
        self.params = [
            KernelParam(
                index,
                parameter,
                bool({index, name} & set(self.do_not_specialize)),
                bool({index, name} & set(self.do_not_specialize_on_alignment)),
            )
            for index, (name, parameter) in enumerate(self.signature.parameters.items())
        ]
        self.constexprs = [param.num for param in self.params if param.is_constexpr]
        self.pre_run_hooks: list[Callable[..., Any]] = []
        #: PyTorch saves and replaces this around pickling.
        self._hash_lock = None
        self._forget_kernels()
        live_functions[id(self)] = self

    def _forget_kernels(self) -> None:
        self.device_caches = DeviceCaches(self)
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        #: What a plan has led to, under guards that may hold again, as when two helpers take turns.
        self._history: dict[tuple[int, str], collections.deque[tuple[Validity, CompiledKernel]]] = {}
        self._shortcut = Shortcut()

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        launch = self._shortcut.launch
        if launch is None or grid is None:
            return functools.partial(self.run, grid=grid, warmup=False)
        return types.MethodType(launch, grid)

    @functools.cached_property
    def _bind(self) -> Binder:
        parameters = [(param.name, param.kind, param.default) for param in self.params]
        return make_binder(self.__name__, parameters, [param.readers for param in self.params])

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """The launch path. What it reads besides the arguments and the mode, `_route` must guard."""
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        parts, values, arguments, options = self._bind(*args, **kwargs)
        key: tuple[Any, ...] = (parts, launch_mode(), self.debug)
        try:
            plan = self._plans.get(key := (*key, *options.items()) if options else key)
        except TypeError:  # an option is a dict
            plan = self._plans.get(key := (*key[:3], repr(options)))
        kernel: Any = plan and self.device_caches[plan.device_index].kernels.get(plan.kernel_key)
        if plan and kernel and not kernel.validity.holds(arguments):
            kernel = self._revive(plan, kernel, arguments)
        if not (plan and kernel) or (plan.follows_active_device and plan.at.device is not active_device()):
            try:
                with unforked():
                    plan, variant = self._plan(parts, arguments, options)
                    kernel = self._kernel_for(variant, warmup)
            except CompilationError as error:
                raise trimmed(error) from error.__cause__
            self._plans[key] = plan
            if kernel is None:
                return None
        if not warmup:
            if type(kernel) is FutureKernel:
                kernel = kernel.result()
            kernel.launch(grid, plan.at, values, arguments)
            if self._shortcut.is_due() and (route := self._route(parts, plan, kernel, Guards())):
                self._shortcut.record(self, args, kwargs, route)
        return kernel

    def _revive(self, plan: _Plan, stale: Any, arguments: Sequence[Any]) -> CompiledKernel | None:
        """Put an earlier kernel that is valid again in the place of `stale`, if there is one."""
        history = self._history.setdefault(
            (plan.device_index, plan.kernel_key), collections.deque(maxlen=_HISTORY_LENGTH)
        )
        earlier = tuple(history)  # another thread may add to it
        if isinstance(stale, CompiledKernel) and all(stale.validity is not known for known, _ in earlier):
            history.append((stale.validity, stale))
        for validity, kernel in earlier:
            if validity.holds(arguments):
                kernel.validity = validity
                self.device_caches[plan.device_index].kernels[plan.kernel_key] = kernel
                self.hash = None
                return kernel
        return None

    def _route(self, parts: Sequence[Any], plan: _Plan, kernel: Any, guards: Guards) -> Route | None:
        """Add to `guards` what `run` reads on its way to `kernel`. None if only `run` itself will do."""
        state = vars(self)
        is_plain = guards.watch(type(self), "run") is _RUN and guards.entry(state, "run") is MISSING
        if not is_plain or guards.length(guards.entry(state, "pre_run_hooks")) or plan.follows_active_device:
            return None
        guards.entry(state, "debug")
        home = guards.entry(guards.entry(state, "device_caches"), plan.device_index)
        if home is MISSING or guards.entry(home.kernels, plan.kernel_key) is not kernel:
            return None
        guards.update(kernel.validity.guards)
        return Route(self.params, parts, plan.mode, guards, kernel, plan.at)

    def specialize(self, *args: Any, **kwargs: Any) -> tuple[Placement, Specialization]:
        """Where a launch with these arguments would run, and what it would compile."""
        parts, _, arguments, options = self._bind(*args, **kwargs)
        plan, variant = self._plan(parts, arguments, options)
        return plan.at, variant

    def _plan(
        self, parts: Sequence[Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> tuple[_Plan, Specialization]:
        mode = launch_mode()
        at = Placement(self.__name__, self.arg_names, parts, mode.interpret)
        follows_active_device = at.device is None and not mode.interpret
        if follows_active_device:
            at.settle_on(active_device())
        variant = Specialization.of_launch(self, arguments, parts, options, at.device)
        return _Plan(mode, at, variant.device_index, variant.key, follows_active_device), variant

    def _kernel_for(self, variant: Specialization, warmup: bool) -> CompiledKernel | FutureKernel | None:
        with exclusive((id(self), variant.key)):
            kernels = self.device_caches[variant.device_index].kernels
            if variant.key in kernels and self._is_current(kernels[variant.key], variant):
                return kernels[variant.key]
            check_global_constants(self)
            if self._call_hook(knobs.runtime.jit_cache_hook, variant, warmup):
                return None

            def settle(kernel: CompiledKernel | None) -> None:
                if kernel is None:
                    kernels.pop(variant.key, None)
                else:
                    kernels[variant.key] = kernel
                    self.used_global_vals |= kernel.validity.global_constants
                    self._call_hook(knobs.runtime.jit_post_compile_hook, variant, warmup)

            if variant.target is None:
                from terrazzo.runtime.interpreted import InterpretedKernel

                kernel: CompiledKernel = InterpretedKernel(variant.src, variant.options)
            else:
                compilation = Compilation(variant.src, variant.target, variant.options)
                if mode := active_mode.get():
                    future: Any = mode.submit(compilation, settle)
                    future.validity = compilation.validity
                    kernels[variant.key] = future
                    return future
                kernel = compilation.run()
            settle(kernel)
            return kernel

    def _is_current(self, kernel: CompiledKernel | FutureKernel, variant: Specialization) -> bool:
        """A guard may fail although the IR stays as it was, as when a notebook's cell is run again."""
        if kernel.validity.holds(variant.src.constants, operator.getitem):
            return True
        check_global_constants(self)
        self.hash = None
        if variant.target is None or isinstance(kernel, FutureKernel):
            return False
        compilation = Compilation(variant.src, variant.target, variant.options)
        if compilation.identify() != kernel.hash:
            return False
        kernel.validity = compilation.validity
        return True

    def _call_hook(self, hook: knobs.HookChain, variant: Specialization, warmup: bool) -> Any:
        if not hook:
            return None
        from terrazzo.runtime.compile.preload import hook_arguments

        return hook(**hook_arguments(self, variant, warmup))

    def preload(self, specialization_data: str) -> CompiledKernel | FutureKernel | None:
        """Compile, or fetch from the cache, the kernel that a hook's `specialization_data` describes."""
        from terrazzo.runtime.compile.preload import deserialize

        return self._kernel_for(deserialize(self, specialization_data), warmup=True)

    def add_pre_run_hook(self, hook: Callable[..., Any]) -> None:
        """Have `hook` called with the arguments of each launch, before anything else."""
        if not callable(hook):
            raise TypeError(f"a hook must be callable, and {hook!r} is not")
        self.pre_run_hooks.append(hook)

    def is_gluon(self) -> bool:
        return False

    def repr(self, specialization: Any) -> str:
        """The kernel's name. `specialization` has the attributes `constants` and `signature`."""
        return self._repr(specialization) if self._repr else self._fn_name

    def _unsafe_update_src(self, new_src: str) -> None:
        super()._unsafe_update_src(new_src)
        self._forget_kernels()

    def without_function(self) -> JITFunction:
        """A copy that has the source and the parameters and pickles anywhere, but cannot be compiled."""
        return _restore(self._portable_state())

    def _portable_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.__getstate__() | dict.fromkeys(_BOUND_TO_PROCESS) | {"pre_run_hooks": []}
        return {
            name: value
            for name, value in state.items()
            if name not in ("_bind", "_plans", "_history", "_shortcut", "device_caches")
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as Python's functions are. One that PyTorch has taken `fn` from goes by value."""
        if self.fn is None:
            return _restore, (self._portable_state(),)
        try:
            found = _find(self.module, self.__qualname__)
        except (ImportError, AttributeError):
            found = None
        if found is not self:
            import pickle

            raise pickle.PicklingError(f"cannot pickle {self!r}: it is not at the top level of its module")
        return _find, (self.module, self.__qualname__)

    def __copy__(self) -> JITFunction:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), pre_run_hooks=list(self.pre_run_hooks))
        twin._forget_kernels()
        return twin

    def __deepcopy__(self, memo: object) -> JITFunction:
        return self


_RUN = JITFunction.run


def _find(module: str, name: str) -> Any:
    found = operator.attrgetter(name)(importlib.import_module(module))
    while not isinstance(found, JITFunction):  # it may be inside an autotuner
        found = found.fn
    return found


def _restore(state: dict[str, Any]) -> JITFunction:
    husk: JITFunction = object.__new__(JITFunction)
    vars(husk).update(state)
    husk._forget_kernels()
    return husk


@overload
def jit(fn: Callable[..., Any]) -> JITFunction: ...
@overload
def jit(
    *,
    version: object = None,
    repr: Callable[[Any], str] | None = None,
    launch_metadata: Callable[..., dict[str, Any]] | None = None,
    do_not_specialize: Iterable[int | str] | None = None,
    do_not_specialize_on_alignment: Iterable[int | str] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    version: object = None,
    repr: Callable[[Any], str] | None = None,
    launch_metadata: Callable[..., dict[str, Any]] | None = None,
    do_not_specialize: Iterable[int | str] | None = None,
    do_not_specialize_on_alignment: Iterable[int | str] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
) -> Any:
    """Make a function a kernel, which is launched as `kernel[grid](*args)` or called from another.

    It is compiled once for each combination of constexpr values, argument types, integers that are 1, and
    integers and addresses that are multiples of 16. `do_not_specialize` lists, by name or position, the
    parameters whose values must not matter; `do_not_specialize_on_alignment`, those for which only 1 does.
    `debug` makes assertions live. `repr(specialization)` names the compiled kernel, and
    `launch_metadata(grid, metadata, arguments)` returns a dict for the launch hooks.
    """

    def decorate(fn: Callable[..., Any]) -> JITFunction:
        if not callable(fn):
            raise TypeError(f"@jit decorates a function, not {fn!r}")
        exempt = do_not_specialize, do_not_specialize_on_alignment
        return JITFunction(fn, version, *exempt, debug, noinline, repr, launch_metadata)

    return decorate if fn is None else decorate(fn)
