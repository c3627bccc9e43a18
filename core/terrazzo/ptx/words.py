"""PTX's types, and tiles of registers as plain bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from terrazzo.ir import DType, Expr
from terrazzo.ir.types import bf16, f16, f32, f64, i1, integer
from terrazzo.language.tile import tensor
from terrazzo.language.types import from_ir

#: The type of each element. A PTX type that ends in `x2` is two elements in one register.
ELEMENTS: dict[str, DType] = {
    "pred": i1,
    **{f"{kind}{bits}": integer(bits, kind == "s") for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f16": f16, "bf16": bf16, "tf32": f32, "f32": f32, "f64": f64},
}
ELEMENTS |= {f"{name}x2": ELEMENTS[name] for name in ("f16", "bf16", "f32", "u16", "s16")}


def unsigned(bits: int) -> DType:
    return integer(bits, signed=False)


def register_type(type: str) -> DType:
    """What a whole operand of a PTX type is read as."""
    return unsigned(2 * ELEMENTS[type].bits) if type.endswith("x2") else ELEMENTS[type]


def bits_of(x: Expr) -> Expr:
    return x.bitcast(unsigned(x.dtype.bits))


def from_bits(word: Expr, dtype: DType) -> Expr:
    """The low bits of an unsigned word, or the word with zeros above it, as `dtype`."""
    if dtype is i1 and word.dtype is not i1:
        return (word & 1).ne(0)
    return word.cast(unsigned(dtype.bits)).bitcast(dtype)


def any_of(parts: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.or_, parts)


def unpacked(x: Expr, dtype: DType) -> list[Expr]:
    """The elements that a register holds, from the lowest bits up."""
    if x.dtype.bits == dtype.bits:
        return [x.bitcast(dtype)]
    return [from_bits(bits_of(x) >> start, dtype) for start in range(0, x.dtype.bits, dtype.bits)]


def packed(elements: Sequence[Expr], bits: int = 0) -> Expr:
    """The reverse of `unpacked`, in a register that has `bits` or else just fits."""
    if len(elements) == 1 and not bits:
        return elements[0]
    width = elements[0].dtype.bits
    word = unsigned(bits or width * len(elements))
    return any_of([bits_of(x).cast(word) << k * width for k, x in enumerate(elements)])


def library(function: Callable[..., tensor], *args: Any) -> Expr:
    """Call one of the device functions behind `libdevice`. The first argument is an expression."""
    operands = [x for x in args if isinstance(x, Expr)]
    b, shape = args[0].b, max((x.value.shape for x in operands), key=len)

    def argument(x: Any) -> Any:
        if isinstance(x, Expr):
            return tensor(b.broadcast(x.value, shape), from_ir(x.dtype))
        return from_ir(x) if isinstance(x, DType) else x

    return Expr(b, function(*map(argument, args)).handle)
