"""Which of the accesses through a `simt.window` TMA can make. The others stay as they are.

What is not proven of alignments, signs and overflows is tested at run time, and leads to a `fallback`.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo import passes
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.alignment import analyse_scalars
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.views import renamed_from
from terrazzo.codegen.simt.passes.padding import padded
from terrazzo.ir import Block, Builder, Expr, Function, Op, Type, Value, constant_of, ops
from terrazzo.ir.types import Kind, i1, i32, i64
from terrazzo.passes import ACCESSES, Copier, copy_function

from terrazzo_nvidia.chips import Chip
from terrazzo_nvidia.swizzle_modes import PERIOD
from terrazzo_nvidia.tensor_maps import ALIGNMENT, STRIDE_LIMIT
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma import ordering, rows
from terrazzo_nvidia.tma.fallback import box_fallback, pointer_fallback

#: The sizes of a box. A larger one would not fit in shared memory.
_BOX_BYTES = range(128, 128 * 1024 + 1)


class _Tensor(NamedTuple):
    #: The operands of its `tensor_map`.
    fields: tuple[Value, ...]
    tile: Type
    #: Whether it is gathered or scattered. One map serves any number of rows, so `tile` has the fewest.
    by_rows: bool

    @staticmethod
    def of(access: Op) -> _Tensor:
        tile, corner = access.operands[1].type, _corner(access)
        fields = _window(access).operands[1 : -len(corner)]
        if corner[0].shape:
            return _Tensor(fields, Type(tile.dtype, (PERIOD, tile.shape[1])), True)
        return _Tensor(fields, tile, False)


def fits_a_box(tile: Type) -> bool:
    has_rows = tile.shape[-1] * tile.dtype.bytes >= ALIGNMENT
    return has_rows and tile.shape == padded(tile.shape) and tile.bytes in _BOX_BYTES


def is_argument(function: Function, fields: Sequence[Value]) -> bool:
    """Whether these are the fields of a descriptor that was made on the host."""
    (base, pads, *rest), args = fields, function.body.args
    return any(
        [base, *rest[:-1], args[each.strides[-1]], pads] == args[each.span]
        and function.parameters[each.base].divisibility >= ALIGNMENT
        for each in function.descriptors
    )


@dataclass
class _Uses:
    accesses: list[Op] = field(default_factory=list)
    #: The ops before which the tensor's map is made: accesses, or loops around them.
    sites: set[Op] = field(default_factory=set)
    varies_in_loop: bool = False


@dataclass
class _Scope:
    #: The old values that the block has defined so far.
    values: set[Value]
    maps: dict[_Tensor, Value] = field(default_factory=dict)
    #: The time of its last `order` for all threads.
    ordered: int | None = None


def select_copies(chip: Chip, function: Function, hardware: Hardware) -> Function:
    if not any(op.kind is simt.window for op in function.body.walk()):
        return function
    function = passes.hoist_invariants(passes.remove_dead_code(function))
    choice = _Choice(function, chip, hardware)
    return passes.remove_dead_code(copy_function(function, lambda b: _Rewriter(b, function, choice)))


class _Choice:
    def __init__(self, function: Function, chip: Chip, hardware: Hardware) -> None:
        self._function, self._facts = function, analyse_scalars(function)
        self._chip, self._hardware = chip, hardware
        self._uses: dict[_Tensor, _Uses] = defaultdict(_Uses)
        self._visit(function.body, [], {})
        self.chosen = {tensor: uses for tensor, uses in self._uses.items() if self._suits(tensor, uses)}

    def _visit(self, block: Block, around: list[Op], levels: dict[Value, int]) -> None:
        """`levels` has the number of ops around each value."""
        levels.update(dict.fromkeys(block.args, len(around)))
        for op in block.ops:
            levels.update(dict.fromkeys(op.results, len(around)))
            for region in op.regions:
                self._visit(region, [*around, op], levels)
            if op.kind in ACCESSES and op.operands[0].defined_by(simt.window):
                tensor = _Tensor.of(op)
                uses, level = self._uses[tensor], max(levels[value] for value in tensor.fields)
                loops, invariant = (
                    [x for x in xs if x.kind is not ops.if_] for xs in (around, around[level:])
                )
                uses.accesses.append(op)
                uses.sites.add(invariant[0] if invariant else op)
                uses.varies_in_loop |= bool(loops) and not invariant

    def _suits(self, tensor: _Tensor, uses: _Uses) -> bool:
        (base, pads, *rest), tile = tensor.fields, tensor.tile
        strides, unit = tma.halves(rest)[1], tile.dtype.bytes
        if not fits_a_box(tile) or uses.varies_in_loop:
            return False
        if tensor.by_rows and not all(self._suits_rows(x, tensor) for x in uses.accesses):
            return False
        steps = map(constant_of, [*strides[:-1], *(_corner(x)[-1] for x in uses.accesses)])
        if any(step and step * unit % ALIGNMENT for step in steps):
            return False
        if is_argument(self._function, tensor.fields):
            return True
        if any(self._function.body.args[each.base] is base for each in self._function.descriptors):
            return False  # the launch has found that it does not suit
        if constant_of(strides[-1]) != 1 or (tile.dtype.kind is Kind.FLOAT8 and constant_of(pads) != 0):
            return False
        # A descriptor's author promises alignment. Plain pointers may lack it, and are then best left alone.
        return not any(_proviso(x) and self.doubtful_alignments(x, tensor) for x in uses.accesses)

    def _suits_rows(self, access: Op, tensor: _Tensor) -> bool:
        """A gather or a scatter has no fallback, so nothing may be left to test."""
        tile, chip = access.operands[1].type, self._chip
        if access.kind.writes and self.may_straddle(_corner(access)[1], tile.shape[1]):
            return False
        if self.doubtful_alignments(access, tensor) or self.doubtful_strides(tensor):
            return False
        has_instruction = chip.scatters_rows if access.kind.writes else chip.gathers_rows
        return has_instruction and fits_a_box(tile) and rows.can_copy(tile, self._hardware)

    def is_swizzled(self, tensor: _Tensor) -> bool:
        """Not the boxes of a product's scales, which `tcgen05.cp` reads as they lie in global memory."""
        if tensor.by_rows or not self._chip.has_tensor_memory:
            return True
        return not all(
            op.kind is ops.load and op.result in self._scales for op in self._uses[tensor].accesses
        )

    @functools.cached_property
    def _scales(self) -> set[Value]:
        products = (op for op in self._function.body.walk() if op.kind is ops.dot_scaled)
        return {renamed_from(scale)[0] for op in products for scale in op.operands[3:]}

    def doubtful_alignments(self, access: Op, tensor: _Tensor) -> list[tuple[Value, int]]:
        """The address and the offsets that might be misaligned, each with what it must be a multiple of."""
        (base, _, *rest), elements = tensor.fields, ALIGNMENT // tensor.tile.dtype.bytes
        needs = [(_corner(access)[-1], elements)]
        if not is_argument(self._function, tensor.fields):
            needs += [(base, ALIGNMENT), *((stride, elements) for stride in tma.halves(rest)[1][:-1])]
        return [(value, divisor) for value, divisor in needs if self._facts[value].divisor < divisor]

    def doubtful_strides(self, tensor: _Tensor) -> list[Value]:
        """The strides that a tensor map might not hold. One that is a size is negative only if unused."""
        if is_argument(self._function, tensor.fields):
            return []
        sizes, strides = tma.halves(tensor.fields[2:])
        narrow = {x: source for x in strides if (source := _as_i32(x))}
        fit = {x for x, source in narrow.items() if source in sizes or self._is_natural(source)}
        limit = STRIDE_LIMIT // tensor.tile.dtype.bytes
        fit |= {x for x in strides if (number := constant_of(x)) is not None and 0 <= number < limit}
        return [x for x in strides[:-1] if x not in fit]

    def may_straddle(self, coordinate: Value, size: int) -> bool:
        """Whether a box may begin before the start of an axis, and end after it."""
        return self._facts[coordinate].divisor < size and not self._is_natural(coordinate)

    def _is_natural(self, value: Value) -> bool:
        return self._facts[value].limit is not None


