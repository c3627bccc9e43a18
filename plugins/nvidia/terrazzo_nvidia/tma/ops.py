"""TMA's ops: first those that stand for a kernel's accesses, then those that they are lowered to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import axis_bits, axis_mask, axis_stride
from terrazzo.ir import BufferEffect, Machine, Op, Shape, Trait, Type, Value, define
from terrazzo.ir.numerics import Array, numpy_dtype
from terrazzo.ir.ops.memory import ATOMIC_UPDATES
from terrazzo.ir.ops.rules import no_results

from terrazzo_nvidia.proxy_fences import AsyncEffect
from terrazzo_nvidia.swizzle_modes import PERIOD, Panels

_T = TypeVar("_T")
#: The most elements of a box along any axis, as a number of bits.
_EXTENT_BITS = 8
#: A coordinate from which no box reaches its tensor, and which is as aligned as any need be.
OUTSIDE = -(1 << 30)


class Box(NamedTuple):
    """How a tile lies in shared memory, and the TMA copies that it takes.

    A copy covers one panel and at most 256 elements along an axis, so f16[64, 128] is two of shape (64, 64).
    """

    panels: Panels
    #: Of one copy.
    shape: Shape
    #: For each copy, its first byte in the buffer and its corner in the tile.
    pieces: list[tuple[int, Shape]]

    @staticmethod
    def of(tile: Type, swizzled: bool = True) -> Box:
        shape, unit, bits = tile.shape, tile.dtype.bytes, gf2.bits(tile.size - 1)
        along = axis_bits(shape, -1)
        panels = Panels.of(along, bits[len(along) :], unit)
        beyond = along[len(panels.row) :]
        if tile.size < PERIOD * shape[-1] or not swizzled:
            panels, beyond = Panels(tuple(bits), 16, unit), []
        beyond += [bit for axis in range(len(shape)) for bit in axis_bits(shape, axis)[_EXTENT_BITS:]]
        count = min(map(panels.order.index, beyond), default=len(bits))

        def corner(index: int) -> Shape:
            return tuple((index & axis_mask(shape, k)) // axis_stride(shape, k) for k in range(len(shape)))

        pieces = [(panels.offset(first), corner(first)) for first in gf2.span(panels.order[count:])]
        return Box(panels, tuple(last + 1 for last in corner(sum(panels.order[:count]))), pieces)

    @staticmethod
    def through(map: Value, tile: Type) -> Box:
        assert map.op is not None
        return Box.of(tile, map.op.attrs["swizzled"])


def halves(items: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


@define(simt.first_type, name="nvidia.provided")
def provided(pointers: Array, condition: Array) -> Array:
    """`pointers`, whose `window` describes their access only if `condition` holds."""
    return pointers


@define(simt.first_type, name="nvidia.vetted")
def vetted(pointers: Array) -> Array:
    """`pointers`, whose `window` a test has shown to be aligned, and to lie inside its tensor."""
    return pointers


class _Annotated(np.ndarray):
    """To the interpreter, a map is its tensor's address and a fallback its condition. Each knows the rest."""

    fields: Sequence[Array]


def _annotated(value: Array, fields: Sequence[Array]) -> Array:
    made = np.asarray(value).view(_Annotated)
    made.fields = fields
    return made


@define(simt.first_type, name="nvidia.tensor_map")
def tensor_map(
    base: Array,
    pads_with_nan: Array,
    *sizes_strides: Array,
    block: Shape,
    by_rows: bool = False,
    swizzled: bool = True,
    machine: Machine,
) -> Array:
    """The description of a tensor from which TMA copies boxes of the shape `block`, whole or `by_rows`."""
    return _annotated(base, (base, pads_with_nan, *sizes_strides))


@define(simt.first_type, name="nvidia.tma_fallback", regions=1)
def fallback(needed: Array, *, shape: Shape, in_tensor: bool, op: Op, machine: Machine) -> Array:
    """If `needed`, a box that takes this operand ignores its map and its corner. Other boxes take false.

    From the number of an element, the region gives the operands of an `ops.load` of it. With `in_tensor`,
    that element lies in the map's tensor.
    """
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return _annotated(needed, machine.run_lanes(op.regions[0], [numbers]) if needed else ())


