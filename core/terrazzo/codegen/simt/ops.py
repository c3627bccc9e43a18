"""The ops that GPU passes lower to. Each has a meaning, so the interpreter can run a lowered function.

A *buffer* is a value in shared memory. Its *owner* is the `share` or `ring` op that reserves the memory.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.errors import CompilationError
from terrazzo.ir import (
    BufferEffect,
    DType,
    Machine,
    Op,
    Shape,
    Trait,
    Type,
    Value,
    define,
    ops,
)
from terrazzo.ir.numerics import Array, numpy_dtype
from terrazzo.ir.ops.rules import no_results


@define(lambda op: op.operands[2].type, name="simt.paired_dot")
def paired_dot(
    a: Array, b: Array, acc: Array, *, precision: str, max_imprecise: int, op: Op, machine: Machine
) -> Array:
    """A `dot` that two blocks make. Each has its rows of `a` and `acc`, and half the columns of `b`."""
    raise CompilationError("the interpreter cannot run one block of a cluster", op.span)


#: Their operands are two factors, the sums, and any scales. See `passes/scaling`.
PRODUCTS = frozenset({ops.dot, ops.dot_scaled, paired_dot})


def first_type(op: Op) -> Type:
    return op.operands[0].type


@define(first_type, name="simt.window")
def window(pointers: Array, base: Array, pads_with_nan: Array, *sizes_strides_corner: Array) -> Array:
    """`pointers`, marked as a block of a tensor for a `BulkCopy` to find. Their access is masked to it.

    For a gather or a scatter of rows, the corner's first coordinate is a tile that has each element's row.
    """
    return pointers


def _flushed(value: Array) -> Array:
    return np.where(np.abs(value) < 2.0**-126, np.copysign(np.float32(0), value), value)


@define(first_type, Trait.ELEMENTWISE, name="simt.rcp_ftz")
def rcp_ftz(value: Array) -> Array:
    """`1 / value` of f32, within an ulp. A denormal operand or result is flushed to zero."""
    return _flushed(np.float32(1) / _flushed(value))


@define(first_type, Trait.ELEMENTWISE, name="simt.exp2_ftz")
def exp2_ftz(value: Array) -> Array:
    """`exp2` of f32. A denormal result is flushed to zero."""
    return _flushed(np.exp2(np.asarray(value, np.float64)).astype(np.float32))


@define(first_type, name="simt.convert")
def convert(value: Array, *, flip: int = 0) -> Array:
    """The tile in another layout. Element `i` of the result is element `i ^ flip` of the operand."""
    return np.ravel(value)[np.arange(np.size(value)) ^ flip].reshape(np.shape(value))


@define(first_type, name="simt.share")
def share(value: Array) -> Array:
    """The tile in a buffer of shared memory, which lives for as long as the result is used."""
    return value


@define(first_type, name="simt.fetch")
def fetch(buffer: Array, *, order: tuple[int, ...]) -> Array:
    """A shared tile in registers. `order` lists their bits, first those that are best packed together."""
    return np.array(buffer)


@define(lambda op: [Type(x.dtype, op.attrs["shape"]) for x in op.operands], name="simt.fold", regions=1)
def fold(first: Array, *rest: Array, bits: int, shape: Shape, op: Op, machine: Machine) -> list[Array]:
    """A `reduce` over some bits of the index, none of which tells warps apart. The others close up."""
    order = np.argsort(np.arange(np.size(first)) & bits, kind="stable")
    rows = [np.ravel(tile)[order].reshape(1 << bits.bit_count(), *shape) for tile in (first, *rest)]
    return ops.reduce.meaning(*rows, axis=0, op=op, machine=machine)


@define(no_results, Trait.WRITES, name="simt.print")
def print_corner(
    *values: Array, prefix: str, hex: bool, shapes: tuple[Shape, ...], op: Op, machine: Machine
) -> None:
    """`print`, for the part of each padded tile that has its true shape."""
    corners = [np.asarray(x)[tuple(map(slice, shape))] for x, shape in zip(values, shapes, strict=True)]
    operands = tuple(Value(Type(x.dtype, shape)) for x, shape in zip(op.operands, shapes, strict=True))
    plain = Op(ops.print_, operands, {"prefix": prefix, "hex": hex})
    plain.kind.evaluate(plain, corners, machine)


def _ring_type(op: Op) -> Type:
    return Type(op.attrs["dtype"], (op.attrs["slots"], *op.attrs["shape"]))


@define(_ring_type, Trait.READS, name="simt.ring", buffers=BufferEffect())
def ring(*, dtype: DType, shape: Shape, slots: int) -> Array:
    """Room in shared memory for several tiles, one after another. Unlike a value, it changes."""
    return np.zeros((slots, *shape), numpy_dtype(dtype))


def slot_type(op: Op) -> Type:
    return Type(op.operands[0].dtype, op.operands[0].shape[1:])


@define(slot_type, Trait.READS, name="simt.slot", buffers=BufferEffect())
def slot(ring: Array, number: Array) -> Array:
    """One tile of a ring, as a buffer. It is no snapshot: its readers see what the slot holds by then."""
    return ring[int(number), ...]


@define(no_results, Trait.READS | Trait.WRITES, name="simt.copy", buffers=BufferEffect(starts="write"))
def copy(
    pointer: Array, buffer: Array, mask: Array, *, cache: str, eviction: str, op: Op, machine: Machine
) -> None:
    """Start to load into a slot, with zeros where the mask is false. The data is there after a `wait`.

    On NVIDIA, `copy`, `commit` and `wait` are `cp.async`, `cp.async.commit_group` and `cp.async.wait_group`.
    """
    buffer[...] = 0
    buffer[mask] = machine.read(pointer, mask, op.operands[1].dtype)


@define(no_results, Trait.WRITES, name="simt.commit")
def commit() -> None:
    """Make a group of the copies that were started since the last one."""


@define(no_results, Trait.WRITES, name="simt.wait", buffers=BufferEffect(ends="write"))
def wait(*rings: Array, pending: int) -> None:
    """Wait until all groups but the last `pending` have arrived, which fills some slots of `rings`."""


def inputs_of(product: Op) -> tuple[Value, ...]:
    """Its factors and their scales."""
    return *product.operands[:2], *product.operands[3:]


def is_buffer(value: Value) -> bool:
    return isinstance(value.type.placement, SharedLayout)


def buffer_layout(buffer: Value) -> SharedLayout:
    """A ring has the layout of each of its slots."""
    assert isinstance(buffer.type.placement, SharedLayout)
    return buffer.type.placement


def owner(buffer: Value) -> Op:
    """The `share` or the `ring` whose memory a buffer is, or is a slot or a view of."""
    assert buffer.op is not None
    return buffer.op if buffer.op.kind in (share, ring) else owner(buffer.op.operands[0])


def has_spare_slots(buffers: Iterable[Value], local: Container[Op]) -> bool:
    """Whether each is a slot of a ring that has more, or is not written by a loop of `local` ops at all."""
    return not any(x in local or x.attrs.get("slots") == 1 for x in map(owner, buffers))


def owners(op: Op) -> list[Op]:
    """The owners of the buffers among the operands of `op`."""
    return [owner(value) for value in op.operands if is_buffer(value)]


def is_zero(tile: Value) -> bool:
    """Whether every bit of every element is known to be zero."""
    while tile.op is not None and tile.op.kind in (ops.broadcast, ops.reshape, convert):
        tile = tile.op.operands[0]
    const = tile.defined_by(ops.const)
    return const is not None and repr(float(const.attrs["value"])) == "0.0"
