"""`JITFunction.device_caches`, and the steps of a launch for programs that take them one at a time.

Libraries bind arguments, make a key, and then look the kernel up or compile it ahead of its launch. The
forms are Triton's, and the keys are those of a real launch on the active device.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from terrazzo.plugin import Backend, Options
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.arguments.paths import Path, like_tuple
from terrazzo.runtime.arguments.readers import Spec
from terrazzo.runtime.compile.compiler import compile
from terrazzo.runtime.compile.specialization import Specialization
from terrazzo.runtime.driver import active_device, current_target, device_of, driver, make_backend
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.sources import ASTSource


class DeviceCache(Sequence[Any]):
    """Five items: the kernels by key, a dict for `compute_cache_key`, a target, its back end, and a binder.

    A launch reads only `kernels`. The target is found when it is asked for, since that may open a device.
    """

    def __init__(self, fn: StagedLaunch) -> None:
        self.kernels: dict[str, Any] = {}
        self._keys: dict[Any, str] = {}
        self._fn = weakref.ref(fn)  # kernels are unloaded as soon as their function is dropped

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        match range(5)[index]:
            case 0:
                return self.kernels
            case 1:
                return self._keys
            case 2:
                return current_target()
            case 3:
                return make_backend(current_target())
        return functools.partial(_bind, self._fn())


def _bind(fn: Any, /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], BoundKinds, dict[str, Any]]:
    """The arguments by name, their kinds, and the keywords that name no parameter."""
    parts, _, arguments, options = fn._bind(*args, **kwargs)
    return dict(zip(fn.arg_names, arguments, strict=True)), BoundKinds(fn, parts, arguments), options


class DeviceCaches(dict[Any, DeviceCache]):
    """By device index. A `torch.device` stands for its index, and "cpu" for 0."""

    def __init__(self, fn: StagedLaunch) -> None:
        self._fn = weakref.ref(fn)

    def __missing__(self, device: Any) -> DeviceCache:
        fn: Any = self._fn()
        index = _index_of(device)
        return self.get(index) or self.setdefault(index, DeviceCache(fn))


def _index_of(device: Any) -> int:
    index = getattr(device, "index", device)
    return index if isinstance(index, int) else 0


class BoundKinds(list[Any]):
    """The `kind_of` each argument. It keeps the arguments, which say more than their kinds do."""

    def __init__(self, fn: Any, parts: Sequence[Any], arguments: Sequence[Any]) -> None:
        super().__init__(
            ("constexpr", argument)
            if param.is_constexpr
            else kind_of(part, argument, not param.do_not_specialize)
            for param, part, argument in zip(fn.params, parts, arguments, strict=True)
        )
        self._bound = fn, arguments, parts

    def variant(self, options: Mapping[str, Any]) -> Specialization:
        return Specialization.of_launch(*self._bound, options, active_device())


def kind_of(part: Any, argument: Any, specialize: bool = True) -> tuple[Any, Any]:
    """A reader's part as its type and a mark: a constant's value, "D" if 16 divides it, or "" if not.

    The mark is None where values do not matter.
    """
    if isinstance(part, tuple):
        kinds = list(map(kind_of, part[1:], argument))
        return like_tuple(part[0], [type for type, _ in kinds]), like_tuple(part[0], [x for _, x in kinds])
    if not isinstance(part, Spec):
        return "constexpr", getattr(argument, "cache_key", argument)
    is_marked = specialize and part.type[0] in "*iu" and part.type != "u1"
    return part.type.replace(",", ", "), "D" * part.divisible if is_marked else None


def compute_cache_key(kernel_key_cache: object, specialization: Sequence[Any], options: Any) -> str:
    """The key of what a binder returned. Kinds that were listed by hand get one that no launch has."""
    if isinstance(specialization, BoundKinds):
        return specialization.variant(options).key
    return constant_key([list(specialization), str(options)])


class StagedLaunch:
    """The members of `JITFunction` that go with a binder."""

    ASTSource = ASTSource
    CompiledKernel = CompiledKernel
    compile = staticmethod(compile)

    def create_binder(self) -> DeviceCache:
        return DeviceCache(self)

    def _pack_args(
        self,
        backend: Backend,
        kwargs: Mapping[str, Any],
        bound_args: Mapping[str, Any],
        specialization: BoundKinds,
        options: object,
    ) -> tuple[Options, dict[str, Any], dict[Path, Any], dict[Path, Any]]:
        """The options among a launch's `kwargs`, and the signature, constants and facts for `ASTSource`."""
        variant = specialization.variant({name: kwargs[name] for name in kwargs.keys() - bound_args.keys()})
        return variant.parsed, variant.src.signature, variant.src.constants, variant.src.attrs

    def _do_compile(
        self: Any,
        key: str,
        signature: Mapping[str, Any],
        device: Any,
        constexprs: Mapping[Path, Any],
        options: Options,
        attrs: Mapping[Path, Any],
        warmup: bool,
    ) -> Any:
        """Compile what `_pack_args` returned, and keep it under `key`."""
        src = ASTSource(self, signature, constexprs, attrs)
        variant = Specialization(src, vars(options), device_of(driver.active, _index_of(device)))
        variant.key = key
        return self._kernel_for(variant, warmup)
