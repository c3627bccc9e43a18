"""Type rules that several ops share."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir.nodes import Block, Op, Value
from terrazzo.ir.table import TypeRule, require
from terrazzo.ir.types import Kind, Shape, Type, i1


def same(kinds: Kind) -> TypeRule:
    """The operands and the result have one type, of these kinds."""

    def rule(op: Op) -> Type:
        type = op.operands[0].type.tile
        require(op, all(value.type.tile is type for value in op.operands), "needs operands of one type")
        require(op, type.dtype.kind in kinds, "is not defined for this element type")
        return type

    return rule


def comparison(kinds: Kind) -> TypeRule:
    operand_type = same(kinds)

    def rule(op: Op) -> Type:
        operand_type(op)
        return Type(i1, op.operands[0].shape)

    return rule


def no_results(op: Op) -> Sequence[Type]:
    return ()


def common_shape(op: Op) -> Shape:
    shapes = {value.shape for value in op.operands}
    require(op, len(shapes) == 1, "needs operands of one shape")
    return shapes.pop()


def valid_shape(op: Op, shape: Shape) -> Shape:
    for size in shape:
        if type(size) is not int or size <= 0:
            require(op, False, f"{shape} is not a shape")
    return shape


def valid_axis(op: Op) -> int:
    axis = op.attrs["axis"]
    require(op, 0 <= axis < len(op.operands[0].shape), f"has no axis {axis}")
    return axis


def types_of(values: Sequence[Value]) -> list[Type]:
    return [value.type.tile for value in values]


def check_region(op: Op, region: Block, args: Sequence[Type], results: Sequence[Type]) -> None:
    if types_of(region.args) != list(args) or types_of(region.results) != list(results):
        found = f"{types_of(region.args)} to {types_of(region.results)}"
        require(op, False, f"needs a region from {list(args)} to {list(results)}, not {found}")
