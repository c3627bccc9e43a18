"""What a schedule is made of: scratch buffers, and the steps that read and write them."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo.ir import Block, Op, Shape, Type, Value
from terrazzo.passes import Bound


@dataclass(eq=False)
class Buffer:
    """A tile in the thread's scratch memory, in row-major order."""

    type: Type
    #: The block in one run of which it lives.
    owner: Block
    #: If not zero, each matrix is cut into panels of this many columns, which lie one after another.
    panel: int = 0
    #: Whether a nest that stops early must fill in the rest of each row, because somebody reads it.
    needs_tail: bool = True
    #: The buffer whose memory this one uses, if it is updated in place.
    home: Buffer | None = None
    offset: int = -1

    @property
    def root(self) -> Buffer:
        return self.home.root if self.home else self

    @property
    def bytes(self) -> int:
        shape = self.type.shape
        if self.panel:
            shape = (*shape[:-1], -(-shape[-1] // self.panel) * self.panel)
        return math.prod(shape) * self.type.dtype.bytes


def dense_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def lane_axis(shape: Shape) -> int:
    """The axis that vectors run along: the last one that is longer than one element."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


class Reach(enum.IntEnum):
    """Which elements of a buffer a step reads while it works on one index."""

    SAME_ELEMENT = 0
    SAME_COLUMN = 1
    ANYWHERE = 2


class Keep(NamedTuple):
    """Write `value` to `buffer`, starting `origin` elements in."""

    value: Value
    buffer: Buffer
    origin: int = 0


@dataclass(eq=False, kw_only=True)
class Step:
    #: Steps run in increasing order of position.
    position: int
    block: Block
    reads: dict[Buffer, Reach] = field(default_factory=dict)
    writes: list[Buffer] = field(default_factory=list)

    def note_read(self, buffer: Buffer, reach: Reach) -> None:
        self.reads[buffer] = max(reach, self.reads.get(buffer, reach))


@dataclass(eq=False, kw_only=True)
class Nest(Step):
    """One loop nest over `shape`. For each index it evaluates `inputs` for `action`, and every keep.

    A nest over the shape `()` has no loops: that is how an op on scalars with an effect runs.
    """

    shape: Shape
    action: Op | None = None
    inputs: tuple[Value, ...] = ()
    keeps: list[Keep] = field(default_factory=list)
    #: The values that are computed here and nowhere else, last first.
    computed: dict[Value, None] = field(default_factory=dict)
    #: A bound on the last axis beyond which every element is the same, so that the loop can stop there.
    bound: Bound | None = None
    #: Where a store's values wait, should it turn out to overlap a load of this nest.
    staging: Buffer | None = None
    #: Which operand of a `print` this nest prints.
    operand: int = 0


@dataclass(eq=False, kw_only=True)
class Scalar(Step):
    """An op that gives one scalar."""

    op: Op


@dataclass(eq=False, kw_only=True)
class Dot(Step):
    op: Op
    #: The left operand's buffer, and its strides there.
    left: Buffer
    left_strides: list[int]
    panels: Buffer


@dataclass(eq=False, kw_only=True)
class Transpose(Step):
    """Write to `target` the permutation `value` of the tile in `source`."""

    value: Value
    source: Buffer
    target: Buffer


@dataclass(eq=False, kw_only=True)
class Control(Step):
    """A loop or a branch. The tiles that it carries or yields are in its results' buffers."""

    op: Op


@dataclass
class Schedule:
    steps: dict[Block, list[Step]] = field(default_factory=dict)
    buffers: dict[Value, Buffer] = field(default_factory=dict)
    #: Tiles that are evaluated afresh wherever they are used: index arithmetic, and views of buffers.
    recomputed: set[Value] = field(default_factory=set)
    scratch_bytes: int = 0
