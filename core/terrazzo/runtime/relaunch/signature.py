"""What a compiled kernel assumes of its arguments, and holding a launch to that."""

from __future__ import annotations

import collections
import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.runtime.arguments.constants import plain
from terrazzo.runtime.arguments.paths import Path, argument_name, follow, leaves, nodes
from terrazzo.runtime.arguments.readers import ALIGNMENT, Reader, Readers, Spec, readers
from terrazzo.runtime.arguments.tensors import SIGNATURE_NAMES, is_tensor_type
from terrazzo.runtime.binder import Binder, Bound, make_binder
from terrazzo.runtime.relaunch.frozen import DEEPEST, Opaque, freeze, freeze_constants, is_same

if TYPE_CHECKING:
    from terrazzo.runtime.kernel import CompiledKernel

#: Stands for the argument of a constexpr parameter that a launch leaves out, and for the lack of a default.
ABSENT: Any = ...
_NATURAL_TYPES = (
    (bool, ("u1",)),
    (numbers.Integral, ("i32", "i64", "u64")),
    (numbers.Real, ("fp32", "fp64")),
)
_SIGNIFICANT_BITS = {"bf16": 8, "fp16": 11, "fp32": 24, "fp64": 53}

#: The names of the fields of each named tuple among the arguments, be it a constant or not.
Fields = dict[Path, tuple[str, ...]]


class Misfit(Exception):
    """The arguments are not what the kernel was compiled for."""


class WrongArgument(Misfit):
    """`given` and `wanted` are words for messages. Either may be empty."""

    #: Of the argument. `Signature` sets it, as a form does not know its place.
    name = ""

    def __init__(self, given: str, wanted: str) -> None:
        super().__init__(given, wanted)
        self.given, self.wanted = given, wanted

    def __str__(self) -> str:
        return (
            f"{self.name!r} is {', '.join(filter(None, [self.given, self.wanted and f'not {self.wanted}']))}"
        )


@dataclass(frozen=True)
class Constant:
    #: As `freeze` gives it.
    value: Any

    def __str__(self) -> str:
        return str(self.value) if hasattr(self.value, "primitive_bitwidth") else repr(self.value)

    def check(self, given: Any, is_constexpr: bool) -> None:
        if is_same(self.value, given):
            return
        is_specialised = not is_constexpr and is_same(1, self.value)
        if is_specialised and _is_integer(given) and given == 1:  # whatever its class
            return
        shown = "a tensor" if is_tensor_type(type(given)) else repr(freeze(given))
        shown = f"another {shown}" if shown == repr(self.value) else shown
        raise WrongArgument(shown, f"the {'value' if is_specialised else 'constant'} {self}")


@dataclass(frozen=True)
class Typed:
    """A run-time value. An `annotated` parameter converts what it is given, as it does under `@jit`."""

    type: str
    multiple_of: int = 1
    annotated: bool = False
    #: A descriptor that goes to a copy engine such as NVIDIA's TMA, and so must not be irregular.
    is_regular: bool = False

    def __str__(self) -> str:
        return self.type + f":{self.multiple_of}" * (self.multiple_of > 1)

    @property
    def is_memory(self) -> bool:
        return self.type.startswith(("*", "tensordesc"))

    def check(self, given: Any) -> None:
        self._check_class(given)
        values: list[Any] = []
        try:
            part = leaf_readers(self.type)[type(given)](given, values)
        except (TypeError, ValueError, OverflowError) as error:
            raise WrongArgument("", f"{self.type}: {error}") from None
        self._check_spec(given, part)
        if not self.annotated and not self.is_memory and self._changes(given, values[-1]):
            raise WrongArgument(f"{given!r}, which {self.type} cannot hold", "")
        if (multiple := self.multiple_of) > 1 and values[-1] % multiple:
            raise WrongArgument(
                "", f"aligned to {multiple} bytes" if self.is_memory else f"a multiple of {multiple}"
            )

    def _check_class(self, given: Any) -> None:
        if not self.annotated and self.type[0] == "*" and isinstance(given, numbers.Number | None):
            raise WrongArgument(repr(given), f"a tensor of {self.type.lstrip('*k')}")
        if not self.annotated and not self.is_memory and is_tensor_type(type(given)):
            raise WrongArgument("a tensor", self.type)

    def _check_spec(self, given: Any, part: Any) -> None:
        if not isinstance(part, Spec) or part.type != self.type:
            raise WrongArgument(getattr(part, "type", None) or repr(given), self.type)
        if not self.annotated and self.type[0] == "*" and part.element != self.type.lstrip("*k"):
            raise WrongArgument(f"*{part.element}", self.type)
        if self.is_regular and part.is_irregular:
            raise WrongArgument("", "a descriptor whose strides and padding suit the copy engine")

    def _changes(self, given: Any, converted: Any) -> bool:
        """Whether this type loses something of a number that `@jit` would keep. Floats are always rounded."""
        if self.type[0] in "iu":
            return converted != given
        if not _is_integer(given):
            return False
        digits = bin(abs(operator.index(given)))[2:].rstrip("0")
        return converted != given or len(digits) > _SIGNIFICANT_BITS.get(self.type, 0)


