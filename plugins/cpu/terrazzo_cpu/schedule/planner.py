"""Decide which loop nest computes each tile, and which tiles exist in memory at all.

The planner walks backwards, so it has seen every use of a tile when it reaches the tile's op. A tile goes
into the nest of its first use, and is also kept in a buffer if a later step wants it. So every tile, a
load included, is computed exactly once, and as late as it can be. Only index arithmetic is recomputed.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from terrazzo.ir import Block, Function, Op, Shape, Type, Value, has_effects, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i64

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.own_ops import DOTS, float_atomic
from terrazzo_cpu.products import RegisterBlock
from terrazzo_cpu.schedule.borrowing import can_borrow
from terrazzo_cpu.schedule.extents import Extents
from terrazzo_cpu.schedule.lane_strides import can_share_nest, lane_stride
from terrazzo_cpu.schedule.steps import (
    Action,
    Buffer,
    Control,
    Dot,
    Nest,
    Output,
    Scalar,
    Schedule,
    Step,
    Transpose,
    dense_strides,
)
from terrazzo_cpu.schedule.thin_products import converted_load, is_loaded, may_be_thin
from terrazzo_cpu.schedule.views import MAX_DEPTH, VIEWS, find_recomputed, regroups, transposes
from terrazzo_cpu.schedule.zero_padding import depth_extent

#: Ops that run an element or a few at a time, in nests with nothing fused into them.
SERIAL = (
    ops.atomic_rmw,
    ops.atomic_cas,
    float_atomic,
    ops.histogram,
    ops.print_,
    ops.extern,
    ops.clock,
    ops.fence,
)
_FEWEST_SCATTERED, _MOST_WAITING_SUMS = 32, 1024


@dataclass(eq=False, repr=False)
class _Demand:
    """What is known of a tile's uses."""

    first: Step
    #: Whether `first` could compute the tile as it goes.
    fusable: bool
    depth: int
    #: Whether other steps use it too.
    shared: bool = False


