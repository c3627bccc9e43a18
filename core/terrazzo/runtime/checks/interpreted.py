"""The checks in the interpreter, and the interpreter's part in explaining what compiled code has found."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from terrazzo import interpreter, ir, passes
from terrazzo.errors import LocatedError, NaNError, Span
from terrazzo.interpreter.turns import ProgramId
from terrazzo.ir import Function, Op, ops
from terrazzo.ir.numerics import Array
from terrazzo.passes.shadows import without_scalar_regions
from terrazzo.plugin import Grid
from terrazzo.runtime.checks.births import find_births
from terrazzo.runtime.checks.layout import Reply, Start
from terrazzo.runtime.checks.monitor import Run, Supervisor, native
from terrazzo.runtime.checks.plans import Arguments
from terrazzo.runtime.checks.races import program_id
from terrazzo.runtime.checks.sites import Site, drop_blind_acquires, find_sites

_OUTPUT = (ops.print_, ops.host_call)


class CheckedFunction:
    """Takes the place of `interpreter.run` for one kernel."""

    def __init__(self, function: Function, races: bool, nans: bool) -> None:
        function = drop_blind_acquires(without_scalar_regions(passes.decompose_optional_ops(function)))
        self._function = function = find_births(function) if nans else function
        self._sites = find_sites(function, [op for op in function.body.walk() if op.kind in passes.ACCESSES])
        prints = any(op.kind in _OUTPUT for op in function.body.walk())
        self._supervisor = Supervisor([*self._sites.values()], races, False, prints) if races else None

    def __call__(
        self, grid: Grid, values: Sequence[Any], extents: Sequence[Any], names: Sequence[str]
    ) -> None:
        run = functools.partial(interpreter.run, self._function, grid, values, extents)
        if self._supervisor is None:
            return run()

        def execute(watched: Run) -> None:
            observer = _Observer(watched, self._sites)
            run(programs=observer.programs(grid), observer=observer)

        types = [value.dtype.name for value in self._function.body.args]
        self._supervisor.launch(execute, grid, Arguments(values, extents, names, types))


class _Observer(interpreter.Observer):
    def __init__(self, run: Run, sites: dict[Op, Site]) -> None:
        self._run, self._sites = run, sites
        self._watched = {op: number for number, op in enumerate(sites) if run.plan.watched[number]}
        self.is_quiet, self.most_waiting = run.is_trial, run.most_waiting

    def programs(self, grid: Grid) -> Iterator[ProgramId]:
        """The interpreter asks for each just as it starts it."""
        for number in range(count := math.prod(grid)):
            if (start := native().begin(self._run.address, number)) != Start.SKIP:
                yield program_id(count - 1 - number if start == Start.MIRRORED else number, grid)

    def wait(self, give_way: Callable[[], None]) -> None:
        self._run.give_way(give_way)

    def access(self, op: Op, operands: Sequence[Array], give_way: Callable[[], None]) -> None:
        if (number := self._watched.get(op)) is None:
            return
        addresses = np.where(operands[-1], np.asarray(operands[0]), np.uint64(0))
        lanes = addresses.tobytes() + np.asarray(operands[1]).tobytes() * self._sites[op].shows_values
        while (reply := native().touch_lanes(self._run.address, number, lanes, addresses.size)) != Reply.GO:
            if reply == Reply.STOP:
                raise LocatedError("the monitor has stopped the launch", op.span)
            give_way()


def first_birth(
    function: Function, grid: Grid, arguments: Arguments, programs: Iterable[int]
) -> NaNError | None:
    """The error that these programs raise in the interpreter, if it can run them and makes a NaN too."""
    quiet = passes.rewrite(function, dict.fromkeys(_OUTPUT, lambda b, op: ()))
    try:
        ids = (program_id(number, grid) for number in programs)
        interpreter.run(find_births(quiet), grid, arguments.values, programs=ids)
    except LocatedError as error:
        return error if isinstance(error, NaNError) else None
    return None


def packed(function: Function) -> list[Any]:
    """A function for a kernel's metadata. The spans stay apart, where the cache can rename their files."""
    return [ir.to_text(function, spans=False), [op.span for op in function.body.walk()]]


def unpacked(text: str, spans: Sequence[Any]) -> Function:
    function = ir.parse(text)
    for op, span in zip(function.body.walk(), spans, strict=True):
        op.span = Span._from_json(span)
    return function