#: What one parameter was compiled for. A tuple has a form for each item.
Form = Constant | Typed | tuple[Any, ...]


class Parameter(NamedTuple):
    name: str
    form: Form
    default: Any
    is_constexpr: bool = False
    is_variadic: bool = False


class Signature:
    """A compiled kernel's parameters. In a bundle it also stands for the source, as `CompiledKernel.src`."""

    def __init__(self, name: str, parameters: Sequence[Parameter], fields: Fields) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.fields = fields
        self.arg_names = [parameter.name for parameter in parameters]
        self._nodes = list(nodes(parameter.form for parameter in parameters))
        self.leaves = leaves(parameter.form for parameter in parameters)
        self.typed = {path: form for path, form in self._nodes if isinstance(form, Typed)}
        self._nodes_of = [[node for node in self._nodes if node[0][0] == at] for at in range(len(parameters))]
        #: The keys of the launches that have fitted, and what is then left to test of each parameter.
        self._fitting: set[tuple[Any, ...]] = set()
        self._beyond_specs = [(at, *test) for at, p in enumerate(parameters) if (test := _quick_test(p.form))]
        self._variadic = next((at for at, parameter in enumerate(parameters) if parameter.is_variadic), None)
        #: What `positional_names` has found, by its arguments.
        self._call_forms: dict[tuple[Any, ...], list[str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Signature, (self.name, self.parameters, self.fields)

    @classmethod
    def of(cls, kernel: CompiledKernel) -> Signature:
        src = kernel.src
        declared = getattr(getattr(src, "fn", None), "params", None)
        constants = kernel._constants or freeze_constants(src.constants)
        divisibility, types = src.divisibility(), src.types()
        has_copy_engine = any(getattr(kernel.metadata, "tensordesc_meta", None) or ())

        def form(entry: Any, path: Path) -> Form:
            if isinstance(entry, tuple):
                return tuple(form(item, (*path, index)) for index, item in enumerate(entry))
            if entry == "constexpr":
                return Constant(constants[path])
            type = canonical_type(entry)
            if type.startswith("tensordesc"):
                return Typed(type, is_regular=has_copy_engine and divisibility.get(path) != ALIGNMENT // 2)
            counts = type[0] in "*iu" and type != "u1"
            table = declared and declared[path[0]].readers
            annotated = len(path) == 1 and isinstance(table, Readers) and table.annotation == type
            return Typed(type, divisibility.get(path, 1) if counts else 1, annotated)

        named = [((index,), entry) for index, entry in enumerate(types)] + list(src.constants.items())
        fields = {path: names for at, value in named for path, names in _fields(value, at)}
        parameters = []
        for index, (name, entry) in enumerate(zip(src.arg_names, types, strict=True)):
            param = declared and declared[index]
            default = (
                _frozen_default(param.default, (index,), fields) if param and param.has_default else ABSENT
            )
            kinds = (param.is_constexpr, param.kind is inspect.Parameter.VAR_POSITIONAL) if param else ()
            parameters.append(Parameter(name, form(entry, (index,)), default, *kinds))
        return cls(src.name, parameters, fields)

    def types(self) -> list[Any]:
        return [_type_of(parameter.form) for parameter in self.parameters]

    def __str__(self) -> str:
        def text(form: Form, path: Path) -> str:
            if not isinstance(form, tuple):
                return str(form)
            labels = [f"{name}=" for name in self.fields.get(path, ())] or [""] * len(form)
            return f"({', '.join(labels[k] + text(item, (*path, k)) for k, item in enumerate(form))})"

        listed = [f"{p.name}={text(p.form, (index,))}" for index, p in enumerate(self.parameters)]
        return f"{self.name}({', '.join(listed)})"

    def _binder(self, explain: Callable[[Sequence[Any]], None] | None) -> Binder:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            (p.name, kind, _value_of(p.form) if p.default is ABSENT else p.default) for p in self.parameters
        ]
        return make_binder(self.name, parameters, [_readers_of(p.form) for p in self.parameters], explain)

    @functools.cached_property
    def read(self) -> Binder:
        """Binds an argument for each parameter, and checks no more than the readers need."""
        return self._binder(None)

    @functools.cached_property
    def _read_or_explain(self) -> Binder:
        return self._binder(self._check)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        """Bind a call as `@jit` does, except that constexprs may be left out. Raises `Misfit`."""
        if (rest := self._variadic) is not None and len(args) >= rest:
            args = (*args[:rest], tuple(args[rest:]))
        if kwargs or len(args) != len(self.parameters):
            names = self.positional_names(len(args), kwargs)
            if names is not self.arg_names:
                args, kwargs = (), dict(zip(names, args, strict=False), **kwargs)
        return self.fit(args, kwargs)

    def left_open(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[int]:
        """The positions of the parameters that a call that binds gives no value, not even by default."""
        count = len(args) if self._variadic is None or len(args) < self._variadic else self._variadic + 1
        given = {*self.positional_names(count, kwargs)[:count], *kwargs}
        return {at for at, p in enumerate(self.parameters) if p.default is ABSENT and p.name not in given}

    def positional_names(self, count: int, keywords: Iterable[str]) -> list[str]:
        """Positional arguments are for the parameters in order, as under `@jit`.

        Only if that leaves a run-time parameter with nothing are they for those that are not constexprs.
        """
        if known := self._call_forms.get((count, *keywords)):
            return known
        problems = []
        for names in (self.arg_names, [p.name for p in self.parameters if not p.is_constexpr]):
            given = [*names[:count], *keywords]
            left_out = [p for p in self.parameters if p.name not in given]
            if count > len(names) or len(set(given)) < len(given):
                problems.append("an argument is too many, or given twice")
            elif lacking := [p.name for p in left_out if p.default is ABSENT and not p.is_constexpr]:
                problems.insert(0, f"{lacking[0]!r} is missing")
            else:
                return self._call_forms.setdefault((count, *keywords), names)
        raise Misfit(problems[0])

    def fit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        """Bind arguments that are known to match the parameters, and check each. Raises `WrongArgument`."""
        parts, _, arguments, _ = bound = self._read_or_explain(*args, **kwargs)
        if parts not in self._fitting:
            self._check(arguments)
            self._fitting.add(parts)
        else:
            for index, kind, lowest, highest in self._beyond_specs:
                is_sure = type(arguments[index]) is kind
                if not is_sure or (kind is int and not lowest <= arguments[index] <= highest):
                    self._check(arguments, index)
        return bound

    def _check(self, arguments: Sequence[Any], only: int | None = None) -> None:
        """Raise `WrongArgument` unless every argument fits, or just the one at `only`."""
        try:
            for path, form in self._nodes if only is None else self._nodes_of[only]:
                given = follow(arguments, path)
                if isinstance(form, Constant):
                    form.check(given, self.parameters[path[0]].is_constexpr)
                elif isinstance(form, Typed):
                    form.check(given)
                elif not isinstance(given, tuple) or len(given) != len(form):
                    raise WrongArgument("", f"a tuple of {len(form)}")
            for path, names in self.fields.items():
                if (
                    only in (None, path[0])
                    and (given := getattr(follow_constants(arguments, path), "_fields", names)) != names
                ):
                    raise WrongArgument(f"a tuple of {', '.join(given)}", f"one of {', '.join(names)}")
        except WrongArgument as error:
            error.name = argument_name(self.arg_names, path)
            raise error from None  # the binder may be handling a reader's error

    def conversions(self, arguments: Sequence[Any]) -> int:
        """How far the types are from those that `@jit` would give to the numbers among these arguments."""
        distance = 0
        for path, form in self.typed.items():
            given = follow(arguments, path)
            best = next((types for kind, types in _NATURAL_TYPES if isinstance(given, kind)), (form.type,))
            distance += best.index(form.type) if form.type in best else 3
        return distance


def _readers_of(form: Form) -> Mapping[type, Reader]:
    """A constant is compared by `check`, so its reader passes over it."""
    if isinstance(form, Typed):
        return leaf_readers(form.type)
    tables = [*map(_readers_of, form)] if isinstance(form, tuple) else []

    def read_tuple(items: Any, values: list[Any]) -> tuple[Any, ...]:
        return (tuple, *[table[type(x)](x, values) for table, x in zip(tables, items, strict=True)])

    return collections.defaultdict(lambda: read_tuple if tables else lambda constant, values: None)


def leaf_readers(type: str) -> Readers:
    """The readers that take any fitting argument as this type of a signature."""
    return readers("" if type.startswith("tensordesc") else canonical_type(type))


def canonical_type(type: str) -> str:
    element = type.lstrip("*k")
    return type.removesuffix(element) + SIGNATURE_NAMES.get(element, element).replace(" ", "")


def follow_constants(argument: Any, path: Path) -> Any:
    """`follow`, through any `tl.constexpr`. An `Opaque` that stands for a tuple has no parts to give."""
    for index in path:
        argument = argument if isinstance(argument, Opaque) else plain(argument[index])
    return argument


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _quick_test(form: Form) -> tuple[type | None, int, int] | None:
    """Among arguments whose spec has fitted before, a class that is sure to fit, and for `int` its range.

    None if they all fit. With no class, each must be checked.
    """
    if isinstance(form, Constant):
        kind = type(form.value)
        return (int, form.value, form.value) if kind is int else (kind if form.value is None else None, 0, 0)
    if isinstance(form, tuple) or form.multiple_of not in (1, ALIGNMENT):
        return None, 0, 0
    if form.is_memory or form.annotated:
        return None
    if form.type == "u1" or form.type[0] not in "iu":
        return bool if form.type == "u1" else float, 0, 0
    bits = int(form.type[1:])
    return (int, 0, 2**bits - 1) if form.type[0] == "u" else (int, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _fields(value: Any, at: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    if isinstance(value := plain(value), tuple | list) and len(at) <= DEEPEST:
        if hasattr(value, "_fields"):
            yield at, tuple(value._fields)
        for index, item in enumerate(value):
            yield from _fields(item, (*at, index))


def _frozen_default(default: Any, at: Path, fields: Fields) -> Any:
    """Freezing drops the names of fields, so a default with other names is kept as something that misfits."""
    agrees = all(fields.get(path, names) == names for path, names in _fields(default, at))
    return freeze(default) if agrees else Opaque(None, "")


def _type_of(form: Form) -> Any:
    if isinstance(form, tuple):
        return tuple(map(_type_of, form))
    return form.type if isinstance(form, Typed) else "constexpr"


def _value_of(form: Any) -> Any:
    return tuple(map(_value_of, form)) if isinstance(form, tuple) else getattr(form, "value", None)