def _reached(map: Array, fallback: Array, corner: Sequence[Array], tile: Type) -> Sequence[Array]:
    """The operands of the `ops.load` that reads a box."""
    if fallback:
        return fallback.fields
    base, pads_with_nan, *rest = map.fields
    offsets, mask = np.zeros(tile.shape, np.int64), np.ones(tile.shape, bool)
    for index, first, size, stride in zip(np.indices(tile.shape), corner, *halves(rest), strict=True):
        position = first[index].astype(np.int64) if np.ndim(first) else index + first
        offsets += position * stride * tile.dtype.bytes
        mask &= (position >= 0) & (position < size)
    other = np.full(
        tile.shape, np.nan if pads_with_nan and tile.dtype.is_float else 0, numpy_dtype(tile.dtype)
    )
    return np.asarray(base) + offsets.astype(np.uint64), other, mask


@define(lambda op: op.attrs["tile"], Trait.READS, name="nvidia.tma_load")
def load(map: Array, fallback: Array, *corner: Array, tile: Type, machine: Machine) -> Array:
    """The box at `corner`, which is of i32s and lies a multiple of 16 bytes into its row.

    If the first coordinate is a tile, it gathers those rows. See `rows`.
    """
    addresses, other, mask = _reached(map, fallback, corner, tile)
    result = np.array(other)
    result[mask] = machine.read(addresses, mask, tile.dtype)
    return result


@define(no_results, Trait.WRITES, name="nvidia.tma_store", buffers=AsyncEffect("read", "read", proxy="read"))
def store(
    map: Array, value: Array, fallback: Array, *corner: Array, update: str, op: Op, machine: Machine
) -> None:
    """A store, or an atomic `update`. Where the corner is negative, the whole box lies before the tensor.

    It ends in the background: even the program's own later copies see it only after `order` or `flush`.
    """
    addresses, _, mask = _reached(map, fallback, corner, op.operands[1].type)
    if update:
        value, old = np.array(value), machine.read(addresses, mask, op.operands[1].dtype)
        value[mask] = ATOMIC_UPDATES[update](old, value[mask])
    machine.write(addresses, mask, value)


@define(no_results, Trait.READS | Trait.WRITES, name="nvidia.tma_order")
def order(condition: Array, *, threads: bool, loads: bool, warps: bool = False) -> None:
    """If `condition` holds, the TMA stores so far come before the TMA copies that follow.

    With `threads` the same goes for all accesses. With `loads`, a producer too must not run on past it.
    With `warps`, other warps than the first make some of those copies.
    """


@define(no_results, Trait.READS | Trait.WRITES, name="nvidia.tma_flush")
def flush() -> None:
    """Order this thread's TMA copies and its other accesses to global memory, each before later ones."""


@define(
    lambda op: op.operands[1].type,
    Trait.WRITES,
    name="nvidia.build_tensor_map",
    buffers=BufferEffect("write", "write"),
)
def build_tensor_map(
    staging: Array,
    *fields: Array,
    block: Shape,
    by_rows: bool = False,
    swizzled: bool = True,
    number: int,
    machine: Machine,
) -> Array:
    """A `tensor_map` that the program writes, through a buffer, as that `number` of its own."""
    return tensor_map.meaning(*fields, block=block, machine=machine)


def is_by_rows(operands: Sequence[Value]) -> bool:
    """Whether a `load` or a `store` with these operands is a gather or a scatter."""
    return any(x.shape for x in operands[2:])


def boxes_in(operands: Sequence[Any], leading_axes: int = 0) -> Iterator[Sequence[Any]]:
    """For each box of a `start_loads`, its slot and the operands of its `load`, as values or arrays."""
    while operands:
        end = 3 + len(operands[0].shape) - leading_axes
        yield operands[:end]
        operands = operands[end:]


@define(
    no_results,
    Trait.READS | Trait.WRITES,
    name="nvidia.tma_start_loads",
    buffers=AsyncEffect(starts="write", proxy="write"),
)
def start_loads(mbarrier: Array, live: Array, *boxes: Array, op: Op, machine: Machine) -> None:
    """If `live`, start to load some boxes, which together make one arrival at `mbarrier`."""
    for (slot, *operands), (value, *_) in zip(boxes_in(boxes), boxes_in(op.operands[2:]), strict=True):
        if live:
            slot[...] = load.meaning(*operands, tile=value.type, machine=machine)
