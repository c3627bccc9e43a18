"""The functions that are one op of the IR, which a back end computes as it sees fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import terrazzo.language as tl
from terrazzo.ir import OpKind, ops
from terrazzo.language.builtins.core import ACTIVE, plain_builtin

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


def _op(kind: OpKind, **attrs: Any) -> Callable[..., Any]:
    @plain_builtin
    def function(*operands: tl.tensor, _semantic: Semantic = ACTIVE) -> tl.tensor:
        """The operands have one type and one shape."""
        value = _semantic.builder.emit(kind, *(operand.handle for operand in operands), **attrs)
        return tl.tensor(value, operands[0].dtype)

    return function


abs, floor, ceil, trunc, rint = map(_op, (ops.abs_, ops.floor, ops.ceil, ops.trunc, ops.rint))
div, fmod, fma, mulhi, sqrt, rsqrt = map(_op, (ops.div, ops.rem, ops.fma, ops.mulhi, ops.sqrt, ops.rsqrt))
exp, exp2, expm1, pow = map(_op, (ops.exp, ops.exp2, ops.expm1, ops.pow_))
fast_exp = _op(ops.exp, approximate=True)
log, log2, log10, log1p = map(_op, (ops.log, ops.log2, ops.log10, ops.log1p))
sin, cos, tan, tanh, erf = map(_op, (ops.sin, ops.cos, ops.tan, ops.tanh, ops.erf))
