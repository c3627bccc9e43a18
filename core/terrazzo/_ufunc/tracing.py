"""Run the front end on a body, with a scalar for each operand."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from terrazzo import ir, passes
from terrazzo import language as tl
from terrazzo._ufunc.complex_numbers import Complex, is_complex, parts_of
from terrazzo._ufunc.derivatives import OF_FUNCTIONS
from terrazzo._ufunc.elements import ELEMENTS, Element, Promotion, complex_of, element_of, name_of
from terrazzo.errors import CompilationError
from terrazzo.frontend import Semantic
from terrazzo.frontend.build import resolve_invariants
from terrazzo.language.builtins.core import active_semantic
from terrazzo.language.function import DeviceFunction
from terrazzo.language.values import unwrap

if TYPE_CHECKING:
    from terrazzo._ufunc.formula import Instance
    from terrazzo.plugin import Backend, Options

#: What an integer literal is among operands of these types. Beside a bool, both libraries make it an int64.
_WIDE_INTEGERS = {tl.int1: tl.int64, tl.int64: tl.int64, tl.uint64: tl.uint64}


@ir.define(lambda op: op.operands[0].type, name="ufunc.applied")
def applied(value: Any, *operands: Any, function: str) -> Any:
    """`value`, which is that function of `operands`. It tells the differentiator which rule to use."""
    return value


class Traced(NamedTuple):
    """`function` takes the parts of each operand in turn, and yields those of each result."""

    function: ir.Function
    results: tuple[Element, ...]
    is_tuple: bool


def _or_complex(name: str, operate: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The rule of that name, which leaves complex operands to their own operator."""

    def rule(self: ScalarRules, lhs: Any, rhs: Any, *options: Any, **keywords: Any) -> Any:
        if is_complex(lhs) or is_complex(rhs):
            return operate(*(Complex.of(*parts_of(x)) if is_complex(x) else x for x in (lhs, rhs)))
        return getattr(super(ScalarRules, self), name)(lhs, rhs, *options, **keywords)

    return rule


class ScalarRules(Semantic):
    """What a body has beyond a target's own rules: complex numbers, and literals as wide as its operands."""

    #: What a number that stands alone becomes, by the type that it would have in a kernel.
    literals: Mapping[tl.dtype, tl.dtype] = {}

    add, sub, mul = (_or_complex(name, getattr(operator, name)) for name in ("add", "sub", "mul"))
    equal, not_equal = _or_complex("equal", operator.eq), _or_complex("not_equal", operator.ne)
    _quotient = _or_complex("truediv", operator.truediv)

    def call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        fn = unwrap(fn)
        if isinstance(fn, MethodType) and fn.__func__ is tl.sigmoid:
            fn, args = tl.sigmoid, [fn.__self__, *args]
        if fn is complex:
            fn = Complex.of
        is_library = isinstance(fn, DeviceFunction) and fn.is_library
        outer = self.literals
        self.literals = {} if is_library else outer
        try:
            result = super().call(fn, args, kwargs)
        finally:
            self.literals = outer
        has_rule = fn is tl.sigmoid or (is_library and fn.__name__ in OF_FUNCTIONS)
        return self._applied(fn.__name__, result, args) if has_rule and not kwargs else result

    def _applied(self, function: str, result: tl.tensor, operands: Sequence[Any]) -> tl.tensor:
        if not result.dtype.is_floating():
            return result
        return self.emit(applied, result.dtype, result, *map(self.to_tensor, operands), function=function)

    def clamp(self, input: Any, low: Any, high: Any, propagate_nan: bool = False) -> tl.tensor:
        operands = self.promote(input, low, high)
        return self._applied("clamp", super().clamp(input, low, high, propagate_nan), operands)

    def to_tensor(self, value: Any) -> tl.tensor:
        value = self.operand(value)
        return value if isinstance(value, tl.tensor) else self.constant(value, self.result_type([value]))

    def result_type(self, operands: list[Any], divides: bool = False) -> tl.dtype:
        type = super().result_type(operands, divides)
        if type not in self.literals or any(_is_of_kind(x, type) for x in operands):
            return type
        wide = self.literals[type]
        return wide if all(isinstance(x, tl.tensor) or wide.holds(x) for x in operands) else type

    def truediv(self, lhs: Any, rhs: Any) -> tl.tensor:
        if all(isinstance(x, int) or (isinstance(x, tl.tensor) and x.dtype.is_int()) for x in (lhs, rhs)):
            lhs = self.cast(lhs, self.literals.get(tl.float32, tl.float32))
        return self._quotient(lhs, rhs)

    def operand(self, value: Any) -> Any:
        if is_complex(unwrap(value)):
            raise TypeError(
                "complex numbers have + - * / == !=, abs, tl.where, .real, .imag and .conj(), and not this. "
                "Work on their parts, and join those with complex(real, imag)."
            )
        return super().operand(value)

    def abs(self, input: Any) -> tl.tensor:
        return abs(input) if isinstance(input, Complex) else super().abs(input)

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        if isinstance(condition, tl.tensor):  # promotion may have made a number of a bool
            condition = self.to_bool(condition)
        if is_complex(if_true) or is_complex(if_false):
            pairs = zip(parts_of(if_true), parts_of(if_false), strict=True)
            return Complex.of(*(self.where(condition, *pair) for pair in pairs))
        return super().where(condition, if_true, if_false)


