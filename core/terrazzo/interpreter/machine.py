"""The machine that applies each op's meaning, one program after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from terrazzo.errors import LocatedError
from terrazzo.interpreter.memory import Extent, Fault, Memory, OutOfBoundsError
from terrazzo.interpreter.pointers import element, origin_of, result_origin, with_origin
from terrazzo.interpreter.turns import MOST_WAITING, ProgramId, Turns
from terrazzo.ir import Block, DType, Function, Op, Value, is_pure, numerics, ops
from terrazzo.ir.numerics import Array, Number
from terrazzo.passes import ACCESSES, may_wait

#: An op, and its meaning as a function from operands to results.
_Step = tuple[Op, Callable[[list[Array]], Sequence[Array]]]
#: The trips after which a loop that watches memory is taken to be waiting for another program.
_TRIPS_BEFORE_WAITING = 32


class Observer(Protocol):
    """Follows a launch. One program runs at a time, and any of these may raise to end the launch."""

    #: Whether to leave out printing and breakpoints.
    is_quiet: bool
    #: While more programs than this wait, no other starts.
    most_waiting: int

    def access(self, op: Op, operands: Sequence[Array], give_way: Callable[[], None]) -> None:
        """The running program is about to make this access, which is in bounds."""

    def wait(self, give_way: Callable[[], None]) -> None:
        """The running program waits. This must call `give_way`, which returns at the program's next turn."""


def run(
    function: Function,
    grid: Sequence[int],
    args: Sequence[Number],
    extents: Sequence[Extent | None] | None = None,
    *,
    programs: Iterable[ProgramId] | None = None,
    observer: Observer | None = None,
) -> None:
    """Run every program of `grid`, with axis 0 changing fastest. One that waits gives way to the others.

    `args` has an address for each pointer parameter and a number for each other. `extents` has, for each
    parameter, None or the bytes that it may reach; any other access raises `OutOfBoundsError`.
    `programs` picks which programs run, and their order.
    """
    names = [parameter.name for parameter in function.parameters]
    extents = [None] * len(names) if extents is None else extents
    if not len(args) == len(extents) == len(names):
        raise TypeError(f"{function.name} takes {names}, not {len(args)} values and {len(extents)} extents")
    x, y, z = (*grid, 1, 1)[:3]
    with np.errstate(all="ignore"):
        arrays = [numerics.to_array(arg, v.dtype) for arg, v in zip(args, function.body.args, strict=True)]
        for k, value in enumerate(function.body.args):
            if value.dtype.is_pointer:
                arrays[k] = with_origin(arrays[k], k + 1)
    memory = Memory(names, extents)
    idle: list[_Interpreter] = []

    def run_program(program_id: ProgramId) -> None:
        machine = (
            idle.pop() if idle else _Interpreter((x, y, z), memory, function.body.args, give_way, observer)
        )
        machine.program_id = program_id
        with np.errstate(all="ignore"):
            machine.run(function.body, arrays)
        idle.append(machine)

    everyone = ((i, j, k) for k in range(z) for j in range(y) for i in range(x))
    most_waiting = observer.most_waiting if observer else MOST_WAITING
    turns = Turns(iter(everyone if programs is None else programs), run_program, most_waiting)
    give_way = functools.partial(observer.wait, turns.give_way) if observer else turns.give_way
    try:
        turns.run()
    except LocatedError as error:  # the error shows the kernel's lines; our frames would add nothing
        raise error.with_traceback(None) from None


