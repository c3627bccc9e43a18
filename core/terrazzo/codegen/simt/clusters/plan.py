"""Choosing the parts of each value that a block computes.

Each write is divided along an axis, and demands flow backwards from there, as layouts do: a value is computed
once for each way in which it is wanted. What is wanted whole, every block computes for itself, unless it is
a long reduction or must act only once. Those results are exchanged.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from terrazzo.codegen.simt.analysis.aliasing import joined_values
from terrazzo.codegen.simt.analysis.coalescing import acts_once
from terrazzo.codegen.simt.clusters.parts import Axis, operand_axes, part_shape
from terrazzo.ir import Block, Function, Op, Shape, Value, is_pure, ops
from terrazzo.ir.nodes import reachable, used_values
from terrazzo.passes import ACCESSES
from terrazzo.passes.dce import must_run

Part = tuple[Value, Axis]
#: Picks one of the axes that can be divided, given their tile's shape.
_Policy = Callable[[Sequence[int], Shape], int]
_POLICIES: tuple[_Policy, ...] = (
    lambda axes, shape: max(axes, key=shape.__getitem__),
    lambda axes, shape: axes[0],
    lambda axes, shape: axes[-1],
)
#: How many trips a loop is taken to make.
_TRIPS = 16
#: A dot's multiply-adds that count as one element of any other op.
_PRODUCTS_PER_ELEMENT = 32
#: The most that a block gathers from the cluster at once.
_EXCHANGE_BYTES = 32 * 1024


def best_plan(function: Function, blocks: int, threads: int, may_pair: bool = False) -> Plan | None:
    """The plan that leaves a block the least work. None if none saves any, or the kernel needs one block."""
    if not all(map(_can_share, function.body.walk())):
        return None
    plans = [Plan(function, blocks, threads, policy) for policy in _POLICIES]
    paired = [Plan(function, blocks, threads, policy, pairs=True) for policy in _POLICIES if may_pair]
    best = min(*filter(Plan.divides_dots_by_rows, paired), *plans, key=Plan.work)
    return best if best.work() < Plan(function, 1, threads, _POLICIES[0]).work() else None


def _can_share(op: Op) -> bool:
    """Prints, assertions and foreign effects count on a program being one block. So does assembly that reads
    a special register, such as `%smid`."""
    if op.kind is ops.inline_asm and "%" in op.attrs["text"]:
        return False
    if op.kind in ops.CONTROL or op.kind in (*ACCESSES, ops.barrier, ops.assume):
        return True
    return not must_run(op) and all(is_pure(inner) for region in op.regions for inner in region.ops)


def is_once(op: Op) -> bool:
    return op.kind in ACCESSES and acts_once(op)


class Plan:
    def __init__(
        self, function: Function, blocks: int, threads: int, policy: _Policy, pairs: bool = False
    ) -> None:
        #: Whether each dot becomes a `simt.paired_dot`.
        self.pairs = pairs
        self.blocks, self._body, self._threads, self._policy = blocks, function.body, threads, policy
        self._joined: dict[Value, list[Value]] = {}
        roots: list[Part] = []
        for op in function.body.walk():
            if op.kind in ops.CONTROL:
                self._joined |= joined_values(op)
                roots += [(value, None) for value in conditions(op)]
            elif is_once(op):
                roots += self.operands(op, self.own_axis(op))
            elif op.kind is ops.assume and not op.operands[0].shape:
                roots.append((op.operands[0], None))
        self._wanted: dict[Value, set[Axis]] = defaultdict(set)
        for value, axis in reachable(roots, self._sources):
            self._wanted[value].add(axis)

    def wanted(self, *values: Value) -> list[Axis]:
        """The ways in which any of `values` is wanted, the whole first."""
        axes = {axis for value in values for axis in self._wanted[value]}
        return sorted(axes, key=lambda axis: -1 if axis is None else axis)

    def divides_dots_by_rows(self) -> bool:
        dots = (op.result for op in self._body.walk() if op.kind is ops.dot)
        return all(self.wanted(result) == [len(result.shape) - 2] for result in dots)

    def own_axis(self, op: Op) -> Axis:
        """How an op that acts once is divided, or the input of a reduction whose results are wanted whole.

        With None, the first block alone makes the access, and each block makes the whole reduction.
        """
        shape = op.operands[0].shape
        axes = [axis for axis, size in enumerate(shape) if size % self.blocks == 0]
        is_short = op.kind is ops.reduce and math.prod(shape) <= self._threads
        return self._policy(axes, shape) if axes and not is_short and self.blocks > 1 else None

    def is_exchanged(self, op: Op) -> bool:
        """Whether the whole results of `op` are put together from what the blocks have found."""
        return is_once(op) or (op.kind is ops.reduce and self.own_axis(op) is not None)

    def is_cut(self, op: Op, axis: Axis) -> bool:
        """Whether this part of the results is cut from the whole."""
        if axis is None:
            return False
        return axis != self.own_axis(op) if is_once(op) else operand_axes(op, axis, self.blocks) is None

    def operands(self, op: Op, axis: Axis) -> list[Part]:
        """What `op` takes, to give its results along `axis`, or whole."""
        if axis is None:
            return [(x, self.own_axis(op) if self.is_exchanged(op) else None) for x in op.operands]
        if self.pairs and op.kind is ops.dot and axis == len(op.result.shape) - 2:
            return list(zip(op.operands, (axis, axis + 1, axis), strict=True))
        return list(zip(op.operands, operand_axes(op, axis, self.blocks) or (), strict=True))

    def _sources(self, part: Part) -> Iterable[Part]:
        (value, axis), op = part, part[0].op
        if value in self._joined or op is None:
            return [(source, axis) for source in self._joined.get(value, ())]
        if self.is_cut(op, axis):
            return [(value, None)]
        outer_scalars = itertools.islice(used_values(op), len(op.operands), None)
        return [] if is_once(op) else [*self.operands(op, axis), *((x, None) for x in outer_scalars)]

    def work(self) -> float:
        """About how many elements a block computes."""
        return self._work_in(self._body)

    def _work_in(self, block: Block) -> float:
        total = 0.0
        for op in block.ops:
            if op.kind in ops.CONTROL:
                total += sum(map(self._work_in, op.regions)) * (_TRIPS if op.kind in ops.LOOPS else 1)
            else:
                total += sum(self._work_of(op))
        return total

    def _work_of(self, op: Op) -> Iterator[float]:
        wanted = self.wanted(*op.results)
        if None in wanted and self.is_exchanged(op) and self.blocks > 1:
            is_partial = op.kind is ops.reduce and self.own_axis(op) == op.attrs["axis"]
            size = sum(x.type.bytes for x in op.results) * (self.blocks if is_partial else 1)
            yield math.inf if size > _EXCHANGE_BYTES else 0
        for axis in [self.own_axis(op)] if is_once(op) else wanted:
            operands = [] if self.is_cut(op, axis) else self.operands(op, axis)
            parts = [(x, axis) for x in op.results] + operands
            sizes = [math.prod(part_shape(x.shape, k, self.blocks)) for x, k in parts]
            depth = op.operands[0].shape[-1] / _PRODUCTS_PER_ELEMENT if op.kind is ops.dot else 0
            yield max(sizes) + sizes[0] * depth


def conditions(op: Op) -> Sequence[Value]:
    """The scalars that decide which way a branch or a loop goes."""
    return op.regions[0].results if op.kind is ops.while_ else op.operands[: 3 if op.kind is ops.for_ else 1]
