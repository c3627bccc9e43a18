"""Bytes that are loaded only to be reinterpreted are loaded in their new type, and so can use a ring.

`dot_scaled` does that to each factor of 8-bit floats that it is given as bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.views import renamed_from
from terrazzo.codegen.simt.ops import is_zero
from terrazzo.ir import Builder, DType, Function, Op, Value, ops
from terrazzo.ir.types import pointer_to
from terrazzo.passes import Copier, copy_function, find_users


def retype_loads(function: Function, _: Hardware) -> Function:
    casts = [op for op in function.body.walk() if op.kind is ops.bitcast and op.result.dtype.bits == 8]
    users, dtypes = find_users(function.body) if casts else {}, dict[Op, DType]()
    for cast in casts:
        tile, path = renamed_from(cast.operands[0])
        load = tile.defined_by(ops.load)
        if load and is_zero(load.operands[1]) and all(len(users[x.result]) == 1 for x in (load, *path)):
            dtypes[load] = cast.result.dtype
    return copy_function(function, functools.partial(_Retyper, dtypes)) if dtypes else function


class _Retyper(Copier):
    """The views of such a load take its new type, and the builder drops the bitcast after them."""

    def __init__(self, dtypes: dict[Op, DType], builder: Builder) -> None:
        super().__init__(builder)
        self._dtypes = dtypes

    def copy_op(self, op: Op) -> Sequence[Value]:
        if (dtype := self._dtypes.get(op)) is None:
            return super().copy_op(op)
        b, (pointers, _, mask) = self.b, self.lookup(op.operands)
        operands = b.bitcast(pointers, pointer_to(dtype)), b.const(0, dtype, mask.shape), mask
        return [b.emit(ops.load, *operands, **op.attrs)]
