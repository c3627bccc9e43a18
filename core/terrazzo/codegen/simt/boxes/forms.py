"""The ops on boxes: first those that stand for a kernel's accesses, then those that they are lowered to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from terrazzo.codegen.simt import fences, forms, gf2
from terrazzo.codegen.simt.layout import axis_bits, axis_mask, axis_stride
from terrazzo.codegen.simt.panels import PERIOD, Panels
from terrazzo.ir import Machine, Op, Shape, Trait, Type, define
from terrazzo.ir.numerics import Array, numpy_dtype
from terrazzo.ir.ops.memory import ATOMIC_UPDATES

_T = TypeVar("_T")
#: The most elements of a box along any axis, as a number of bits.
_EXTENT_BITS = 8
MAP_BYTES = 128
#: A coordinate from which no box reaches its tensor, and which is as aligned as any need be.
OUTSIDE = -(1 << 30)
#: A map's strides are below this many bytes.
STRIDE_LIMIT = 1 << 40


class Box(NamedTuple):
    """How a tile lies in shared memory, and the copies that it takes."""

    panels: Panels
    #: Of one copy.
    shape: Shape
    #: For each copy, its first byte in the buffer and its corner in the tile.
    pieces: list[tuple[int, Shape]]

    @staticmethod
    def of(tile: Type) -> Box:
        shape, unit, bits = tile.shape, tile.dtype.bytes, gf2.bits(tile.size - 1)
        along = axis_bits(shape, -1)
        panels = Panels.of(along, bits[len(along) :], unit)
        beyond = along[len(panels.row) :]
        if tile.size < PERIOD * shape[-1]:
            panels, beyond = Panels(tuple(bits), 16, unit), []
        beyond += [bit for axis in range(len(shape)) for bit in axis_bits(shape, axis)[_EXTENT_BITS:]]
        count = min(map(panels.order.index, beyond), default=len(bits))

        def corner(index: int) -> Shape:
            return tuple((index & axis_mask(shape, k)) // axis_stride(shape, k) for k in range(len(shape)))

        pieces = [(panels.offset(first), corner(first)) for first in gf2.span(panels.order[count:])]
        return Box(panels, tuple(last + 1 for last in corner(sum(panels.order[:count]))), pieces)


def halves(items: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _nothing(op: Op) -> Sequence[Type]:
    return ()


@define(forms.first_type, name="simt.window")
def window(pointers: Array, base: Array, pads_with_nan: Array, *sizes_strides_corner: Array) -> Array:
    """`pointers`, which are those of a box. Their access is masked to the tensor."""
    return pointers


@define(forms.first_type, name="simt.provided")
def provided(pointers: Array, condition: Array) -> Array:
    """`pointers`, whose `window` describes their access only if `condition` holds."""
    return pointers


class _Annotated(np.ndarray):
    """To the interpreter, a map is its tensor's address and a detour its condition. Each knows the rest."""

    fields: Sequence[Array]


def _annotated(value: Array, fields: Sequence[Array]) -> Array:
    made = np.asarray(value).view(_Annotated)
    made.fields = fields
    return made


@define(forms.first_type, name="simt.tensor_map")
def tensor_map(
    base: Array, pads_with_nan: Array, *sizes_strides: Array, block: Shape, machine: Machine
) -> Array:
    return _annotated(base, (base, pads_with_nan, *sizes_strides))


@define(forms.first_type, name="simt.detour", regions=1)
def detour(needed: Array, *, shape: Shape, in_tensor: bool, op: Op, machine: Machine) -> Array:
    """If `needed`, a box that takes this operand ignores its map and its corner. Other boxes take false.

    From the number of an element, the region gives the operands of a `load` of it. With `in_tensor`, that
    lies in the map's tensor.
    """
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return _annotated(needed, machine.run_lanes(op.regions[0], [numbers]) if needed else ())


