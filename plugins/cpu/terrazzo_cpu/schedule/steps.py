"""What a schedule is made of: scratch buffers, and the steps that read and write them."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from terrazzo.ir import Block, Op, Shape, Type, Value, ops
from terrazzo.passes import Bound

#: From the greatest of these limits on, a row does not change; None if that is not known of any part. A value
#: stands for the limit that a tile has at run time, as it enters or leaves a loop or a branch.
Tail: TypeAlias = "tuple[Bound | Value, ...] | None"

#: Along one axis, nothing uses a tile from the greatest of these bounds on; None if all of it may be used.
Extent: TypeAlias = "tuple[Bound, ...] | None"
#: In place of the axis of such a bound, if it is of a right operand's columns. Those are wanted to the end of
#: a panel, also in a tile where they are still rows: denormal rubbish would slow a product, or reroute it.
PANEL_COLUMNS = -2
#: An extent for each axis.
Wanted: TypeAlias = "tuple[Extent, ...]"


@dataclass(eq=False, repr=False)
class Buffer:
    """A tile in the thread's scratch memory, in row-major order."""

    type: Type
    #: The block in one run of which it lives.
    owner: Block
    #: If not zero, each matrix is cut into panels of this many columns, which lie one after another.
    panel: int = 0
    #: The buffer whose memory this one uses, if it is updated in place.
    home: Buffer | None = None
    #: Whether its readers take the tile from where it was to be loaded, whenever all of it is there.
    borrowed: bool = False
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
    #: Any of them, but a vector only ever along a row, and never beyond its end.
    ROWS = 2
    ANYWHERE = 3


class Output(NamedTuple):
    """A tile that a nest writes to scratch memory: `value` goes to `buffer`, from its element `origin`."""

    value: Value
    buffer: Buffer
    origin: int = 0


@dataclass(eq=False, repr=False, kw_only=True)
class Step:
    #: Steps run in increasing order of position.
    position: int
    block: Block
    reads: dict[Buffer, Reach] = field(default_factory=dict)
    writes: list[Buffer] = field(default_factory=list)
    scalars: set[Value] = field(default_factory=set)
    #: The tiles that are computed here and nowhere else, last first.
    computed: dict[Value, None] = field(default_factory=dict)
    #: Buffers that may end before this step stops reading, each with whether it reads whole rows.
    extends: dict[Buffer, bool] = field(default_factory=dict)
    #: How much of its tile it must go through, if that is known: see `extents`.
    wanted: Wanted = ()

    def note_read(self, buffer: Buffer, reach: Reach) -> None:
        self.reads[buffer] = max(reach, self.reads.get(buffer, reach))


@dataclass(eq=False, repr=False)
class Action:
    """What a nest does with each element of `inputs`: a store, a reduction, a scan or another effect."""

    op: Op
    inputs: tuple[Value, ...]
    #: Which operand of a `print` this prints.
    operand: int = 0
    #: Where a store's values wait, should it turn out to overlap another access of its nest. For an
    #: atomic, where its sums do: see `emit/scattered_sums.py`.
    staging: Buffer | None = None

    @property
    def scans_rows(self) -> bool:
        """A scan along the lanes has its results at each index, like any tile that the nest computes."""
        return self.op.kind is ops.scan and self.op.attrs["axis"] == lane_axis(self.inputs[0].shape)


@dataclass(eq=False, repr=False, kw_only=True)
class Nest(Step):
    """One loop nest over `shape`. For each index it takes every action, and writes every output.

    A nest over the shape `()` has no loops: that is how an op on scalars with an effect runs.
    """

    shape: Shape
    actions: list[Action] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    #: Where the loop over a row can stop.
    tail: Tail = None

    @property
    def loads(self) -> list[Op]:
        return [op for value in self.computed if (op := value.defined_by(ops.load))]

    @property
    def stores(self) -> list[Action]:
        return [action for action in self.actions if action.op.kind is ops.store]

    @property
    def hazards(self) -> list[tuple[Op, Op]]:
        """Each load or earlier store, with each store that must not overlap it."""
        loads, stores = self.loads, [action.op for action in self.stores]
        return [(other, store) for k, store in enumerate(stores) for other in (*loads, *stores[:k])]

    @property
    def is_quiet(self) -> bool:
        """Whether a load may move past it."""
        writes = any(action.op.kind.writes for action in self.actions)
        return not writes and not any(load.attrs["volatile"] for load in self.loads)

    @property
    def outputs_whole_tiles(self) -> bool:
        return all(
            output.buffer.type.shape == self.shape and not output.buffer.panel for output in self.outputs
        )


@dataclass(eq=False, repr=False, kw_only=True)
class Scalar(Step):
    """An op that gives one scalar."""

    op: Op


@dataclass(eq=False, repr=False, kw_only=True)
class Dot(Step):
    op: Op
    #: The left operand's buffer, and for each axis of the operand, which of the buffer's it is.
    left: Buffer
    left_order: tuple[int, ...]
    panels: Buffer
    #: Along the summed axis, from where both operands are zero.
    depth: Extent = None
    #: Whether it has a second way to run, for when few rows are wanted: see `emit/thin_dot.py`.
    may_be_thin: bool = False
    #: The step that fills `panels`, if it is left to the product to run that.
    packing: Nest | Transpose | None = None

    @property
    def result(self) -> Buffer:
        return self.writes[0]


@dataclass(eq=False, repr=False, kw_only=True)
class Transpose(Step):
    """Makes the permutation `moved` of the tile in `source`, and writes that or a tile computed from it."""

    moved: Value
    source: Buffer
    output: Output


@dataclass(eq=False, repr=False, kw_only=True)
class Control(Step):
    """A loop or a branch. The tiles that it carries or yields are in its results' buffers."""

    op: Op


@dataclass(eq=False, repr=False)
class Schedule:
    steps: dict[Block, list[Step]] = field(default_factory=dict)
    buffers: dict[Value, Buffer] = field(default_factory=dict)
    #: Tiles that are evaluated afresh wherever they are used: index arithmetic, and views of buffers.
    recomputed: set[Value] = field(default_factory=set)
    #: The tiles that a `Tail` may name, and the buffers whose written extent is tracked at run time.
    carried_tails: set[Value] = field(default_factory=set)
    short: list[Buffer] = field(default_factory=list)
    #: For a late nest over a row, the loads whose data was fetched before it began.
    read_earlier: dict[Nest, list[Op]] = field(default_factory=dict)
    scratch_bytes: int = 0

    def leaves(self) -> list[Step]:
        """The steps of every block, but for loops and branches."""
        return [step for block in self.steps.values() for step in block if not isinstance(step, Control)]
