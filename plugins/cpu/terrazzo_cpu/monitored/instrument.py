"""Make a kernel report to the monitor, which it finds through three more parameters.

| Parameter | Points to |
|---|---|
| `monitor` | The `Monitor` |
| `watched` | A byte for each site, which is 0 if this launch has no need to report it |
| `lanes` | This thread's room for the addresses of one access, and after them its values |
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from terrazzo import passes
from terrazzo.ir import Block, Builder, Expr, Function, Op, Parameter, Type, Value, constant_of, ops
from terrazzo.ir.types import i1, i32, i64, pointer_to, u8
from terrazzo.passes import Strided
from terrazzo.runtime.checks.layout import Reply, Start
from terrazzo.runtime.checks.sites import Site, find_sites

from terrazzo_cpu.checked.instrument import PROBE
from terrazzo_cpu.passes.boxes import Box, or_else
from terrazzo_cpu.schedule.steps import dense_strides

_PARAMETERS = {"monitor": u8, "watched": u8, "lanes": i64}
_BOX_AXES = 3


def add_parameters(function: Function) -> Function:
    """Also begin each program with a call, which may tell it to do nothing or to stand for another."""
    count = len(function.body.args)
    body = Block(
        [*(x.type for x in function.body.args), *(Type(pointer_to(x)) for x in _PARAMETERS.values())]
    )
    b = Builder(body)
    number = Expr(b, b.const(0, i64))
    for axis in (2, 1, 0):
        size, index = (b.cast(b.emit(kind, axis=axis), i64) for kind in (ops.num_programs, ops.program_id))
        number = number * size + index
    start = _call(b, "begin", body.args[count], number.value)
    program = _Program(b, start.eq(Start.MIRRORED))
    _when(b, start.ne(Start.SKIP), lambda: program.inline(function.body, body.args[:count]))
    parameters = [*function.parameters, *map(Parameter, _PARAMETERS)]
    return dataclasses.replace(function, parameters=parameters, body=body)


def report_accesses(function: Function, monitor: int) -> tuple[Function, list[Site]]:
    """After access recovery. `monitor` is the position of that parameter."""
    accesses = (op for op in function.body.walk() if op.kind in passes.ACCESSES)
    sites = find_sites(function, [op for op in accesses if op.attrs.get("cache") != PROBE])
    reporting = passes.copy_function(function, lambda b: _Reporter(b, sites, b.block.args[monitor:]))
    return passes.remove_dead_code(reporting), list(sites.values())


def _call(b: Builder, name: str, *args: Value) -> Expr:
    return Expr(b, b.emit(ops.extern, *args, symbol=f"terrazzo.{name}", dtypes=(i32,), pure=False))


def _when(b: Builder, condition: Expr, fill: Callable[[], object]) -> None:
    def taken() -> Iterable[Value]:
        fill()
        return ()

    b.create(ops.if_, [condition.value], [b.region((), taken), b.region((), tuple)])


class _Program(passes.Copier):
    """In a trial run, a program has the ids of its mirror image, and prints nothing."""

    def __init__(self, builder: Builder, is_trial: Expr) -> None:
        super().__init__(builder)
        self._is_trial = is_trial
        self._ids = []
        for axis in range(3):
            size, own = (
                Expr(builder, builder.emit(x, axis=axis)) for x in (ops.num_programs, ops.program_id)
            )
            self._ids.append(is_trial.where(size - 1 - own, own).value)

    def copy_op(self, op: Op) -> Sequence[Value]:
        copy = super().copy_op
        if op.kind is ops.program_id:
            return [self._ids[op.attrs["axis"]]]
        if op.kind is not ops.print_:
            return copy(op)
        _when(self.b, ~self._is_trial, lambda: copy(op))
        return ()


class _Reporter(passes.Copier):
    def __init__(self, builder: Builder, sites: dict[Op, Site], parameters: Sequence[Value]) -> None:
        super().__init__(builder)
        self._sites = {op: (number, site) for number, (op, site) in enumerate(sites.items())}
        self._monitor, self._watched, self._lanes = parameters[: len(_PARAMETERS)]

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op in self._sites:
            b, (number, site) = self.b, self._sites[op]
            flag = b.emit(ops.addptr, self._watched, b.const(number, i32))
            watched = Expr(b, b.emit(ops.load, flag, b.const(0, u8), b.const(True, i1))).ne(0)
            _when(b, watched, lambda: self._report(b.const(number, i64), site, self.lookup(op.operands)))
        return super().copy_op(op)

    def _report(self, number: Value, site: Site, operands: list[Value]) -> None:
        def show_lanes() -> Expr:
            return self._require(self._touch_lanes(number, site, operands))

        or_else(self.b, self._touch_box(number, site, operands[0], operands[-1]), show_lanes)

    def _require(self, reply: Expr) -> Expr:
        self.b.create(ops.assert_, [reply.ne(Reply.STOP).value], message="the monitor has stopped the launch")
        return reply.eq(Reply.GO)

    def _touch_box(self, number: Value, site: Site, pointer: Value, mask: Value) -> Expr | None:
        """Whether it was enough to report the base, the strides and the bounds."""
        b, axes = self.b, [axis for axis, size in enumerate(site.shape) if size > 1]
        strided, box = Strided.of(pointer), Box.of(b, mask)
        if strided is None or not 0 < len(axes) <= _BOX_AXES or constant_of(box.full.value) is False:
            return None
        base, sizes = Expr(b, strided.base).bitcast(i64), []
        for axis in axes:
            step = Expr(b, strided.strides[axis]) * site.width
            base += box.starts[axis] * step
            sizes += [(box.stops[axis] - box.starts[axis]).value, step.value]
        sizes[:0] = [b.const(1, i64), b.const(0, i64)] * (_BOX_AXES - len(axes))
        is_exact = box.full & strided.guard if strided.guard else box.full

        def is_declined() -> Expr:
            return ~self._require(_call(b, "touch_box", self._monitor, number, base.value, *sizes))

        return or_else(b, box.empty, lambda: ~or_else(b, ~is_exact, is_declined))

    def _touch_lanes(self, number: Value, site: Site, operands: list[Value]) -> Expr:
        b, (pointer, value, *_, mask) = self.b, operands
        count = b.const(pointer.type.size, i64)
        self._spill(self._lanes, Expr(b, mask).where(Expr(b, pointer).bitcast(i64), 0).value)
        if site.shows_values:
            self._spill(b.bitcast(b.emit(ops.addptr, self._lanes, count), pointer.dtype), value)
        return _call(b, "touch_lanes", self._monitor, number, self._lanes, count)

    def _spill(self, start: Value, tile: Value) -> None:
        b, shape = self.b, tile.shape
        if shape:
            start = b.emit(ops.strided, start, *(b.const(x, i64) for x in dense_strides(shape)), shape=shape)
        b.create(ops.store, [start, tile, b.const(True, i1, shape)])
