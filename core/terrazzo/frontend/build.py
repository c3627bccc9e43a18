"""A kernel and the types of its arguments, as one IR function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.errors import CompilationError, Span
from terrazzo.frontend import calls
from terrazzo.frontend.semantic import Semantic
from terrazzo.ir import Block, Builder, Function, Parameter, Type, Value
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
        variables = _Parameters(semantic, function, divisibility).declare_all(fn, argument_types)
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
    def __init__(self, semantic: Semantic, function: Function, divisibility: Mapping[Path, int]) -> None:
        self.semantic = semantic
        self.function = function
        self.divisibility = divisibility

    def declare_all(self, fn: DeviceFunction, types: Sequence[Any]) -> dict[str, Any]:
        variables = {}
        for position, (name, type) in enumerate(zip(fn.arg_names, types, strict=True)):
            try:
                variables[name] = self.declare(name, type, (position,))
            except (TypeError, ValueError) as error:
                span = Span(fn.source.file, fn.source.line, fn.source.indent, 999, fn.__name__)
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
            return self.descriptor(name, type.block_type, self.divisibility.get(path, 16))
        return self.scalar(name, type, self.divisibility.get(path, 1))

    def scalar(self, name: str, type: Any, divisibility: int = 1) -> tl.tensor:
        type = self.semantic.element_type(type)
        self.function.parameters.append(Parameter(name, divisibility))
        self.function.body.args.append(Value(Type(type.ir)))
        return tl.tensor(self.function.body.args[-1], type)

    def descriptor(self, name: str, block: tl.block_type, alignment: int) -> tl.tensor_descriptor:
        axes = range(len(block.shape))
        # The base and the rows of a descriptor are aligned to 16 bytes.
        base = self.scalar(f"{name}.base", tl.pointer_type(block.element_ty), alignment)
        row = 16 // block.element_ty.ir.bytes
        shape = [self.scalar(f"{name}.shape.{axis}", tl.int32) for axis in axes]
        strides = [self.scalar(f"{name}.stride.{k}", tl.int64, 1 if k == axes[-1] else row) for k in axes]
        strides[-1] = self.semantic.constant(1, tl.int64)  # as every descriptor promises
        pads_with_nan = self.scalar(f"{name}.pads_with_nan", tl.int1)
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
