"""Two ways to apply a function to arrays, as IR and as a kernel, and operands that find faults."""

import platform

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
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


RESULT_TYPES = [
    tl.int1,
    tl.int32,
    tl.uint32,
    tl.int64,
    tl.uint64,
    tl.float16,
    tl.bfloat16,
    tl.float32,
    tl.float64,
]


@terrazzo.constexpr_function
def type_number(dtype):
    return RESULT_TYPES.index(dtype)


@terrazzo.jit
def apply_kernel(inputs, out_ptr, type_ptr, size, function: tl.constexpr):
    index = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    result = function(*[tl.load(pointer + index, index < size) for pointer in inputs])
    tl.store(out_ptr.to(tl.pointer_type(result.dtype)) + index, result, index < size)
    tl.store(type_ptr, type_number(result.dtype))


@pytest.fixture(params=["cpu", "x86-64-v2", "interpreter"])
def call(request, monkeypatch):
    """`call(function, *arrays)` applies it in a kernel. x86-64-v2 has neither fma nor f16 casts."""
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(request.param == "interpreter")))
    if request.param == "x86-64-v2":
        if platform.machine() not in ("x86_64", "AMD64"):
            pytest.skip("needs an x86 machine")
        monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", request.param)

    def run(function, *arrays):
        size = len(arrays[0])
        out, number = np.zeros(size, np.int64), np.zeros(1, np.int32)
        inputs = tuple(np.ascontiguousarray(array) for array in arrays)
        apply_kernel[(terrazzo.cdiv(size, 4096),)](inputs, out, number, size, function)
        return out.view(numerics.numpy_dtype(RESULT_TYPES[number[0]].ir))[:size]

    return run


def _special_values(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, np.inf, np.nan, 1, 2, 3, 0.5, info.max, info.tiny, info.smallest_subnormal], dtype)
    return np.concatenate([sizes, -sizes])


def _operands(dtype, arity, count, scales=(1, 3, 12, 120, 800)):
    """Columns: every mix of special values, random bits, and uniform numbers on each scale."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    specials = _special_values(dtype)
    mixes = np.stack(np.meshgrid(*[specials] * arity)).reshape(arity, -1)
    mixes = mixes if arity < 3 else rng.permutation(mixes, axis=1)[:, : 2 * count]
    bits = np.frombuffer(rng.bytes(arity * count * dtype.itemsize), dtype).reshape(arity, -1)
    uniform = [rng.uniform(-scale, scale, (arity, count)).astype(dtype) for scale in scales]
    return list(np.concatenate([mixes, bits, *uniform], axis=1))


@pytest.fixture
def operands():
    return _operands


@pytest.fixture
def fma_operands():
    """Beyond the usual: short significands, which make ties, at both ends of the range, and cancellation."""

    def make(dtype, count):
        rng, info = np.random.default_rng(1), np.finfo(dtype)
        columns = [np.stack(_operands(dtype, 3, count, scales=(1,)))]
        for centre in (0, info.minexp - info.nmant // 2, info.minexp, info.maxexp):
            sparse = 1 + np.ldexp(rng.integers(-3, 4, (3, count)), -rng.integers(1, info.nmant, (3, count)))
            sparse *= rng.choice([-1, 1], (3, count))
            exponents = np.stack([np.full(count, centre // 2)] * 2 + [centre + rng.integers(-130, 70, count)])
            with np.errstate(all="ignore"):
                x, y, z = np.ldexp(sparse, exponents).astype(dtype)
                columns += [np.stack([x, y, z]), np.stack([x, y, -x * y])[:, : count // 4]]
        return list(np.concatenate(columns, axis=1))

    return make


@pytest.fixture
def assert_identical():
    def check(actual, expected):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected)
        numbers = expected == expected
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))

    return check
