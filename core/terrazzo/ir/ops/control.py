"""The grid and structured control flow. A region has one exit: the end."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import check_region, types_of
from terrazzo.ir.table import Machine, Trait, define, require
from terrazzo.ir.types import Type, i1, i32, i64


def _grid_type(op: Op) -> Type:
    require(op, op.attrs["axis"] in (0, 1, 2), "the grid has three axes")
    return Type(i32)


@define(_grid_type)
def program_id(*, axis: int, machine: Machine) -> Array:
    return np.int32(machine.program_id[axis])


@define(_grid_type)
def num_programs(*, axis: int, machine: Machine) -> Array:
    return np.int32(machine.grid[axis])


@define(lambda op: Type(i64), Trait.WRITES, name="host.clock")
def clock() -> Array:
    """Nanoseconds on a steady clock. Only for targets whose `Semantic` has `has_clock`."""
    return np.int64(time.perf_counter_ns())


def _if_types(op: Op) -> Sequence[Type]:
    require(op, op.operands[0].type is Type(i1), "needs a scalar i1")
    results = types_of(op.regions[0].results)
    for region in op.regions:
        check_region(op, region, (), results)
    return results


@define(_if_types, regions=2)
def if_(condition: Array, *, op: Op, machine: Machine) -> list[Array]:
    return machine.run(op.regions[0 if condition else 1], ())


def _for_types(op: Op) -> Sequence[Type]:
    start, stop, step, *carried = types_of(op.operands)
    fits = start is stop is step and start.dtype.is_integer and not start.shape
    require(op, fits, "needs scalar bounds of one integer type")
    check_region(op, op.regions[0], [start, *carried], carried)
    return carried


@define(_for_types, regions=1)
def for_(
    start: Array,
    stop: Array,
    step: Array,
    *carried: Array,
    hints: tuple[tuple[str, int], ...] = (),
    op: Op,
    machine: Machine,
) -> list[Array]:
    """Python's `range`, but a step of zero runs nothing. The region takes the index and `carried`.

    `hints` holds the options of `tl.range`, such as `("num_stages", 3)`, which do not change the meaning.
    """
    values = list(carried)
    for index in range(int(start), int(stop), int(step)) if step else ():
        values = machine.run(op.regions[0], [np.asarray(index, start.dtype), *values])
    return values


def _while_types(op: Op) -> Sequence[Type]:
    carried = types_of(op.operands)
    check_region(op, op.regions[0], carried, [Type(i1)])
    check_region(op, op.regions[1], carried, carried)
    return carried


@define(_while_types, regions=2)
def while_(*carried: Array, op: Op, machine: Machine) -> list[Array]:
    """Run the second region for as long as the first yields true. Both take `carried`."""
    condition, body = op.regions
    values = list(carried)
    while machine.run(condition, values)[0]:
        values = machine.run(body, values)
    return values


LOOPS = frozenset({for_, while_})
CONTROL = LOOPS | {if_}
