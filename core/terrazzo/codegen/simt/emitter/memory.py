"""Loads, stores and atomics on global memory.

A wide access needs all of its elements to be live. Where a mask might end within a vector, such vectors are
left to a second path, which goes element by element and which most threads skip. A thread for
which a `speculation` fails leaves all its elements to a third path, in `narrow`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.coalescing import acts_once
from terrazzo.codegen.simt.emitter import narrow
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Op, OpKind, Value, ops, types

_FALSE, _TRUE = constant(False, types.i1), constant(True, types.i1)


class _Group(NamedTuple):
    """The elements that one instruction accesses."""

    pointer: Reg
    mask: Reg
    offsets: list[int]
    #: Whether some of them are live and others are not.
    partial: Reg


def _acting(context: Context, op: Op) -> Reg:
    return context.is_first(context.layout(op.operands[0]).copy_mask if acts_once(op) else 0)


def _paths(context: Context, op: Op) -> tuple[Reg, Reg]:
    """Whether the thread makes wide accesses, and whether it must make narrow ones instead."""
    acting = _acting(context, op)
    if "speculative" not in op.notes:
        return acting, _FALSE
    wide = context.all_of([acting, narrow.is_usual(context, op)])
    return wide, context.w.op(ops.xor, acting, wide)


def _factors(context: Context, mask: Value) -> Iterator[Value]:
    """The masks that `mask` is the conjunction of."""
    if (conjunction := mask.defined_by(ops.and_)) and not conjunction.notes.get("repeats"):
        for operand in conjunction.operands:
            yield from _factors(context, operand)
    else:
        yield mask


def _groups(context: Context, op: Op, acting: Reg, most: int = 16) -> list[_Group]:
    w, (pointers, *_, masks) = context.w, context.operands(op)
    layout, vector = context.layout(op.operands[0]), op.notes["vector"][: gf2.log2(most)]
    groups = []
    for first in gf2.span(gf2.bits(layout.register_mask & ~sum(vector))):
        offsets = [first | k for k in gf2.span(vector)]
        if "ragged" in op.notes:
            whole, some = _whole_and_some(context, op.operands[-1], offsets)
            whole, some = context.all_of([whole, acting]), context.all_of([some, acting])
            groups.append(_Group(pointers[first], whole, offsets, w.op(ops.xor, whole, some)))
        else:
            groups.append(_Group(pointers[first], context.all_of([masks[first], acting]), offsets, _FALSE))
    return groups


def _whole_and_some(context: Context, mask: Value, offsets: Sequence[int]) -> tuple[Reg, Reg]:
    """Whether all these elements are live, and whether any may be. Rows share the tests of their columns."""
    factors = [tuple(context.tiles[factor][k] for k in offsets) for factor in _factors(context, mask)]
    return context.all_of(map(context.all_of, factors)), context.all_of(map(context.any_of, factors))


def _is_partial(context: Context, groups: Sequence[_Group]) -> Reg:
    return context.any_of(group.partial for group in groups)


def _leftovers(context: Context, op: Op, groups: Sequence[_Group]) -> Iterator[tuple[Reg, Reg, int]]:
    w, factors = context.w, list(_factors(context, op.operands[-1]))
    for group in groups:
        for position, k in enumerate(group.offsets):
            yield (
                w.op(ops.addptr, group.pointer, constant(position, types.i64)),
                context.all_of([group.partial, *(context.tiles[factor][k] for factor in factors)]),
                k,
            )


def _load(context: Context, op: Op) -> Sequence[Tile]:
    w, others, dtype = context.w, context.tiles[op.operands[1]], op.result.dtype
    is_wide, is_narrow = _paths(context, op)
    groups = _groups(context, op, is_wide)
    words: list[Reg] = []
    seen: dict[tuple[Reg, ...], list[Reg]] = {}
    for pointer, mask, offsets, _ in groups:
        other = [others[k] for k in offsets]
        if (key := (pointer, mask, *other)) not in seen:
            seen[key] = w.load_global(op, pointer, mask, w.pack(other))
        words += seen[key]

    def as_tile(words: Sequence[Reg]) -> Tile:
        return dict(zip((k for group in groups for k in group.offsets), w.unpack(words, dtype), strict=True))

    def completed() -> list[Reg]:
        tile = as_tile(words)
        for pointer, mask, k in _leftovers(context, op, groups):
            (tile[k],) = w.unpack(w.load_global(op, pointer, mask, w.pack([tile[k]])), dtype)
        return [word for group in groups for word in w.pack([tile[k] for k in group.offsets])]

    if "ragged" in op.notes:
        words = w.choose(_is_partial(context, groups), completed, lambda: words, likely=False)
    words = w.choose(is_narrow, lambda: narrow.load(context, op, words), lambda: words, likely=False)
    return [as_tile(words)]


def _copy(context: Context, op: Op) -> None:
    if "rolled" in op.notes:
        narrow.copy_vectors(context, op)
        return
    w, layout, buffer = context.w, context.layout(op.operands[0]), Buffer.of(context, op.operands[1])
    address, (is_wide, is_narrow) = buffer.addresses(layout.threads), _paths(context, op)

    def start() -> list[Reg]:
        for pointer, mask, offsets, _ in _groups(context, op, _TRUE):
            w.copy_async(op, address(offsets[0]), pointer, len(offsets) * buffer.dtype.bytes, mask)
        return []

    w.choose(is_narrow, lambda: narrow.copy(context, op), list, likely=False)
    w.choose(is_wide, start, list)


def _store(context: Context, op: Op) -> None:
    w, values, (is_wide, is_narrow) = context.w, context.tiles[op.operands[1]], _paths(context, op)
    groups, words = _groups(context, op, is_wide), list[Reg]()
    for pointer, mask, offsets, _ in groups:
        vector = w.pack([values[k] for k in offsets])
        w.store_global(op, pointer, mask, vector)
        words += vector
    w.choose(is_narrow, lambda: narrow.store(context, op, words), list, likely=False)
    if "ragged" in op.notes:
        with w.when(_is_partial(context, groups), likely=False):
            for pointer, mask, k in _leftovers(context, op, groups):
                w.store_global(op, pointer, mask, w.pack([values[k]]))


@contextlib.contextmanager
def _sharing_fences(context: Context, op: Op, groups: Sequence[_Group]) -> Iterator[Op]:
    """Gives the op that each group is to be. An atomic that orders memory waits for all those before it,
    which a tile's need not. So they are relaxed, with one fence before them and one after."""
    w, ordering = context.w, op.attrs["ordering"]
    if ordering == "relaxed" or len(groups) == 1:
        yield op
        return
    is_live = context.any_of(group.mask for group in groups)

    def fence(side: str) -> None:
        if ordering in (side, "acq_rel"):
            with w.when(is_live):
                w.fence(side, op.attrs["scope"])

    fence("release")
    yield Op(op.kind, op.operands, op.attrs | {"ordering": "relaxed"}, span=op.span)
    fence("acquire")