def _is_of_kind(operand: Any, type: tl.dtype) -> bool:
    return isinstance(operand, tl.tensor) and operand.dtype.kind() is type.kind()


@functools.cache
def _with_scalar_rules(base: Any) -> type[ScalarRules]:
    return base if issubclass(base, ScalarRules) else type(base.__name__, (ScalarRules, base), {})


def host_semantic(options: Options, backend: Backend | None) -> Semantic:
    """What stands in for the calling kernel's `Semantic` when the caller is the host."""
    builder = ir.Builder(ir.Block())
    if backend is None:
        return Semantic(builder, options, interpreting=True)
    return backend.semantic_class()(builder, options, backend.target, backend.capabilities)


@contextlib.contextmanager
def building(caller: Semantic, body: ir.Block) -> Iterator[ScalarRules]:
    """Have the language's functions append to `body`, by the rules of the caller's target."""
    builder = ir.Builder(body, caller.builder.span)
    settings = caller.options, caller.target, caller.capabilities, caller.interpreting
    semantic = _with_scalar_rules(cast(Any, type(caller)))(builder, *settings)
    token = active_semantic.set(semantic)
    try:
        yield semantic
    finally:
        active_semantic.reset(token)


def block_taking(elements: Sequence[Element]) -> ir.Block:
    return ir.Block(ir.Type(element.computed.part.ir) for element in elements for _ in range(element.parts))


def grouped(parts: Sequence[ir.Value], elements: Sequence[Element]) -> list[list[ir.Value]]:
    rest = iter(parts)
    return [[next(rest) for _ in range(element.parts)] for element in elements]


def in_language(parts: Sequence[ir.Value], element: Element) -> Any:
    tensors = [tl.tensor(part, element.part) for part in parts]
    return Complex(*tensors) if element.kind == "complex" else tensors[0]


def trace(instance: Instance, caller: Semantic) -> Traced:
    body, common = block_taking(instance.inputs), instance.common.computed
    with building(caller, body) as semantic:
        semantic.element_type(common.part)
        integer = _WIDE_INTEGERS.get(common.part, tl.int32)
        semantic.literals = {tl.float32: instance.floating.computed.part, tl.int32: integer}
        computed = [element.computed for element in instance.inputs]
        operands = map(in_language, grouped(body.args, computed), computed)
        arguments = dict(zip(instance.names, operands, strict=True)) | dict(instance.constants)
        parameters = instance.body.signature.parameters.values()
        positional = [arguments.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY]
        returned = unwrap(semantic.call(instance.body, positional, arguments))
        is_tuple = isinstance(returned, tuple) and len(returned) > 0
        results = [_result(semantic, instance, value) for value in (returned if is_tuple else [returned])]
    body.results = [part.handle for _, parts in results for part in parts]
    function = resolve_invariants(ir.Function(instance.name, [], body), semantic.invariants)
    return Traced(passes.remove_dead_code(function), tuple(element for element, _ in results), is_tuple)


