"""A `print` op as calls of C's `printf`, one for each line. Each format first takes the program's ids."""

from __future__ import annotations

from terrazzo.codegen.llvm import ArithmeticWriter, Reg
from terrazzo.ir import Op, ops, types
from terrazzo.ir.ops.debug import print_format
from terrazzo.ir.types import Shape


def bare_line(op: Op) -> str:
    """The format for a `print` that has no operands."""
    return f"pid (%d, %d, %d){op.attrs['prefix'].replace('%', '%%')}\n"


def element_line(w: ArithmeticWriter, op: Op, position: int, shape: Shape, element: Reg) -> tuple[str, Reg]:
    """The format for an element of operand `position`, and the last argument. Its index comes before that."""
    dtype, length = element.dtype, "ll" if element.dtype.bits == 64 else ""
    bits = max(dtype.bits, 32)  # C widens what it passes to `printf`
    if op.attrs["hex"] or dtype.is_pointer:
        element = w.op(ops.bitcast, element, dtype=types.integer(dtype.bits, signed=False))
        conversion, passed = f"0x%0{2 * dtype.bytes}{length}x", types.integer(bits, signed=False)
    elif dtype.is_float:
        conversion, passed = "%f", types.f64
    else:
        conversion, passed = (
            f"%{length}{'d' if dtype.is_signed else 'u'}",
            types.integer(bits, dtype.is_signed),
        )
    start = print_format(op.attrs["prefix"], shape, position if len(op.operands) > 1 else None)
    return f"{start}{conversion}\n", w.cast(element, passed)
