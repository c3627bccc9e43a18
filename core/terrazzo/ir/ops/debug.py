"""Printing, assertions, hints, and calls out of the language."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from terrazzo.errors import CompilationError, DeviceAssertionError
from terrazzo.ir import numerics
from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import common_shape, no_results
from terrazzo.ir.table import Machine, Trait, define, require
from terrazzo.ir.types import DType, Shape, Type, i1


def print_format(prefix: str, shape: Shape, operand: int | None) -> str:
    """The start of a printed line as a C format, which takes the program id and then the index."""
    index = ", ".join(f"%{len(str(size))}d" for size in shape)
    label = "" if operand is None else f"(operand {operand}) "
    return f"pid (%d, %d, %d) idx ({index}){prefix.replace('%', '%%')}{label}"


@define(no_results, Trait.WRITES)
def print_(*values: Array, prefix: str, hex: bool = False, op: Op, machine: Machine) -> None:
    """Write a line to standard output for each element, or one line if there are no values."""
    if not values:
        print(f"pid {machine.program_id}{prefix}")
    for position, (tile, value) in enumerate(zip(values, op.operands, strict=True)):
        start, dtype = print_format(prefix, value.shape, position if len(values) > 1 else None), value.dtype
        for index in np.ndindex(value.shape):
            element = np.asarray(tile[index])
            if hex or dtype.is_pointer:
                text = f"0x{element.view(f'u{dtype.bytes}').item():0{2 * dtype.bytes}x}"
            else:
                text = format(numerics.to_number(element, dtype), "f" if dtype.is_float else "d")
            print(start % (*machine.program_id, *index) + text)


@define(no_results, Trait.WRITES)
def host_call(*values: Array, function: Callable[..., object]) -> None:
    """Give the values to a Python function, as `print` and `breakpoint()` do. Only for the interpreter."""
    function(*values)


def _condition_type(op: Op) -> Sequence[Type]:
    require(op, op.operands[0].dtype is i1, "needs an i1")
    return ()


@define(_condition_type, Trait.WRITES)
def assert_(condition: Array, *, message: str, op: Op, machine: Machine) -> None:
    """End the launch with an error unless every element is true."""
    if not np.all(condition):
        raise DeviceAssertionError.at(message, machine.program_id, op.span)


@define(_condition_type, Trait.WRITES)
def assume(condition: Array) -> None:
    """The user's promise that every element is true."""


@define(lambda op: op.operands[0].type)
def hint(value: Array, *, fact: str, per_axis: tuple[int, ...]) -> Array:
    """`value`, with the user's promise of its "divisibility", "contiguity" or "constancy"."""
    return value


def _foreign_types(op: Op) -> Sequence[Type]:
    shape = common_shape(op) if op.operands else ()
    return [Type(dtype, shape) for dtype in op.attrs["dtypes"]]


@define(_foreign_types, Trait.WRITES)
def extern(*args: Array, symbol: str, dtypes: tuple[DType, ...], pure: bool, op: Op) -> None:
    """Call a function of a library in `extern_libs` for each element."""
    raise CompilationError(f"the interpreter cannot call the external function {symbol!r}", op.span)


@define(_foreign_types, Trait.WRITES)
def inline_asm(
    *args: Array, text: str, constraints: str, dtypes: tuple[DType, ...], pure: bool, pack: int, op: Op
) -> None:
    """Run the target's assembly on each group of `pack` elements."""
    raise CompilationError("the interpreter cannot run inline assembly other than PTX", op.span)