def _result(semantic: Semantic, instance: Instance, value: Any) -> tuple[Element, list[tl.tensor]]:
    """What has the type of the computation has the common dtype. Anything else keeps its own."""
    common = instance.common
    if is_complex(value):
        parts = list(Complex.of(*parts_of(value))._parts())
    elif isinstance(value, int | float) and not isinstance(value, bool):
        type = semantic.result_type([semantic.constant(0, common.computed.part), value])
        parts = [semantic.constant(value, type) if type.holds(value) else semantic.to_tensor(value)]
    else:
        parts = [semantic.to_tensor(value)] if isinstance(value, tl.tensor | bool) else []
    if not parts or parts[0].handle.shape or name_of(parts[0].dtype) not in ELEMENTS:
        raise CompilationError(
            f"a ufunc must return a scalar or a tuple of scalars, of a dtype that it takes, not {value!r}",
            instance.span._replace(caller=semantic.builder.span),
        )
    if len(parts) == 2:
        return complex_of(parts[0].dtype), parts
    element = ELEMENTS[name_of(parts[0].dtype)]
    return common if element is common.computed else element, parts


def converted(b: ir.Builder, parts: Sequence[ir.Value], element: Element) -> list[ir.Value]:
    """A real number gains an imaginary part of zero, and a complex one loses its own."""
    kept = [b.cast(part, element.part.ir) for part in parts[: element.parts]]
    return kept + [b.const(0, element.part.ir, kept[0].shape)] * (element.parts - len(kept))


def unmarked(function: ir.Function) -> ir.Block:
    """The body, with only the ops that back ends know."""
    return passes.remove_dead_code(passes.rewrite(function, {applied: lambda b, op: op.operands[0]})).body


def call_on_tiles(semantic: Semantic, instance: Instance, operands: Sequence[Any]) -> Any:
    """A call from a kernel or from another body."""
    b, traced = semantic.builder, trace(instance, semantic)
    inputs = [
        _as_input(semantic, part, element)
        for operand, element in zip(operands, instance.inputs, strict=True)
        for part in parts_of(operand)[: element.parts]
    ]
    tiles = [tile.handle for tile in semantic.broadcast(*inputs)]
    keeps_marks = isinstance(semantic, ScalarRules) and not tiles[0].shape
    parts = passes.lift(b, traced.function.body if keeps_marks else unmarked(traced.function), tiles)
    results = [
        in_language(converted(b, value, element), element)
        for value, element in zip(grouped(parts, traced.results), traced.results, strict=True)
    ]
    return tuple(results) if traced.is_tuple else results[0]


def _as_input(semantic: Semantic, part: Any, element: Element) -> tl.tensor:
    if isinstance(part, tl.tensor):
        return semantic.cast(semantic.cast(part, element.part), element.computed.part)
    if isinstance(part, int) and element.kind == "integral" and not element.part.holds(part):
        raise ValueError(f"the scalar {part} is out of range for {element}. Cast the tensor first.")
    return semantic.constant(part, element.computed.part)


def promote_tiles(semantic: Semantic, operands: Sequence[Any]) -> Promotion:
    """The operands' common dtype, by the language's rules."""
    parts = [part for x in operands for part in (parts_of(x) if is_complex(x) else [x])]
    type = semantic.result_type([semantic.operand(part) for part in parts])
    name = complex_of(type).name if any(map(is_complex, operands)) else name_of(type)
    return Promotion(name, element_of(semantic.result_type([0.5])))
