"""Choosing layouts.

Accesses and dots are *anchors*: they have a layout of their own, and it flows forwards to what is computed
from them, as that value's *home*. A value that no anchor reaches, such as index arithmetic or a broadcast,
is *free*. Demands flow backwards, and a free value is computed once for each layout that it is wanted in.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.broadcasts import broadcast_vectors, wanted_in_copies
from terrazzo.codegen.simt.analysis.coalescing import Coalescing
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.hooks import DotPlan
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import ScanBits
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits, axis_mask
from terrazzo.codegen.simt.layouts.reductions import folded, for_free_operands
from terrazzo.codegen.simt.layouts.views import VIEWS, view_of
from terrazzo.codegen.simt.mma import MatrixPlan, plan_matrix, plan_scaled, scalar_layout
from terrazzo.ir import Block, Function, Op, Shape, Value, is_pure, ops
from terrazzo.ir.nodes import used_values
from terrazzo.passes import ACCESSES, find_users

_ARBITRARY, _COALESCED, _MATRIX = range(3)
#: Layouts go round loops this many times at most. Any that have not settled by then cost a conversion.
_ROUNDS = 4
#: A free value that is wanted in more layouts than this is converted to the rest.
_MOST_COPIES = 6
#: Beside dots, whose barriers a conversion can share, a thread reads a small tile in at most so many loads.
_MOST_SMALL_LOADS = 2
#: In instructions: what a conversion costs beside those that move its elements.
_BARRIER_COST = 32


class Home(NamedTuple):
    layout: Layout
    #: Where two homes meet, the stronger one wins.
    strength: int


class Assignment:
    def __init__(self, function: Function, hardware: Hardware, coalescing: Coalescing) -> None:
        self.hardware = hardware
        self._coalescing = coalescing
        self._chained = _chained_shapes(function)
        self._load_layouts = {
            load: layout
            for planner in hardware.dot_planners
            for load, layout in planner.load_layouts(function, coalescing, hardware).items()
        }
        self._in_copies = wanted_in_copies(function)
        self._vectors = broadcast_vectors(function)
        stores = (op for op in function.body.walk() if op.kind is ops.store)
        self._store_layouts = dict.fromkeys(map(coalescing.layout, stores))
        self._depths = _depth_bits(function)
        self._homes: dict[Value, Home] = {}
        #: By size, the last layout that an access led to. An op on free values will probably meet it.
        self._latest: dict[int, Layout] = {}
        #: The home of each result of a loop or a branch, and of the arguments that go with it.
        self._joins: dict[Value, Home] = {}
        self._settled = True
        #: The layout in which each op that is not free runs.
        self._anchored: dict[Op, Layout] = {}
        self._wanted: dict[Value, dict[Layout, None]] = defaultdict(dict)
        self.plans: dict[Op, MatrixPlan | DotPlan] = {}

        for _ in range(_ROUNDS):
            self._settled = True
            self._flow(function.body)
            if self._settled:
                break
        self._widened = self._find_widened(function.body) if self.plans else set()
        joins = [op for op in function.body.walk() if op.kind in ops.CONTROL]
        if any(x.type.size > 1 and x not in self._joins for op in joins for x in op.results):
            self._demand(function.body, ())
            for op in joins:
                self._settle_by_demand(op)
            self._wanted.clear()
            self._flow(function.body)
        self._demand(function.body, ())

    def plain(self, size: int) -> Layout:
        return Layout.dealt(size, gf2.bits(size - 1), self.hardware.lane_bits, self.hardware.warp_bits)

    def home(self, value: Value) -> Layout:
        """Where `value` is found without a conversion."""
        return self._homes[value].layout if value in self._homes else self.plain(value.type.size)

    def carried(self, op: Op) -> list[Layout]:
        return [self._joins[x].layout if x in self._joins else self.plain(x.type.size) for x in op.results]

    def divides(self, reduction: Op) -> bool:
        """Whether the lanes divide the reduction's results among them, instead of each holding all."""
        return reduction.results[0] not in self._in_copies

    def stored_factors(self, dot: Op) -> list[Value]:
        """The values to put in shared memory for a dot's factors: perhaps those before a widening cast.

        A narrow factor reorders K, which is not worth it if the other then loses `load_matrices`.
        """
        stored = [self._unwidened(factor, -1 - which) for which, factor in enumerate(dot.operands[:2])]
        mixed = stored[0].dtype.bytes != stored[1].dtype.bytes
        return list(dot.operands[:2]) if mixed and self.hardware.loads_matrices else stored

    def _unwidened(self, factor: Value, depth_axis: int) -> Value:
        """The operand of a widening cast, if each thread has whole words of it along K."""
        cast = factor.defined_by(ops.cast)
        if cast is None or (home := self._homes.get(cast.operands[0])) is None:
            return factor
        source = cast.operands[0]
        held = source.dtype.bytes << home.layout.held_run(axis_bits(factor.shape, depth_axis))
        narrower = 8 <= source.dtype.bits < factor.dtype.bits and cast.attrs["rounding"] == "rtne"
        return source if narrower and held >= 4 and home.strength != _MATRIX else factor

    def runs_in(self, op: Op) -> list[Layout]:
        """The layout of each copy of `op` that the program needs."""
        if op in self._anchored:
            return [self._anchored[op]]
        layouts = list(self._wanted[op.result])[:_MOST_COPIES]
        if op.kind is ops.load and self.plans and any(self._is_laborious(op, x) for x in layouts):
            return [self._coalescing.layout(op)]
        return layouts

    def _is_laborious(self, load: Op, layout: Layout) -> bool:
        """Whether to convert a small tile after all. The columns of a product are many to each thread."""
        return len(layout.offsets) >> len(self._coalescing.vector(load, layout)) > _MOST_SMALL_LOADS

    def operand_layouts(self, op: Op, layout: Layout) -> list[Layout]:
        """Where the copy of `op` that runs in `layout` wants its operands."""
        if op.kind in VIEWS:
            return [layout.mapped(view_of(op).matrix, op.operands[0].type.size)] * len(op.operands)
        if op.kind in simt.PRODUCTS:
            plan = self.plans.get(op)
            if isinstance(plan, MatrixPlan):
                return [plan.a.layout, plan.b.layout, layout, *(each.layout for each in plan.scales)]
            wanted = map(plan.register_layout, range(len(op.operands))) if plan else (None, None, layout)
            return [x or self.home(value) for x, value in zip(wanted, op.operands, strict=True)]
        if op.kind is ops.gather:
            return [self.home(op.operands[0]), layout]
        if op.kind is ops.print_ or op.kind is simt.print_corner:
            return list(map(self.home, op.operands))
        if unit := self.hardware.bulk_copy(op):
            indices = {x: unit.index_layout(x.type, self.hardware) for x in op.operands[2:] if x.shape}
            return [indices.get(x) or (layout if x.shape else self.home(x)) for x in op.operands]
        return [layout if x.type.size == layout.size else self.home(x) for x in op.operands]

    # Forwards

    def _flow(self, block: Block) -> None:
        for op in block.ops:
            if op.kind in ops.CONTROL:
                self._flow_through(op)
            elif (home := self._place(op)) is not None:
                self._anchored[op] = home.layout
                for value in op.results:
                    self._house(value, self._result_home(op, value, home))

    def _house(self, value: Value, home: Home | None) -> None:
        if home is not None and value.type.size > 1:
            self._homes[value] = home
            if home.strength == _COALESCED:
                self._latest[value.type.size] = home.layout

    def _best(self, values: Iterable[Value]) -> Home | None:
        def rank(home: Home) -> tuple[int, int, bool]:
            return home.strength, -len(home.layout.offsets), home.layout in self._store_layouts

        return max((self._homes[value] for value in values if value in self._homes), key=rank, default=None)

    def _flow_through(self, op: Op) -> None:
        initial = op.operands[len(op.operands) - len(op.results) :] if op.kind is not ops.if_ else ()
        for result, value in zip(op.results, initial, strict=False):
            if result not in self._joins and value in self._homes:
                self._joins[result] = self._homes[value]
        for region in op.regions:
            for arg, result in zip(reversed(region.args), reversed(op.results), strict=False):
                self._house(arg, self._joins.get(result))
            self._flow(region)
        yielding = op.regions if op.kind is ops.if_ else op.regions[-1:]
        for k, result in enumerate(op.results):
            old, new = self._joins.get(result), self._best(region.results[k] for region in yielding)
            if new is not None and new != old and (old is None or new.strength >= old.strength):
                self._joins[result] = new
                self._settled &= op.kind is ops.if_
            self._house(result, self._joins.get(result))

    def _settle_by_demand(self, op: Op) -> None:
        for k, result in enumerate(op.results):
            if result not in self._joins:
                args = [region.args[k - len(op.results)] for region in op.regions if region.args]
                wanted = [layout for value in (*args, result) for layout in self._wanted[value]]
                self._joins[result] = Home(wanted[0] if wanted else self.plain(result.type.size), _ARBITRARY)

    def _place(self, op: Op) -> Home | None:
        """Where `op` runs, or None if it is free."""
        kind = op.kind
        if kind is ops.const or kind is ops.iota or kind is ops.broadcast:
            return None
        if kind in VIEWS:
            return self._place_view(op)
        if kind in ACCESSES:
            return self._place_access(op)
        if kind in simt.PRODUCTS:
            return self._place_dot(op)
        unit = self.hardware.bulk_copy(op)
        if unit and kind is unit.load:
            return Home(self._by_vectors(op.result), _ARBITRARY)
        if unit:
            return self._best(op.operands[1:2]) or Home(self._by_vectors(op.operands[1]), _ARBITRARY)
        operands = op.operands[1:] if kind is ops.gather else op.operands
        home = self._best(operands)
        if (
            (kind.elementwise or kind is ops.hint)
            and len(op.results) == 1
            and not (kind.reads or kind.writes)
        ):
            return home
        size = (operands or op.results)[0].type.size if operands or op.results else 1
        if kind is ops.scan:
            return self._place_scan(op, home)
        if kind is ops.reduce and home is None and size not in self._latest and len(operands[0].shape) > 1:
            self._latest[size] = for_free_operands(op, self._vectors[op.operands[0].shape], self.hardware)
        return home or Home(self._latest.get(size) or self.plain(size), _ARBITRARY)

    def _place_scan(self, scan: Op, home: Home | None) -> Home:
        """Where its operands are, unless another layout saves more than the conversions cost."""
        tile, hardware = scan.operands[0], self.hardware
        size, axis = tile.type.size, axis_bits(tile.shape, scan.attrs["axis"])
        held = max(gf2.log2(size) - hardware.lane_bits - hardware.warp_bits, 0)
        others = [bit for bit in gf2.bits(size - 1) if bit not in axis]
        order = [*axis[held:], *others[max(held - len(axis), 0) :]]
        in_runs = Layout.dealt(size, order, hardware.lane_bits, hardware.warp_bits)
        current = home.layout if home else self._latest.get(size)
        stored = [layout for layout in self._store_layouts if layout.size == size]

        def cost(layout: Layout) -> float:
            if (bits := ScanBits.of(layout, axis)) is None:
                return math.inf
            conversions = (layout != (current or layout)) + (layout not in (stored or [current or layout]))
            return bits.cost(layout) + conversions * (_BARRIER_COST + len(layout.offsets))

        best = min([*filter(None, [current]), *stored, in_runs], key=cost)
        return home if home and best == current else Home(best, _ARBITRARY)

    def _by_vectors(self, tile: Value) -> Layout:
        hardware, bits = self.hardware, gf2.bits(tile.type.size - 1)
        spare = max(len(bits) - hardware.lane_bits - hardware.warp_bits, 0)
        held = min(gf2.log2(hardware.vector_bytes // tile.dtype.bytes), spare)
        return Layout.dealt(tile.type.size, bits[held:], hardware.lane_bits, hardware.warp_bits)

    def _result_home(self, op: Op, result: Value, home: Home) -> Home:
        layout, size = home.layout, result.type.size
        if op.kind is ops.reduce:
            axis = axis_mask(op.operands[0].shape, op.attrs["axis"])
            return Home(folded(layout, axis, self.divides(op)), home.strength)
        return (
            home
            if size == layout.size and op.kind is not ops.histogram
            else Home(self.plain(size), _ARBITRARY)
        )

    def _place_view(self, op: Op) -> Home | None:
        if (home := self._best(op.operands)) is None:
            return None
        old = home.layout
        new = old.mapped(view_of(op).inverse(old.size), op.result.type.size)
        # Threads whose bit a slice takes away share out what is left, instead of holding copies.
        spare = gf2.bits(new.register_mask)
        threads = [
            y or (spare.pop() if x and spare else 0) for x, y in zip(old.threads, new.threads, strict=True)
        ]
        return Home(Layout.dealt(new.size, threads, len(old.lanes), len(old.warps)), home.strength)

    def _place_access(self, op: Op) -> Home | None:
        if op in self._load_layouts:
            return Home(self._load_layouts[op], _COALESCED)
        home, coalescing = self._best(op.operands[1:-1]) or self._best(op.operands), self._coalescing
        if home is None:
            # Reading a small tile again, from the cache, is cheaper than converting it.
            small = op.operands[0].type.size <= self.hardware.threads
            if op.kind is ops.load and small and not op.attrs["volatile"]:
                return None
        elif coalescing.suits(op, home.layout):
            return home
        elif home.strength == _MATRIX and op.kind is ops.store:
            return Home(coalescing.layout(op, alone=True), _COALESCED)  # it is converted in any case
        # Where no instruction transposes, a thread that holds neighbours along K can do it as it writes.
        transposes = self.hardware.transposes(op.operands[1].dtype.bytes)
        depth = self._depths.get(op.results[0], ()) if op.kind is ops.load and not transposes else ()
        return Home(coalescing.layout(op, depth), _COALESCED)

    def _place_dot(self, op: Op) -> Home:
        a = self._homes.get(op.operands[0])
        held = a.layout if a is not None and a.strength == _MATRIX else None
        facts = op, self.hardware, op.result.shape in self._chained, held
        for planner in self.hardware.dot_planners:
            if (own := planner.plan(*facts)) and (layout := own.register_layout(2)):
                self.plans[op] = own
                return Home(layout, _MATRIX)
        stored_bytes = min(x.dtype.bytes for x in self.stored_factors(op))
        if plan := plan_matrix(*facts, stored_bytes) if op.kind is ops.dot else plan_scaled(*facts[:3]):
            self.plans[op] = plan
            return Home(plan.c.layout, _MATRIX)
        return Home(scalar_layout(op, self.hardware), _MATRIX)

    # Backwards

    def _want(self, values: Iterable[Value], layouts: Iterable[Layout | None]) -> None:
        for value, layout in zip(values, layouts, strict=False):
            if layout is not None:
                self._wanted[value][layout] = None

    def _follow_product(self, op: Op) -> None:
        """Work on a widened tile moves to the product that it is for, so the narrow tile is converted."""
        if op in self._widened and op.result in self._homes and len(self._wanted[op.result]) == 1:
            (wanted,), home = self._wanted[op.result], self._homes[op.result]
            is_product = any(self._anchored[dot] == wanted for dot in self.plans)
            if is_product and home.strength != _MATRIX and len(wanted.offsets) <= len(home.layout.offsets):
                self._anchored[op] = wanted

    def _find_widened(self, body: Block) -> set[Op]:
        """The casts to a wider type, and the ops that go on from one alone, with only free values."""
        users, found = find_users(body), set()
        for op in (x for x in self._anchored if x.kind.elementwise and is_pure(x) and len(x.results) == 1):
            source, *others = [x for x in op.operands if x in self._homes] or [op.result]
            widens = op.kind is ops.cast and 8 <= source.dtype.bits < op.result.dtype.bits
            if widens or (source.op in found and not others and len(users[source]) == 1):
                found.add(op)
        return found

    def _demand(self, block: Block, yields: Sequence[Layout | None]) -> None:
        self._want(block.results, yields)
        scalar = self.plain(1)
        for op in reversed(block.ops):
            if op.kind in ops.CONTROL:
                known = zip(op.results, self.carried(op), strict=True)
                carried = [layout if x in self._joins or layout.size == 1 else None for x, layout in known]
                for region in op.regions:
                    is_condition = op.kind is ops.while_ and region is op.regions[0]
                    self._demand(region, [scalar] if is_condition else carried)
                controls = 1 if op.kind is ops.if_ else len(op.operands) - len(carried)
                self._want(op.operands, [*[scalar] * controls, *carried])
                continue
            self._follow_product(op)
            for layout in self.runs_in(op):
                self._want(op.operands, self.operand_layouts(op, layout))
            # The op's regions work on scalars, and may take some from outside.
            self._want(itertools.islice(used_values(op), len(op.operands), None), itertools.repeat(scalar))


def _depth_bits(function: Function) -> dict[Value, Sequence[int]]:
    """For the tiles that a factor of a dot is made from, element by element, the index bits that become K."""
    depths: dict[Value, Sequence[int]] = {}
    for op in reversed(list(function.body.walk())):
        if op.kind in simt.PRODUCTS:
            depths.update((x, axis_bits(x.shape, -1 - which)) for which, x in enumerate(op.operands[:2]))
        elif len(op.results) == 1 and (bits := depths.get(op.result)):
            if op.kind is ops.permute or op.kind is ops.reshape:
                depths[op.operands[0]] = [gf2.apply(view_of(op).matrix, bit) for bit in bits]
            elif op.kind.elementwise:
                depths.update(dict.fromkeys(op.operands, bits))
    return depths


def _chained_shapes(function: Function) -> set[Shape]:
    """The shapes of products that feed another product, and of those that they feed."""
    sources: dict[Value, frozenset[Shape]] = {}
    chained: set[Shape] = set()
    for op in function.body.walk():
        if op.kind in simt.PRODUCTS:
            if feeding := sources.get(op.operands[0]):
                chained |= feeding | {op.result.shape}
            sources[op.result] = frozenset([op.result.shape])
        elif found := [sources[value] for value in op.operands if value in sources]:
            sources.update(dict.fromkeys(op.results, frozenset().union(*found)))
    return chained
