"""No CPU has an instruction that updates a float atomically, so the arithmetic is spelt out as a region."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Builder, Op, Type, Value, ops

from terrazzo_cpu.own_ops import float_atomic

_UPDATES = {"add": ops.add, "max": ops.maximum, "min": ops.minimum}


def spell_out_update(b: Builder, op: Op) -> Sequence[Value] | None:
    dtype, kind = op.result.dtype, _UPDATES.get(op.attrs["update"])
    if kind is None or not dtype.is_float:
        return None
    region = b.region([Type(dtype)] * 2, lambda old, value: [b.emit(kind, old, value)])
    return b.create(float_atomic, op.operands, [region], **op.attrs)
