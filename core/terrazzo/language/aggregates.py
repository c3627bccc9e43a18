"""`@aggregate`: immutable classes whose fields hold tensors, constexprs, tuples and other aggregates."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Sequence
from types import MethodType
from typing import Any, ClassVar

from terrazzo.language.builtins.core import TRITON_BUILTIN, active_semantic
from terrazzo.language.function import DeviceFunction
from terrazzo.language.tile import tensor
from terrazzo.language.values import as_constexpr, composite, constexpr, unwrap, wrap


class _DeviceMethod:
    """Binds a device function to an aggregate. In other classes, a kernel stays unbound."""

    def __init__(self, device_function: DeviceFunction) -> None:
        self.device_function = device_function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.device_function if instance is None else MethodType(self.device_function, instance)


class Aggregate(composite):
    """The base that `aggregate` gives a class."""

    __triton_aggregate__ = True
    _field_types: ClassVar[dict[str, Any]] = {}
    _frozen = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        cls = type(self)
        kind, no_default = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self._field_types])
        given = signature.bind_partial(*args, **kwargs).arguments
        for name in self._field_types:
            value = given[name] if name in given else getattr(cls, name, no_default)
            if value is no_default:
                raise TypeError(f"{cls.__name__}() is missing the field {name!r}")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        owner = type(self).__name__
        if self._frozen:
            raise AttributeError(
                f"cannot assign to field {name!r} on immutable aggregate {owner}; use tl.aggregate_replace"
            )
        if name not in self._field_types:
            raise AttributeError(f"{owner} has no field {name!r}")
        expected = self._field_types[name]
        value = as_constexpr(value) if expected is constexpr else wrap(value)
        if expected is tensor and isinstance(value, constexpr) and (semantic := active_semantic.get()):
            value = semantic.to_tensor(value.value)
        checked = isinstance(expected, type) and expected not in (constexpr, Any)
        if checked and not (isinstance(value, expected) or isinstance(unwrap(value), expected)):
            raise TypeError(f"field {name!r} of {owner} must be a {expected.__name__}, not {value!r}")
        vars(self)[name] = value

    def _parts(self) -> Sequence[Any]:
        return [getattr(self, name) for name in self._field_types]

    def _with_parts(self, parts: Sequence[Any]) -> Aggregate:
        twin = object.__new__(type(self))
        vars(twin).update(zip(self._field_types, parts, strict=True), _frozen=True)
        return twin

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name, None)!r}" for name in self._field_types)
        return f"{type(self).__name__}({fields})"


def aggregate(cls: type) -> type:
    """Make a class usable in kernels. Its annotations are its fields, as in a frozen dataclass."""
    if not all(base is object or issubclass(base, Aggregate) for base in cls.__bases__):
        raise TypeError(f"Aggregates can only inherit from other aggregates, and {cls.__name__} does not")

    def initialise(self: Aggregate, *args: Any, _semantic: Any = None, **kwargs: Any) -> None:
        inner = super(made, self).__init__  # type: ignore[arg-type]
        if inspect.isfunction(inner.__func__) and "_semantic" in inspect.signature(inner).parameters:
            kwargs["_semantic"] = _semantic or active_semantic.get()
        inner(*args, **kwargs)
        if type(self) is made:
            vars(self)["_frozen"] = True

    members: dict[str, Any] = {
        name: _DeviceMethod(member)
        for name, member in vars(cls).items()
        if isinstance(member, DeviceFunction)
    }
    if "__init__" in members:
        raise TypeError(f"{cls.__name__}.__init__ cannot be a @jit function; make it a constexpr function")
    members |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__init__": initialise, "_field_types": _fields_of(cls), TRITON_BUILTIN: True}
    made = type(cls.__name__, (cls,) if issubclass(cls, Aggregate) else (cls, Aggregate), members)
    return made


def _fields_of(cls: type) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for base in reversed(cls.__bases__):
        fields |= getattr(base, "_field_types", {})
    try:
        own = inspect.get_annotations(cls, eval_str=True)
    except NameError:
        own = inspect.get_annotations(cls)
    for name, annotation in own.items():
        if typing.get_origin(annotation) is not ClassVar:
            unresolved = isinstance(annotation, str) and annotation.endswith("constexpr")
            fields[name] = constexpr if unresolved else annotation
    return fields


def aggregate_replace(instance: Any, **changes: Any) -> Any:
    """A copy of an aggregate with some fields changed."""
    if not isinstance(instance, Aggregate):
        raise TypeError(f"aggregate_replace expects an aggregate instance, not {instance!r}")
    twin = instance._with_parts(instance._parts())
    vars(twin)["_frozen"] = False
    for name, value in changes.items():
        if name not in twin._field_types:
            raise TypeError(f"{type(twin).__name__} has no field {name!r}")
        setattr(twin, name, value)
    vars(twin)["_frozen"] = True
    return twin


setattr(aggregate_replace, TRITON_BUILTIN, True)