class Planner:
    def __init__(self, chip: Chip, extents: Extents) -> None:
        self._chip = chip
        self._extents = extents
        self._schedule = Schedule()
        self._demands: dict[Value, _Demand] = {}
        self._positions = itertools.count(0, -1)
        self._owners: dict[Value, Block] = {}
        #: Right operands from outside a loop, which are packed where they are made and not in each iteration.
        self._early_panels: dict[Value, list[Buffer]] = {}
        self._loop_bodies: set[Block] = set()
        #: Loaded tiles that get a nest to themselves, so that they can be borrowed.
        self._alone: set[Value] = set()

    def plan(self, function: Function) -> Schedule:
        self._schedule.recomputed = find_recomputed(function)
        for block in all_blocks(function.body):
            self._owners.update((result, block) for op in block.ops for result in op.results)
        self._plan_block(function.body, [])
        return self._schedule

    def _buffer(self, value: Value) -> Buffer:
        """The buffer of a tile, which asking for obliges its op to fill."""
        if value not in self._schedule.buffers:
            self._schedule.buffers[value] = Buffer(value.type, self._owners[value])
        return self._schedule.buffers[value]

    def _demand(self, value: Value, step: Step, fusable: bool = False, depth: int = 0) -> None:
        if not value.shape:
            return
        known = self._demands.get(value)
        if known is not None and known.first is step:
            known.fusable &= fusable
            known.depth = max(known.depth, depth)
        elif known is None or step.position < known.first.position:
            self._demands[value] = _Demand(step, fusable, depth, shared=known is not None)
        else:
            known.shared = True

    def _demand_buffer(self, value: Value, step: Step, fusable: bool = False) -> Buffer:
        self._demand(value, step, fusable)
        return self._buffer(value)

    def _add(self, kind: type[Step], block: Block, **fields: object) -> Step:
        step = kind(position=next(self._positions), block=block, **fields)  # type: ignore[arg-type]
        self._schedule.steps[block].append(step)
        return step

    def _nest(self, block: Block, shape: Shape, **fields: object) -> Nest:
        nest = self._add(Nest, block, shape=shape, **fields)
        assert isinstance(nest, Nest)
        return nest

    def _copy(self, block: Block, value: Value, buffer: Buffer, origin: int = 0) -> None:
        """Add a step that writes `value` to a buffer other than its own."""
        op = value.op
        unused = value not in self._demands and value not in self._schedule.recomputed
        if buffer.panel and op is not None and unused and transposes(op):
            self._transpose(block, op, buffer)
        else:
            self._demand(
                value, self._nest(block, value.shape, outputs=[Output(value, buffer, origin)]), fusable=True
            )

    def _transpose(self, block: Block, op: Op, target: Buffer) -> None:
        (source,) = op.operands
        fields = {"moved": op.result, "source": self._buffer(source), "output": Output(op.result, target)}
        step = self._add(Transpose, block, **fields)
        self._demand(source, step)

    def _plan_block(self, block: Block, destinations: list[Buffer | None]) -> None:
        """`destinations` are the buffers that the block's results must end up in."""
        steps = self._schedule.steps[block] = []
        # Carried tiles change together, so each passes through a buffer of its own. Most of these copies
        # turn out not to be needed: see `in_place`.
        pairs = [
            (v, Buffer(v.type, block), to) for v, to in zip(block.results, destinations, strict=False) if to
        ]
        for value, staged, destination in pairs:
            carrier = Value(value.type)
            self._schedule.buffers[carrier] = staged
            self._nest(block, value.shape, outputs=[Output(carrier, destination)])
        for value, staged, _ in reversed(pairs):
            self._copy(block, value, staged)
        next_write = None
        for op in reversed(block.ops):
            for result in op.results:
                for panels in self._early_panels.pop(result, ()):
                    self._copy(block, result, panels)
            self._plan_op(block, op, next_write)
            if op.kind is not ops.assume and has_effects(op):
                next_write = next(step for step in reversed(steps) if _runs(step, op))
        steps.reverse()

    def _plan_op(self, block: Block, op: Op, next_write: Step | None) -> None:
        if op.kind is ops.patch:
            self._plan_block(op.regions[0], [])
        if op.kind in (ops.reduce, ops.scan):
            for inner in op.regions[0].ops:
                if inner.kind is ops.patch:
                    self._plan_block(inner.regions[0], [])
        if op.kind in ops.CONTROL:
            self._plan_control(block, op)
        elif op.kind in DOTS:
            self._plan_dot(block, op)
        elif op.kind is ops.concat:
            buffer, axis = self._buffer(op.result), op.attrs["axis"]
            starts = itertools.accumulate((part.shape[axis] for part in op.operands), initial=0)
            for part, start in zip(op.operands, starts, strict=False):
                self._copy(block, part, buffer, start * dense_strides(op.result.shape)[axis])
        elif op.kind is ops.print_ and op.operands:
            for number in reversed(range(len(op.operands))):
                self._plan_action(block, op, op.operands[number : number + 1], number)
        elif op.kind.writes or op.kind in (ops.reduce, ops.scan, ops.histogram):
            self._plan_action(block, op, op.operands)
        elif not op.result.shape:
            step = self._add(Scalar, block, op=op)
            for operand in op.operands:
                self._demand(operand, step)
        elif op.result in self._demands:
            self._plan_tile(block, op, next_write)

    def _plan_action(self, block: Block, op: Op, inputs: tuple[Value, ...], operand: int = 0) -> None:
        action = Action(op, inputs, operand)
        nest = self._nest(block, inputs[0].shape if inputs else (), actions=[action])
        if action.scans_rows:
            nest.computed.update(dict.fromkeys(op.results))
            nest.outputs += [Output(result, self._buffer(result)) for result in op.results]
        elif self._scatters_sums(op):
            slots = min(1 << inputs[0].type.size.bit_length() - 1, _MOST_WAITING_SUMS)
            action.staging = Buffer(Type(i64, (3, slots)), block)
            nest.writes.append(action.staging)
        else:
            nest.writes += [self._buffer(result) for result in op.results if result.shape]
        # A store with a constant stride may be put off past its nest, and then needs its address again.
        may_wait = op.kind is ops.store and lane_stride(inputs[0], self._schedule.recomputed) is not None
        for position, value in enumerate(inputs):
            self._demand(value, nest, fusable=op.kind not in SERIAL and not (may_wait and position != 1))

    def _scatters_sums(self, op: Op) -> bool:
        """Narrow floats are left out, since their sum would depend much on which lanes met."""
        if op.kind not in (ops.atomic_rmw, float_atomic) or op.attrs["update"] != "add":
            return False
        is_many = op.result.type.size >= _FEWEST_SCATTERED and op.result.dtype.bits >= 32
        is_scattered = is_many and lane_stride(op.operands[0], self._schedule.recomputed) in (None, 0)
        return is_scattered and op.result not in self._demands and op.result not in self._schedule.buffers

    def _plan_control(self, block: Block, op: Op) -> None:
        self._loop_bodies.update(op.regions if op.kind is not ops.if_ else ())
        carried = [self._buffer(result) if result.shape else None for result in op.results]
        for region in op.regions:
            for arg, buffer in zip(reversed(region.args), reversed(carried), strict=False):
                if buffer:
                    self._schedule.buffers[arg] = buffer
        for region in reversed(op.regions):
            self._plan_block(region, [] if op.kind is ops.while_ and region is op.regions[0] else carried)
        self._add(Control, block, op=op)
        if op.kind is not ops.if_:
            for initial, buffer in zip(reversed(op.operands), reversed(carried), strict=False):
                if buffer:
                    self._copy(block, initial, buffer)

    def _plan_dot(self, block: Block, op: Op) -> None:
        left, right, acc = op.operands
        order = tuple(range(len(left.shape)))
        # The left operand is read one scalar at a time, so its order in memory is free.
        if op.kind is ops.dot and (permute := left.defined_by(ops.permute)):
            (left,), order = permute.operands, permute.attrs["order"]
        home = self._owners.get(right, block)
        panels = Buffer(right.type, home, panel=RegisterBlock.choose(self._chip, op.result.type).columns)
        step = self._add(Dot, block, op=op, left=self._buffer(left), left_order=order, panels=panels)
        step.writes.append(self._buffer(op.result))
        self._demand(left, step)
        self._demand(acc, step)
        assert isinstance(step, Dot)
        step.depth = depth_extent(op)
        is_streamed = home is block and block in self._loop_bodies and is_loaded(right)
        step.may_be_thin = is_streamed and may_be_thin(op, self._chip, self._extents.bounds_rows(op.result))
        if home is block and op.kind is ops.dot and (load := converted_load(right)) and can_borrow(load):
            self._alone.add(load.result)
        if home is block:
            self._copy(block, right, panels)
        else:
            self._early_panels.setdefault(right, []).append(panels)

    def _plan_tile(self, block: Block, op: Op, next_write: Step | None) -> None:
        value, demand = op.result, self._demands[op.result]
        kept = value in self._schedule.buffers
        if value in self._schedule.recomputed:
            step = demand.first
            if kept:
                step = self._nest(block, value.shape, outputs=[Output(value, self._buffer(value))])
            self._demand_operands(op, step, fusable=False, depth=0)
            return
        if transposes(op):
            self._transpose(block, op, self._buffer(value))
            return
        nest, depth = demand.first, demand.depth + 1
        fused = demand.fusable and nest.block is block and depth < MAX_DEPTH and value not in self._alone
        fused = fused and (op.kind is not ops.load or self._may_sink(op, nest, next_write))
        if not (fused and isinstance(nest, Nest)):
            nest, depth, kept = self._nest(block, value.shape), 0, True
        if kept or demand.shared:
            nest.outputs.append(Output(value, self._buffer(value)))
        nest.computed[value] = None
        self._demand_operands(op, nest, fusable=op.kind not in VIEWS, depth=depth)

    def _may_sink(self, load: Op, step: Step, next_write: Step | None) -> bool:
        """Whether a load may wait for `step`. It is a snapshot, so it cannot pass a write."""
        if load.attrs["volatile"]:
            return False
        if next_write is None or step.position < next_write.position:
            return True
        if step is not next_write or not isinstance(step, Nest) or not step.stores:
            return False
        return can_share_nest(load, step.stores[0].op, self._schedule.recomputed)

    def _demand_operands(self, op: Op, step: Step, fusable: bool, depth: int) -> None:
        for position, operand in enumerate(op.operands):
            if operand.shape and position == 0 and (op.kind is ops.gather or regroups(op)):
                self._demand_buffer(operand, step)
            else:
                self._demand(operand, step, fusable, depth)


def _runs(step: Step, op: Op) -> bool:
    if isinstance(step, Nest):
        return any(action.op is op for action in step.actions)
    return isinstance(step, Control) and step.op is op
