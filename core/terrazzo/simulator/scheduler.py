"""Running one program's threads: together while they agree, and in turns where they do not.

Threads at the same place form a strand, which runs each instruction for all of them at once. A strand that
must wait for others is set aside, so warps may run far apart, as producers and consumers do.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from terrazzo.simulator.block import Until, Waiting
from terrazzo.simulator.code import Code, Edge, Registers, Stretch
from terrazzo.simulator.faults import DivergenceError
from terrazzo.simulator.flow import Rank
from terrazzo.simulator.operands import Key
from terrazzo.simulator.values import Array, Value, choose

#: After this many atomic or volatile accesses, a loop may be waiting for another warp or program.
_POLLS_PER_TURN = 64


class _Waiter(NamedTuple):
    threads: Array
    site: str
    code: Code
    model: Waiting
    is_ready: Callable[[], bool]


class Scheduler:
    def __init__(self, entry: Stretch, registers: Registers) -> None:
        self.block = registers.block
        self._registers = registers
        self._ready: dict[Rank, tuple[Stretch, Array]] = {entry.rank: (entry, self.block.active)}
        self._spinning: list[tuple[Rank, Stretch, Array]] = []
        self._waiters: list[_Waiter] = []
        self._starting: list[Array] = []

    def run(self) -> bool:
        """Run until every thread has ended, and return True, or until it is another program's turn."""
        block = self.block
        block.polls = 0
        while self._spinning:
            self._enqueue(*self._spinning.pop())
        while True:
            self._wake()
            if not self._ready:
                break
            stretch, block.active = self._next_strand()
            if not self._execute(stretch.code):
                return False
        if self._waiters and not self._spinning:
            block.site = self._waiters[0].site
            waiting = np.count_nonzero(self._waiters[0].threads)
            test = self._waiters[0].is_ready
            reason = test.reason() if isinstance(test, Until) else "at a barrier that the others never reach"
            raise DivergenceError(f"{waiting} of the {block.threads} threads wait {reason}")
        return not self._spinning

    def _next_strand(self) -> tuple[Stretch, Array]:
        """While some lanes of a warp wait, the others stay where they are, unless nothing else can run."""
        block = self.block
        if self._waiters:
            waiting = np.logical_or.reduce([waiter.threads for waiter in self._waiters])
            held = block.by_warp(waiting).any(axis=1)[block.warp]
            for rank, (stretch, threads) in sorted(self._ready.items()):
                if (free := threads & ~held).any():
                    del self._ready[rank]
                    if (threads & held).any():
                        self._ready[rank] = stretch, threads & held
                    return stretch, free
        return self._ready.pop(min(self._ready))

    def _alone(self) -> bool:
        """Whether no other thread will read a register again, so that all its rows may be replaced."""
        return not (self._ready or self._waiters or self._spinning or self._starting)

    def _assign(self, key: Key, value: Value) -> None:
        old = self._registers.get(key)
        kept = old is not None and value is not None and not self._alone()
        self._registers[key] = choose(self.block.active, value, old) if kept else value

    def _execute(self, code: Code) -> bool:
        registers = self._registers
        if self._alone():
            for key, step in code.steps:
                registers[key] = step(registers)
        else:
            for key, step in code.steps:
                value = step(registers)
                if key is not None:
                    self._assign(key, value)
        if not code.wait:
            return self._leave(code)
        if not code.wait_operands and self.block.cluster.size == 1:
            return self._resume(code, code.wait[1](registers))
        self._starting = self._by_operands(code.wait_operands)
        while self._starting:
            self.block.active = self._starting.pop()
            self._resume(code, code.wait[1](registers))
        return True

    def _by_operands(self, keys: Sequence[Key]) -> list[Array]:
        """Warps that wait for different things, or in different blocks, must not wait for each other."""
        block, groups = self.block, collections.defaultdict(list)
        lanes = block.by_warp(block.active)
        operands = [value for key in keys if type(value := self._registers[key]) is np.ndarray]
        operands.append(block.cluster.rank)
        for warp in np.flatnonzero(lanes.any(axis=1)).tolist():
            own = slice(warp * block.warp_size, (warp + 1) * block.warp_size)
            groups[b"".join([value[own][lanes[warp]].tobytes() for value in operands])].append(warp)
        if len(groups) == 1:
            return [block.active]
        return [block.active & np.isin(block.warp, warps) for warps in groups.values()]

    def _resume(self, code: Code, model: Waiting) -> bool:
        assert code.wait is not None
        try:
            is_ready = next(model)
        except StopIteration as stop:
            if code.wait[0] is not None:
                self._assign(code.wait[0], stop.value)
            return self._leave(code)
        self._waiters.append(_Waiter(self.block.active, self.block.site, code, model, is_ready))
        return True

    def _wake(self) -> None:
        while (index := next((i for i, w in enumerate(self._waiters) if w.is_ready()), None)) is not None:
            waiter = self._waiters.pop(index)
            self.block.active, self.block.site = waiter.threads, waiter.site
            self._resume(waiter.code, waiter.model)

    def _leave(self, code: Code) -> bool:
        """Send the strand's threads along their edges. False if the program's turn is over."""
        block, registers = self.block, self._registers
        remaining, taken = block.active, []
        for edge, condition in code.exits:
            threads = remaining if condition is None else remaining & condition(registers)
            if count := np.count_nonzero(threads):
                taken.append((edge, threads, [registers[key] for key in edge.sources]))
                if count == np.count_nonzero(remaining):
                    break
                remaining = remaining & ~threads
        if len(taken) == 1 and self._alone():
            registers.update(zip(taken[0][0].destinations, taken[0][2], strict=True))
        else:
            for edge, threads, moved in taken:
                for key, value in zip(edge.destinations, moved, strict=True):
                    registers[key] = choose(threads, value, registers[key]) if key in registers else value
        return all([self._follow(edge, threads) for edge, threads, _ in taken])  # noqa: C419

    def _follow(self, edge: Edge, threads: Array) -> bool:
        if edge.target is None:
            self.block.exited |= threads
            return True
        spins = edge.loops_back and self.block.polls >= _POLLS_PER_TURN
        if spins and not (self.block.by_warp(threads).sum(axis=1) % self.block.warp_size).any():
            self._spinning.append((edge.rank, edge.target, threads))
            self.block.polls = 0
            return True
        # Part of a warp is never set aside: the rest of it would run on alone.
        self._enqueue(edge.rank, edge.target, threads)
        return not spins

    def _enqueue(self, rank: Rank, stretch: Stretch, threads: Array) -> None:
        self._ready[rank] = stretch, (threads | self._ready[rank][1] if rank in self._ready else threads)
