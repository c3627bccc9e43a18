"""The one way to make ops: checked, simplified, and merged with an equal op that is in scope."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from terrazzo.errors import Span
from terrazzo.ir import numerics, ops
from terrazzo.ir.nodes import Block, Op, Value
from terrazzo.ir.numerics import Number
from terrazzo.ir.simplify import constant_of, simplify
from terrazzo.ir.table import OpKind
from terrazzo.ir.types import DType, Shape, Type, f64, i1


class Builder:
    """Appends ops to `block`, and gives each the current `span`."""

    def __init__(self, block: Block, span: Span | None = None) -> None:
        self.block = block
        self.span = span
        self._pure_ops: dict[Block, dict[Hashable, Op]] = {block: {}}
        self._scopes = [self._pure_ops[block]]

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to `block`, which is to become a region of an op in the current block."""
        outer, self.block = self.block, block
        self._scopes.append(self._pure_ops.setdefault(block, {}))
        try:
            yield block
        finally:
            self._scopes.pop()
            self.block = outer

    def region(self, arg_types: Iterable[Type], fill: Callable[..., Iterable[Value]]) -> Block:
        """A new block, built by calling `fill` with its arguments. It yields what `fill` returns."""
        with self.inside(Block(arg_types)) as block:
            block.results = list(fill(*block.args))
        return block

    def create(
        self, kind: OpKind, operands: Sequence[Value], regions: Sequence[Block] = (), /, **attrs: Any
    ) -> tuple[Value, ...]:
        """Add an op, unless a simpler or an existing one will do, and return its results."""
        if kind.commutative and len(operands) == 2 and constant_of(operands[0]) is not None:
            operands = operands[::-1]
        operands, attrs = tuple(operands), kind.complete(attrs)
        key = None
        if not (kind.reads or kind.writes or regions):
            # repr tells 0.0 from -0.0, and makes NaN equal to itself.
            key = kind, operands, repr(attrs) if kind is ops.const else tuple(attrs.values())
            try:
                for scope in reversed(self._scopes):
                    if key in scope:
                        return scope[key].results
            except TypeError:  # a plugin's op with a list or a dict among its attributes
                key = None
        op = Op(kind, operands, attrs, tuple(regions), self.span)
        if (replacement := simplify(self, op)) is not None:
            return (replacement,)
        self.block.ops.append(op)
        if key is not None:
            self._scopes[-1][key] = op
        return op.results

    def emit(self, kind: OpKind, /, *operands: Value, **attrs: Any) -> Value:
        """`create`, for an op with one result and no regions."""
        (result,) = self.create(kind, operands, (), **attrs)
        return result

    def const(self, number: Number, dtype: DType, shape: Shape = ()) -> Value:
        """A constant, wrapped or rounded to `dtype`."""
        if dtype.is_float:
            number = float(number)
            if dtype is not f64:
                number = numerics.to_number(numerics.to_array(number, dtype), dtype)
        else:
            number = bool(number) if dtype is i1 else numerics.wrap(int(number), dtype)
        return self.broadcast(self.emit(ops.const, value=number, dtype=dtype), shape)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit(ops.broadcast, value, shape=shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit(ops.reshape, value, shape=shape)

    def spread(self, row: Value, axis: int, shape: Shape) -> Value:
        """Lay a 1-d tile along one axis of `shape`, and repeat it along the others."""
        upright = tuple(size if k == axis else 1 for k, size in enumerate(shape))
        return self.broadcast(self.reshape(row, upright), shape)

    def cast(self, value: Value, dtype: DType, rounding: str = "rtne") -> Value:
        return value if value.dtype is dtype else self.emit(ops.cast, value, dtype=dtype, rounding=rounding)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.emit(ops.bitcast, value, dtype=dtype)