def _atomic_rmw(context: Context, op: Op) -> Sequence[Tile]:
    w, values, result = context.w, context.tiles[op.operands[1]], Tile()
    groups = _groups(context, op, _acting(context, op), w.atomic_width(op))
    with _sharing_fences(context, op, groups) as each:
        for pointer, mask, offsets, _ in groups:
            olds = w.atomic_rmw(each, pointer, mask, [values[k] for k in offsets])
            result.update(zip(offsets, olds, strict=True))
    return [result]


def _atomic_cas(context: Context, op: Op) -> Sequence[Tile]:
    w, dtype, result = context.w, op.result.dtype, Tile()
    bits, groups = types.integer(dtype.bits), _groups(context, op, _acting(context, op), 1)
    with _sharing_fences(context, op, groups) as each:
        for pointer, mask, (k,), _ in groups:
            expected, value = (w.op(ops.bitcast, tile[k], dtype=bits) for tile in context.operands(op)[1:3])
            result[k] = w.op(ops.bitcast, w.atomic_cas(each, pointer, mask, expected, value), dtype=dtype)
    return [result]


EMITTERS: dict[OpKind, Emitter] = {
    ops.load: _load,
    simt.copy: _copy,
    simt.commit: lambda context, op: context.w.commit_copies(),
    simt.wait: lambda context, op: context.w.await_copies(op.attrs["pending"]),
    ops.store: _store,
    ops.atomic_rmw: _atomic_rmw,
    ops.atomic_cas: _atomic_cas,
}
