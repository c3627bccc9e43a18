"""C for one element: types, constants and the elementwise primitives.

Beyond C99 it takes IEEE floats, and integers that convert and shift right as two's complement.
"""

from __future__ import annotations

import math

from terrazzo.ir import DType, Op, numerics, ops, types

_OPERATORS = {
    **{ops.add: "+", ops.sub: "-", ops.mul: "*", ops.div: "/", ops.rem: "%", ops.shl: "<<", ops.shr: ">>"},
    **{ops.and_: "&", ops.or_: "|", ops.xor: "^", ops.eq: "==", ops.lt: "<"},
}
#: These wrap, which in C only unsigned arithmetic does.
_WRAPPING = {ops.add, ops.sub, ops.mul, ops.shl}
_NATIVE = {types.i1: "_Bool", types.f32: "float", types.f64: "double"}


def c_type(dtype: DType) -> str:
    """An address is a number, and so may point anywhere. fp16, bf16 and fp8 are held as their bits."""
    return _NATIVE.get(dtype) or f"{'int' if dtype.is_signed else 'uint'}{dtype.bits}_t"


def accessors(name: str) -> str:
    """Functions that read and write a C type. `memcpy` asks nothing of alignment or aliasing."""
    return (
        f"static inline {name} load_{name}(uintptr_t at) "
        f"{{ {name} x; memcpy(&x, (void *)at, sizeof x); return x; }}\n"
        f"static inline void store_{name}(uintptr_t at, {name} x) {{ memcpy((void *)at, &x, sizeof x); }}"
    )


def bitcast(text: str, source: DType, target: DType) -> str:
    if source in _NATIVE or target in _NATIVE:
        return f"(union {{ {c_type(source)} from; {c_type(target)} to; }}){{{text}}}.to"
    return f"({c_type(target)}){text}"


def bits_of(text: str, dtype: DType) -> str:
    return bitcast(text, dtype, types.integer(dtype.bits, signed=False))


def literal(number: float, dtype: DType) -> str:
    if dtype in (types.f32, types.f64) and math.isfinite(number):
        return f"({float(number).hex()}{'f' if dtype is types.f32 else ''})"
    if not dtype.is_float and abs(number) < 2**31:
        return f"({c_type(dtype)}){int(number)}"
    bits = numerics.to_array(number, dtype).view(f"u{dtype.bytes}").item()
    return bitcast(f"{bits:#x}u", types.integer(dtype.bits, signed=False), dtype)


def elementwise(op: Op, operands: list[str]) -> str:
    """The core has taken away the edge cases of division, shifts and casts, so C's operators will do."""
    source, result, first = op.operands[0].dtype, op.result.dtype, operands[0]
    if op.kind is ops.select:
        return f"({first} ? {operands[1]} : {operands[2]})"
    if op.kind is ops.cast:
        return f"({c_type(result)}){first}"
    if op.kind is ops.bitcast:
        return bitcast(first, source, result)
    if op.kind is ops.addptr:
        assert source.pointee is not None
        return f"({first} + (uint64_t){operands[1]} * {source.pointee.bytes})"
    if op.kind in _WRAPPING and source.is_integer:
        operands = [f"(uint{max(source.bits, 32)}_t){operand}" for operand in operands]
    return f"({c_type(result)})({operands[0]} {_OPERATORS[op.kind]} {operands[1]})"
