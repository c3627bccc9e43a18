"""`tl.join` and `tl.interleave`, which unpack most quantised weights.

As a concatenation, each would write its operands to every other element of a buffer. Instead each two
elements become one integer of twice the width, which is elementwise, and its buffer is read as the result.
"""

from __future__ import annotations

from terrazzo.ir import Builder, Op, OpKind, Value, ops
from terrazzo.passes import Rule

from terrazzo_cpu.own_ops import pair, unpaired

#: Operands with shorter rows are taken as one long row.
_SHORTEST_ROW = 16


def _join(b: Builder, concat: Op) -> Value | None:
    shape, dtype = concat.result.shape, concat.result.dtype
    is_join = len(concat.operands) == shape[-1] == 2 and concat.attrs["axis"] == len(shape) - 1
    if not is_join or dtype.bits not in (8, 16, 32) or concat.result.type.size == 2:
        return None
    rows = shape[:-1] if shape[-2] >= _SHORTEST_ROW else (concat.result.type.size // 2,)
    halves = [b.reshape(part, rows) for part in concat.operands]
    return b.emit(unpaired, b.emit(pair, *halves), dtype=dtype, shape=shape)


def _reshape(b: Builder, reshape: Op) -> Value | None:
    if (view := reshape.operands[0].defined_by(unpaired)) is None:
        return None
    return b.emit(unpaired, *view.operands, **view.attrs | {"shape": reshape.result.shape})


JOIN_RULES: dict[OpKind, Rule] = {ops.concat: _join, ops.reshape: _reshape}
