"""What the emitter asks of a GPU whose tensor cores and copy engine work on shared memory by themselves.

These *engines* run in the background, and have a view of memory of their own: what threads and engines do
to the same bytes is ordered only by a `fence`. This interface is provisional, and not a promise to plugins.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.boxes.forms import MAP_BYTES, window
from terrazzo.codegen.simt.hardware import GroupInstruction
from terrazzo.codegen.simt.writer import ThreadWriter
from terrazzo.ir import DType, Shape

__all__ = ["MAP_BYTES", "EngineWriter", "GroupInstruction", "MapShape", "SharedMatrix", "window"]


class SharedMatrix(NamedTuple):
    """One instruction's part of an operand that is laid out as `Panels`."""

    #: Its first byte before the swizzle is `offset + plus`. All the lanes of a warp have the same offset.
    offset: Reg
    plus: int
    row_bytes: int
    #: The distance to the next panel, or zero if the instruction stays within one.
    panel_bytes: int
    #: Whether K runs down the panels, and not along their rows.
    transposed: bool


class MapShape(NamedTuple):
    """The part of a map that is known before the launch."""

    dtype: DType
    box: Shape
    #: The length of the swizzle's rows. With 16 there is none.
    row_bytes: int
    #: For a given map, whether the tensor's address is passed too, in place of its last stride.
    with_address: bool = False


class EngineWriter(ThreadWriter):
    #: Set before `begin`: the descriptors that come as maps, by the position of their address among the
    #: arguments, and the warps to launch beyond the hardware's.
    given_maps: Mapping[int, MapShape]
    extra_warps: int

    @abc.abstractmethod
    def fence(self) -> None:
        """Order this thread's accesses to shared memory so far before those that engines start later."""

    # Products, if there are `Hardware.group_instructions`

    @abc.abstractmethod
    def begin_products(self, factors: Sequence[Reg], sums: Sequence[Reg]) -> list[Reg]:
        """Order what was done to registers before the products that follow, and give these back ordered.

        `factors` come back in registers that nothing else writes.
        """

    @abc.abstractmethod
    def start_product(
        self,
        instruction: GroupInstruction,
        n: int,
        a: Sequence[Reg] | SharedMatrix,
        b: SharedMatrix,
        c: Sequence[Reg],
    ) -> list[Reg]:
        """The registers that will hold `a @ b + c`. Until they are awaited, they can only be another `c`.

        Narrow elements of `a`, `c` and the result are packed in words. An empty `c` is zero.
        """

    @abc.abstractmethod
    def commit_products(self) -> None:
        """Make a batch of the products that were started since the last one."""

    @abc.abstractmethod
    def await_products(self, sums: Sequence[Reg], pending: int) -> list[Reg]:
        """`sums`, once all batches but the last `pending` are complete."""

    # Signals: words of shared memory that count arrivals and bytes, in phases

    @abc.abstractmethod
    def elect(self) -> Reg:
        """True in one lane of the warp, which is always the same."""

    @abc.abstractmethod
    def join_lanes(self) -> None:
        """A barrier for the lanes of a warp."""

    @abc.abstractmethod
    def open_signal(self, address: str, arrivals: int) -> None: ...

    @abc.abstractmethod
    def close_signal(self, address: str) -> None: ...

    @abc.abstractmethod
    def arrive(self, address: str, expected_bytes: Reg) -> None: ...

    @abc.abstractmethod
    def arrive_as_warp(self, address: str) -> None:
        """Once, after all that the warp's lanes have done."""

    @abc.abstractmethod
    def await_signal(self, address: str, phase: Reg) -> None:
        """Until the phase with this parity has ended."""

    # Boxes, if `Hardware.copies_boxes`. Corners, sizes and strides start with the outermost axis.

    @abc.abstractmethod
    def own_map(self, number: int, count: int, dtype: DType) -> Reg:
        """The address of one of the `count` maps that this program has room for."""

    @abc.abstractmethod
    def build_map(
        self,
        map: Reg,
        staging: int,
        shape: MapShape,
        base: Reg,
        pads_with_nan: Reg,
        sizes: Sequence[Reg],
        strides: Sequence[Reg],
    ) -> None:
        """By the warp that will use it, through shared memory at `staging`. `strides` count bytes."""

    @abc.abstractmethod
    def load_box(self, address: str, map: Reg, corner: Sequence[Reg], signal: str) -> None: ...

    @abc.abstractmethod
    def store_box(self, address: str, map: Reg, corner: Sequence[Reg], update: str) -> None: ...

    @abc.abstractmethod
    def await_stores(self, complete: bool) -> None:
        """Until this thread's stores have read their buffers, or else are `complete`."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Complete this thread's stores, and order its accesses to global memory with the engine's."""

    # A producer, if `Hardware.producer_warps`

    @abc.abstractmethod
    def take_role(self, producer: bool) -> None:
        """Run by all of `extra_warps`, or all the others. A `barrier` then waits only for those others."""

    @abc.abstractmethod
    def meet_producer(self) -> None:
        """A barrier for the producer and the hardware's warps."""

    def end_thread(self) -> None:
        self.do("ret void")
        self._block = self._label()
        self._lines.append(f"{self._block}:")
