"""The interface between a nest's loops and its actions. Each kind of action overrides what it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg

from terrazzo_cpu.emit.context import Index
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.vectors import TRUE
from terrazzo_cpu.schedule.steps import Action

if TYPE_CHECKING:
    from terrazzo_cpu.emit.nest import NestEmitter


class ActionEmitter:
    #: The most lanes, and the most vectors at once, that it can take.
    max_lanes = 64
    max_vectors = 4
    has_fast_body = True
    #: Whether a step may start at any column, and have any of its lanes left out.
    takes_any_lanes = False
    #: Whether it can take a band of rows side by side, before it takes what is left of each.
    takes_bands = False

    def __init__(self, loops: NestEmitter, action: Action) -> None:
        self.loops = loops
        self.context = loops.context
        self.w = loops.w
        self.action = action
        self.op = action.op

    def inputs(self, evaluator: Evaluator, at: Index) -> list[Reg]:
        return [self.w.splat(evaluator.get(value, at), evaluator.lanes) for value in self.action.inputs]

    def may_be_fast(self) -> Reg:
        return TRUE

    def begin(self) -> None: ...

    def begin_band(self, height: int) -> None: ...

    def turn_to(self, row: int) -> None:
        """The next calls of `act` are for this row of the band."""

    def end_band(self) -> None: ...

    def begin_short_rows(self) -> None:
        """Up to `end_short_rows`, each row is one fast step."""

    def end_short_rows(self, rows: Reg) -> None: ...

    def begin_row(self, row: Index) -> None: ...

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None: ...

    def end_row(self, row: Index) -> None: ...

    def end(self) -> None: ...
