"""What a compiled kernel assumes of its arguments, and holding a launch to that."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from terrazzo.aot import _constants
from terrazzo.runtime.arguments import Path, Spec
from terrazzo.runtime.placement import argument_name
from terrazzo.runtime.relaunch import canonical_type, follow, leaf_readers
from terrazzo.runtime.sources import Source
from terrazzo.runtime.tensors import is_tensor_type

#: Stands for the argument of a constexpr parameter that a launch leaves out, and for the lack of a default.
ABSENT: Any = ...
_NATURAL_TYPES = (
    (bool, ("u1",)),
    (numbers.Integral, ("i32", "i64", "u64")),
    (numbers.Real, ("fp32", "fp64")),
)


class Misfit(Exception):
    """An argument is not what the kernel was compiled for."""


@dataclass(frozen=True)
class Constant:
    value: Any

    def __str__(self) -> str:
        return str(self.value) if hasattr(self.value, "primitive_bitwidth") else repr(self.value)


@dataclass(frozen=True)
class Typed:
    """A run-time value. An `annotated` parameter converts what it is given, as it does under `@jit`."""

    type: str
    multiple_of: int = 1
    annotated: bool = False

    def __str__(self) -> str:
        return self.type + f":{self.multiple_of}" * (self.multiple_of > 1)

    def read(self, given: Any, values: list[Any]) -> Spec:
        """Append the numbers that the kernel is given."""
        is_memory = self.type.startswith(("*", "tensordesc"))
        if not self.annotated and self.type[0] == "*" and isinstance(given, numbers.Number | None):
            raise Misfit(f"is {given!r}, not a tensor of {self.type.lstrip('*k')}")
        if not is_memory and is_tensor_type(type(given)) and not self.annotated:
            raise Misfit(f"is a tensor, not {self.type}")
        try:
            part = leaf_readers(self.type)[type(given)](given, values)
        except (TypeError, ValueError, OverflowError) as error:
            raise Misfit(f"is not {self.type}: {error}") from None
        if not isinstance(part, Spec) or part.type != self.type:
            raise Misfit(f"is {getattr(part, 'type', None) or repr(given)}, not {self.type}")
        if not self.annotated:
            if self.type[0] == "*" and part.element != self.type.lstrip("*k"):
                raise Misfit(f"is *{part.element}, not {self.type}")
            if self.type[0] in "iu" and values[-1] != given:
                raise Misfit(f"is {given!r}, which {self.type} cannot hold")
        if self.multiple_of > 1 and values[-1] % self.multiple_of:
            what = (
                f"aligned to {self.multiple_of} bytes" if is_memory else f"a multiple of {self.multiple_of}"
            )
            raise Misfit(f"is not {what}")
        return part


#: What one parameter was compiled for. A tuple has a form for each item.
Form = Constant | Typed | tuple[Any, ...]


class Parameter(NamedTuple):
    name: str
    form: Form
    default: Any
    is_constexpr: bool = False
    is_variadic: bool = False


class Bound(NamedTuple):
    """A launch that fits: an argument for each parameter, a spec for each typed leaf, and the numbers."""

    arguments: list[Any]
    parts: tuple[Spec, ...]
    values: list[Any]
    #: The positions of the constexprs that the launch left open.
    left_open: tuple[int, ...]


class Signature:
    """It also stands for the kernel's source, of which the runtime needs only names and types."""

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.arg_names = [parameter.name for parameter in parameters]
        self.leaves = list(_leaves([parameter.form for parameter in parameters]))
        self.typed = {path: form for path, form in self.leaves if isinstance(form, Typed)}
        self._run_time_names = [parameter.name for parameter in parameters if not parameter.is_constexpr]
        self._variadic = next((at for at, parameter in enumerate(parameters) if parameter.is_variadic), None)

    @classmethod
    def of(cls, src: Source) -> Signature:
        declared = getattr(getattr(src, "fn", None), "params", None)
        divisibility = src.divisibility()

        def form(entry: Any, path: Path) -> Form:
            if isinstance(entry, tuple):
                return tuple(form(item, (*path, index)) for index, item in enumerate(entry))
            if entry == "constexpr":
                return Constant(_constants.storable(src.constants[path]))
            type = canonical_type(entry)
            counts = type[0] in "*iu" and type != "u1"
            annotated = bool(declared and declared[path[0]].annotation_type == type)
            return Typed(type, divisibility.get(path, 1) if counts else 1, annotated)

        parameters = []
        for index, (name, entry) in enumerate(zip(src.arg_names, src.types(), strict=True)):
            param = declared and declared[index]
            default = _constants.storable(param.default) if param and param.has_default else ABSENT
            kinds = (param.is_constexpr, param.kind is inspect.Parameter.VAR_POSITIONAL) if param else ()
            parameters.append(Parameter(name, form(entry, (index,)), default, *kinds))
        return cls(src.name, parameters)

    def types(self) -> list[Any]:
        return [_type_of(parameter.form) for parameter in self.parameters]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{p.name}={_text(p.form)}' for p in self.parameters)})"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        """Raises `Misfit`."""
        arguments, left_open = self._arrange(args, kwargs)
        values: list[Any] = []
        parts: list[Spec] = []

        def read(form: Form, given: Any, path: Path) -> None:
            if isinstance(form, tuple) and isinstance(given, tuple) and len(given) == len(form):
                for index, pair in enumerate(zip(form, given, strict=True)):
                    read(*pair, (*path, index))
                return
            try:
                if isinstance(form, Typed):
                    parts.append(form.read(given, values))
                elif isinstance(form, tuple):
                    raise Misfit(f"is not a tuple of {len(form)}")
                elif not _constants.is_same(form.value, given):
                    shown = "a tensor" if is_tensor_type(type(given)) else repr(given)
                    raise Misfit(f"is {shown}, not the constant {form}")
            except Misfit as misfit:
                raise Misfit(f"{argument_name(self.arg_names, path)!r} {misfit}") from None

        for index, parameter in enumerate(self.parameters):
            read(parameter.form, arguments[index], (index,))
        return Bound(arguments, tuple(parts), values, left_open)

    def _arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], tuple[int, ...]]:
        """Positional arguments are for the parameters in order, or else for those that are not constexprs."""
        if (rest := self._variadic) is not None and len(args) >= rest:
            args = (*args[:rest], tuple(args[rest:]))
        for names in (self.arg_names, self._run_time_names):
            given = dict(zip(names, args, strict=False))
            is_clean = len(given) == len(args) and given.keys().isdisjoint(kwargs)
            given |= kwargs
            lacking = [
                p.name
                for p in self.parameters
                if p.name not in given and not p.is_constexpr and p.default is ABSENT
            ]
            if is_clean and not lacking:
                break
        else:
            raise Misfit(
                f"{lacking[0]!r} is missing" if is_clean else "an argument is too many, or given twice"
            )
        for name in kwargs.keys() - self.arg_names:
            raise Misfit(f"{name!r} is no parameter, and options are fixed when a kernel is compiled")
        arguments = [given.get(parameter.name, parameter.default) for parameter in self.parameters]
        left_open = tuple(index for index, argument in enumerate(arguments) if argument is ABSENT)
        for index in left_open:
            arguments[index] = _value_of(self.parameters[index].form)
        return arguments, left_open

    def conversions(self, arguments: Sequence[Any]) -> int:
        """How far the types are from those that `@jit` would give to the numbers among these arguments."""
        distance = 0
        for path, form in self.typed.items():
            given = follow(arguments, path)
            best = next((types for kind, types in _NATURAL_TYPES if isinstance(given, kind)), (form.type,))
            distance += best.index(form.type) if form.type in best else 3
        return distance

    def encode(self) -> dict[str, Any]:
        parameters = [
            {"name": name, "form": _encode(form), "constexpr": is_constexpr, "variadic": is_variadic}
            | ({} if default is ABSENT else {"default": _constants.encode(default)})
            for name, form, default, is_constexpr, is_variadic in self.parameters
        ]
        return {"name": self.name, "parameters": parameters}

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Signature:
        parameters = [
            Parameter(
                each["name"],
                _decode(each["form"]),
                _constants.decode(each["default"]) if "default" in each else ABSENT,
                each["constexpr"],
                each["variadic"],
            )
            for each in data["parameters"]
        ]
        return cls(data["name"], parameters)


