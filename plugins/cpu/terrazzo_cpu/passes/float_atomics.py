"""No CPU has an instruction that updates a float atomically, so the arithmetic is spelt out as a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.ir import Builder, Op, Trait, Type, Value, define, ops
from terrazzo.ir.numerics import Array

_UPDATES = {"add": ops.add, "max": ops.maximum, "min": ops.minimum}


@define(lambda op: op.operands[1].type, Trait.READS | Trait.WRITES, name="cpu.float_atomic", regions=1)
def float_atomic(
    pointer: Array, value: Array, mask: Array, *, update: str, ordering: str, scope: str, op: Op, machine: Any
) -> Array:
    """`atomic_rmw`, with a region that makes the new element from the old one and the value."""
    return ops.atomic_rmw.meaning(pointer, value, mask, update=update, op=op, machine=machine)


def spell_out_update(b: Builder, op: Op) -> Sequence[Value] | None:
    dtype, kind = op.result.dtype, _UPDATES.get(op.attrs["update"])
    if kind is None or not dtype.is_float:
        return None
    region = b.region([Type(dtype)] * 2, lambda old, value: [b.emit(kind, old, value)])
    return b.create(float_atomic, op.operands, [region], **op.attrs)
