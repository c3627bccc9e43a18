"""The ops on boxes: first those that stand for a kernel's accesses, then those that they are lowered to."""

from __future__ import annotations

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
#: A coordinate that is outside any tensor, and as aligned as any need be.
FAR = (1 << 31) - 1024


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


class _Map(np.ndarray):
    """To the interpreter, a map is its tensor's address, and knows the rest."""

    fields: Sequence[Array]


@define(forms.first_type, name="simt.tensor_map")
def tensor_map(
    base: Array, pads_with_nan: Array, *sizes_strides: Array, block: Shape, machine: Machine
) -> Array:
    made = np.asarray(base).view(_Map)
    made.fields = (base, pads_with_nan, *sizes_strides)
    return made


def _reached(map: Array, corner: Sequence[Array], tile: Type) -> tuple[Array, Array]:
    """The addresses of a box, and the mask of those in the tensor."""
    base, _, *rest = map.fields
    offsets, mask = np.zeros(tile.shape, np.int64), np.ones(tile.shape, bool)
    for index, first, size, stride in zip(np.indices(tile.shape), corner, *halves(rest), strict=True):
        offsets += (index + first) * stride * tile.dtype.bytes
        mask &= (index + first >= 0) & (index + first < size)
    return np.asarray(base) + offsets.astype(np.uint64), mask


def _read(map: Array, corner: Sequence[Array], tile: Type, machine: Machine) -> Array:
    pads = map.fields[1] and tile.dtype.is_float
    result = np.full(tile.shape, np.nan if pads else 0, numpy_dtype(tile.dtype))
    addresses, mask = _reached(map, corner, tile)
    result[mask] = machine.read(addresses, mask, tile.dtype)
    return result


@define(lambda op: op.attrs["tile"], Trait.READS, name="simt.load_box")
def load_box(map: Array, *corner: Array, tile: Type, machine: Machine) -> Array:
    """The corner is of i32s, and lies a multiple of 16 bytes into its row."""
    return _read(map, corner, tile, machine)


@define(_nothing, Trait.WRITES, name="simt.store_box")
def store_box(
    map: Array, value: Array, *corner: Array, update: str, completes: bool, op: Op, machine: Machine
) -> None:
    """A store, or an atomic `update`. Where the corner is negative, the whole box lies before the tensor.

    Unless it `completes`, not even the program's own later boxes need see it before a `flush`.
    """
    addresses, mask = _reached(map, corner, op.operands[1].type)
    if update:
        value, old = np.array(value), machine.read(addresses, mask, op.operands[1].dtype)
        value[mask] = ATOMIC_UPDATES[update](old, value[mask])
    machine.write(addresses, mask, value)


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


def boxes_in(operands: Sequence[Any]) -> Iterator[tuple[Any, Any, Sequence[Any]]]:
    """The slot, the map and the corner of each box of a `start_boxes`, from values or from their arrays."""
    while operands:
        end = 2 + len(operands[0].shape)
        yield operands[0], operands[1], operands[2:end]
        operands = operands[end:]


@define(_nothing, Trait.READS | Trait.WRITES, name="simt.start_boxes")
def start_boxes(signal: Array, live: Array, *boxes: Array, op: Op, machine: Machine) -> None:
    """If `live`, start to load some boxes, which together make one arrival at `signal`."""
    for (slot, map, corner), (value, _, _) in zip(boxes_in(boxes), boxes_in(op.operands[2:]), strict=True):
        if live:
            slot[...] = _read(map, corner, value.type, machine)


@define(_nothing, Trait.WRITES, name="simt.await_signal")
def await_signal(signal: Array, phase: Array, *rings: Array) -> None:
    """Until the phase with this parity has ended, which fills a slot of each of `rings`."""


_WRITES = forms.Role("write", "write")
forms.ROLES.update(dict.fromkeys((build_map, open_signals, close_signals), _WRITES))
forms.ROLES[start_boxes] = forms.Role("write", "")
fences.ENGINES.update({start_boxes: True, store_box: False})
fences.BYSTANDERS.add(await_signal)
