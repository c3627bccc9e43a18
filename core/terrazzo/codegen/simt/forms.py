"""The lowered ops, and the program that holds them. Each has a meaning, so the interpreter can run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layout import Layout, SharedLayout
from terrazzo.ir import Block, DType, Function, Machine, Op, OpKind, Shape, Trait, Type, Value, define, ops
from terrazzo.ir.numerics import Array, numpy_dtype

if TYPE_CHECKING:
    from terrazzo.codegen.simt.groups import GroupPlan
    from terrazzo.codegen.simt.matrix import MatrixPlan


def first_type(op: Op) -> Type:
    return op.operands[0].type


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


@define(lambda op: (), Trait.WRITES, name="simt.print")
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


@define(_ring_type, Trait.READS, name="simt.ring")
def ring(*, dtype: DType, shape: Shape, slots: int) -> Array:
    """Room in shared memory for several tiles, one after another. Unlike a value, it changes."""
    return np.zeros((slots, *shape), numpy_dtype(dtype))


def slot_type(op: Op) -> Type:
    return Type(op.operands[0].dtype, op.operands[0].shape[1:])


@define(slot_type, Trait.READS, name="simt.slot")
def slot(ring: Array, number: Array) -> Array:
    """One tile of a ring, as a buffer. It is no snapshot: its readers see what the slot holds by then."""
    return ring[int(number), ...]


@define(lambda op: (), Trait.READS | Trait.WRITES, name="simt.copy")
def copy(
    pointer: Array, buffer: Array, mask: Array, *, cache: str, eviction: str, op: Op, machine: Machine
) -> None:
    """Start to load into a slot, with zeros where the mask is false. The data is there after a `wait`."""
    buffer[...] = 0
    buffer[mask] = machine.read(pointer, mask, op.operands[1].dtype)


@define(lambda op: (), Trait.WRITES, name="simt.commit")
def commit() -> None:
    """Make a group of the copies that were started since the last one."""


@define(lambda op: (), Trait.WRITES, name="simt.wait")
def wait(*rings: Array, pending: int) -> None:
    """Until all groups but the last `pending` have arrived, which fills some slots of `rings`."""


class Role(NamedTuple):
    """What an op does to the buffers among its operands, for the placing of barriers: "read", "write" or "".

    An asynchronous access `starts` in one op, which must come after other threads' earlier accesses, and
    `ends` in another, which their later accesses must come after.
    """

    starts: str = "read"
    ends: str = "read"


#: An op that is not listed reads its buffers. A plugin lists its own.
ROLES: dict[OpKind, Role] = {
    ring: Role("", ""),
    slot: Role("", ""),
    copy: Role("write", ""),
    wait: Role("", "write"),
    ops.permute: Role("", ""),
    ops.reshape: Role("", ""),
}


def owner(buffer: Value) -> Op:
    """The `share` or the `ring` whose memory a buffer is, or is a slot or a view of."""
    assert buffer.op is not None
    return buffer.op if buffer.op.kind in (share, ring) else owner(buffer.op.operands[0])


@dataclass
class Program:
    """A function in which every tile has a place, and what the passes decided about its ops."""

    function: Function
    hardware: Hardware
    layouts: dict[Value, Layout] = field(default_factory=dict)
    #: The values that are in shared memory. A ring has the layout of each of its slots.
    buffers: dict[Value, SharedLayout] = field(default_factory=dict)
    #: For an access, the index bits that one instruction covers, in the order of memory.
    vectors: dict[Op, Sequence[int]] = field(default_factory=dict)
    #: The accesses whose mask may differ within a vector.
    ragged: set[Op] = field(default_factory=set)
    #: For a dot, how it uses matrix instructions. One that has no plan takes shared operands.
    plans: dict[Op, MatrixPlan | GroupPlan] = field(default_factory=dict)
    #: The accesses that are wide only in threads where the `presumed` divisions of their formula are usual.
    speculative: set[Op] = field(default_factory=set)
    presumed: set[Op] = field(default_factory=set)
    #: The accesses in which no two elements have one address.
    distinct: set[Op] = field(default_factory=set)
    #: For a loop, the roots through which it reads only what a test has shown that it does not write.
    unwritten: dict[Op, frozenset[Value]] = field(default_factory=dict)
    #: The first byte of the buffer or the scratch space of each op that has one.
    offsets: dict[Op, int] = field(default_factory=dict)
    shared_bytes: int = 0
    #: For an elementwise op, index bits along which its result is proven not to change.
    repeats: dict[Op, int] = field(default_factory=dict)
    #: For a tile whose elements are to stay together in words, the index bits that lie within them.
    packings: dict[Value, Sequence[int]] = field(default_factory=dict)
    #: The `addptr`s of one pointer and offsets that may wrap, so that no address follows from another.
    scattered: set[Op] = field(default_factory=set)
    #: The sum of the sizes of the buffers.
    buffer_bytes: int = 0
    #: For a `for`, what follows its last trip if it has any. That takes its results, and yields them again.
    exits: dict[Op, Block] = field(default_factory=dict)
    #: The maps that the launcher passes, by the position of the argument that each stands in for.
    given_maps: dict[int, Op] = field(default_factory=dict)
    #: How many maps each program builds for itself.
    built_maps: int = 0
    #: The warps to launch beyond the hardware's, for a producer.
    extra_warps: int = 0

    @property
    def has_rings(self) -> bool:
        return any(op.kind is ring for op in self.function.body.walk())
