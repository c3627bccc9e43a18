"""The right answer for a kernel, if it has only one.

A back end may sum in any order, and let any of the lanes that share an address win. Checks added to the IR
reject the runs in which that could show. Generated kernels never look at the sign of a zero or a NaN.
A GPU also needs each address aligned to its element.
A product that is fused with a sum is not rounded, which shows unless it is exact.
"""

import functools

import numpy as np
from terrazzo.ir import ops
from terrazzo.passes import ACCESSES, Copier, copy_function, find_users


class Unspecified(Exception):
    """Correct back ends could disagree."""


def with_checks(function, on_gpu=False, fused=False):
    users = find_users(function.body)

    class Checker(Copier):
        def copy_op(self, op):
            results = super().copy_op(op)
            if on_gpu and op.kind in ACCESSES:
                function = functools.partial(_check_alignment, op.operands[0].dtype.pointee.bytes)
                self.b.create(
                    ops.host_call, self.lookup([op.operands[0], op.operands[-1]]), function=function
                )
            if fused and op.kind is ops.mul and op.result.dtype.is_float:
                self.b.create(ops.host_call, [*self.lookup(op.operands), *results], function=_check_product)
            if check := _CHECKS.get(op.kind):
                function = functools.partial(check, op, any(users[result] for result in op.results))
                self.b.create(ops.host_call, [*self.lookup(op.operands), *results], function=function)
            return results

    return copy_function(function, Checker)


def _finite(array):
    array = np.asarray(array, np.float64)
    return np.where(np.isfinite(array), np.abs(array), 0)


def _unit(*arrays):
    """A power of two that divides every element."""
    for unit in (1, 1 / 4, 1 / 32):
        if not any((_finite(array) % unit).any() for array in arrays):
            return unit
    raise Unspecified("a sum of fractions")


def _require_exact(magnitude, unit, dtype):
    if np.max(magnitude) / unit > 2 ** (dtype.format.mantissa_bits + 1):
        raise Unspecified("a sum that rounds")


def _check_combiner(op, _, *tiles):
    kinds = {inner.kind for inner in op.regions[0].walk() if any(v.dtype.is_float for v in inner.operands)}
    for tile, value in zip(tiles, op.operands, strict=False):
        if value.dtype.is_float and ops.add in kinds:
            _require_exact(_finite(tile).sum(op.attrs["axis"]), _unit(tile), value.dtype)
        if kinds & {ops.lt, ops.le} and np.any(tile != tile):
            raise Unspecified("a comparison of NaN in a combiner")


def _check_dot(op, _, lhs, rhs, acc, result):
    if op.result.dtype.is_float:
        unit = min(_unit(lhs) * _unit(rhs), _unit(acc))
        _require_exact(_finite(lhs) @ _finite(rhs) + _finite(acc), unit, op.result.dtype)


def _check_sum(op, _, lhs, rhs, result):
    """A product's terms may be added to the other operand one by one."""
    if op.result.dtype.is_float and any(operand.defined_by(ops.dot) for operand in op.operands):
        _require_exact(2 * (_finite(lhs) + _finite(rhs)), _unit(lhs, rhs), op.result.dtype)


def _check_alignment(size, pointers, mask):
    if np.any(np.asarray(pointers)[mask] % size):
        raise Unspecified("a misaligned access")


def _check_product(*numbers):
    lhs, rhs, product = (np.asarray(x, np.float64).astype(np.longdouble) for x in numbers)
    with np.errstate(all="ignore"):
        if not np.array_equal(lhs * rhs, product, equal_nan=True):
            raise Unspecified("a product that rounds")


def _collides(pointers, mask):
    live = np.asarray(pointers)[mask]
    return len(np.unique(live)) < len(live)


def _check_store(op, _, pointers, values, mask):
    if _collides(pointers, mask):
        order = np.argsort(pointers[mask])
        if np.any(
            (np.diff(pointers[mask][order]) == 0) & (values[mask][order][1:] != values[mask][order][:-1])
        ):
            raise Unspecified("a store of two values to one address")


def _check_atomic(op, result_is_used, pointers, values, mask, olds):
    if _collides(pointers, mask):
        if result_is_used or op.attrs["update"] == "xchg":
            raise Unspecified("the order of atomics")
        if op.result.dtype.is_float:
            _require_exact(_finite(values).sum() + _finite(olds).max(), _unit(values, olds), op.result.dtype)


_CHECKS = {ops.reduce: _check_combiner, ops.scan: _check_combiner, ops.dot: _check_dot}
_CHECKS |= {ops.store: _check_store, ops.atomic_rmw: _check_atomic, ops.add: _check_sum}
