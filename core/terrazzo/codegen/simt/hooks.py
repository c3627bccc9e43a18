"""How a plugin plans dots and loads for units that the core does not know. `Hardware` lists its hooks."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Builder, Expr, Function, Op, OpKind, Type, Value

if TYPE_CHECKING:
    from terrazzo.codegen.simt.analysis.coalescing import Coalescing
    from terrazzo.codegen.simt.editor import Editor


class DotPlan(abc.ABC):
    """How a plugin's unit computes one dot. It becomes the dot's note `plan`, so it should be a `record`.

    The core puts the factors where the plan wants them, and the plugin's own pass or emitter does the rest.
    `which` is an operand's position: 0 and 1 for the factors, 2 for the result, and 3 and 4 for any scales.
    """

    #: For how many trips of a loop the product may go on reading its buffers after its own.
    trips_in_flight = 0

    @property
    def is_asynchronous(self) -> bool:
        """Whether threads can go on with other work while the product runs."""
        return False

    @abc.abstractmethod
    def register_layout(self, which: int) -> Layout | None:
        """The layout of an operand, or None for a buffer."""

    @abc.abstractmethod
    def buffer_layout(self, dot: Op, which: int, writer: Layout) -> SharedLayout:
        """The buffer for an operand that threads hold in the layout `writer`."""

    @abc.abstractmethod
    def can_read(self, dot: Op, which: int, shared: SharedLayout) -> bool:
        """Whether an operand that a `BulkCopy` has loaded can be read where it is."""

    def staging_layout(self, dot: Op, which: int, hardware: Hardware) -> Layout | None:
        """If it cannot, the layout in which it best goes through registers. None leaves that to the core."""
        return None


class DotPlanner(abc.ABC):
    @abc.abstractmethod
    def plan(self, dot: Op, hardware: Hardware, chained: bool, a_layout: Layout | None) -> DotPlan | None:
        """None declines. A `chained` dot feeds or is fed by another, which leaves `a` in `a_layout`."""

    def takes_scaled(self, dot: Op, hardware: Hardware) -> bool:
        """Whether it will plan this `dot_scaled`, which is in the form that `passes/scaling` describes."""
        return False

    def load_layouts(
        self, function: Function, coalescing: Coalescing, hardware: Hardware
    ) -> dict[Op, Layout]:
        """Layouts for the loads of factors, where the coalesced ones would suit the plans badly."""
        return {}


@dataclass
class Channel:
    """The rings of some loads that are started together and awaited together."""

    rings: list[Value]
    slots: int
    #: What the `AsyncCopy` made in `open`, such as barriers in shared memory.
    state: list[Value] = field(default_factory=list)


class AsyncCopy(abc.ABC):
    """A way to fill a ring in the background. Each method writes the ops for one step of a channel's life."""

    #: Whether a thread's `wait` covers only its own part of a tile, so that a barrier must follow.
    needs_barrier = False
    #: Whether `refill` does its own waiting, and so may be given some of a channel's rings at any time.
    refills_alone = False
    #: The slots that its rings have beyond `num_stages - 1`. Each lets it run one more trip ahead.
    extra_slots = 0

    @abc.abstractmethod
    def accepts(self, program: Program, load: Op, shared: SharedLayout) -> bool:
        """Whether it can do the work of `load`, any op that only reads memory, into a buffer so laid out.

        Masked elements become zero, whatever `other` is.
        """

    def open(self, e: Editor, channel: Channel) -> None:  # noqa: B027
        """Runs before the loop and the first `start`."""

    @abc.abstractmethod
    def start(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        """Begin to fill a slot of each ring. `loads` have a later trip's operands, and are in no block.

        If the scalar `live` is false there is no such trip: nothing may be read, and no `wait` follows.
        """

    @abc.abstractmethod
    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        """Wait until the slot is full. `phase` is the number of times that it was full before, modulo two.

        `pending` is how many times this copy has been started since, for any of the loop's channels.
        """

    def refill(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        """Fill a slot whose `start` was not `live`, between two barriers. The slot's `wait` follows."""
        self.start(e, channel, loads, slot, live)

    def close(self, e: Editor, channel: Channel) -> None:  # noqa: B027
        """Runs after the loop, and before the rings' memory is put to another use."""


class BulkCopy(AsyncCopy):
    """A unit that moves whole tiles between global and shared memory, such as NVIDIA's TMA.

    An early pass of the plugin's turns accesses into its own ops `load` and `store`. The first operand of
    either is a pointer into the tensor, and the tile of a `store` is its second. The core puts both tiles in
    buffers, and pipelines the loads. A later pass of the plugin's lowers those that it did not pipeline.
    """

    load: OpKind
    store: OpKind

    @abc.abstractmethod
    def buffer_layout(self, access: Op) -> SharedLayout:
        """For the tile of a `load` or a `store`."""

    def index_layout(self, indices: Type, hardware: Hardware) -> Layout:
        """Where `load` and `store` want any other tile that they take, such as the rows to gather."""
        raise NotImplementedError

    @abc.abstractmethod
    def extent(self, b: Builder, access: Op) -> tuple[Expr, Expr, Expr] | None:
        """The first address that `access` may touch, the one after the last, and whether those hold."""

    def accepts(self, program: Program, load: Op, shared: SharedLayout) -> bool:
        return load.kind is self.load and shared == self.buffer_layout(load)
