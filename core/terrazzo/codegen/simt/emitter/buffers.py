"""Moving a thread's registers to and from shared memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.context import Context, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.layouts.swizzle import read_transfer, write_transfer
from terrazzo.ir import DType, Value, ops


class Buffer(NamedTuple):
    context: Context
    shared: SharedLayout
    dtype: DType
    start: int
    #: For a slot of a ring, how many bytes after `start` it lies.
    moved: Reg | None = None

    @staticmethod
    def of(context: Context, value: Value) -> Buffer:
        start = simt.owner(value).notes["offset"]
        return Buffer(
            context, simt.buffer_layout(value), value.dtype, start, context.tiles.get(value, {}).get(0)
        )

    def address(self, plus: int = 0) -> str:
        """The address of a byte, which is the same in every thread."""
        return self.context.w.shared_address(self.moved or self.context.w.zero(), self.start + plus)

    def _bytes(self, indices: Sequence[int]) -> list[int]:
        return [self.shared.position(index) * self.dtype.bytes for index in indices]

    def addresses(
        self, threads: Sequence[int], counter: tuple[Reg, Sequence[int]] | None = None
    ) -> Callable[[int], str]:
        """The address for each offset. What no thread's number changes is left as a constant to add."""
        context, w, steps = self.context, self.context.w, self._bytes(threads)
        base = context.of_thread(steps)
        if counter is not None:
            base = w.op(ops.xor, base, context.linear(self._bytes(counter[1]), counter[0]))
            steps += self._bytes(counter[1])
        varying = functools.reduce(operator.or_, steps, 0)

        def address(offset: int) -> str:
            (position,) = self._bytes([offset])
            flipped = position & varying
            own = w.remember((base, flipped), lambda: w.op(ops.xor, base, flipped)) if flipped else base
            if (moved := self.moved) is not None:
                own = w.remember((own, moved), functools.partial(w.op, ops.add, own, moved))
            return w.shared_address(own, self.start + position - flipped)

        return address

    def write(
        self, tile: Tile, layout: Layout, registers: Sequence[int], first: int = 0, copy: int = 0
    ) -> None:
        """The elements that `registers` span from the offset `first`.

        Of the threads that hold copies, the one writes whose number has the bits of `copy` and no others.
        """
        w, hardware = self.context.w, self.context.hardware
        transfer = write_transfer(self.shared.vector, layout, registers, self.dtype.bytes, hardware)
        address, within = self.addresses((*transfer.lanes, *layout.warps)), gf2.span(transfer.vector)

        def store() -> list[Reg]:
            for group in gf2.span(transfer.repeats):
                words = w.pack([tile[first | group | k] for k in within])
                if transfer.transposed is None:
                    w.store_shared(address(first | group), words)
                else:
                    w.store_matrices(address(first | group), words, transfer.transposed)
            return []

        w.choose(self.context.has_bits(layout.copy_mask, copy), store, list)

    def read(
        self,
        layout: Layout,
        registers: Sequence[int],
        flip: int = 0,
        counter: tuple[Reg, Sequence[int]] | None = None,
    ) -> Tile:
        """The elements that `registers` span, each from its index xor `flip`, which must spare the vector.

        `counter` is a number known at run time, and the index bit that each of its bits sets.
        """
        context, w, tile = self.context, self.context.w, Tile()
        transfer = read_transfer(self.shared.vector, layout, registers, self.dtype.bytes, context.hardware)
        address, within = (
            self.addresses((*transfer.lanes, *layout.warps), counter),
            gf2.span(transfer.vector),
        )
        for group in gf2.span(transfer.repeats):
            if transfer.transposed is None:
                words = w.load_shared(address(group ^ flip), transfer.size)
            elif context.hardware.transposing_reads:
                words = w.load_transposed(address(group ^ flip), self.dtype.bytes)
            else:
                words = w.load_matrices(
                    address(group ^ flip), len(within) * self.dtype.bytes // 4, transfer.transposed
                )
            tile.update(zip([group | k for k in within], w.unpack(words, self.dtype), strict=True))
        return tile
