"""Atomics. Those on integers go one element at a time, and those on floats up to sixteen bytes at a time."""

from __future__ import annotations

from terrazzo.codegen.llvm import Reg, Variable, constant
from terrazzo.ir import Op, ops
from terrazzo.ir.types import i1, i64

from terrazzo_cpu.emit.accesses import Access
from terrazzo_cpu.emit.context import Context, Index
from terrazzo_cpu.emit.effects import SerialEmitter
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.vectors import TRUE, VectorWriter
from terrazzo_cpu.own_ops import float_atomic
from terrazzo_cpu.schedule.lane_strides import lane_stride
from terrazzo_cpu.schedule.steps import Action

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}
#: The most that any of the chips compares and swaps at once.
_WIDEST_BYTES = 16


class AtomicEmitter(SerialEmitter):
    """A compare-and-swap costs the same at any width, so aligned neighbours of a float share one."""

    def __init__(self, loops: NestEmitter, action: Action) -> None:
        super().__init__(loops, action)
        pointer, value, *_ = action.inputs
        may_be_row = pointer.shape and lane_stride(pointer, self.context.schedule.recomputed) in (1, None)
        if self.op.kind is float_atomic and may_be_row:
            self.max_lanes = _WIDEST_BYTES // value.dtype.bytes

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w, lanes, (pointers, *values, mask) = self.w, evaluator.lanes, self.inputs(evaluator, at)
        mask = w.splat(w.both(mask, evaluator.valid), lanes)
        old = w.variable(values[0].dtype, lanes, constant(0, values[0].dtype))
        if lanes == 1:
            with w.when(mask):
                old.set(self.update_one(pointers, *values))
        else:
            self._update_together(
                *Access(evaluator, self.action.inputs[0], at).as_row(), pointers, values[0], mask, old
            )
        self.set_result(at, old.get(), evaluator.valid)

    def update_one(self, pointer: Reg, *values: Reg) -> Reg:
        if self.op.kind is ops.atomic_cas:
            return _compare_and_swap(self.w, pointer, values[0], values[1], self.op.attrs["ordering"])[0]
        return update(self.context, self.op, pointer, *values)

    def _update_together(
        self, consecutive: Reg, first: Reg, pointers: Reg, values: Reg, mask: Reg, old: Variable
    ) -> None:
        w = self.w
        misalignment = w.op(
            ops.and_, w.op(ops.bitcast, first, dtype=i64), values.lanes * values.dtype.bytes - 1
        )
        with w.when(w.both(consecutive, w.op(ops.eq, misalignment, 0), w.all_of(mask))) as otherwise:
            old.set(update(self.context, self.op, first, values))
            otherwise()
            addresses, each = w.spill(pointers), w.spill(values)
            with w.each_lane(mask) as lane:
                w.store(
                    w.offset(old.address, lane), self.update_one(w.pick(addresses, lane), w.pick(each, lane))
                )


def update(context: Context, op: Op, pointer: Reg, value: Reg) -> Reg:
    """Returns what was there."""
    w, name, ordering = context.w, op.attrs["update"], op.attrs["ordering"]
    if op.kind is ops.atomic_rmw:
        name = "u" * (name in ("min", "max") and not value.dtype.is_signed) + name
        return w.emit(value.dtype, 1, f"atomicrmw {name} {pointer}, {value} {_ORDERINGS[ordering]}")
    # The first guess may be torn, which the swap then finds.
    seen, pending = w.spill(w.load(pointer, value.lanes, volatile=True)), w.spill(TRUE)
    with w.repeat(pending.get):
        (new,) = context.combine(op, [guess := seen.get()], [value])
        found, swapped = _compare_and_swap(w, pointer, guess, new, ordering)
        seen.set(found)
        pending.set(w.op(ops.xor, swapped, True))
    return seen.get()


def _compare_and_swap(
    w: VectorWriter, pointer: Reg, expected: Reg, new: Reg, ordering: str
) -> tuple[Reg, Reg]:
    """What was there, and whether it had the expected bits."""
    bits, on_success = f"i{expected.dtype.bits * expected.lanes}", _ORDERINGS[ordering]
    on_failure = {"release": "monotonic", "acq_rel": "acquire"}.get(on_success, on_success)
    words = (f"{bits} {w.emit(i64, 1, f'bitcast {reg} to {bits}').ref}" for reg in (expected, new))
    pair = w.emit(i64, 1, f"cmpxchg {pointer}, {', '.join(words)} {on_success} {on_failure}").ref
    found, swapped = (w.emit(i1, 1, f"extractvalue {{{bits}, i1}} {pair}, {k}") for k in range(2))
    return w.emit(expected.dtype, expected.lanes, f"bitcast {bits} {found.ref} to {expected.type}"), swapped