class _Interpreter:
    """The `Machine` for one program at a time."""

    def __init__(
        self,
        grid: tuple[int, int, int],
        memory: Memory,
        parameters: Sequence[Value],
        give_way: Callable[[], None],
        observer: Observer | None,
    ) -> None:
        self.grid = grid
        self.program_id = 0, 0, 0
        self._memory = memory
        self._give_way = give_way
        self._observer = observer
        #: For the body of each loop that may be waiting, the trips since the loop began.
        self._trips: dict[Block, int] = {}
        self._arrays: dict[Value, Array] = {}
        #: The values that are the same throughout the launch. Their ops run once.
        self._invariant = set(parameters)
        self._steps: dict[Block, list[_Step]] = {}
        self._runs_on_arrays = functools.cache(_runs_on_arrays)
        #: The element for which a region over scalars is running.
        self._lane: tuple[int, ...] = ()

    def run(self, block: Block, args: Sequence[Array]) -> list[Array]:
        arrays = self._arrays
        arrays.update(zip(block.args, args, strict=True))
        if block in self._trips:
            self._trips[block] += 1
            if self._trips[block] > _TRIPS_BEFORE_WAITING:
                self._give_way()
        steps = self._steps.get(block)
        if steps is None:
            steps = self._plan(block)
        try:
            for op, apply in steps:
                for value, array in zip(op.results, apply([arrays[v] for v in op.operands]), strict=True):
                    arrays[value] = array
        except Fault as fault:
            raise self._out_of_bounds(op, fault) from None
        return [arrays[value] for value in block.results]

    def run_lanes(self, block: Block, args: Sequence[Array]) -> list[Array]:
        shape = np.shape(args[0])
        if self._runs_on_arrays(block):
            return [r if np.shape(r) == shape else np.broadcast_to(r, shape) for r in self.run(block, args)]
        results = [np.empty(shape, numerics.numpy_dtype(value.dtype)) for value in block.results]
        origins = {k: np.empty(shape, int) for k, value in enumerate(block.results) if value.dtype.is_pointer}
        outer = self._lane
        for lane in np.ndindex(shape):
            self._lane = outer + lane
            for k, scalar in enumerate(self.run(block, [element(arg, lane) for arg in args])):
                results[k][lane] = scalar
                if k in origins:
                    origins[k][lane] = origin_of(scalar)
        self._lane = outer
        return [with_origin(tile, origins[k]) if k in origins else tile for k, tile in enumerate(results)]

    def read(self, addresses: Array, mask: Array, dtype: DType) -> Array:
        return self._memory.read(addresses, mask, numerics.numpy_dtype(dtype))

    def write(self, addresses: Array, mask: Array, values: Array) -> None:
        self._memory.write(addresses, mask, values)

    def _plan(self, block: Block) -> list[_Step]:
        """Run the invariant ops of `block`, and return the others."""
        steps = self._steps[block] = []
        for op in block.ops:
            apply = self._meaning(op)
            if op.kind.needs_machine or not is_pure(op) or not self._invariant.issuperset(op.operands):
                steps.append((op, apply))
            else:
                self._invariant.update(op.results)
                results = apply([self._arrays[value] for value in op.operands])
                self._arrays.update(zip(op.results, results, strict=True))
        return steps

    def _meaning(self, op: Op) -> Callable[[list[Array]], Sequence[Array]]:
        evaluate: Any = functools.partial(op.kind.evaluate, op, machine=self)
        if self._observer and op.kind in ACCESSES:
            return functools.partial(self._run_observed, self._observer, op, evaluate)
        if self._observer and self._observer.is_quiet and op.kind in (ops.print_, ops.host_call):
            return lambda operands: ()
        if may_wait(op):
            return functools.partial(self._run_waiting_loop, op.regions[1], evaluate)
        if op.kind.needs_machine or not any(value.dtype.is_pointer for value in op.operands):
            return evaluate
        gives_pointers = [value.dtype.is_pointer for value in op.results] == [True]

        def tracking_origins(operands: list[Array]) -> Sequence[Array]:
            results = evaluate([np.asarray(operand) for operand in operands])
            return [with_origin(results[0], result_origin(op, operands))] if gives_pointers else results

        return tracking_origins

    def _run_observed(
        self, observer: Observer, op: Op, evaluate: Any, operands: list[Array]
    ) -> Sequence[Array]:
        self._memory.check(operands[0], operands[-1], op.operands[1].dtype.bytes, op.kind.writes)
        observer.access(op, operands, self._give_way)
        return evaluate(operands)

    def _run_waiting_loop(self, body: Block, evaluate: Any, operands: list[Array]) -> Sequence[Array]:
        self._trips[body] = 0
        return evaluate(operands)

    def _out_of_bounds(self, op: Op, fault: Fault) -> OutOfBoundsError:
        lane = self._lane + fault.lane
        return OutOfBoundsError._at(op.kind.name, self.program_id, lane, fault.problem, op.span)


def _runs_on_arrays(block: Block) -> bool:
    """Whether a region over scalars gives every lane's results when its arguments are whole arrays."""
    varying = set(block.args)
    for op in block.ops:
        if op.kind is ops.assert_ or op.kind is ops.assume:
            continue
        if op.regions or not is_pure(op):
            return False
        if not varying.isdisjoint(op.operands):
            if not op.kind.elementwise:
                return False
            varying.update(op.results)
    return not any(value.dtype.is_pointer for value in block.results)
