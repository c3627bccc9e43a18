"""`tl.math`: functions of each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from terrazzo.ir import OpKind, ops
from terrazzo.language.builtins.arithmetic import ArithmeticRules
from terrazzo.language.builtins.core import ACTIVE, builtin_for, plain_builtin
from terrazzo.language.tile import tensor, tensor_method

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


def _unary(name: str, kind: OpKind, doc: str, **attrs: Any) -> Callable[..., tensor]:
    def function(x: Any, _semantic: Semantic = ACTIVE) -> tensor:
        return _semantic.float_op(kind, x, **attrs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return tensor_method(plain_builtin(function))


exp = _unary("exp", ops.exp, "e to the power of `x`.", approximate=True)
exp2 = _unary("exp2", ops.exp2, "2 to the power of `x`.")
log = _unary("log", ops.log, "The natural logarithm.")
log2 = _unary("log2", ops.log2, "The logarithm to base 2.")
sin = _unary("sin", ops.sin, "The sine of an angle in radians.")
cos = _unary("cos", ops.cos, "The cosine of an angle in radians.")
erf = _unary("erf", ops.erf, "The error function.")
floor = _unary("floor", ops.floor, "Round down to a whole number.")
ceil = _unary("ceil", ops.ceil, "Round up to a whole number.")
rsqrt = _unary("rsqrt", ops.rsqrt, "One over the square root.")
sqrt = _unary("sqrt", ops.sqrt, "The square root, within 2 ulp.", approximate=True)
sqrt_rn = _unary("sqrt_rn", ops.sqrt, "The square root, correctly rounded.")
abs = tensor_method(builtin_for(ArithmeticRules.abs, __name__))
umulhi = builtin_for(ArithmeticRules.umulhi, __name__)


@plain_builtin
def fdiv(
    x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False, _semantic: Semantic = ACTIVE
) -> tensor:
    """The quotient of two floats: within 2 ulp, or correctly rounded with `ieee_rounding`."""
    if ieee_rounding and approx:
        raise ValueError("fdiv takes ieee_rounding or approx, not both")
    return _semantic.fdiv(x, y, ieee_rounding)


@plain_builtin
def div_rn(x: Any, y: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """The quotient of two floats, correctly rounded."""
    return _semantic.fdiv(x, y, True)


@plain_builtin
def fma(x: Any, y: Any, z: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """`x * y + z`, rounded once."""
    return _semantic.float_op(ops.fma, x, y, z)
