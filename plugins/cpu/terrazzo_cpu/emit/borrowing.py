"""A load whose readers take the tile from where it lies, if all of it is there: see `schedule.borrowing`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Op, ops
from terrazzo.passes import MaskBounds, Strided

from terrazzo_cpu.emit.context import Context
from terrazzo_cpu.schedule.steps import Nest


@contextlib.contextmanager
def borrowing(context: Context, nest: Nest) -> Iterator[None]:
    """Write the nest within this. If its tile is borrowed, it then runs only when it has to."""
    if not (nest.outputs and (buffer := nest.outputs[0].buffer).borrowed):
        yield
        return
    w, scalars, (load,) = context.w, context.scalars, nest.loads
    pointer, (copy, dense) = Strided.of(load.operands[0]), context.layout_of(buffer)
    assert pointer is not None
    is_whole = _is_whole(context, load, pointer)
    with w.when(w.op(ops.xor, is_whole, True)):
        yield
    pairs = zip(pointer.strides[:-1], dense, strict=False)
    strides = [w.op(ops.select, is_whole, scalars[own], other) for own, other in pairs]
    context.borrowed[buffer] = w.op(ops.select, is_whole, scalars[pointer.base], copy), [*strides, 1]


def _is_whole(context: Context, load: Op, pointer: Strided) -> Reg:
    w, scalars, mask = context.w, context.scalars, MaskBounds.of(load.operands[2])
    guards = (pointer.guard, *mask.conditions, *(bound.guard for bound in mask.bounds))
    tests = [scalars[guard] for guard in guards if guard]
    for bound in mask.bounds:
        size = load.result.shape[bound.axis]
        tests += [w.op(ops.eq, scalars[bound.start], 0), w.op(ops.eq, scalars[bound.stop], size)]
    return w.both(*tests)
