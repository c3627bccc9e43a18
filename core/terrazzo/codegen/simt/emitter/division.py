"""Integer division as a product with the divisor's reciprocal, which all of its dividends share.

The reciprocal of 32 bits is `z = (2^32 - 1) // d`. The upper half of `x z` is then the quotient of any
unsigned `x`, or one less, and the remainder tells which.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.speculation import DIVISIONS
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.emitter.elementwise import each_element
from terrazzo.codegen.simt.emitter.text import KernelText
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import f32, i32, u32, u64

#: A dividend and its divisor.
_Pair = tuple[Reg, Reg]


def divide(context: Context, kind: OpKind, dividend: Reg, divisor: Reg) -> Reg:
    """One element of `ops.div` or `ops.rem`."""
    if divisor.dtype.bits == 32 and _has_reciprocal(context, divisor):
        return _by_reciprocal(context.w, kind, dividend, divisor)
    return context.w.op(kind, dividend, divisor)


def _has_reciprocal(context: Context, divisor: Reg) -> bool:
    """LLVM works out that of a constant."""
    return context.hardware.has_estimates and divisor.known is None


def _divide_tile(context: Context, op: Op) -> Sequence[Tile]:
    """Of each run that is `alike`, only the first two elements are divided."""
    if op.result.dtype.is_float:
        return each_element(context, op)
    w, (dividends, divisors), offsets = context.w, context.operands(op), context.offsets(op.result)
    varying, alike = ~op.notes.get("repeats", 0), op.notes.get("alike", 0) & offsets[-1]
    alike &= varying
    models = {k: k & varying & ~alike | (alike & -alike if k & alike else 0) for k in offsets}
    pairs = list(dict.fromkeys((dividends[k], divisors[k]) for k in models.values()))
    if op.result.dtype.bits == 64 and len(pairs) > 1 and _has_reciprocal(context, pairs[0][1]):
        found = dict(zip(pairs, _divide_wide(w, op.kind, pairs), strict=True))
    else:
        found = {pair: divide(context, op.kind, *pair) for pair in pairs}
    result = {k: found[dividends[model], divisors[model]] for k, model in models.items()}
    for k, model in models.items():
        if op.kind is ops.rem and k & varying != model:
            result[k] = w.op(ops.add, result[k], w.op(ops.sub, dividends[k & varying], dividends[model]))
    return [result]


def _divide_wide(w: KernelText, kind: OpKind, pairs: Sequence[_Pair]) -> list[Reg]:
    """Numbers of 64 bits mostly fit in 32. A thread that has one that does not takes a loop."""
    union = functools.reduce(
        functools.partial(w.op, ops.or_), dict.fromkeys(x for pair in pairs for x in pair)
    )
    narrow = {x: w.remember((u32, x), functools.partial(w.cast, x, u32)) for pair in pairs for x in pair}
    short = [w.cast(_by_reciprocal(w, kind, narrow[x], narrow[d]), x.dtype) for x, d in pairs]
    is_long = w.op(ops.lt, u32.highest, w.cast(union, u64))
    return w.choose(is_long, lambda: _one_by_one(w, kind, pairs), lambda: short, likely=False)


def _one_by_one(w: KernelText, kind: OpKind, pairs: Sequence[_Pair]) -> list[Reg]:
    """Registers cannot be indexed, so each trip takes a pair from the front and puts a result at the back."""
    count, (dividends, divisors) = len(pairs), zip(*pairs, strict=True)

    def trip(state: list[Reg]) -> list[Reg]:
        number, (x, *xs), (d, *ds) = state[0], state[1 : count + 1], state[count + 1 :]
        return [w.op(ops.add, number, 1), *xs, w.op(kind, x, d), *ds, d]

    initial = [constant(0, i32), *dividends, *(divisors if len(set(divisors)) > 1 else divisors[:1])]
    return w.loop(initial, lambda state: w.op(ops.lt, state[0], count), trip, rolled=True)[1 : count + 1]


def _by_reciprocal(w: KernelText, kind: OpKind, dividend: Reg, divisor: Reg) -> Reg:
    dtype, x = dividend.dtype, w.cast(w.op(ops.abs_, dividend), u32)
    d = w.remember(("magnitude", divisor), lambda: w.op(ops.maximum, w.cast(w.op(ops.abs_, divisor), u32), 1))
    guess = w.op(ops.mulhi, x, w.remember(("reciprocal", divisor), lambda: _reciprocal(w, d)))
    rest = w.op(ops.sub, x, w.op(ops.mul, guess, d))
    choices = (w.op(ops.add, guess, 1), guess) if kind is ops.div else (w.op(ops.sub, rest, d), rest)
    magnitude = w.cast(w.op(ops.select, w.op(ops.le, d, rest), *choices), dtype)
    if not dtype.is_signed:
        return magnitude
    sign = w.op(ops.xor, dividend, divisor) if kind is ops.div else dividend
    return w.op(ops.select, w.op(ops.lt, sign, 0), w.op(ops.neg, magnitude), magnitude)


def _reciprocal(w: KernelText, d: Reg) -> Reg:
    # The factor keeps the estimate below 2^32 / d, whatever the roundings. A step of Newton's method stays
    # below too, and comes within 1.51 of it.
    z = w.cast(w.op(ops.mul, w.op(simt.rcp_ftz, w.cast(d, f32)), 2.0**32 - 2.0**12), u32)
    z = w.op(ops.add, z, w.op(ops.mulhi, z, w.op(ops.mul, z, w.op(ops.neg, d))))
    is_short = w.op(ops.le, d, w.op(ops.xor, w.op(ops.mul, z, d), -1))
    return w.op(ops.select, is_short, w.op(ops.add, z, 1), z)


EMITTERS: dict[OpKind, Emitter] = dict.fromkeys(DIVISIONS, _divide_tile)
