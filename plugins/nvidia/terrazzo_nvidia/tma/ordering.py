"""Keeping the program's order in global memory between TMA copies and other accesses, through any argument.

A TMA store ends in the background, and TMA sees the threads' accesses only through a proxy fence. So an
`order` goes between each access and an earlier one that it may conflict with. A TMA load is never that
earlier one, since no thread goes on until it has arrived.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from terrazzo.ir import Block, Builder, Expr, Op, Value, constant_of, ops
from terrazzo.ir.types import i1, i64, u32
from terrazzo.passes import ACCESSES

from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.pointer_walks import LONGEST

#: An earlier access and a later one.
Conflict = tuple[Op, Op]
#: With strides below this, no tensor's last address overflows.
_MODEST_STRIDE = 1 << 26


class Timeline:
    """Which ops of a function may run before which."""

    def __init__(self, body: Block) -> None:
        self.times: dict[Op, int] = {}
        #: The ops around each that may run it many times.
        self._loops: dict[Op, tuple[Op, ...]] = {}
        self._visit(body, ())

    def _visit(self, block: Block, loops: tuple[Op, ...]) -> None:
        for op in block.ops:
            self.times[op], self._loops[op] = len(self.times), loops
            for region in op.regions:
                self._visit(region, loops if op.kind is ops.if_ else (*loops, op))

    def may_precede(self, one: Op, other: Op) -> bool:
        shares_loop = any(loop in self._loops[other] for loop in self._loops[one])
        return self.times[one] < self.times[other] or shares_loop

    def before(self, pairs: Iterable[Conflict]) -> dict[Op, list[Conflict]]:
        """The pairs that may run in their order, by the op to wait before: the later one, or a loop."""
        return self._by_site(pairs, 1)

    def after(self, pairs: Iterable[Conflict]) -> dict[Op, list[Conflict]]:
        """The same pairs, by the op to wait after: the earlier one, or a loop."""
        return self._by_site(pairs, 0)

    def _by_site(self, pairs: Iterable[Conflict], side: int) -> dict[Op, list[Conflict]]:
        found = defaultdict(list)
        for pair in pairs:
            if self.may_precede(*pair):
                own = [loop for loop in self._loops[pair[side]] if loop not in self._loops[pair[1 - side]]]
                found[own[0] if own else pair[side]].append(pair)
        return found


def before_loads(body: Block, copies: Collection[Op]) -> Iterator[Conflict]:
    """The conflicts that end in a TMA load. `copies` are the accesses that TMA is to make."""
    writes = (op for op in body.walk() if op.kind in ACCESSES and op.kind.writes)
    return itertools.product(writes, (op for op in copies if op.kind is ops.load))


def around_stores(body: Block, copies: Collection[Op]) -> Iterator[Conflict]:
    """The conflicts that have a TMA store. Atomic updates of one kind may take effect in any order."""
    by_threads = [op for op in body.walk() if op.kind in ACCESSES and op not in copies]
    stores = [op for op in copies if op.kind.writes]
    for earlier, later in itertools.product(stores, stores):
        if earlier.kind is ops.store or earlier.attrs["update"] != later.attrs.get("update"):
            yield earlier, later
    yield from itertools.product(stores, by_threads)
    yield from itertools.product(by_threads, stores)


def may_overlap(b: Builder, one: Sequence[Value], other: Sequence[Value]) -> Expr:
    """A test of whether the tensors of two `tensor_map`s with these operands share any byte."""
    (first, last, is_known), (other_first, other_last, other_is_known) = _extent(b, one), _extent(b, other)
    return ~(is_known & other_is_known) | ((first < other_last) & (other_first < last))


def reach_of(b: Builder, box: Op) -> tuple[Expr, Expr, Expr] | None:
    """The `_extent` that a `load` or a `store` stays in, wherever its corner is, if there is one."""
    fallbacks = filter(None, (value.defined_by(tma.fallback) for value in box.operands))
    if (map := box.operands[0].op) is None or not all(op.attrs["in_tensor"] for op in fallbacks):
        return None
    fields = map.operands[map.kind is tma.build_tensor_map :]
    return None if constant_of(fields[2]) == LONGEST else _extent(b, fields)


def _extent(b: Builder, fields: Sequence[Value]) -> tuple[Expr, Expr, Expr]:
    """From the operands of its map, a tensor's address, the one after its end, and whether those hold."""
    base, _, *rest = (Expr(b, value) for value in fields)
    length, is_known = Expr(b, b.const(1, i64)), Expr(b, b.const(True, i1))
    for size, stride in zip(*tma.halves(rest), strict=True):
        # Both factors fit in 32 bits, or else the extent is not known.
        length += (size.maximum(1) - 1).cast(u32).cast(i64) * stride.cast(u32).cast(i64)
        is_known &= (stride >= 0) & (stride < _MODEST_STRIDE)
    return base.bitcast(i64), base.apply(ops.addptr, length).bitcast(i64), is_known
