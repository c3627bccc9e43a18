"""Carry a scalar offset through loops and branches, instead of a tile that only ever moves as a whole.

`pointers += step` in a loop becomes `offset += step`, with `pointers` rebuilt from its first value. The
tile is then a formula again: access recovery can see its structure, and no back end has to store it.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Block, Builder, DType, Function, Op, Type, Value, ops, unbroadcast
from terrazzo.ir.types import i64
from terrazzo.passes.rewrite import Copier, rewrite


def carry_offsets(function: Function) -> Function:
    return rewrite(function, {ops.for_: _rewrite_loop, ops.while_: _rewrite_loop, ops.if_: _rewrite_branch})


def _steps(value: Value, region: Block) -> list[Op]:
    """The ops of `region` that make `value` by adding one scalar after another, last first."""
    local, steps = set(region.ops), []
    while value.shape and not value.dtype.is_float and (op := value.op) in local and op is not None:
        if op.kind not in (ops.addptr, ops.add, ops.sub) or unbroadcast(op.operands[1]).shape:
            break
        steps.append(op)
        value = op.operands[0]
    return steps


def _origin(value: Value, steps: list[Op]) -> Value:
    return steps[-1].operands[0] if steps else value


def _offset_dtype(tile: Value) -> DType:
    return i64 if tile.dtype.is_pointer else tile.dtype


def _shifted(b: Builder, tile: Value, offset: Value) -> Value:
    return b.emit(ops.addptr if tile.dtype.is_pointer else ops.add, tile, b.broadcast(offset, tile.shape))


def _advance(copier: Copier, offset: Value, steps: list[Op]) -> Value:
    for step in steps:
        (amount,) = copier.lookup([unbroadcast(step.operands[1])])
        kind = ops.sub if step.kind is ops.sub else ops.add
        offset = copier.b.emit(kind, offset, copier.b.cast(amount, offset.dtype))
    return offset


def _rewrite_loop(b: Builder, loop: Op) -> Sequence[Value] | None:
    body = loop.regions[-1]
    count = len(body.results)
    if not count:
        return None
    bounds, inits = loop.operands[:-count], loop.operands[-count:]
    moving = {}
    for position, (arg, result) in enumerate(zip(body.args[-count:], body.results, strict=True)):
        if (steps := _steps(result, body)) and _origin(result, steps) is arg:
            moving[position] = steps
    if not moving:
        return None

    def as_tiles(carried: Sequence[Value]) -> list[Value]:
        return [_shifted(b, inits[k], value) if k in moving else value for k, value in enumerate(carried)]

    starts = [b.const(0, _offset_dtype(init)) if k in moving else init for k, init in enumerate(inits)]

    def rebuilt(region: Block) -> Block:
        def fill(*args: Value) -> list[Value]:
            copier, carried = Copier(b), args[-count:]
            results = copier.inline(region, [*args[:-count], *as_tiles(carried)])
            if region is body:
                for position, steps in moving.items():
                    results[position] = _advance(copier, carried[position], steps)
            return results

        arg_types: list[Type] = [value.type for value in (*region.args[:-count], *starts)]
        return b.region(arg_types, fill)

    return as_tiles(b.create(loop.kind, [*bounds, *starts], list(map(rebuilt, loop.regions)), **loop.attrs))


def _rewrite_branch(b: Builder, branch: Op) -> Sequence[Value] | None:
    origins = {}
    for position in range(len(branch.results)):
        one, other = (_origin(r.results[position], _steps(r.results[position], r)) for r in branch.regions)
        if one is other and one.shape and (one.dtype.is_pointer or one.dtype.is_integer):
            origins[position] = one
    if not origins:
        return None

    def rebuilt(region: Block) -> Block:
        def fill() -> list[Value]:
            copier = Copier(b)
            results = copier.inline(region, ())
            for position, origin in origins.items():
                zero = b.const(0, _offset_dtype(origin))
                results[position] = _advance(copier, zero, _steps(region.results[position], region))
            return results

        return b.region((), fill)

    results = b.create(ops.if_, branch.operands, list(map(rebuilt, branch.regions)))
    return [_shifted(b, origins[k], value) if k in origins else value for k, value in enumerate(results)]