def is_same_form(one: Form, other: Form) -> bool:
    return repr(_encode(one)) == repr(_encode(other))  # `==` would take 1 for True


def _leaves(forms: Sequence[Form], at: Path = ()) -> Iterator[tuple[Path, Constant | Typed]]:
    for index, form in enumerate(forms):
        if isinstance(form, tuple):
            yield from _leaves(form, (*at, index))
        else:
            yield (*at, index), form


def _type_of(form: Form) -> Any:
    if isinstance(form, tuple):
        return tuple(map(_type_of, form))
    return form.type if isinstance(form, Typed) else "constexpr"


def _value_of(form: Any) -> Any:
    return tuple(map(_value_of, form)) if isinstance(form, tuple) else getattr(form, "value", None)


def _text(form: Form) -> str:
    return f"({', '.join(map(_text, form))})" if isinstance(form, tuple) else str(form)


def _encode(form: Form) -> Any:
    if isinstance(form, tuple):
        return [*map(_encode, form)]
    if isinstance(form, Constant):
        return {"constant": _constants.encode(form.value)}
    return {"type": form.type, "multiple_of": form.multiple_of, "annotated": form.annotated}


def _decode(data: Any) -> Form:
    if isinstance(data, list):
        return tuple(map(_decode, data))
    if "constant" in data:
        return Constant(_constants.decode(data["constant"]))
    return Typed(data["type"], data["multiple_of"], data["annotated"])
