"""Float arithmetic. An approximate instruction is the language's own function, which is at least as close."""

from __future__ import annotations

import functools
from collections.abc import Callable

from terrazzo.ir import DType, Expr, ops
from terrazzo.ir.types import f32, f64, u64
from terrazzo.language.extra._library import rounding
from terrazzo.ptx.instruction import FLOATS, HALVES, Instruction, define
from terrazzo.ptx.words import bits_of, library, unsigned

#: PTX's rounding modes, by their names in `libdevice`.
ROUNDINGS = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru"}


def sign_bit(dtype: DType) -> int:
    return 1 << dtype.bits - 1


def exponent_field(x: Expr) -> Expr:
    assert x.dtype.format is not None
    return bits_of(x) & sign_bit(x.dtype) - (1 << x.dtype.format.mantissa_bits)


def flushed(x: Expr) -> Expr:
    """`.ftz`: a subnormal number becomes a zero of its sign."""
    return exponent_field(x).eq(0).where(bits_of(x) & sign_bit(x.dtype), bits_of(x)).bitcast(x.dtype)


def saturated(x: Expr) -> Expr:
    """`.sat`: into [0, 1], with NaN as 0."""
    return (x > 0).where((x < 1).where(x, 1), 0)


def rectified(x: Expr) -> Expr:
    """`.relu`, which keeps NaN."""
    return (x <= 0).where(0, x)


def nan_where(condition: Expr, x: Expr) -> Expr:
    """PTX's canonical NaN has every bit set but the sign."""
    return condition.where(sign_bit(x.dtype) - 1, bits_of(x)).bitcast(x.dtype)


def _with_sign(magnitude: Expr, sign: Expr) -> Expr:
    """`sign` is a word whose top bit counts."""
    top = sign_bit(magnitude.dtype)
    return (bits_of(magnitude) & top - 1 | sign & top).bitcast(magnitude.dtype)


def _with_modifiers(instruction: Instruction, function: Callable[..., Expr], arity: int) -> Expr:
    ftz, sat, relu = map(instruction.has, ("ftz", "sat", "relu"))

    def element(*operands: Expr) -> Expr:
        result = flushed(function(*map(flushed, operands))) if ftz else function(*operands)
        return saturated(result) if sat else rectified(result) if relu else result

    return instruction.each_element(element, arity)


