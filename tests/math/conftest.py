"""Runs elementwise IR on arrays, after the rules under test have replaced its ops."""

import numpy as np
import pytest

from terrazzo import interpreter, ir, passes
from terrazzo.ir import Block, Builder, Expr, Function, Parameter, Type, numerics, ops, types


def build(formula, dtypes, target, size):
    pointers = [types.pointer_to(types.u8 if each is types.i1 else each) for each in (*dtypes, target)]
    body = Block(map(Type, pointers))
    b = Builder(body)
    index, live = b.emit(ops.iota, size=size), b.const(True, types.i1, (size,))
    *sources, sink = (b.emit(ops.addptr, b.broadcast(arg, (size,)), index) for arg in body.args)
    loaded = (b.emit(ops.load, p, b.const(0, p.dtype.pointee, (size,)), live) for p in sources)
    result = formula(*(Expr(b, value).cast(dtype) for value, dtype in zip(loaded, dtypes, strict=True)))
    b.create(ops.store, (sink, result.cast(sink.dtype.pointee).value, live))
    return Function("formula", [Parameter(f"p{k}") for k in range(len(pointers))], body)


@pytest.fixture
def lowered():
    """`lowered(rules, formula, dtypes, target, *arrays)` gives the result and the ops that computed it."""

    def run(rules, formula, dtypes, target, *arrays):
        arrays = [np.ascontiguousarray(array) for array in arrays]
        result = np.zeros(len(arrays[0]), numerics.numpy_dtype(target))
        function = passes.decompose(build(formula, dtypes, target, len(result)), rules)
        function = passes.remove_dead_code(function)
        ir.verify(function)
        interpreter.run(function, (1, 1, 1), [array.ctypes.data for array in (*arrays, result)])
        return result, list(function.body.walk())

    return run
