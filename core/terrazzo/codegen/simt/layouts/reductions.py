"""Where the results of a reduction end up.

Lanes that fold several values each can also divide them: at each step two lanes swap halves, and each folds
the half that it keeps. Eight values over 32 lanes then take 9 shuffles instead of 40.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits
from terrazzo.codegen.simt.layouts.views import closing_up
from terrazzo.ir import Op

if TYPE_CHECKING:
    from terrazzo.codegen.simt.hardware import Hardware

#: In arithmetic instructions. It is one instruction, but the next must wait for it.
_SHUFFLE_COST = 4
#: What an element of a broadcast vector usually takes to load and to work out.
_VECTOR_COST = 3


def folded(layout: Layout, bits: int, divided: bool) -> Layout:
    """The layout that is left when `bits` are folded away. If not `divided`, their threads hold copies."""
    if divided:
        layout = replace(layout, lanes=_dividing(layout, layout.lanes, bits))
    return gathered(layout, bits, divided).mapped(
        closing_up(layout.size, bits), layout.size >> bits.bit_count()
    )


def gathered(layout: Layout, bits: int, divided: bool) -> Layout:
    """`layout`, with no warps told apart by `bits`. If `divided`, those share out the other registers."""
    warps = _dividing(layout, layout.warps, bits) if divided else layout.warps
    return replace(layout, warps=tuple(bit & ~bits for bit in warps))


def _dividing(layout: Layout, threads: tuple[int, ...], bits: int) -> tuple[int, ...]:
    """Those of `threads` that are among `bits` take the registers' highest other bits, while any are left."""
    spare = gf2.bits(layout.register_mask & ~bits)
    taken = dict(zip((bit for bit in sorted(threads) if bit & bits), reversed(spare), strict=False))
    return tuple(taken.get(bit, bit) for bit in threads)


def spread(layout: Layout, bits: int, divided: bool, reduction: Op) -> Layout:
    """`layout`, in which registers run over `bits`, with idle lanes taking as many of those as pays.

    A thread that folds the sums of 32 warps by itself makes 8 loads and 31 additions. If 8 lanes share the
    work, each makes one load, 3 shuffles and 6 additions.
    """
    held, idle = gf2.bits(bits), [k for k, bit in enumerate(layout.lanes) if not bit]
    combining, tiles = len(reduction.regions[0].ops), len(reduction.operands)

    def cost(steps: int) -> int:
        each = 1 << len(held) - steps
        return (each - 1 + steps) * combining + (-(-each // 4) + steps * _SHUFFLE_COST) * tiles

    steps = min(range(min(len(held), len(idle)) + 1), key=cost)
    taken = dict(zip(idle, held[len(held) - steps :], strict=False))
    shared = replace(layout, lanes=tuple(taken.get(k, bit) for k, bit in enumerate(layout.lanes)))
    return shared if folded(shared, bits, divided) == folded(layout, bits, divided) else layout


def for_free_operands(reduction: Op, vectors: Sequence[int], hardware: Hardware) -> Layout:
    """The layout for a tile that is made of broadcast `vectors`, each given by the bits that it varies along.

    A thread with a whole column needs no shuffle to sum it, but must load and work on every row's number.
    One with 8 x 8 elements of 64 x 64 has an eighth of that work, for 24 shuffles.
    """
    tile, threads = reduction.operands[0], hardware.lane_bits + hardware.warp_bits
    axis = axis_bits(tile.shape, reduction.attrs["axis"])
    others = [bit for bit in gf2.bits(tile.type.size - 1) if bit not in axis]

    def with_lanes_on_axis(count: int) -> Layout:
        order = [*axis[len(axis) - count :], *others[max(len(others) - threads + count, 0) :]]
        return Layout.dealt(tile.type.size, order, hardware.lane_bits, hardware.warp_bits)

    def cost(layout: Layout) -> int:
        held = layout.register_mask
        shuffles = (sum(axis) & ~held).bit_count() << (sum(others) & held).bit_count()
        return _SHUFFLE_COST * shuffles + sum(_VECTOR_COST << (mask & held).bit_count() for mask in vectors)

    least = min(max(threads - len(others), 0), len(axis))
    most = max(min(hardware.lane_bits, len(axis)), least)
    return min(map(with_lanes_on_axis, range(least, most + 1)), key=cost)
