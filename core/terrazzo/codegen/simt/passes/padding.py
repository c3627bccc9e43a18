"""Round every size up to a power of two. The padding holds anything, and is masked where it is consumed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import Block, Builder, Expr, Function, Op, Shape, Type, Value, ops
from terrazzo.ir.types import i1, i32, i64
from terrazzo.passes import Copier, copy_function, identity_of, index_along, single_combiner
from terrazzo.passes.rewrite import RuleTable


def padded_size(size: int) -> int:
    return 1 << (size - 1).bit_length()


def padded(shape: Shape) -> Shape:
    return tuple(map(padded_size, shape))


def pad(function: Function) -> Function:
    shapes = {value.shape for op in function.body.walk() for value in op.results}
    return function if all(shape == padded(shape) for shape in shapes) else copy_function(function, _Padder)


def _runs(shape: Shape) -> list[int]:
    """The sizes, last first, of the groups of axes within which padding leaves no gaps."""
    runs = [1]
    for size in reversed(shape):
        if runs[-1] == padded_size(runs[-1]):
            runs[-1] *= size
        elif size > 1:
            runs.append(size)
    return [run for run in runs if run > 1]


class _Padder(Copier):
    def copy_region(self, block: Block) -> Block:
        arg_types = [Type(arg.dtype, padded(arg.shape)) for arg in block.args]
        return self.b.region(arg_types, lambda *args: self.inline(block, args))

    def copy_op(self, op: Op) -> Sequence[Value]:
        operands, attrs = self.lookup(op.operands), dict(op.attrs)
        if any(value.shape != padded(value.shape) for value in (*op.operands, *op.results)):
            if op.kind in _RULES and (results := _RULES[op.kind](self, op, operands)) is not None:
                return results
            attrs.update({name: padded_size(attrs[name]) for name in ("size", "bins") if name in attrs})
            if "shape" in attrs:
                attrs["shape"] = padded(attrs["shape"])
        return self.b.create(op.kind, operands, [self.copy_region(r) for r in op.regions], **attrs)

    def inside(self, shape: Shape, axes: Iterable[int] | None = None) -> Expr:
        """Which elements of a padded tile are not padding, going by `axes`."""
        mask = Expr(self.b, self.b.const(True, i1, padded(shape)))
        for axis in range(len(shape)) if axes is None else axes:
            if shape[axis] != padded_size(shape[axis]):
                mask &= index_along(self.b, axis, padded(shape)) < shape[axis]
        return mask


#: A rule changes the padded operands in place and returns None, or builds the op's results itself.
_Rule = Callable[[_Padder, Op, list[Value]], Sequence[Value] | None]
_RULES = RuleTable[_Rule]()


@_RULES.rule(ops.load, ops.store, ops.atomic_rmw, ops.atomic_cas, ops.histogram, ops.patch)
def _narrow_mask(padder: _Padder, op: Op, operands: list[Value]) -> None:
    position = 1 if op.kind is ops.patch else -1
    operands[position] = (padder.inside(op.operands[0].shape) & operands[position]).value


@_RULES.rule(ops.assert_)
def _assert(padder: _Padder, op: Op, operands: list[Value]) -> None:
    operands[0] = (~padder.inside(op.operands[0].shape) | operands[0]).value


@_RULES.rule(ops.hint)
def _hint(padder: _Padder, op: Op, operands: list[Value]) -> list[Value]:
    """Drop the hint, since its promise does not hold of the padding."""
    return operands


@_RULES.rule(ops.print_)
def _print(padder: _Padder, op: Op, operands: list[Value]) -> Sequence[Value]:
    return padder.b.create(
        simt.print_corner, operands, **op.attrs, shapes=tuple(x.shape for x in op.operands)
    )


@_RULES.rule(ops.dot)
def _dot(padder: _Padder, op: Op, operands: list[Value]) -> None:
    """Zero the padding along K in both factors, since zero times what the padding holds may be NaN."""
    for position, axis in enumerate((-1, -2)):
        shape = op.operands[position].shape
        operands[position] = padder.inside(shape, [axis % len(shape)]).where(operands[position], 0).value


@_RULES.rule(ops.concat)
def _concat(padder: _Padder, op: Op, operands: list[Value]) -> None:
    operands += operands[-1:] * (padded_size(len(operands)) - len(operands))


@_RULES.rule(ops.gather)
def _gather(padder: _Padder, op: Op, operands: list[Value]) -> None:
    index = Expr(padder.b, operands[1]).cast(i64 if operands[1].dtype.bits == 64 else i32)
    operands[1] = (index < op.operands[0].shape[op.attrs["axis"]]).where(index, -1).value


@_RULES.rule(ops.reshape)
def _reshape(padder: _Padder, op: Op, operands: list[Value]) -> list[Value] | None:
    b, source, shape = padder.b, op.operands[0].shape, op.result.shape
    if _runs(source) == _runs(shape):
        return None
    zero = Expr(b, b.const(0, i32, padded(shape)))
    flat, position = zero, zero
    for axis, size in enumerate(shape):
        flat = flat * size + index_along(b, axis, padded(shape))
    for axis, size in enumerate(source):
        position = position * padded_size(size) + flat / math.prod(source[axis + 1 :]) % size
    rows = (b.reshape(tile, (tile.type.size,)) for tile in (operands[0], position.value))
    return [b.reshape(b.emit(ops.gather, *rows, axis=0), padded(shape))]


@_RULES.rule(ops.reduce)
def _reduce(padder: _Padder, op: Op, operands: list[Value]) -> Sequence[Value] | None:
    b, (region,), shape, axis = padder.b, op.regions, op.operands[0].shape, op.attrs["axis"]
    if shape[axis] == padded_size(shape[axis]):
        return None
    inside, combiner = padder.inside(shape, [axis]), single_combiner(op)
    if combiner and (identity := identity_of(combiner)) is not None:
        operands[0] = inside.where(operands[0], identity).value
        return None
    element_types = [Type(value.dtype) for value in (*operands, inside.value)]
    skipping = b.region(element_types * 2, lambda *args: _skip_padding(b, padder, region, args))
    return b.create(ops.reduce, [*operands, inside.value], [skipping], axis=axis)[:-1]


def _skip_padding(b: Builder, copier: Copier, region: Block, args: Sequence[Value]) -> list[Value]:
    """A combiner with no known identity: each side carries a flag that says whether it is real."""
    (*lhs, has_lhs), (*rhs, has_rhs) = args[: len(args) // 2], args[len(args) // 2 :]
    choices = zip(copier.inline(region, [*lhs, *rhs]), lhs, rhs, strict=True)
    chosen = [b.emit(ops.select, has_lhs, b.emit(ops.select, has_rhs, both, x), y) for both, x, y in choices]
    return [*chosen, b.emit(ops.or_, has_lhs, has_rhs)]
