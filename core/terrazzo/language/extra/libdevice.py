"""The C maths library and the bit functions of GPUs, under Triton's names, on every target."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import terrazzo.language as tl
from terrazzo.language.builtins.core import ACTIVE, plain_builtin
from terrazzo.language.extra import _operands

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


class _Overload(NamedTuple):
    """`topic.function(*operands, *constants)`, in `_library`. `_operands` explains the signature."""

    signature: str
    topic: str
    function: str
    constants: tuple[Any, ...]


_OVERLOADS: dict[str, list[_Overload]] = {}


def _offer(topic: str, signature: str, names: str, *constants: Any) -> None:
    """Each of `names` is a function of the topic, or `public_name=function`."""
    for entry in names.split():
        name, _, function = entry.partition("=")
        _OVERLOADS.setdefault(name, []).append(_Overload(signature, topic, function or name, constants))


_offer("basic", "F", "abs floor ceil trunc rint nearbyint=rint sqrt rsqrt")
_offer("basic", "F", "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf")
_offer("basic", "F", "fast_expf=fast_exp fast_logf=log fast_log2f=log2 fast_log10f=log10")
_offer("basic", "F", "fast_sinf=sin fast_cosf=cos fast_tanf=tan fast_tanhf=tanh")
_offer("basic", "FF", "pow fmod fast_powf=pow fast_dividef=div")
_offer("basic", "FFF", "fma")
_offer("basic", "N", "abs")
_offer("basic", "NN", "mulhi")

_offer("floats", "F", "isnan isinf finitef=isfinite isfinited=isfinite signbit ilogb logb")
_offer("floats", "F", "round=round_away saturatef=saturate")
_offer("floats", "FF", "copysign fdim remainder")
_offer("floats", "Fi", "ldexp scalbn=ldexp")
_offer("floats", "WW", "nextafter")

_offer("elementary", "F", "asin acos atan sinpi cospi sinh cosh asinh acosh atanh")
_offer("elementary", "F", "cbrt rcbrt exp10 fast_exp10f=exp10")
_offer("elementary", "FF", "atan2 hypot=norm rhypot=reciprocal_norm")
_offer("elementary", "FFF", "norm3d=norm rnorm3d=reciprocal_norm")
_offer("elementary", "FFFF", "norm4d=norm rnorm4d=reciprocal_norm")
_offer("elementary", "FN", "pow=whole_power")
_offer("error_functions", "F", "erfc erfcx erfinv erfcinv normcdf normcdfinv")
_offer("gamma", "F", "lgamma tgamma")
_offer("bessel", "F", "j0 j1 y0 y1 cyl_bessel_i0=i0 cyl_bessel_i1=i1")
_offer("bessel", "iF", "jn yn")

_offer("integers", "N", "clz popc ffs brev")
_offer("integers", "NN", "hadd rhadd")
_offer("integers", "II", "mul24")
_offer("integers", "IIu", "sad")
_offer("integers", "iii", "byte_perm")
_offer("integers", "ii", "hiloint2double=from_halves")
_offer("integers", "d", "rcp64h")
_offer("integers", "d", "double2loint=half_of", 0)
_offer("integers", "d", "double2hiint=half_of", 32)
_offer("integers", "d", "double_as_longlong=reinterpret", tl.int64)
_offer("integers", "l", "longlong_as_double=reinterpret", tl.float64)
_offer("integers", "f", "float_as_int=reinterpret float_as_uint=reinterpret", tl.int32)
_offer("integers", "i", "int_as_float=reinterpret uint_as_float=reinterpret", tl.float32)

_offer("rounding", "f", "rsqrt_rn")
_offer("rounding", "F", "llrint=to_integer", tl.int64, "rn")
_offer("rounding", "F", "llround=to_integer", tl.int64, "ra")
_offer("rounding", "i", "int2double_rn=to_float", tl.float64, "rn")
_offer("rounding", "u", "uint2double_rn=to_float", tl.float64, "rn")


def _offer_rounded(mode: str) -> None:
    for name, arity in {"rcp": 1, "sqrt": 1, "add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3}.items():
        _offer("rounding", "W" * arity, f"{name}_{mode}={name}", mode)
    _offer("rounding", "d", f"double2float_{mode}=to_float", tl.float32, mode)
    integers = (
        ("int", "i", tl.int32),
        ("uint", "u", tl.uint32),
        ("ll", "l", tl.int64),
        ("ull", "q", tl.uint64),
    )
    for name, letter, dtype in integers:
        _offer("rounding", "f", f"float2{name}_{mode}=to_integer", dtype, mode)
        _offer("rounding", "d", f"double2{name}_{mode}=to_integer", dtype, mode)
        _offer("rounding", letter, f"{name}2float_{mode}=to_float", tl.float32, mode)
        if dtype.int_bitwidth == 64:
            _offer("rounding", letter, f"{name}2double_{mode}=to_float", tl.float64, mode)


for _mode in ("rn", "rz", "rd", "ru"):
    _offer_rounded(_mode)


def _builtin(name: str, overloads: list[_Overload]) -> Callable[..., tl.tensor]:
    either, arity = inspect.Parameter.POSITIONAL_OR_KEYWORD, len(overloads[0].signature)
    declared = inspect.Signature([inspect.Parameter(f"arg{k}", either) for k in range(arity)])

    def function(*given: Any, _semantic: Semantic = ACTIVE, **keywords: Any) -> tl.tensor:
        args = declared.bind(*given, **keywords).args
        for signature, topic, implementation, constants in overloads:
            if not _operands.mismatch(signature, args):
                compute = getattr(importlib.import_module(f"{__package__}._library.{topic}"), implementation)
                with _semantic.allow_overflow():
                    result = compute(*_operands.convert(signature, args, _semantic), *constants)
                return _operands.narrowed(result, signature, args)
        problem = _operands.mismatch(overloads[0].signature, args)
        raise TypeError(f"libdevice.{name} {problem}. Convert it with .to().")

    function.__name__ = function.__qualname__ = name
    function.__signature__ = declared  # type: ignore[attr-defined]
    return plain_builtin(function)


def __getattr__(name: str) -> Callable[..., tl.tensor]:
    if name not in _OVERLOADS:
        raise AttributeError(f"libdevice has no function {name!r}", name=name)
    return globals().setdefault(name, _builtin(name, _OVERLOADS[name]))


def __dir__() -> list[str]:
    return __all__


__all__ = sorted(_OVERLOADS)
