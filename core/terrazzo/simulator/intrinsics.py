"""Models of the intrinsics that LLVM has for every target."""

from __future__ import annotations

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from terrazzo.simulator import arithmetic, floats, values
from terrazzo.simulator.block import Block
from terrazzo.simulator.faults import SimulationError
from terrazzo.simulator.models import Call, Model, Models
from terrazzo.simulator.values import Array, Type, Value

INTRINSICS = Models()


def _in_f64(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: floats.round_to(function(*[x.astype(np.float64) for x in xs]), xs[0].dtype)


_FLOAT: dict[str, Callable[..., Array]] = {
    "fabs": np.abs,
    "copysign": np.copysign,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    **dict.fromkeys(("rint", "nearbyint", "roundeven"), np.rint),
    "round": _in_f64(lambda x: floats.round_to_integer(x, "rna")),
    "canonicalize": lambda x: x,
    **dict.fromkeys(("fma", "fmuladd"), floats.fma),
    **dict.fromkeys(("minnum", "minimumnum"), floats.minimum),
    **dict.fromkeys(("maxnum", "maximumnum"), floats.maximum),
    "minimum": functools.partial(floats.minimum, propagate_nan=True),
    "maximum": functools.partial(floats.maximum, propagate_nan=True),
    "ldexp": lambda x, n: _in_f64(lambda wide: np.ldexp(wide, values.signed(n)))(x),
    "pow": _in_f64(np.power),
    **{
        name: _in_f64(getattr(np, name))
        for name in ("exp", "exp2", "log", "log2", "log10", "sin", "cos", "tanh")
    },
}


@INTRINSICS.factory(rf"llvm\.({'|'.join(_FLOAT)})\.v?\d*b?f\d+(?:\.v?\d*i\d+)?")
def _float_function(call: Call, name: str) -> Model:
    function = _FLOAT[name]
    return lambda block, *operands: function(*operands)


@INTRINSICS.model(r"llvm\.frexp\..*")
def _frexp(block: Block, x: Array) -> Value:
    fraction, exponent = np.frexp(x.astype(np.float64))
    return fraction.astype(x.dtype), np.where(np.isfinite(x), exponent, 0).astype(np.uint32)


@INTRINSICS.model(r"llvm\.is\.fpclass\..*")
def _classify(block: Block, x: Array, classes: Array) -> Array:
    """Whether `x` is in a class whose bit is set: NaNs, then from minus infinity up to plus infinity."""
    format, size = ml_dtypes.finfo(x.dtype), np.abs(x.astype(np.float64))
    rank = (size > 0).astype(np.int64) + (size >= float(format.tiny)) + np.isinf(size)
    quiet = (values.unsigned(x) >> format.nmant - 1).astype(np.int64) & 1
    position = np.where(np.isnan(size), quiet, np.where(values.signed(x) < 0, 5 - rank, 6 + rank))
    return (classes.astype(np.int64) >> position.T).T & 1 != 0


@INTRINSICS.factory(r"llvm\.fptrunc\.round\..*")
def _rounded_truncation(call: Call) -> Model:
    modes = {"round.tonearest": "rn", "round.towardzero": "rz", "round.downward": "rm", "round.upward": "rp"}
    mode = modes[str(call.constants[1])]
    return lambda block, x: floats.round_to(x.astype(np.float64), call.result.dtype, mode)


@INTRINSICS.factory(r"llvm\.fpto([su])i\.sat\..*")
def _saturating_conversion(call: Call, sign: str) -> Model:
    wrap = arithmetic.truncator(call.result)
    return lambda block, x: wrap(floats.to_integer(x, call.result.bits, sign == "s"))


def _extreme(name: str, type: Type) -> Callable[..., Array]:
    keeps_first = arithmetic.compare_integers(name[0] + ("gt" if name[1:] == "max" else "lt"), type)
    return lambda a, b: np.where(keeps_first(a, b), a, b)


@INTRINSICS.factory(r"llvm\.([su]m(?:ax|in))\..*")
def _integer_extreme(call: Call, name: str) -> Model:
    function = _extreme(name, call.result)
    return lambda block, a, b: function(a, b)


@INTRINSICS.factory(r"llvm\.abs\..*")
def _absolute(call: Call) -> Model:
    extend, wrap = arithmetic.sign_extender(call.result), arithmetic.truncator(call.result)
    return lambda block, x, _: wrap(np.abs(extend(x)))


@INTRINSICS.factory(r"llvm\.([su])cmp\..*")
def _three_way_comparison(call: Call, sign: str) -> Model:
    less = arithmetic.compare_integers(sign + "lt", call.parameters[0])
    wrap = arithmetic.truncator(call.result)
    return lambda block, a, b: wrap(less(b, a).astype(np.int8) - less(a, b))


@INTRINSICS.factory(r"llvm\.([su])(add|sub|mul)\.(sat|with\.overflow)\..*")
def _checked_arithmetic(call: Call, sign: str, name: str, form: str) -> Model:
    type = call.parameters[0]
    extend = arithmetic.sign_extender(type) if sign == "s" else np.asarray
    operation = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[name]
    wrap = arithmetic.truncator(type)
    low = -(1 << type.bits - 1) if sign == "s" else 0

    def run(block: Block, a: Array, b: Array) -> Value:
        exact = operation(extend(a).astype(object), extend(b).astype(object))
        clamped = np.minimum(np.maximum(exact, low), np.array(low + (1 << type.bits) - 1, object))
        return wrap(clamped) if form == "sat" else (wrap(exact), exact != clamped)

    return run


@INTRINSICS.factory(r"llvm\.(ctpop|ctlz|cttz|bitreverse|bswap)\..*")
def _bit_function(call: Call, name: str) -> Model:
    def run(block: Block, x: Array, *_: Array) -> Array:
        places = np.arange(call.result.bits).astype(x.dtype)
        bits = x[..., None] >> places & 1
        if name in ("ctlz", "cttz"):
            bits = np.cumprod(bits[..., :: -1 if name == "ctlz" else 1] == 0, axis=-1)
        elif name != "ctpop":
            bits = bits << (places[::-1] if name == "bitreverse" else places.reshape(-1, 8)[::-1].ravel())
        return bits.sum(axis=-1).astype(x.dtype)

    return run


@INTRINSICS.factory(r"llvm\.fsh([lr])\..*")
def _funnel_shift(call: Call, direction: str) -> Model:
    width, wrap = call.result.bits, arithmetic.truncator(call.result)

    def shift(block: Block, high: Array, low: Array, amount: Array) -> Array:
        left = amount % width if direction == "l" else width - amount % width
        return wrap(high << left | low >> width - left)

    return shift


@INTRINSICS.factory(r"llvm\.vector\.reduce\.(\w+)\..*")
def _vector_reduction(call: Call, name: str) -> Model:
    if name in arithmetic.BINARY:
        combine = arithmetic.binary(name, call.result)
    else:
        floating = {"fmax": "maxnum", "fmin": "minnum", "fmaximum": "maximum", "fminimum": "minimum"}
        combine = _FLOAT[floating[name]] if name in floating else _extreme(name, call.result)
    return lambda block, *operands: functools.reduce(combine, [*operands[:-1], *operands[-1].T])


@INTRINSICS.factory(r"llvm\.masked\.(load|store)\..*")
def _masked_access(call: Call, kind: str) -> Model:
    type, pointer_type = (call.result, call.parameters[0]) if kind == "load" else call.parameters[:2]
    size, space = type.bits // 8, pointer_type.space

    def load(block: Block, pointers: Array, *rest: Array) -> Array:
        mask, other = rest[-2:]
        parts = [block.load(space, pointers + i * size, size, lanes) for i, lanes in enumerate(mask.T)]
        return np.where(mask, np.concatenate(parts, axis=1).view(type.dtype), other)

    def store(block: Block, value: Array, pointers: Array, *rest: Array) -> None:
        for i, lanes in enumerate(rest[-1].T):
            block.store(space, pointers + i * size, value[:, i], lanes)

    return load if kind == "load" else store


@INTRINSICS.factory(r"llvm\.mem(cpy|move|set)\..*")
def _memory_function(call: Call, kind: str) -> Model:
    target, source = call.parameters[:2]

    def run(block: Block, pointers: Array, second: Array, lengths: Array, _: Array) -> None:
        for length in np.unique(lengths[block.active & (lengths != 0)]).tolist():
            if kind == "set":
                data = np.repeat(second[:, None], length, axis=1)
            else:
                data = block.load(source.space, second, length, lengths == length, align=1)
            block.store(target.space, pointers, data, lengths == length, align=1)

    return run


@INTRINSICS.model(r"llvm\.ptrmask\..*")
def _mask_pointer(block: Block, pointers: Array, mask: Array) -> Array:
    return pointers & mask


@INTRINSICS.model(r"llvm\.(?:expect|ssa\.copy|arithmetic\.fence)\..*")
def _first_operand(block: Block, x: Value, *_: Value) -> Value:
    return x


@INTRINSICS.model(r"llvm\.(?:assume|donothing|sideeffect|lifetime\..*|dbg\..*|experimental\.noalias\..*)")
def _hint(block: Block, *_: Value) -> None:
    pass


@INTRINSICS.model(r"llvm\.(?:debug)?trap")
def _trap(block: Block, *_: Value) -> None:
    raise SimulationError(f"thread {block.active.argmax()} trapped")