class _Rewriter(Copier):
    def __init__(self, builder: Builder, function: Function, choice: _Choice) -> None:
        super().__init__(builder)
        self._function, self._choice = function, choice
        self._tensors = {access: tensor for tensor, uses in choice.chosen.items() for access in uses.accesses}
        self._timeline = ordering.Timeline(function.body)
        self._before = self._timeline.before(ordering.around_stores(function.body, self._tensors))
        # A loop's loads are many, and what they wait for may be in a branch that is seldom taken.
        self._after = self._timeline.after(ordering.before_loads(function.body, self._tensors))
        self._branches = {x for op in function.body.walk() if op.kind is ops.if_ for x in op.regions}
        #: The blocks around the op being copied.
        self._scopes: list[_Scope] = []

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        # A branch runs at most once after the `order` around it, and a loop's body many times.
        ordered = self._scopes[-1].ordered if block in self._branches else None
        self._scopes.append(_Scope(set(block.args), ordered=ordered))
        if block is self._function.body:
            self.copies.update(zip(block.args, args, strict=True))
            for tensor in self._choice.chosen:
                if is_argument(self._function, tensor.fields):
                    self._map(tensor)
        results = super().inline(block, args)
        self._scopes.pop()
        return results

    def copy_op(self, op: Op) -> Sequence[Value]:
        scope, times, pairs = self._scopes[-1], self._timeline.times, self._before.get(op, [])
        if (since := scope.ordered) is not None:
            pairs = [pair for pair in pairs if since <= times[pair[0]] < times[op]]
        if pairs and self._order(pairs, loads=False):
            scope.ordered = times[op]
        results = self._copy(op)
        scope.values.update(op.results)
        if op in self._after:
            self._order(self._after[op], loads=True)
        return results

    def _copy(self, op: Op) -> Sequence[Value]:
        for tensor, uses in self._choice.chosen.items():
            if op in uses.sites:
                self._map(tensor)
        if op.kind in (simt.window, tma.provided, tma.vetted):
            return self.lookup(op.operands[:1])
        if op in self._tensors:
            return self._access(op, self._tensors[op])
        if not (self._tensors and op.kind is ops.barrier):
            return super().copy_op(op)
        # Assembly or a volatile load may rely on the barrier to order this program's accesses with another's.
        for kind in (tma.flush, ops.barrier, tma.flush):
            self.b.create(kind, ())
        return ()

    def _order(self, pairs: Sequence[ordering.Conflict], loads: bool) -> bool:
        """Add an `order`. Returns whether it covers threads' accesses, which have no extents to test."""
        b, threads = self.b, not all(op in self._tensors for pair in pairs for op in pair)
        condition = b.const(True, i1) if threads else _any(b, (self._overlap(*pair) for pair in pairs)).value
        warps = not threads and any(self._tensors[op].by_rows for pair in pairs for op in pair)
        b.create(tma.order, [condition], threads=threads, loads=loads, warps=warps)
        return threads

    def _overlap(self, one: Op, other: Op) -> Expr:
        tensors = self._tensors[one], self._tensors[other]
        is_made = all(any(x in scope.values for scope in self._scopes) for t in tensors for x in t.fields)
        if tensors[0] == tensors[1] or not is_made or _proviso(one) or _proviso(other):
            return Expr(self.b, self.b.const(True, i1))
        return ordering.may_overlap(self.b, *map(self._fields, tensors))

    def _fields(self, tensor: _Tensor) -> list[Value]:
        return [*self.lookup(tensor.fields[:-1]), self.b.const(1, i64)]

    def _map(self, tensor: _Tensor) -> Value:
        for scope in self._scopes:
            if tensor in scope.maps:
                return scope.maps[tensor]
        made = self.b.emit(
            tma.tensor_map,
            *self._fields(tensor),
            block=tensor.tile.shape,
            by_rows=tensor.by_rows,
            swizzled=self._choice.is_swizzled(tensor),
        )
        return self._scopes[-1].maps.setdefault(tensor, made)

    def _access(self, op: Op, tensor: _Tensor) -> Sequence[Value]:
        b, (pointers, value, mask) = self.b, self.lookup(op.operands)
        corner = [_narrowed(b, x) for x in self.lookup(_corner(op))]
        if _window(op).operands[0].defined_by(tma.vetted):
            return [b.emit(tma.load, self._map(tensor), b.const(False, i1), *corner, tile=tensor.tile)]
        other = value if op.kind is ops.load else b.const(0, value.dtype)
        needed = _any(b, () if tensor.by_rows else self._obstacles(op, tensor))
        if _proviso(op):
            general = pointer_fallback(needed, pointers, other, mask)
        else:
            general = box_fallback(needed, self._fields(tensor), corner, other, pointers.shape)
        if not is_argument(self._function, tensor.fields):
            # A map cannot be empty, so it is given one element, which no box then reaches.
            sizes = [Expr(b, size) for size in self.lookup(tensor.fields[2:][: len(corner)])]
            has_elements, axis = functools.reduce(Expr.minimum, sizes) > 0, int(tensor.by_rows)
            corner[axis] = has_elements.where(corner[axis], tma.OUTSIDE).value
        if op.kind is ops.load:
            return [b.emit(tma.load, self._map(tensor), general, *corner, tile=value.type)]
        operands = [self._map(tensor), value, general, *corner]
        b.create(tma.store, operands, update=op.attrs.get("update", ""))
        return [value][: len(op.results)]  # a descriptor's atomic gives the kernel no result

    def _obstacles(self, access: Op, tensor: _Tensor) -> Iterable[Expr]:
        """The conditions under which TMA would fault, or would not do what `access` does."""

        def new(value: Value) -> Expr:
            return Expr(self.b, *self.lookup([value]))

        for stride in map(new, self._choice.doubtful_strides(tensor)):
            yield (stride < 0) | (stride >= STRIDE_LIMIT // tensor.tile.dtype.bytes)
        for value, divisor in self._choice.doubtful_alignments(access, tensor):
            number = new(value).bitcast(i64) if value.dtype.is_pointer else new(value)
            yield (number & divisor - 1).ne(0)
        if condition := _proviso(access):
            yield ~new(condition)
        for coordinate, size in zip(_corner(access), tensor.tile.shape, strict=True):
            if access.kind.writes and self._choice.may_straddle(coordinate, size):
                yield (new(coordinate) < 0) & (new(coordinate) > -size)


def _any(b: Builder, conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, conditions, Expr(b, b.const(False, i1)))


def _window(access: Op) -> Op:
    assert access.operands[0].op is not None
    return access.operands[0].op


def _corner(access: Op) -> Sequence[Value]:
    return _window(access).operands[-len(access.operands[0].shape) :]


def _proviso(access: Op) -> Value | None:
    provided = _window(access).operands[0].defined_by(tma.provided)
    return provided.operands[1] if provided else None


def _as_i32(value: Value) -> Value | None:
    cast = value.defined_by(ops.cast)
    return cast.operands[0] if cast and cast.operands[0].dtype is i32 else None


def _narrowed(b: Builder, coordinate: Value) -> Value:
    """The coordinate as an i32. Sizes are i32s too, so one that does not fit lies outside the tensor."""
    if coordinate.shape:  # each element's row, of which one column is enough
        column = b.emit(ops.slice_, coordinate, axis=1, start=0, size=1)
        coordinate = b.cast(b.reshape(column, coordinate.shape[:1]), i64)
    if narrow := _as_i32(coordinate):
        return narrow
    wide = Expr(b, coordinate)
    return wide.cast(i32).cast(i64).eq(wide).where(wide.cast(i32), tma.OUTSIDE).value
