"""The stores of a nest.

A load is a snapshot, so one that shares a nest with a store must not see what the store wrote a few vectors
earlier; and of two stores, the later must win. If a test at run time finds that they interfere, the nest
writes to scratch, and stores afterwards.
"""

from __future__ import annotations

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import ops
from terrazzo.passes import MaskBounds, Strided

from terrazzo_cpu.emit.accesses import Access
from terrazzo_cpu.emit.action import ActionEmitter
from terrazzo_cpu.emit.alias_checks import are_independent
from terrazzo_cpu.emit.context import Index
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.vectors import TRUE
from terrazzo_cpu.schedule.lane_strides import lane_stride
from terrazzo_cpu.schedule.steps import Action, Nest


class StoreEmitter(ActionEmitter):
    """Takes all of a nest's stores, since it must have every value before it stores the first."""

    takes_any_lanes = True

    def __init__(self, loops: NestEmitter, action: Action) -> None:
        super().__init__(loops, action)
        self._stores = loops.nest.stores
        self._independent = self._adjacent = TRUE
        #: Stores to every second element, each with a later one that may fill the gaps.
        self._partners: dict[Action, Action] = {}

    def may_be_fast(self) -> Reg:
        return self.w.both(self._independent, self._adjacent)

    def begin(self) -> None:
        if self.action.staging:
            self._independent = are_independent(self.loops)
        for even, odd in zip(self._stores[::2], self._stores[1::2], strict=False):
            self._pair_up(even, odd)

    def _pair_up(self, even: Action, odd: Action) -> None:
        w, scalars, (pointer, value, mask) = self.w, self.context.scalars, even.inputs
        first, second = Strided.of(pointer), Strided.of(odd.inputs[0])
        if (
            not (first and second and first.strides == second.strides)
            or value.dtype is not odd.inputs[1].dtype
        ):
            return
        spaced = (
            lane_stride(pointer, ()) == 2 and not {pointer, odd.inputs[0]} & self.loops.run_strides.keys()
        )
        if spaced and mask is odd.inputs[2] and MaskBounds.of(mask).complete and self.loops.size > 1:
            self._partners[even] = odd
            adjacent = w.op(ops.eq, w.offset(scalars[first.base], 1), scalars[second.base])
            self._adjacent = w.both(self._adjacent, adjacent)

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        if evaluator.masked_out:
            return
        w, lanes = self.w, evaluator.lanes
        values = {store: evaluator.get(store.inputs[1], at) for store in self._stores}
        masks = {store: w.both(evaluator.get(store.inputs[2], at), evaluator.valid) for store in self._stores}
        if fast or self.action.staging is None:
            partners = {even: odd for even, odd in self._partners.items() if fast and masks[even].known}
            for store in self._stores:
                if odd := partners.get(store):
                    picks = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
                    woven = w.shuffle(w.splat(values[store], lanes), picks, w.splat(values[odd], lanes))
                    w.store(Access(evaluator, store.inputs[0], at).first_address(), woven)
                elif store not in partners.values():
                    Access(evaluator, store.inputs[0], at).store(values[store], masks[store])
            return
        with w.when(self._independent, likely=True) as otherwise:
            for store in self._stores:
                pointer, strided = store.inputs[0], Strided.of(store.inputs[0])
                tested = (
                    {strided.guard}
                    if strided and strided.guard and pointer not in self.loops.run_strides
                    else set()
                )
                trusting = Evaluator(self.context, lanes, assumed=Assumptions(tested))
                Access(trusting, pointer, at).store(values[store], masks[store])
            otherwise()
            for store in self._stores:
                assert store.staging is not None
                self.context.write(
                    self.context.place(store.staging, at), values[store], lanes, evaluator.valid
                )

    def end(self) -> None:
        if self.action.staging:
            with self.w.when(self.w.op(ops.xor, self._independent, True), likely=False):
                first = self.loops.nest
                for store in self._stores:
                    nest = Nest(
                        position=first.position, block=first.block, shape=first.shape, actions=[store]
                    )
                    NestEmitter(self.context, nest, lambda _: _StagedStore, self.loops.limit).emit()


class _StagedStore(ActionEmitter):
    """Stores what a `StoreEmitter` left in scratch."""

    has_fast_body = False

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        (pointer, _, mask), staging = self.action.inputs, self.action.staging
        assert staging is not None
        value = self.context.read(staging, self.context.place(staging, at), evaluator.lanes)
        Access(evaluator, pointer, at).store(value, self.w.both(evaluator.get(mask, at), evaluator.valid))
