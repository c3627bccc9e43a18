"""Accesses that seldom run: the general path of a speculative one (see `speculation`), and a long refetch.

Each is a rolled loop that works out each address from the number of its trip. So it is short, and none of
its work can be moved out to where it would hold registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.analysis.speculation import DIVISIONS, formula_of, is_formula
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.codegen.simt.emitter.division import divide
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.views import VIEWS, view_of
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.types import i32


def is_usual(context: Context, access: Op) -> Reg:
    """Whether the thread may make wide accesses."""
    w, tests = context.w, []
    for op in formula_of(access).ops:
        if "presumed" in op.notes:
            dividends, divisors = (dict.fromkeys(tile.values()) for tile in context.operands(op))
            tests += [w.op(ops.le, 0, x) for x in dividends] + [w.op(ops.ne, x, 0) for x in divisors]
    return context.all_of(tests)


class Elements:
    """One element of any tile of a formula. Each bit of `counter` sets an index bit, as `bits` says."""

    def __init__(self, context: Context, counter: Reg) -> None:
        self._context, self._counter = context, counter
        self._known: dict[tuple[Value, tuple[int, ...], int], Reg] = {}

    def of(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        if (value, bits, first) not in self._known:
            self._known[value, bits, first] = self._compute(value, bits, first)
        return self._known[value, bits, first]

    def _compute(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        context, w, op = self._context, self._context.w, value.op
        if op is None or not is_formula(op):
            return self._held(value, bits, first)
        if op.kind is ops.iota:
            return self._index(value, bits, first)
        if op.kind in VIEWS:
            view = view_of(op)
            first, *moved = (gf2.apply(view.matrix, bit) for bit in (first, *bits))
            return self.of(op.operands[0], tuple(moved), first | view.start)
        operands = [self.of(x, bits, first) for x in op.operands]
        return (
            divide(context, op.kind, *operands)
            if op.kind in DIVISIONS
            else w.op(op.kind, *operands, **op.attrs)
        )

    def _index(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        context, w = self._context, self._context.w
        start = w.op(ops.add, context.of_thread(context.layout(value).threads), first)
        return w.op(ops.add, start, context.linear(bits, self._counter))

    def _held(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        w, tile = self._context.w, self._context.tiles[value]
        choices = [tile[first | k] for k in gf2.span(filter(None, bits))]
        for k in (k for k, bit in enumerate(bits) if bit):
            clear = w.op(ops.eq, w.op(ops.and_, self._counter, 1 << k), 0)
            choices = [
                w.op(ops.select, clear, *pair) for pair in zip(choices[::2], choices[1::2], strict=True)
            ]
        return choices[0]


def _order(context: Context, op: Op) -> tuple[int, ...]:
    """The index bits of a thread's elements, in the order of the wide path's words."""
    held = gf2.bits(context.layout(op.operands[0]).register_mask)
    return tuple(dict.fromkeys([*op.notes["vector"], *held]))


def _each_element(
    context: Context, op: Op, words: Sequence[Reg], visit: Callable[[Reg, Reg, Reg], Reg]
) -> list[Reg]:
    """Replace each element of `words` by `visit(pointer, mask, element)`.

    Registers cannot be indexed, so each trip takes an element from the front and puts one at the back.
    """
    w, dtype, order = context.w, op.operands[1].dtype, _order(context, op)
    taken = max(dtype.bytes // 4, 1)

    def trip(state: list[Reg]) -> list[Reg]:
        number, *rest = state
        at = Elements(context, number)
        pointer, mask = (at.of(op.operands[n], order, 0) for n in (0, -1))
        last = w.pack([visit(pointer, mask, w.unpack(rest[:taken], dtype)[0])])
        if last[0].dtype.bits == rest[0].dtype.bits:
            return [w.op(ops.add, number, 1), *rest[taken:], *last]
        shift = constant(8 * dtype.bytes, rest[0].dtype)
        pairs = itertools.pairwise([*rest, w.cast(last[0], shift.dtype)])
        return [
            w.op(ops.add, number, 1),
            *(w.intrinsic("fshr", upper, lower, shift) for lower, upper in pairs),
        ]

    initial = [constant(0, i32), *words]
    return w.loop(initial, lambda state: w.op(ops.lt, state[0], 1 << len(order)), trip, rolled=True)[1:]


def load(context: Context, op: Op, others: Sequence[Reg]) -> list[Reg]:
    w = context.w

    def visit(pointer: Reg, mask: Reg, other: Reg) -> Reg:
        return w.unpack(w.load_global(op, pointer, mask, w.pack([other])), other.dtype)[0]

    return _each_element(context, op, others, visit)


def store(context: Context, op: Op, words: Sequence[Reg]) -> list[Reg]:
    def visit(pointer: Reg, mask: Reg, value: Reg) -> Reg:
        context.w.store_global(op, pointer, mask, context.w.pack([value]))
        return value

    _each_element(context, op, words, visit)
    return []


def _copy_each(
    context: Context, op: Op, bits: tuple[int, ...], move: Callable[[str, Reg, Reg], None]
) -> None:
    """Write `move(address, pointer, mask)` for each setting of these index bits."""
    w, buffer = context.w, Buffer.of(context, op.operands[1])
    threads = context.layout(op.operands[0]).threads

    def trip(state: list[Reg]) -> list[Reg]:
        at = Elements(context, state[0])
        pointer, mask = (at.of(op.operands[n], bits, 0) for n in (0, -1))
        move(buffer.addresses(threads, (state[0], bits))(0), pointer, mask)
        return [w.op(ops.add, state[0], 1)]

    w.loop([constant(0, i32)], lambda state: w.op(ops.lt, state[0], 1 << len(bits)), trip, rolled=True)


def copy(context: Context, op: Op) -> list[Reg]:
    """A `simt.copy` that goes through registers, and so is complete well before its `wait`."""
    w, zero = context.w, context.w.pack([constant(0, op.operands[1].dtype)])
    as_load = Op(ops.load, op.operands, ops.load.complete(dict(op.attrs)), (), op.span)

    def move(address: str, pointer: Reg, mask: Reg) -> None:
        w.store_shared(address, w.load_global(as_load, pointer, mask, zero))

    _copy_each(context, op, _order(context, op), move)
    return []


def copy_vectors(context: Context, op: Op) -> None:
    """A `simt.copy` that has the note `rolled`: as wide as ever, but with one vector in each trip."""
    width = len(op.notes["vector"])

    def move(address: str, pointer: Reg, mask: Reg) -> None:
        context.w.copy_async(op, address, pointer, op.operands[1].dtype.bytes << width, mask)

    _copy_each(context, op, _order(context, op)[width:], move)
