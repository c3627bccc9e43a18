"""One buffer for each tile that a dot reads from shared memory, and everything else read from there too.

The pass `layouts` gives each use its own move. So a tile that is multiplied as it is, multiplied transposed,
and wanted in the layout of a product is written to shared memory three times, and stays in registers until
the last of them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import SCRATCH_BYTES, staging
from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.codegen.simt.layouts.swizzle import read_cost, swizzled
from terrazzo.codegen.simt.layouts.views import after_views, before_views, renamed_from
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.passes import find_users
from terrazzo.passes.dce import sweep_dead_code

#: A thread that wants so many times the elements that it has reads them faster than it shuffles them.
_MANY_COPIES = 8


class _Move(NamedTuple):
    """A `share` of a tile, or a `convert` that goes through shared memory."""

    op: Op
    #: The reshapes and permutations between the tile and the op.
    path: tuple[Op, ...]
    #: The buffer that it would use by itself, for the tile as it is before those.
    shared: SharedLayout
    #: The ops that read that buffer. A `convert` reads its own.
    readers: list[Op]

    @property
    def is_fixed(self) -> bool:
        return any(reader.kind in simt.PRODUCTS for reader in self.readers)


def merge_buffers(program: Program) -> None:
    body = program.function.body
    if program.is_frugal or not any(op.kind in simt.PRODUCTS for op in body.walk()):
        return
    users = find_users(body)
    for block in all_blocks(body):
        replacements: dict[Op, list[Op]] = {}
        for tile, moves in _find_moves(program, block, users).items():
            replacements |= _merged(program, tile, moves)
        if replacements:
            block.ops = [new for op in block.ops for new in replacements.get(op, [op])]
            program.mark_lavish()
    sweep_dead_code(body)


def _find_moves(
    program: Program, block: Block, users: dict[Value, list[Op | None]]
) -> dict[Value, list[_Move]]:
    moves = defaultdict(list)
    for op in block.ops:
        if op.kind is simt.share:
            shared, readers = simt.buffer_layout(op.result), [x for x in users[op.result] if x]
            if not all(reader.kind in (*simt.PRODUCTS, simt.fetch) for reader in readers):
                continue
        elif op.kind is simt.convert and (staged := _buffer_for(program, op)):
            shared, readers = staged, [op]
        else:
            continue
        tile, path = renamed_from(op.operands[0])
        if not program.hardware.is_bulk_loaded(tile):
            moves[tile].append(_Move(op, path, before_views(shared, path), readers))
    return moves


def _buffer_for(program: Program, convert: Op) -> SharedLayout | None:
    """The buffer that a conversion would go through in one round, unless a few shuffles will do."""
    source, target = program.layout(convert.operands[0]), program.layout(convert.result)
    unit, hardware = convert.result.dtype.bytes, program.hardware
    spreads = len(target.offsets) >= _MANY_COPIES * len(source.offsets) and hardware.async_copy_bytes
    if convert.attrs["flip"] or not (spreads or staging(source, target, 0, unit, hardware)):
        return None
    return swizzled(source, target, tuple(gf2.bits(target.register_mask)), unit, hardware)


def _merged(program: Program, tile: Value, moves: list[_Move]) -> dict[Op, list[Op]]:
    """The ops to put in place of the moves that can use one buffer."""
    main = max(moves, key=lambda move: (move.is_fixed, move.op.kind is simt.share))
    moves = [move for move in moves if _can_use(program, move, main.shared)]
    if len(moves) == 1 and not (main.op.kind is simt.convert and _may_go_by_ring(tile)):
        return {}
    buffer, replacements = None, {}
    for op, path, *_ in moves:
        e = Editor(program, op.span)
        buffer = buffer or e.buffer(simt.share, [tile], main.shared)
        view = e.viewed(buffer, path)
        e.redefine(op.result, view if op.kind is simt.share else e.fetch(view, program.layout(op.result)))
        replacements[op] = e.ops
    return replacements


def _may_go_by_ring(tile: Value) -> bool:
    """The pipeliner can copy such a load straight to its buffer, if that is an op and not scratch space."""
    load = tile.defined_by(ops.load)
    return load is not None and simt.is_zero(load.operands[1]) and tile.type.bytes <= SCRATCH_BYTES


def _can_use(program: Program, move: _Move, shared: SharedLayout) -> bool:
    """A read may cost twice as much, since the write is saved."""

    def cost(buffer: SharedLayout, reader: Op) -> float:
        layout, unit = program.layout(reader.result), reader.result.dtype.bytes
        order = reader.attrs.get("order") or gf2.bits(layout.register_mask)
        return read_cost(after_views(buffer, move.path), layout, order, unit, program.hardware)

    if shared == move.shared or move.is_fixed:
        return shared == move.shared
    return all(cost(shared, reader) <= 2 * cost(move.shared, reader) for reader in move.readers)
