"""A plugin with no hardware of its own. It adds `tl.extra.saturating.add`, and a pass that compiles it."""

from __future__ import annotations

from typing import Any

import numpy as np
import terrazzo.language as tl
from terrazzo import ir, passes
from terrazzo.plugin import Stage, hookimpl

TERRAZZO_API_VERSION = 1


@ir.define(lambda op: op.operands[0].type, ir.Trait.ELEMENTWISE | ir.Trait.COMMUTATIVE, name="saturating.add")
def add_op(lhs: Any, rhs: Any) -> Any:
    """The op's meaning, with which the interpreter runs it and the builder folds constants."""
    limits = np.iinfo(lhs.dtype)
    exact = np.array(np.array(lhs, object) + np.array(rhs, object), object)
    return np.array(exact.clip(limits.min, limits.max), lhs.dtype)


@tl.core.builtin
def add(x: Any, y: Any, _semantic: Any = None) -> tl.tensor:
    """The sum of two integers, which stops at the limits of their type instead of wrapping."""
    x, y = _semantic.promote(x, y)
    if not x.dtype.ir.is_integer:
        raise TypeError(f"saturating.add needs integers, not {x.dtype}")
    return _semantic.emit(add_op, x.dtype, x, y)


def _clamp_then_add(b: ir.Builder, op: ir.Op) -> ir.Value:
    x, y = (ir.Expr(b, value) for value in op.operands)
    least, most = x.dtype.lowest - y.minimum(0), x.dtype.highest - y.maximum(0)
    return (x.maximum(least).minimum(most) + y).value


def expand_saturating_sums(function: ir.Function) -> ir.Function:
    """The pass. It leaves only the core's ops, which every target compiles."""
    return passes.rewrite(function, {add_op: _clamp_then_add})


@hookimpl
def terrazzo_language_extras() -> dict[str, str]:
    return {"saturating": __name__}


@hookimpl
def terrazzo_edit_pipeline(stages: list[Stage]) -> None:
    stages.insert(0, Stage("saturating", lambda function, _: expand_saturating_sums(function)))
