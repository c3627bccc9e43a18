"""Branches and loops. Their conditions are scalars, so all the threads of a program go the same way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Op, OpKind, ops, types


class _Carrier:
    """Turns the tiles that an op carries into one list of registers and back.

    Narrow floats go in pairs. A prefetched tile goes in the words that were loaded, since to take them apart
    would be to wait for them.
    """

    def __init__(self, context: Context, op: Op) -> None:
        self._w = context.w
        #: For each tile: its type, its offsets, and how many of them at a time are packed.
        self._shapes: list[tuple[types.DType, list[int], int]] = []
        for value in op.results:
            layout, dtype, vector = context.layout(value), value.dtype, context.packing(value)
            offsets = gf2.span(dict.fromkeys([*(vector or ()), *gf2.bits(layout.register_mask)]))
            in_pairs = dtype.is_float and dtype.bytes == 2 and len(offsets) > 1
            together = 1 + in_pairs if vector is None else min(1 << len(vector), max(4 // dtype.bytes, 1))
            self._shapes.append((dtype, offsets, together))

    def flatten(self, tiles: Sequence[Tile]) -> list[Reg]:
        regs = []
        for tile, (_, offsets, together) in zip(tiles, self._shapes, strict=True):
            for first in range(0, len(offsets), together):
                elements = [tile[k] for k in offsets[first : first + together]]
                regs += self._w.pack(elements) if together > 1 else elements
        return regs

    def tiles(self, regs: Sequence[Reg]) -> list[Tile]:
        rest, tiles = iter(regs), []
        for dtype, offsets, together in self._shapes:
            taken = [next(rest) for _ in range(len(offsets) // together)]
            tiles.append(
                dict(zip(offsets, self._w.unpack(taken, dtype) if together > 1 else taken, strict=True))
            )
        return tiles


def _if(context: Context, op: Op) -> Sequence[Tile]:
    carrier, (if_true, if_false) = _Carrier(context, op), op.regions
    results = context.w.choose(
        context.operands(op)[0][0],
        lambda: carrier.flatten(context.run(if_true, ())),
        lambda: carrier.flatten(context.run(if_false, ())),
    )
    return carrier.tiles(results)


def _while(context: Context, op: Op) -> Sequence[Tile]:
    carrier, (condition, body) = _Carrier(context, op), op.regions
    results = context.w.loop(
        carrier.flatten(context.operands(op)),
        lambda state: context.run(condition, carrier.tiles(state))[0][0],
        lambda state: carrier.flatten(context.run_trip(body, carrier.tiles(state))),
    )
    return carrier.tiles(results)


def emit_for(context: Context, op: Op, leave: Callable[[], None] | None = None) -> Sequence[Tile]:
    """Whether to go on is decided before the step, which may wrap the index round past the end.

    `leave` writes what follows the last trip of a loop that has any, and may give the results new registers.
    """
    w, carrier, operands = context.w, _Carrier(context, op), context.operands(op)
    start, stop, step = (tile[0] for tile in operands[:3])
    unsigned = types.integer(step.dtype.bits, signed=False)
    up, down = w.op(ops.lt, 0, step), w.op(ops.lt, step, 0)
    enters = w.op(ops.select, up, w.op(ops.lt, start, stop), w.op(ops.and_, down, w.op(ops.lt, stop, start)))
    stride = w.cast(w.op(ops.select, up, step, w.op(ops.sub, 0, step)), unsigned)

    def iterate(state: list[Reg]) -> list[Reg]:
        _, index, *carried = state
        results = carrier.flatten(context.run_trip(op.regions[0], [{0: index}, *carrier.tiles(carried)]))
        left = w.op(ops.select, up, w.op(ops.sub, stop, index), w.op(ops.sub, index, stop))
        return [w.op(ops.lt, stride, w.cast(left, unsigned)), w.op(ops.add, index, step), *results]

    def run(first: Reg) -> list[Reg]:
        return w.loop([first, start, *initial], lambda state: state[0], iterate, "rolled" in op.notes)[2:]

    def run_and_leave() -> list[Reg]:
        context.tiles.update(zip(op.results, carrier.tiles(run(constant(True, types.i1))), strict=True))
        assert leave is not None
        leave()
        return carrier.flatten([context.tiles[value] for value in op.results])

    initial = carrier.flatten(operands[3:])
    return carrier.tiles(w.choose(enters, run_and_leave, lambda: initial) if leave else run(enters))


EMITTERS: dict[OpKind, Emitter] = {
    ops.if_: _if,
    ops.while_: _while,
    ops.for_: emit_for,
    ops.fence: lambda context, op: context.w.do("fence seq_cst"),
}
