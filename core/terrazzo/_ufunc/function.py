"""The decorator, and the choice of a body for a call."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from terrazzo._ufunc import launch, tracing
from terrazzo._ufunc.arrays import ARRAYS
from terrazzo._ufunc.elements import ELEMENTS, Element, Promotion, declared, element_of, listed, name_of
from terrazzo._ufunc.formula import Forward, Instance, revisions
from terrazzo._ufunc.library import Library
from terrazzo._ufunc.shortcut import Shortcuts
from terrazzo.language import core as tl
from terrazzo.language.builtins.core import active_semantic
from terrazzo.language.function import DeviceFunction, SourceFunction
from terrazzo.plugin import Target
from terrazzo.plugin.registry import registry
from terrazzo.plugin.suggestions import SUGGESTIONS
from terrazzo.runtime.arguments.constants import constant_key, key_and_named
from terrazzo.runtime.arguments.validity import check_global_constants
from terrazzo.runtime.arguments.views import Location
from terrazzo.runtime.mode import launch_mode

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic

_serial = itertools.count()
#: How the names of dtypes start whose elements are not real numbers.
_NOT_REAL = ("complex", "object", "str", "bytes", "void", "datetime", "timedelta")


class _Body(NamedTuple):
    """`dtypes` is None for all that the ufunc declares, and `device` for every device."""

    function: DeviceFunction
    dtypes: frozenset[Element] | None = None
    device: str | None = None

    def fitness(self) -> tuple[int, bool]:
        """A body for some dtypes has another meaning, so it beats one that is only tuned for a device."""
        return -len(self.dtypes or [*ELEMENTS, None]), self.device is not None


class Ufunc(SourceFunction):
    """What `@terrazzo.ufunc` makes. It is called like the function that it decorates."""

    def __init__(self, fn: Callable[..., Any], dtypes: Any, int_to_float: bool) -> None:
        body = _device_function(fn)
        super().__init__(body.fn)
        self.__wrapped__ = body.fn
        self._dtypes, self._int_to_float = declared(dtypes), int_to_float
        parameters = list(self.signature.parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.name == "out" for p in parameters):
            raise TypeError(f"a ufunc's parameters must each have a name, other than `out`, unlike {self!r}")
        self._names = tuple(p.name for p in parameters)
        self._positional = sum(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        roles = [_role(p.annotation) for p in parameters]
        self._is_constant = tuple(role is tl.constexpr for role in roles)
        self._has_constants = any(self._is_constant)
        #: For each operand, the dtype that it is annotated with.
        self._fixed = tuple(role for role in roles if role is not tl.constexpr)
        if not self._fixed:
            raise TypeError(f"{self.__name__} needs a parameter that is not a constexpr")
        self._bodies: list[_Body] = []
        self._add(_Body(body))

    def register(self, dtypes: Any = None, *, device: str | None = None) -> Callable[[Any], Ufunc]:
        """A decorator that gives the ufunc another body, for some dtypes, a family of devices, or both."""
        if inspect.isfunction(dtypes) or (dtypes is None and device is None):
            raise TypeError(f'say what the body is for, as in @{self.__name__}.register("bool")')
        elements = None if dtypes is None else declared(dtypes)
        if device is not None and device not in (known := _device_names()):
            raise ValueError(f"device must be one of {', '.join(map(repr, sorted(known)))}, not {device!r}")

        def decorate(fn: Callable[..., Any]) -> Ufunc:
            body = _device_function(fn)
            if len(body.arg_names) != len(self._names):
                raise TypeError(f"a body of {self.__name__} must take ({', '.join(self._names)})")
            self._add(_Body(body, elements, device))
            return self

        return decorate

    def _add(self, body: _Body) -> None:
        self._bodies.insert(0, body)
        self._alternatives = [
            (each.function, listed(each.dtypes or ()), each.device) for each in self._bodies
        ]
        self._alternatives.append((listed(self._dtypes), self._int_to_float))
        self.hash = None
        self._formulas: dict[Any, Forward] = {}
        self._shortcuts = Shortcuts()
        self._revision = f"{self.__name__} {next(_serial)}"
        revisions[self._revision] = self

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if kwargs or not len(args) == self._positional == len(self._names):
            args = self._bind(args, kwargs)
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from terrazzo._ufunc.dynamo import traced_call

            return traced_call(self, args, out)
        given, variant = args, None
        if self._has_constants:
            given, constants = self._split(args)
            variant = _variant(constants)
        if out is not None:
            given += out if isinstance(out, tuple) else (out,)
        results = self._shortcuts.take(given, variant)
        return self._call(args, out) if results is None else results

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, given = self._names[len(args) :], {**self._defaults, **kwargs}
        fits = len(args) <= self._positional and all(name in rest for name in kwargs)
        if not (fits and all(name in given for name in rest)):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"cannot call {self.__name__}: {error}") from None
        return (*args, *[given[name] for name in rest])

    def _split(self, items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Of one item for each parameter, those of the operands and those of the constexprs."""
        if not self._has_constants:
            return tuple(items), ()
        pairs = list(zip(items, self._is_constant, strict=True))
        return tuple([x for x, is_constant in pairs if not is_constant]), tuple([x for x, c in pairs if c])

    def _promote(self, rule: Callable[[Sequence[Any]], Promotion], operands: Sequence[Any]) -> Promotion:
        """An operand that is annotated with a dtype has no say in the common one."""
        free = []
        for operand, fixed in zip(operands, self._fixed, strict=True):
            if not fixed:
                free.append(operand)
            elif (name := rule([operand]).common).startswith(_NOT_REAL):
                raise TypeError(f"{self.__name__} cannot convert an operand of {name} to {fixed}")
        return rule(free or operands)

    def _call(self, args: Sequence[Any], out: Any) -> Any:
        given, constants = self._split(args)
        if (semantic := active_semantic.get()) is not None:
            return self._call_in_kernel(semantic, given, constants, out)
        outs = () if out is None else out if isinstance(out, tuple) else (out,)
        library = _library([*given, *outs])
        names = self._split(self._names)[0]
        operands = [self._checked(name, library.operand, x) for name, x in zip(names, given, strict=True)]
        for each in outs:
            if each is not None:
                self._checked("out", library.check_out, each)
        location = launch.locate(self.__name__, library, operands, outs)
        formula = self._formula(self._promote(library.promote, operands), constants, location)
        self._check_out_dtypes(formula, library, [None if each is None else each.dtype for each in outs])
        if library.must_intercept([*operands, *outs]):
            from terrazzo._ufunc.autograd import intercept

            results = intercept(formula, operands, outs)
        else:
            results, plan = launch.run(formula, library, operands, outs, location)
            variant = _variant(constants) if constants else None
            self._shortcuts.count(plan, (*given, *outs), formula.is_tuple, variant, formula.validity.guards)
        pairs = itertools.zip_longest(results, outs)
        results = [library.as_result(result) if each is None else each for result, each in pairs]
        return tuple(results) if formula.is_tuple else results[0]

    def _call_in_kernel(
        self, semantic: Semantic, operands: Sequence[Any], constants: Sequence[Any], out: Any
    ) -> Any:
        if out is not None:
            raise TypeError(f"{self.__name__} takes no `out` in a kernel; store what it returns")
        promoted = self._promote(functools.partial(tracing.promote_tiles, semantic), operands)
        return tracing.call_on_tiles(semantic, self._instance(promoted, constants, semantic.target), operands)

    def _checked(self, name: str, check: Callable[[Any], Any], value: Any) -> Any:
        try:
            return check(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"argument {name!r} of {self.__name__}: {error}") from None

    def _check_out_dtypes(self, formula: Forward, library: Library, dtypes: Sequence[Any]) -> None:
        if dtypes and len(dtypes) != len(formula.results):
            count = len(formula.results)
            raise ValueError(
                f"out needs a tensor for each result of {self.__name__}: {count}, not {len(dtypes)}"
            )
        for result, dtype in zip(formula.results, dtypes, strict=False):
            if dtype is not None and not library.can_cast(result, element_of(dtype)):
                raise CastError(
                    f"the {result} result of {self.__name__} cannot be cast to the {name_of(dtype)} of out"
                )

    def _formula(self, promoted: Promotion, constants: Sequence[Any], location: Location) -> Forward:
        target = launch.target_at(location, mode := launch_mode())
        key = promoted, constant_key(constants) if constants else "", target, mode
        known = self._formulas.get(key)
        if known and known.validity.holds(constants):
            return known
        check_global_constants(self)
        formula = Forward(self._instance(promoted, constants, target), target)
        self.used_global_vals |= formula.validity.global_constants
        if known and known.key == formula.key:  # it keeps its kernels
            known.validity, formula = formula.validity, known
        self._formulas[key] = formula
        return formula

    def _instance(self, promoted: Promotion, constants: Sequence[Any], target: Target | None) -> Instance:
        name, floating = promoted
        common = ELEMENTS.get(name)
        if common and self._int_to_float and not common.is_inexact:
            common = floating
        bodies = [body for body in self._bodies if body.device in (None, *_names_of(target))]
        fitting = [body for body in bodies if common in (body.dtypes or self._dtypes)]
        if not common or not fitting:
            supported = listed(frozenset().union(*(body.dtypes or self._dtypes for body in bodies)))
            raise TypeError(f"{self.__name__} does not support {common or name}; it supports {supported}")
        body = max(fitting, key=_Body.fitness).function
        if common.is_inexact:
            floating = element_of(common.part)
        names, constant_names = self._split(body.arg_names)
        inputs = tuple(fixed or common for fixed in self._fixed)
        named = tuple(zip(constant_names, constants, strict=True))
        return Instance(self.__name__, body, names, inputs, named, common, floating)

    def __reduce__(self) -> str:
        """By name, as Python's functions are."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__}({', '.join(self._names)})>"


class CastError(TypeError, RuntimeError):
    """`out` has too narrow a kind of dtype. NumPy's users catch the first, and torch's the second."""


def _variant(constants: Sequence[Any]) -> Hashable:
    """Stands for the constexprs of a call in a shortcut, whose guards watch only these very functions."""
    key, named = key_and_named(constants)
    return key, *named


def _device_function(fn: Any) -> DeviceFunction:
    fn = fn.fn if isinstance(fn, SourceFunction) else fn
    if not inspect.isfunction(inspect.unwrap(fn)):
        raise TypeError(f"@ufunc decorates a function, not {fn!r}. Its options are keywords.")
    return DeviceFunction(fn)


def _role(annotation: Any) -> Any:
    """`tl.constexpr`, the element that a parameter is converted to, or None if it is promoted."""
    if isinstance(annotation, str):
        module, _, name = annotation.rpartition(".")
        annotation = getattr(tl, name, None) if module or name == "constexpr" else None
    if annotation is tl.constexpr:
        return annotation
    return element_of(annotation) if isinstance(annotation, tl.dtype) else None


def _library(values: Sequence[Any]) -> Library:
    torch = sys.modules.get("torch")
    if torch is None or not any(isinstance(value, torch.Tensor) for value in values):
        return ARRAYS
    from terrazzo._ufunc.tensors import TENSORS

    return TENSORS


def _device_names() -> set[str]:
    """A program may have a body for a plugin that is not installed here."""
    return {"gpu", *(each.backend for each in SUGGESTIONS), *(each.backend for each in registry().families)}


def _names_of(target: Target | None) -> tuple[str, ...]:
    return ("cpu",) if target is None else (target.backend, *["gpu"] * (target.warp_size > 1))


@overload
def ufunc(fn: Callable[..., Any], /, *, dtypes: Any = "all", int_to_float: bool = False) -> Ufunc: ...
@overload
def ufunc(*, dtypes: Any = "all", int_to_float: bool = False) -> Callable[[Callable[..., Any]], Ufunc]: ...
def ufunc(fn: Any = None, /, *, dtypes: Any = "all", int_to_float: bool = False) -> Any:
    """Make a function of scalars, in the kernel language, apply to each element of tensors or arrays.

    The operands are broadcast, and promoted to a common dtype, by the rules of torch or of NumPy. `dtypes`
    limits that dtype: it is "all", "floating", "integral", "bool", "complex", a dtype, or a list of those.
    With `int_to_float`, integers and bools are promoted to the library's default float.
    """
    if fn is None:
        return lambda fn: Ufunc(fn, dtypes, int_to_float)
    return Ufunc(fn, dtypes, int_to_float)
