"""How a tile gets from one layout to another, and what else needs scratch space in shared memory."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.layouts.swizzle import swizzled
from terrazzo.ir import Op

if TYPE_CHECKING:
    from terrazzo.codegen.simt.hardware import Hardware
    from terrazzo.codegen.simt.program import Program

#: A larger tile is converted in rounds, where the layouts allow it.
SCRATCH_BYTES = 16 * 1024
#: The most shuffles that a thread spends on throwing away words, before shared memory is cheaper.
_WASTED_SHUFFLES = 32


def stays_within(source: tuple[int, ...], target: tuple[int, ...], flip: int) -> bool:
    """Whether threads that differ in these bits of their number need nothing from each other."""
    return all(not old or (old == new and not old & flip) for old, new in zip(source, target, strict=True))


def staging(
    source: Layout, target: Layout, flip: int, unit: int, hardware: Hardware, most: int = SCRATCH_BYTES
) -> SharedLayout | None:
    """The buffer that a conversion goes through, or None if registers and shuffles will do."""
    if stays_within(source.threads, target.threads, flip):
        return None
    if stays_within(source.warps, target.warps, flip):
        choices = 1 << (source.register_mask & ~target.register_mask).bit_count()
        # A load brings four words where a shuffle brings one, which tells if a thread gains many copies.
        gained = len(target.offsets) - len(source.offsets)
        if gained <= _WASTED_SHUFFLES and (
            (choices - 1) * len(target.offsets) <= _WASTED_SHUFFLES or choices == 2
        ):
            return None
    common = gf2.bits(source.register_mask & target.register_mask)
    rounds, size = 0, source.size * unit
    while size > most and common:
        rounds |= common.pop()
        size //= 2
    return swizzled(source, target, tuple(gf2.bits(target.register_mask & ~rounds)), unit, hardware, rounds)


def staging_of(convert: Op, program: Program) -> SharedLayout | None:
    """The buffer of a `convert`. It is kept within the room that the kernel's other buffers take anyway."""
    source, target = program.layout(convert.operands[0]), program.layout(convert.result)
    buffers = program.function.attrs.get("buffer_bytes", 0)
    most = buffers if SCRATCH_BYTES // 4 <= buffers < SCRATCH_BYTES else SCRATCH_BYTES
    return staging(source, target, convert.attrs["flip"], convert.result.dtype.bytes, program.hardware, most)


def stopover(source: Layout, target: Layout, unit: int, hardware: Hardware) -> Layout | None:
    """A layout to convert a large tile through, if one conversion would need too large a buffer.

    A conversion can go in *rounds*, reusing its buffer, only over bits that are in registers on both sides.
    The stopover has such bits in common with each side.
    """
    shared = staging(source, target, 0, unit, hardware)
    if shared is None or shared.size * unit <= 2 * SCRATCH_BYTES:
        return None
    rounds = gf2.log2(source.size * unit // SCRATCH_BYTES)
    ends = [gf2.bits(layout.register_mask)[::-1][:rounds] for layout in (source, target)]
    held = [bit for pair in zip(*ends, strict=False) for bit in pair]
    order = dict.fromkeys([*(bit for bit in gf2.bits(source.size - 1) if bit not in held), *reversed(held)])
    return Layout.dealt(source.size, order, hardware.lane_bits, hardware.warp_bits)


class ScanBits(NamedTuple):
    """The bits of a scan's axis, lowest first, in the only order of owners that a scan accepts."""

    inner: list[int]
    lanes: list[int]
    warps: list[int]
    outer: list[int]

    @staticmethod
    def of(layout: Layout, bits: list[int]) -> ScanBits | None:
        inner = bits[: layout.held_run(bits)]
        lanes, warps = ([bit for bit in bits if bit in owners] for owners in (layout.lanes, layout.warps))
        outer = [bit for bit in bits[len(inner) :] if bit & layout.register_mask]
        return ScanBits(inner, lanes, warps, outer) if inner + lanes + warps + outer == bits else None

    def cost(self, layout: Layout) -> int:
        """Roughly, the instructions that a thread spends on what other threads hold."""
        stretches = len(layout.offsets) >> len(self.inner)
        return stretches * (3 * len(self.lanes) + 6 * len(self.warps))

    def exchange(self, layout: Layout) -> tuple[Layout, Layout, tuple[int, ...]]:
        """Who writes the total of each warp's stretch, who reads it, and the bits that a reader runs over."""
        writer = replace(layout, lanes=tuple(0 if bit in self.lanes else bit for bit in layout.lanes))
        reader = replace(writer, warps=tuple(0 if bit in self.warps else bit for bit in layout.warps))
        return writer, reader, (*self.warps, *gf2.bits(layout.register_mask & ~sum(self.inner)))

    def totals(self, layout: Layout, unit: int, hardware: Hardware) -> SharedLayout:
        return swizzled(*self.exchange(layout), unit, hardware, sum(self.inner + self.lanes))


def aligned(size: int) -> int:
    return -(-size // 16) * 16