def _reached(map: Array, detour: Array, corner: Sequence[Array], tile: Type) -> Sequence[Array]:
    """The operands of a `load` of a box."""
    if detour:
        return detour.fields
    base, pads_with_nan, *rest = map.fields
    offsets, mask = np.zeros(tile.shape, np.int64), np.ones(tile.shape, bool)
    for index, first, size, stride in zip(np.indices(tile.shape), corner, *halves(rest), strict=True):
        offsets += (index + first) * stride * tile.dtype.bytes
        mask &= (index + first >= 0) & (index + first < size)
    other = np.full(
        tile.shape, np.nan if pads_with_nan and tile.dtype.is_float else 0, numpy_dtype(tile.dtype)
    )
    return np.asarray(base) + offsets.astype(np.uint64), other, mask


@define(lambda op: op.attrs["tile"], Trait.READS, name="simt.load_box")
def load_box(map: Array, detour: Array, *corner: Array, tile: Type, machine: Machine) -> Array:
    """The corner is of i32s, and lies a multiple of 16 bytes into its row."""
    addresses, other, mask = _reached(map, detour, corner, tile)
    result = np.array(other)
    result[mask] = machine.read(addresses, mask, tile.dtype)
    return result


@define(_nothing, Trait.WRITES, name="simt.store_box")
def store_box(
    map: Array, value: Array, detour: Array, *corner: Array, update: str, op: Op, machine: Machine
) -> None:
    """A store, or an atomic `update`. Where the corner is negative, the whole box lies before the tensor.

    Not even the program's own later boxes need see it before an `order` or a `flush`.
    """
    addresses, _, mask = _reached(map, detour, corner, op.operands[1].type)
    if update:
        value, old = np.array(value), machine.read(addresses, mask, op.operands[1].dtype)
        value[mask] = ATOMIC_UPDATES[update](old, value[mask])
    machine.write(addresses, mask, value)


@define(_nothing, Trait.READS | Trait.WRITES, name="simt.order")
def order(condition: Array, *, threads: bool, loads: bool) -> None:
    """If `condition` holds, the boxes that were stored so far come before those that follow.

    With `threads` the same goes for all accesses. With `loads`, a producer too must not run on past it.
    """


@define(_nothing, Trait.READS | Trait.WRITES, name="simt.flush")
def flush() -> None:
    """Order this thread's boxes and its other accesses to global memory, each before later ones."""


@define(lambda op: op.operands[1].type, Trait.WRITES, name="simt.build_map")
def build_map(staging: Array, *fields: Array, block: Shape, number: int, machine: Machine) -> Array:
    """A `tensor_map` that the program writes, through a buffer, as that `number` of its own."""
    return tensor_map.meaning(*fields, block=block, machine=machine)


@define(_nothing, Trait.WRITES, name="simt.open_signals")
def open_signals(signals: Array, *, arrivals: int) -> None:
    """Each slot of this ring becomes a signal, whose phase ends after so many arrivals and their bytes."""


@define(_nothing, Trait.WRITES, name="simt.close_signals")
def close_signals(signals: Array) -> None:
    """Their memory may then be put to other uses."""


def boxes_in(operands: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For each box of a `start_boxes`, its slot and the operands of its `load_box`, as values or arrays."""
    while operands:
        end = 3 + len(operands[0].shape)
        yield operands[:end]
        operands = operands[end:]


@define(_nothing, Trait.READS | Trait.WRITES, name="simt.start_boxes")
def start_boxes(signal: Array, live: Array, *boxes: Array, op: Op, machine: Machine) -> None:
    """If `live`, start to load some boxes, which together make one arrival at `signal`."""
    for (slot, *operands), (value, *_) in zip(boxes_in(boxes), boxes_in(op.operands[2:]), strict=True):
        if live:
            slot[...] = load_box.meaning(*operands, tile=value.type, machine=machine)


@define(_nothing, Trait.WRITES, name="simt.await_signal")
def await_signal(signal: Array, phase: Array, *rings: Array) -> None:
    """Until the phase with this parity has ended, which fills a slot of each of `rings`."""


_WRITES = forms.Role("write", "write")
forms.ROLES.update(dict.fromkeys((build_map, open_signals, close_signals), _WRITES))
forms.ROLES[start_boxes] = forms.Role("write", "")
fences.ENGINES.update({start_boxes: True, store_box: False})
fences.BYSTANDERS.add(await_signal)
