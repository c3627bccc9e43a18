"""A variant of a kernel that does the same work, but leaves alone the memory that a tuner cannot guard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from terrazzo import passes
from terrazzo.ir import Builder, Expr, Function, Op, Value, ops, types
from terrazzo.ir.nodes import reachable
from terrazzo.runtime.compile.footprint import HARMLESS, AddressTracer, address_flows, may_write


def dry_run(function: Function, exposed: Collection[int], changing: Collection[int]) -> Function | None:
    """`function` with no prints, and with each exposed or untraced store writing back what is there.

    `exposed` and `changing` are positions of parameters; the latter's memory may be written under any name.
    None if that cannot be done, or if a kernel that missed its own writes might hang or go out of bounds.
    """
    tracer, muted = AddressTracer(function), set()
    for op in function.body.walk():
        if op.kind not in HARMLESS and may_write(op):
            parameters, is_untraced = tracer.trace([op])
            if is_untraced or not set(parameters).isdisjoint(exposed):
                muted.add(op)
    if any(op.kind is not ops.store for op in muted):
        return None
    if muted:
        reads = _steering_reads(function)
        parameters, is_untraced = tracer.trace(reads)
        if is_untraced or not set(parameters).isdisjoint(changing) or any(map(_awaits_writes, reads)):
            return None

    class Muter(passes.Copier):
        def copy_op(self, op: Op) -> Sequence[Value]:
            if op in muted:
                _write_back(self.b, op, *self.lookup(op.operands))
            elif op.kind is not ops.print_:
                return super().copy_op(op)
            return ()

    return passes.copy_function(function, Muter)


def _awaits_writes(read: Op) -> bool:
    return read.kind is not ops.load or read.attrs["volatile"]


def _steering_reads(function: Function) -> list[Op]:
    """The ops that bring in what addresses, masks, branches, loops or assertions depend on."""
    inputs: dict[Value, list[Value]] = defaultdict(list)
    for op in function.body.walk():
        for value, source in address_flows(op):
            inputs[value].append(source)
        if op.kind not in ops.CONTROL:
            for result in op.results:
                inputs[result] += op.operands
    steering = reachable(
        (value for op in function.body.walk() for value in _steering(op)), inputs.__getitem__
    )
    return [op for op in function.body.walk() if _is_input(op) and not steering.isdisjoint(op.results)]


def _is_input(op: Op) -> bool:
    return op.kind.reads or may_write(op)


def _steering(op: Op) -> Iterator[Value]:
    if op.kind is ops.if_:
        yield op.operands[0]
    elif op.kind is ops.for_:
        yield from op.operands[:3]
    elif op.kind is ops.while_:
        yield from op.regions[0].results
    elif op.kind in passes.ACCESSES:
        yield from (op.operands[0], op.operands[-1])
    elif _is_input(op) and op.kind is not ops.print_:
        yield from op.operands


def _write_back(b: Builder, store: Op, pointer: Value, value: Value, mask: Value) -> None:
    """The value is still computed, for the compiler cannot tell that none of its bits are let through."""
    bits = types.integer(value.dtype.bits, signed=False)
    other = b.bitcast(b.const(0, bits, value.shape), value.dtype)
    old = Expr(b, b.emit(ops.load, pointer, other, mask)).bitcast(bits)
    count = Expr(b, b.emit(ops.num_programs, axis=0)).cast(types.integer(64, signed=False))
    # A square is 0, 1, 2 or 4 modulo 7, and the mask has bits 3, 5 and 6. For 5 programs: 1 << 4 & mask is 0.
    zero = (1 << count * count % 7) & 0b0110_1000
    same = old ^ (Expr(b, value).bitcast(bits) & zero.cast(bits))
    b.create(ops.store, [pointer, same.bitcast(value.dtype).value, mask], **store.attrs)
