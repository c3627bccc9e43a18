"""`dot_scaled`: left to a matrix unit that scales blocks by itself, or else turned into a plain `dot`.

The later passes see it in one form. Each factor is 8-bit floats, or e2m1 in pairs along K; both have scales
of one type and group size; and every size is a power of two. A `DotPlanner` is not offered one of each kind.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from terrazzo import passes
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.mma import plan_scaled
from terrazzo.codegen.simt.passes.padding import padded
from terrazzo.ir import Builder, Function, Op, Value, ops
from terrazzo.ir.ops.microscaling import is_nvfp4, packed_axes, scale_of_each
from terrazzo.ir.types import f8e4nv, u8
from terrazzo.passes.scaled_dot import decode, scale_then_dot

#: The e8m0 code of a scale of one.
_ONE = 127


def prepare_scaled_dots(function: Function, hardware: Hardware) -> Function:
    if not any(op.kind is ops.dot_scaled for op in function.body.walk()):
        return function
    rules = {ops.dot_scaled: functools.partial(_prepare, hardware)}
    return passes.remove_dead_code(passes.rewrite(function, rules))


def _prepare(hardware: Hardware, b: Builder, op: Op) -> Value:
    attrs = ops.dot_scaled.complete({"scaled": (True, True)})
    for operands in _regular_operands(b, op):
        dot = Op(ops.dot_scaled, operands, attrs)
        is_mixed = (operands[0].dtype is u8) != (operands[1].dtype is u8)
        planners = () if is_mixed else hardware.dot_planners
        if any(x.takes_scaled(dot, hardware) for x in planners) or plan_scaled(dot, hardware):
            return b.emit(ops.dot_scaled, *operands, **attrs)
    return scale_then_dot(b, op)


def _regular_operands(b: Builder, op: Op) -> Iterator[tuple[Value, ...]]:
    """Each regular form that the op can take, the cheapest first."""
    (*factors, acc), scales = op.operands[:3], op.operands[3:]
    is_narrow = all(x.dtype.bytes == 1 for x in factors)
    if not scales or not is_narrow or any(x.shape != padded(x.shape) for x in op.operands):
        return
    if is_nvfp4(op.operands) and all(op.attrs["k_packed"]):
        yield op.operands
    if any(scale.dtype is not u8 or scale.shape[-1] != scales[0].shape[-1] for scale in scales):
        return
    shapes = [(*acc.shape[:-2], rows, scales[0].shape[-1]) for rows in acc.shape[-2:]]
    given = zip(scale_of_each(scales, op.attrs["scaled"]), shapes, strict=True)
    both = [scale or b.const(_ONE, u8, shape) for scale, shape in given]
    is_paired_along_k = all(op.attrs["k_packed"])
    if is_paired_along_k:
        yield *factors, acc, *both
    if factors[0].dtype is not factors[1].dtype or not is_paired_along_k:
        pairs = zip(factors, packed_axes(op.attrs["k_packed"]), strict=True)
        yield *(b.cast(decode(b, x, axis), f8e4nv) if x.dtype is u8 else x for x, axis in pairs), acc, *both
