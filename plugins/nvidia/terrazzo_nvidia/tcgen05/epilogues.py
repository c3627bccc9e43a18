"""An epilogue in slices: a wide tile of sums is stored some columns at a time, with all that leads to that.

`partial_loads` then takes each slice out of tensor memory only when its turn comes, so that a thread holds
one slice and shared memory stages one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.simt.clusters.parts import operand_axes, part_shape
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.views import RENAMINGS
from terrazzo.ir import Block, Builder, Expr, Function, Op, Type, Value, is_pure, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i32
from terrazzo.passes import Copier, copy_function, find_users, remove_dead_code

from terrazzo_nvidia.tcgen05.layouts import RUN
from terrazzo_nvidia.tcgen05.plan import uses_tcgen05
from terrazzo_nvidia.tma import ops as tma

#: How many elements of a slice a thread has.
_HELD = 64

_Users = dict[Value, list[Op | None]]


class _Epilogue(NamedTuple):
    slices: int
    #: The ops that serve its store alone, and are made once for each slice, with the axis that they cut.
    axes: dict[Op, int]


def slice_epilogues(function: Function, hardware: Hardware) -> Function:
    body = function.body
    if not any(uses_tcgen05(op, hardware) for op in body.walk()):
        return function
    users = find_users(body)
    stores = ((x, op) for x in all_blocks(body) for op in x.ops if op.kind in (ops.store, tma.store))
    found = {op: epilogue for block, op in stores if (epilogue := _epilogue(op, block, users, hardware))}
    return remove_dead_code(copy_function(function, lambda b: _Slicer(b, found))) if found else function


def _epilogue(store: Op, block: Block, users: _Users, hardware: Hardware) -> _Epilogue | None:
    """There is one if the store's columns come from those of a sum that nothing else uses."""
    tile = store.operands[1].type
    if tile.size <= _HELD * hardware.threads:
        return None
    # With whole panels, a slice's copies are some of the tile's, and so take the same map.
    narrowest = max(RUN, tma.Box.of(tile).shape[-1] if store.kind is tma.store else 0)
    if (slices := min(tile.size // (_HELD * hardware.threads), tile.shape[-1] // narrowest)) < 2:
        return None
    wanted: dict[Value, list[int | None]] = defaultdict(list)
    for value in store.operands[: 3 if store.kind is ops.store else 2]:
        wanted[value].append(len(tile.shape) - 1 if value.shape else None)
    axes, has_sum = dict[Op, int](), False
    for op in reversed(block.ops[: block.ops.index(store)]):
        for value in (x for x in op.results if len(wanted[x]) == len(users[x]) and len({*wanted[x]}) == 1):
            if (axis := wanted[value][0]) is None:
                continue
            has_sum |= axis == len(value.shape) - 1 and _is_sum(value, hardware)
            if _can_divide(op) and (cuts := operand_axes(op, axis, slices)):
                axes[op] = axis
                for operand, cut in zip(op.operands, cuts, strict=True):
                    wanted[operand].append(cut)
    return _Epilogue(slices, axes) if has_sum else None


def _can_divide(op: Op) -> bool:
    if op.kind is ops.load:
        return not op.attrs["volatile"]
    is_simple = op.kind.elementwise or op.kind is ops.broadcast or op.kind in RENAMINGS
    return is_simple and is_pure(op) and len(op.results) == 1 and not op.regions


def _is_sum(value: Value, hardware: Hardware) -> bool:
    if (op := value.op) and op.kind is ops.for_:
        return _is_sum(op.regions[0].results[op.results.index(value)], hardware)
    return op is not None and uses_tcgen05(op, hardware)


class _Slicer(Copier):
    def __init__(self, builder: Builder, epilogues: dict[Op, _Epilogue]) -> None:
        super().__init__(builder)
        self._epilogues = epilogues
        self._divided = {op: epilogue for epilogue in epilogues.values() for op in epilogue.axes}
        self._slices: dict[tuple[Value, int], Value] = {}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if epilogue := self._epilogues.get(op):
            for number in range(epilogue.slices):
                self._store(op, epilogue.slices, number)
            return ()
        # A load stays before all the slices' stores, which may overwrite what it reads.
        if op.kind is ops.load and (epilogue := self._divided.get(op)):
            for number in range(epilogue.slices):
                self._slice(op.result, epilogue.axes[op], epilogue.slices, number)
        return super().copy_op(op)

    def _slice(self, value: Value, axis: int | None, slices: int, number: int) -> Value:
        b, op, shape = self.b, value.op, part_shape(value.shape, axis, slices)
        if axis is None:
            return self.copies[value]
        if op is None or op not in self._divided:
            return b.emit(
                ops.slice_, self.copies[value], axis=axis, start=number * shape[axis], size=shape[axis]
            )
        if (value, number) not in self._slices:
            cuts = zip(op.operands, operand_axes(op, axis, slices) or (), strict=True)
            operands = [self._slice(operand, cut, slices, number) for operand, cut in cuts]
            attrs = {**op.attrs, "shape": shape} if "shape" in op.attrs else op.attrs
            span, b.span = b.span, op.span or b.span
            self._slices[value, number], b.span = b.emit(op.kind, *operands, **attrs), span
        return self._slices[value, number]

    def _store(self, op: Op, slices: int, number: int) -> None:
        b, axis = self.b, len(op.operands[1].shape) - 1
        if op.kind is ops.store:
            b.create(ops.store, [self._slice(x, axis, slices, number) for x in op.operands], **op.attrs)
            return
        map, _, fallback, *corner = self.lookup(op.operands)
        tile = self._slice(op.operands[1], axis, slices, number)
        first = number * tile.shape[-1]
        if whole := fallback.defined_by(tma.fallback):
            fallback = _part_of_fallback(b, whole, tile.type, first)
        b.create(
            tma.store, [map, tile, fallback, *corner[:-1], (Expr(b, corner[-1]) + first).value], **op.attrs
        )


def _part_of_fallback(b: Builder, whole: Op, tile: Type, first: int) -> Value:
    """For the columns of `tile`, which start at `first`."""

    def operands(element: Value) -> list[Value]:
        width, number = tile.shape[-1], Expr(b, element)
        in_whole = (number & -width) * (whole.attrs["shape"][-1] // width) + (number & width - 1) + first
        return Copier(b).inline(whole.regions[0], [in_whole.value])

    region = b.region([Type(i32)], operands)
    return b.create(tma.fallback, whole.operands, [region], **{**whole.attrs, "shape": tile.shape})[0]