def _in_f32(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """f32 has over twice the digits of a 16-bit float, so rounding a sum or product twice does no harm."""

    def widened(*operands: Expr) -> Expr:
        dtype = operands[0].dtype
        return function(*(x.cast(f32) if dtype.bits == 16 else x for x in operands)).cast(dtype)

    return widened


#: Sums and products are written as `fma`, so that no back end fuses them with their neighbours.
_NEAREST: dict[str, tuple[Callable[..., Expr], int]] = {
    "add": (_in_f32(lambda a, b: a.apply(ops.fma, 1.0, b)), 2),
    "sub": (_in_f32(lambda a, b: b.apply(ops.fma, -1.0, a)), 2),
    "mul": (_in_f32(lambda a, b: a.apply(ops.fma, b, -0.0)), 2),
    "fma": (lambda a, b, c: a.apply(ops.fma, b, c), 3),
    "div": (lambda a, b: a / b, 2),
    "rcp": (lambda x: 1 / x, 1),
    "sqrt": (lambda x: x.apply(ops.sqrt), 1),
}


def _approximate_quotient(a: Expr, b: Expr) -> Expr:
    """`div.approx` multiplies by a reciprocal, which is zero where it would be subnormal."""
    return a / (abs(b) > 2.0**126).where(b * float("inf"), b)


def _upper_word_only(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """The f64 forms with `.approx.ftz` read and write only the upper 32 bits."""

    def upper(x: Expr) -> Expr:
        return (x.bitcast(u64) >> 32 << 32).bitcast(f64)

    return lambda x: upper(nan_where(x.ne(x), function(upper(x))))


def _in_mode(name: str, mode: str) -> Callable[..., Expr]:
    if mode in ("rz", "rm", "rp"):
        return lambda *operands: library(getattr(rounding, name), *operands, ROUNDINGS[mode])
    return _NEAREST[name][0]


@define("add sub mul fma", f"{FLOATS} f32x2")
@define("mad div rcp sqrt", "f32 f64")
def _rounded(instruction: Instruction) -> Expr:
    name = instruction.opcode.replace("mad", "fma")
    approximations = {"div": ("approx", "full"), "rcp": ("approx",), "sqrt": ("approx",)}.get(name, ())
    mode = instruction.pick((*ROUNDINGS, *approximations) if instruction.dtype.bits > 16 else ("rn",), "rn")
    function = _in_mode(name, mode)
    if mode == "approx" and name == "div":
        function = _approximate_quotient
    elif mode == "approx" and name == "rcp" and instruction.dtype is f64:
        function = _upper_word_only(function)
    return _with_modifiers(instruction, function, _NEAREST[name][1])


@define("add sub fma", "f32.f16 f32.bf16")
def _mixed_precision(instruction: Instruction) -> Expr:
    """The last source is f32 already, and the others are widened."""
    operands = instruction.sources(*[instruction.dtype] * (_NEAREST[instruction.opcode][1] - 1), f32)
    result = _in_mode(instruction.opcode, instruction.pick(ROUNDINGS, "rn"))(*(x.cast(f32) for x in operands))
    return saturated(result) if instruction.has("sat") else result


_FUNCTIONS = {"ex2": ops.exp2, "lg2": ops.log2, "sin": ops.sin, "cos": ops.cos, "tanh": ops.tanh}


@define("ex2 tanh", f"f32 {HALVES}")
@define("lg2 sin cos", "f32")
@define("rsqrt", "f32 f64")
def _approximation(instruction: Instruction) -> Expr:
    instruction.require("approx")
    if instruction.opcode == "ex2" and instruction.type == "f32" and instruction.has("ftz"):
        # Making a subnormal number only to flush it would be slow on a CPU.
        (x,) = instruction.sources(f32)
        return (x < -126).where(0, (x < -126).where(0, x).apply(ops.exp2))
    function = _in_f32(lambda x: x.apply(_FUNCTIONS.get(instruction.opcode, ops.rsqrt)))
    is_coarse = instruction.dtype is f64 and "ftz" in instruction.unread
    return _with_modifiers(instruction, _upper_word_only(function) if is_coarse else function, 1)


@define("abs neg", FLOATS)
def _sign(instruction: Instruction) -> Expr:
    return _with_modifiers(instruction, abs if instruction.opcode == "abs" else Expr.__neg__, 1)


@define("copysign", "f32 f64")
def _copy_sign(instruction: Instruction) -> Expr:
    sign, magnitude = instruction.sources(unsigned(instruction.dtype.bits), instruction.dtype)
    return _with_sign(magnitude, sign)


@define("min max", FLOATS)
def _extreme(instruction: Instruction) -> Expr:
    least = instruction.opcode == "min"
    keeps_nan, xor_sign, absolute = map(instruction.has, ("NaN", "xorsign", "abs"))

    def of_two(a: Expr, b: Expr) -> Expr:
        # Equal numbers differ at most in the sign of a zero, and -0.0 is the lesser.
        tie = bits_of(a).apply(ops.or_ if least else ops.and_, bits_of(b)).bitcast(a.dtype)
        chosen = a.eq(b).where(tie, ((a < b if least else a > b) | b.ne(b)).where(a, b))
        return nan_where(a.ne(a) | b.ne(b) if keeps_nan else chosen.ne(chosen), chosen)

    def choose(*operands: Expr) -> Expr:
        result = functools.reduce(of_two, map(abs, operands) if absolute else operands)
        if xor_sign:
            signed = _with_sign(result, bits_of(operands[0]) ^ bits_of(operands[1]))
            return result.eq(result).where(signed, result)
        return result

    has_three = instruction.type == "f32" and len(instruction.operands) == 4
    return _with_modifiers(instruction, choose, 3 if has_three else 2)
