"""The layouts in which global memory is best accessed, and how wide an access may be in a given layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.simt.analysis.facts import Facts
from terrazzo.codegen.simt.analysis.speculation import can_speculate
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits, axis_mask
from terrazzo.ir import Function, Op, Value, ops, unbroadcast
from terrazzo.passes import ACCESSES

_SECTOR_BYTES = 32
_SPECULATING = frozenset({ops.load, ops.store})


def acts_once(access: Op) -> bool:
    """Whether only the first of the threads that hold copies of an element may access it."""
    return access.kind is not ops.load or access.attrs["volatile"]


def _element_bytes(access: Op) -> int:
    return access.operands[1].dtype.bytes


class Coalescing:
    def __init__(self, function: Function, facts: dict[Value, Facts], hardware: Hardware) -> None:
        self._facts = facts
        self._hardware = hardware
        accesses = [op for op in function.body.walk() if op.kind in ACCESSES]
        self._orders = {op: self._order(op) for op in accesses}
        self._widest = {op: self._widest_vector(op, usual=op.kind in _SPECULATING) for op in accesses}
        # Accesses that run the same way get one layout, whatever their types, so that none needs converting.
        self._runs: dict[tuple[int, ...], int] = {}
        self._narrowest: dict[tuple[int, ...], int] = {}
        for op, order in self._orders.items():
            self._narrowest[order] = min(self._narrowest.get(order, 8), _element_bytes(op))
            self._runs[order] = max(self._runs.get(order, 0), len(self._widest[op]))

    def neighbours(self, access: Op) -> list[int]:
        """The index bits that probably walk through memory element by element."""
        return self._facts[access.operands[0]].usual.run(_element_bytes(access))

    def _order(self, access: Op) -> tuple[int, ...]:
        """The index bits from the fastest in memory to the slowest."""
        shape, run = access.operands[0].shape, self.neighbours(access)
        axes = sorted(range(len(shape)), key=lambda k: (not (run and run[0] & axis_mask(shape, k)), -k))
        return tuple(dict.fromkeys([*run, *(bit for axis in axes for bit in axis_bits(shape, axis))]))

    def _known(self, value: Value, usual: bool) -> Facts:
        return (self._facts[value].usual if usual else self._facts[value]).proven()

    def _widest_vector(self, access: Op, usual: bool) -> list[int]:
        pointer, unit = self._known(access.operands[0], usual), _element_bytes(access)
        bits = pointer.run(unit)[: gf2.log2(self._hardware.vector_bytes // unit)]
        while bits and pointer.alignment(sum(bits)) < unit << len(bits):
            bits.pop()
        if access.kind is ops.atomic_cas or access.kind is ops.atomic_rmw:
            adds_floats = access.attrs.get("update") == "add" and access.result.dtype.is_float
            most = self._hardware.atomic_bytes if adds_floats else 0
            while bits and (unit << len(bits) > most or self._is_ragged(access, bits, usual)):
                bits.pop()
        return bits

    def _is_ragged(self, access: Op, vector: Sequence[int], usual: bool) -> bool:
        """Whether the mask may take some of a vector's elements and leave others."""
        return bool(sum(vector) & ~self._known(access.operands[-1], usual).constant_bits)

    def _width(self, access: Op, layout: Layout, usual: bool) -> tuple[list[int], bool]:
        widest = self._widest_vector(access, usual)
        vector = widest[: layout.held_run(widest)]
        return vector, self._is_ragged(access, vector, usual)

    def _are_distinct(self, pointers: Value) -> bool:
        """Whether no two pointers are equal. Offsets that wrap are not neighbours, but they still differ."""
        if (sum_ := pointers.defined_by(ops.addptr)) and not unbroadcast(sum_.operands[0]).shape:
            pointers = sum_.operands[1]
        return self._facts[pointers].are_distinct(pointers.dtype.bits)

    def notes(self, access: Op, operands: Sequence[Value], layout: Layout) -> dict[str, Any]:
        """The notes for the copy of `access` that runs in `layout`, on `operands`."""
        width = self._width(access, layout, usual=False)
        usual = self._width(access, layout, usual=access.kind in _SPECULATING)
        speculative = usual != width and can_speculate(operands[0], operands[-1])
        vector, ragged = usual if speculative else width
        flags = {
            "ragged": ragged,
            "speculative": speculative,
            "distinct": self._are_distinct(access.operands[0]),
        }
        return {"vector": tuple(vector)} | {name: True for name, holds in flags.items() if holds}

    def vector(self, access: Op, layout: Layout) -> list[int]:
        """The index bits that one instruction can cover, in the order of memory."""
        return self._widest[access][: layout.held_run(self._widest[access])]

    def layout(self, access: Op, wanted: Sequence[int] = (), alone: bool = False) -> Layout:
        """The coalesced layout. If it has room, a thread also holds a vector's worth of the bits `wanted`.

        It is also that of the other accesses that run the same way, unless it is for this one `alone`.
        """
        order, hardware = self._orders[access], self._hardware
        room = max(len(order) - hardware.lane_bits - hardware.warp_bits, 0)
        held = min(len(self._widest[access]) if alone else self._runs[order], room)
        most = gf2.log2(hardware.vector_bytes // self._narrowest[order])
        kept = wanted[: min(most, room - held)] if wanted and wanted[0] not in order[: held + 1] else ()
        dealt = [bit for bit in order[held:] if bit not in kept]
        return Layout.dealt(1 << len(order), dealt, hardware.lane_bits, hardware.warp_bits)

    def suits(self, access: Op, layout: Layout) -> bool:
        """Whether converting from `layout` to the best one would cost more than it gains."""
        if layout.size <= self._hardware.threads:
            return True
        ours, best = self._quality(access, layout), self._quality(access, self.layout(access))
        return ours[0] >= best[0] and ours[1] >= best[1]

    def _quality(self, access: Op, layout: Layout) -> tuple[int, int]:
        """The width of a thread's access, and how much of each sector a warp's access uses."""
        vector, covered = self.vector(access, layout), _element_bytes(access)
        for bit in self.neighbours(access):
            if bit not in vector and bit not in layout.lanes:
                break
            covered *= 2
        return len(vector), min(covered, _SECTOR_BYTES)
