"""The instructions that touch memory. Each reader returns a model, and the keys of its operands."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from terrazzo.simulator import addresses, arithmetic, values
from terrazzo.simulator.block import Block
from terrazzo.simulator.instructions import Computation
from terrazzo.simulator.operands import Operands
from terrazzo.simulator.values import Array, Type, Value


def _load(operands: Operands) -> Computation:
    cursor = operands.cursor
    polls = bool(cursor.words())  # atomic or volatile
    type = cursor.type()
    cursor.expect(",")
    pointer_type, pointer = _pointer(operands)
    space, align = pointer_type.space, cursor.number_after("align", type.alignment)

    def load(block: Block, pointers: Array) -> Value:
        data = block.load(space, pointers, type.stored_bytes, align=align, polling=polls)
        return values.from_bytes(data, type)

    return load, [pointer]


def _store(operands: Operands) -> Computation:
    operands.cursor.words()
    (type, value), (pointer_type, pointer) = operands.typed(), _pointer(operands)
    space, align = pointer_type.space, operands.cursor.number_after("align", type.alignment)

    def store(block: Block, value: Value, pointers: Array) -> None:
        value = addresses.untagged(value) if type.kind == "pointer" else value
        block.store(space, pointers, values.to_bytes(value, type), align=align)

    return store, [value, pointer]


def _atomic_rmw(operands: Operands) -> Computation:
    update = arithmetic.atomic_update(operands.cursor.words()[-1])
    (pointer_type, pointer), (_, value) = _pointer(operands), operands.typed()
    return lambda block, pointers, x: block.atomic(pointer_type.space, pointers, update, x), [pointer, value]


def _compare_exchange(operands: Operands) -> Computation:
    operands.cursor.words()
    (pointer_type, pointer), (_, expected), (_, new) = _pointer(operands), operands.typed(), operands.typed()

    def exchange(block: Block, pointers: Array, expected: Array, new: Array) -> Value:
        old = block.atomic(pointer_type.space, pointers, arithmetic.atomic_update("cmpxchg"), expected, new)
        return old, old == expected

    return exchange, [pointer, expected, new]


def _alloca(operands: Operands) -> Computation:
    cursor = operands.cursor
    type = cursor.type()
    has_count = cursor.accept(",") and cursor.peek().startswith("i")
    size = type.size * (operands.known(operands.typed()[1]) if has_count else 1)
    align, space = cursor.number_after("align", type.alignment), cursor.number_after("addrspace", 0)
    dtype = values.pointer(space, cursor.module.pointer_bits.get(space, 64)).dtype

    def allocate(block: Block) -> Array:
        offsets = block.uniform(block.local.allocate(allocate, size, align), np.uint64)
        return addresses.convert_pointers(offsets, addresses.LOCAL, space).astype(dtype)

    return allocate, []


def _pointer(operands: Operands) -> tuple[Type, str]:
    type, key = operands.typed()
    if type.bits > 64:
        raise ValueError(f"only intrinsics can use pointers in address space {type.space}")
    return type, key


ACCESSES: dict[str, Callable[[Operands], Computation]] = {
    "load": _load,
    "store": _store,
    "atomicrmw": _atomic_rmw,
    "cmpxchg": _compare_exchange,
    "alloca": _alloca,
    # Threads run one instruction at a time here, and a fence alone orders nothing between them.
    "fence": lambda operands: (lambda block: None, []),
}
