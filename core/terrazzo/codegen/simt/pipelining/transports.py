"""The ways in which a tile gets from global to shared memory while the threads do something else."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field

from terrazzo.codegen.simt import forms
from terrazzo.codegen.simt.layout import SharedLayout
from terrazzo.codegen.simt.pipelining.editor import Editor
from terrazzo.ir import Op, Value, ops


@dataclass
class Channel:
    """The rings of some loads that are started together and awaited together."""

    rings: list[Value]
    slots: int
    #: For the transport, which may keep here what it makes in `open`.
    state: list[Value] = field(default_factory=list)


class Transport(abc.ABC):
    """One kind of copy. Each method writes the ops for one step in the life of a channel."""

    #: Whether a thread's `wait` covers only its own part of a tile, so that a barrier must follow.
    needs_barrier = False

    @abc.abstractmethod
    def accepts(self, program: forms.Program, load: Op, shared: SharedLayout) -> bool:
        """Whether it can do the work of `load`, any op that only reads memory, into a buffer so laid out.

        Masked elements become zero, whatever `other` is.
        """

    def open(self, e: Editor, channel: Channel) -> None:  # noqa: B027
        """Before the loop and the first `start`."""

    @abc.abstractmethod
    def start(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        """Begin to fill a slot of each ring. `loads` have a later trip's operands, and are in no block.

        If the scalar `live` is false there is no such trip: nothing may be read, and no `wait` follows.
        """

    @abc.abstractmethod
    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        """Until the slot is full. `phase` is the number of times that it was full before, modulo two.

        `pending` is how many times this transport has been started since, for any of the loop's channels.
        """

    def close(self, e: Editor, channel: Channel) -> None:  # noqa: B027
        """After the loop, and before the rings' memory is put to another use."""


class AsyncCopies(Transport):
    """Each thread copies the vectors that it would have loaded, with `ThreadWriter.copy_async`."""

    needs_barrier = True

    def accepts(self, program: forms.Program, load: Op, shared: SharedLayout) -> bool:
        if load.kind is not ops.load or load in program.ragged:
            return False
        vector = tuple(program.vectors[load])
        fits = load.result.dtype.bytes << len(vector) in program.hardware.async_copy_bytes
        return fits and shared.vector[: len(vector)] == vector

    def start(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        for load, ring in zip(loads, channel.rings, strict=True):
            pointers, _, mask = load.operands
            hints = {name: load.attrs[name] for name in ("cache", "eviction")}
            e.span = load.span
            e.inherit(e.add(forms.copy, [pointers, e.slot(ring, slot), e.masked(mask, live)], **hints), load)
        e.add(forms.commit, ())

    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        e.add(forms.wait, channel.rings, pending=pending)

    def close(self, e: Editor, channel: Channel) -> None:
        e.add(forms.wait, channel.rings, pending=0)


def is_zero(tile: Value) -> bool:
    """Whether every bit of every element is known to be zero."""
    while tile.op is not None and tile.op.kind in (ops.broadcast, ops.reshape, forms.convert):
        tile = tile.op.operands[0]
    const = tile.defined_by(ops.const)
    return const is not None and repr(float(const.attrs["value"])) == "0.0"
