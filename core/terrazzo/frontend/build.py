"""A kernel and the types of its arguments, as one IR function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.errors import CompilationError, Span
from terrazzo.frontend import calls
from terrazzo.frontend.semantic import Semantic
from terrazzo.ir import Block, Builder, DescriptorPositions, Function, Parameter, Type, Value
from terrazzo.language import core as tl
from terrazzo.language.builtins.core import active_semantic
from terrazzo.language.function import DeviceFunction
from terrazzo.language.values import as_constexpr
from terrazzo.passes.rewrite import Copier, copy_function

if TYPE_CHECKING:
    from terrazzo.plugin import Capabilities, Options, Target

Path = tuple[int, ...]


def build_function(
    fn: DeviceFunction,
    argument_types: Sequence[Any],
    *,
    name: str,
    divisibility: Mapping[Path, int],
    options: Options,
    target: Target | None = None,
    capabilities: Capabilities | None = None,
    semantic_class: type[Semantic] = Semantic,
    interpreting: bool = False,
) -> Function:
    """Compile `fn` with every call inlined. There is one of `argument_types` for each of its parameters.

    The IR's parameters are the leaves that are not constexprs, depth first. `divisibility` is keyed by the
    path of indices that leads to a leaf.
    """
    function = Function(name, [], Block())
    semantic = semantic_class(Builder(function.body), options, target, capabilities, interpreting)
    token = active_semantic.set(semantic)
    try:
        variables = _Parameters(semantic, function, fn, divisibility).declare_all(argument_types)
        calls.inline(semantic, fn, variables)
    except CompilationError as error:
        if knobs.compilation.front_end_debugging:
            raise
        raise error.with_traceback(None) from error.__cause__ or _in_callee(error)
    finally:
        active_semantic.reset(token)
    return resolve_invariants(function, semantic.invariants)


def resolve_invariants(function: Function, invariants: Mapping[Value, Value]) -> Function:
    """The last step of the front end, without which a function with loops is not well formed."""
    if not invariants:
        return function
    return copy_function(function, lambda builder: _InvariantCopier(builder, invariants))


def _in_callee(error: CompilationError) -> CompilationError | None:
    """An error in a called function is caused by the same error without the chain of calls."""
    span = error.span
    return type(error)(error.message, span._replace(caller=None)) if span and span.caller else None


class _Parameters:
    """Flattens a kernel's arguments into the function's scalar parameters."""

    def __init__(
        self, semantic: Semantic, function: Function, fn: DeviceFunction, divisibility: Mapping[Path, int]
    ) -> None:
        self.semantic = semantic
        self.function = function
        self.fn = fn
        self.divisibility = divisibility

    def declare_all(self, types: Sequence[Any]) -> dict[str, Any]:
        variables, source = {}, self.fn.source
        for position, (name, type) in enumerate(zip(self.fn.arg_names, types, strict=True)):
            try:
                variables[name] = self.declare(name, type, (position,))
            except (TypeError, ValueError) as error:
                span = Span(source.file, source.line, source.indent, 999, self.fn.__name__)
                raise CompilationError(f"argument {name}: {error}", span) from error
        return variables

    def declare(self, name: str, type: Any, path: Path) -> Any:
        if isinstance(type, tl.constexpr_type):
            return as_constexpr(type.value)
        if isinstance(type, tl.tuple_type):
            labels = enumerate(type.fields or range(len(type.types)))
            return tl.tuple(
                [self.declare(f"{name}.{label}", type[k], (*path, k)) for k, label in labels], type
            )
        if isinstance(type, tl.tensor_descriptor_type):
            return self.descriptor(name, type.block_type, path)
        return self.scalar(Parameter(name, self.divisibility.get(path, 1), self.fn.arg_names[path[0]]), type)

    def scalar(self, parameter: Parameter, type: Any) -> tl.tensor:
        type = self.semantic.element_type(type)
        self.function.parameters.append(parameter)
        self.function.body.args.append(Value(Type(type.ir)))
        return tl.tensor(self.function.body.args[-1], type)

    def descriptor(self, name: str, block: tl.block_type, path: Path) -> tl.tensor_descriptor:
        rank, argument = len(block.shape), self.fn.arg_names[path[0]]
        positions = DescriptorPositions(0, rank)
        # A descriptor promises that its base and its rows are aligned to 16 bytes, and its last stride is 1.
        row = 16 // block.element_ty.ir.bytes
        types = [tl.pointer_type(block.element_ty), *[tl.int32] * rank, *[tl.int64] * rank, tl.int1]
        divisors = [self.divisibility.get(path, 16), *[1] * rank, *[row] * (rank - 1), 1, 1]
        described = zip(positions.names(name), divisors, positions.parts, types, strict=True)
        base, *per_axis, pads_with_nan = [
            self.scalar(Parameter(label, divisor, argument, part), type)
            for label, divisor, part, type in described
        ]
        shape, strides = per_axis[:rank], [*per_axis[rank:-1], self.semantic.constant(1, tl.int64)]
        return tl.tensor_descriptor(
            base, tl.tuple(shape), tl.tuple(strides), as_constexpr(block.shape), pads_with_nan
        )


class _InvariantCopier(Copier):
    """Replaces the loop arguments that were dropped by the values that they stood for."""

    def __init__(self, builder: Builder, invariants: Mapping[Value, Value]) -> None:
        super().__init__(builder)
        self._invariants = invariants

    def lookup(self, values: Iterable[Value]) -> list[Value]:
        return super().lookup(map(self._resolve, values))

    def _resolve(self, value: Value) -> Value:
        while value in self._invariants:
            value = self._invariants[value]
        return value
