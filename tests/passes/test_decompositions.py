import itertools

import ml_dtypes
import numpy as np
import pytest
from terrazzo import ir
from terrazzo.ir import Expr, ops, types
from terrazzo.passes import DECOMPOSITIONS, PRIMITIVES, decompose, decompose_optional_ops

from .harness import Program, addresses, branch, kinds, loop, region, repeat

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]


def to_primitives(function):
    lowered = decompose(function, DECOMPOSITIONS)
    assert set(kinds(lowered)) <= PRIMITIVES
    return lowered


def check(kind, body, *inputs, **keywords):
    """Compare after the op's own rule alone, and after all rules."""
    program = Program(body, *inputs, **keywords)
    assert kind in kinds(program.function)
    program.check(lambda function: decompose(function, {kind: DECOMPOSITIONS[kind]}))
    program.check(to_primitives)
    return program


def edges(dtype):
    if dtype.kind not in "iu":
        return np.array([0.0, -0.0, 1, -1, 2.5, 6e-8, -1000, np.inf, -np.inf, np.nan], dtype)
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    special = np.array([0, 1, 2, info.max, info.max - 1, info.max // 2, info.min, info.min + 1], dtype)
    return np.concatenate([special, ~special, rng.integers(info.min, info.max, 8, dtype)])


def numbers(shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def test_every_op_is_primitive_or_has_a_rule():
    core = {kind for kind in vars(ops).values() if isinstance(kind, ir.OpKind)}
    of_floats = {kind for kind in vars(ops.math).values() if isinstance(kind, ir.OpKind)} - {ops.patch}
    foreign = {ops.extern, ops.inline_asm, ops.host_call, ops.clock, ops.fence}
    assert core - of_floats - foreign == PRIMITIVES | DECOMPOSITIONS.keys()
    assert not PRIMITIVES & DECOMPOSITIONS.keys()


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_arithmetic(dtype):
    x, y = np.meshgrid(edges(dtype), edges(dtype))
    for kind in (ops.neg, ops.abs_):
        check(kind, lambda b, x, kind=kind: b.emit(kind, x), x)
    for kind in (ops.ne, ops.le, *[ops.mulhi] * (dtype in INTEGERS)):
        check(kind, lambda b, x, y, kind=kind: b.emit(kind, x, y), x, y)
    either_zero = np.where((x == 0) & (y == 0), x, y)  # of two zeros, either may be chosen
    for kind, nan in itertools.product((ops.minimum, ops.maximum), (False, True)):
        check(kind, lambda b, x, y, k=kind, nan=nan: b.emit(k, x, y, propagate_nan=nan), x, either_zero)


def test_bools_compare():
    check(ops.le, lambda b, x, y: b.emit(ops.le, x, y), *np.meshgrid([False, True], [False, True]))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:])
def test_permute(order):
    check(ops.permute, lambda b, x: b.emit(ops.permute, x, order=order), np.arange(30).reshape(2, 3, 5))


@pytest.mark.parametrize(("axis", "start", "size", "step"), [(0, 1, 2, 1), (1, 6, 7, -1), (1, 1, 2, 3)])
def test_slice(axis, start, size, step):
    attrs = {"axis": axis, "start": start, "size": size, "step": step}
    check(ops.slice_, lambda b, x: b.emit(ops.slice_, x, **attrs), np.arange(21.0).reshape(3, 7))


@pytest.mark.parametrize("axis", [0, 1])
def test_concat(axis):
    tiles = [np.moveaxis(numbers((size, 4), seed=size), 0, axis).copy() for size in (2, 1, 3)]
    check(ops.concat, lambda b, *tiles: b.emit(ops.concat, *tiles, axis=axis), *tiles)


def test_structured_accesses():
    def body(b, strides, stop, base):
        rows, columns = (b.reshape(b.emit(ops.slice_, strides, axis=0, start=k, size=1), ()) for k in (0, 1))
        middle = b.emit(ops.addptr, base, b.const(20, types.i32))
        pointers = b.emit(ops.strided, middle, rows, columns, shape=(3, 5))
        mask = b.spread(b.emit(ops.interval, b.const(1, types.i32), stop, size=5), 1, (3, 5))
        general = b.emit(ops.hint, mask, fact="constancy", per_axis=(3, 1))
        b.create(ops.assume, [(Expr(b, stop) > 0).value])
        mask = b.emit(ops.guarded, (Expr(b, stop) < 5).value, mask, general)
        return b.emit(ops.load, pointers, b.const(-1, types.i64, (3, 5)), mask)

    for kind in (ops.strided, ops.interval, ops.guarded, ops.hint, ops.assume):
        program = check(kind, body, np.array([-7, 2]), np.int32(4), buffers=[np.arange(40)])
    assert program.run()[1].tolist() == [[-1, 22, 24, 26, -1], [-1, 15, 17, 19, -1], [-1, 8, 10, 12, -1]]


def compose(a1, b1, a2, b2):
    """Affine maps: associative, but not commutative."""
    return [a1 * a2, b1 * a2 + b2]


@pytest.mark.parametrize("kind", [ops.reduce, ops.scan], ids=str)
@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((7,), 0), ((16,), 0), ((3, 13), 1), ((6, 2, 3), 0)])
def test_reduce_and_scan_keep_the_order(kind, shape, axis):
    scales, shifts = numbers(shape) | 1, numbers(shape, seed=1)
    program = check(
        kind, lambda b, *xs: b.create(kind, xs, [region(b, xs * 2, compose)], axis=axis), scales, shifts
    )
    pairs = zip(np.moveaxis(scales, axis, 0), np.moveaxis(shifts, axis, 0), strict=True)
    prefixes = np.array([shift for _, shift in itertools.accumulate(pairs, lambda p, q: compose(*p, *q))])
    expected = prefixes[-1] if kind is ops.reduce else np.moveaxis(prefixes, 0, axis)
    np.testing.assert_array_equal(program.run()[1], expected)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_histogram(dtype):
    values, mask = numbers(50, dtype), numbers(50, seed=1) > -2
    program = check(ops.histogram, lambda b, x, m: b.emit(ops.histogram, x, m, bins=3), values, mask)
    assert program.run()[0].tolist() == [np.sum((values == k) & mask) for k in range(3)]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("operand", "total"), [("i1", "i4"), ("u1", "i4"), ("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]
)
def test_dot(batch, operand, total):
    x, y, acc = (
        numbers((*batch, 3, 7), operand),
        numbers((*batch, 7, 5), operand, 1),
        numbers((*batch, 3, 5), total),
    )
    program = check(ops.dot, lambda b, *tiles: b.emit(ops.dot, *tiles), x, y, acc)
    np.testing.assert_array_equal(program.run()[0], x.astype(float) @ y.astype(float) + acc)


def test_dot_sums_narrow_floats_in_f32():
    x, y = np.ones((1, 4096), np.float16), np.ones((4096, 1), np.float16)
    program = Program(lambda b, *tiles: b.emit(ops.dot, *tiles), x, y, np.zeros((1, 1), np.float16))
    assert program.run(to_primitives(program.function))[0] == 4096


@pytest.mark.parametrize(
    ("update", "dtype"),
    [
        *itertools.product(["add", "max", "min", "xchg"], ["i4", "u8", "f2", "f4"]),
        *((u, "i4") for u in ("and", "or", "xor")),
    ],
)
def test_atomics_with_lanes_that_collide(update, dtype):
    def body(b, index, value, mask, base):
        return b.emit(
            ops.atomic_rmw, Expr(b, base).apply(ops.addptr, index).value, value, mask, update=update
        )

    index, mask = abs(numbers((4, 6))), numbers((4, 6), seed=2) > -3
    values = (numbers((4, 6), seed=1) * 2 + 1).astype(dtype)
    check(ops.atomic_rmw, body, np.where(mask, index, 10**6), values, mask, buffers=[np.full(5, 100, dtype)])


def test_an_atomic_add_of_nan_ends():
    def body(b, value, base):
        return b.emit(ops.atomic_rmw, addresses(b, base, ()), value, b.const(True, types.i1), update="add")

    check(ops.atomic_rmw, body, np.float32(1), buffers=[np.float32([np.nan])])


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        *(("i1", bounds) for bounds in [(0, 10, 3), (9, 0, -3), (5, 5, 1), (0, 5, 0), (0, 5, -1), (5, 0, 1)]),
        *(("i1", bounds) for bounds in [(-128, 127, 100), (127, -128, -128), (120, 127, 5)]),
        ("u1", (3, 255, 200)),
        ("i8", (-(2**63), 2**63 - 1, 2**62)),
    ],
)
def test_for(dtype, bounds):
    def body(b, *bounds):
        start, stop, step = (Expr(b, bound) for bound in bounds)
        return loop(start, stop, step, [stop.like(0), stop.like(0)], lambda i, count, _: [count + 1, i])

    count, last = check(ops.for_, body, *np.array(bounds, dtype)).run()
    indices = range(*bounds) if bounds[2] else []
    assert (count, last) == (len(indices), indices[-1] if indices else 0)


@pytest.mark.parametrize("values", [np.int32([3, -1, 8, 0]), np.int32([-1, -2]), np.int32(6), np.int32(-6)])
def test_a_patch_runs_only_where_it_is_needed(values):
    def never_ends_below_zero(x):
        return repeat([x, x.like(0)], lambda x, n: [x.ne(0)], lambda x, n: [x >> 1, n + 1])[1:]

    def body(b, x):
        return b.create(ops.patch, [x, (Expr(b, x) > 0).value, x], [region(b, [x], never_ends_below_zero)])

    expected = [x.bit_length() if x > 0 else x for x in values.ravel().tolist()]
    assert check(ops.patch, body, values).run()[0].ravel().tolist() == expected


def test_code_grows_with_the_logarithm_of_the_tile():
    def size_of_code(size):
        def body(b, x):
            larger = region(b, [x, x], lambda p, q: branch(p > q, lambda: [p], lambda: [q]))
            (scanned,) = b.create(
                ops.scan, [b.emit(ops.dot, x, b.emit(ops.permute, x, order=(1, 0)), x)], [larger], axis=1
            )
            (row,) = b.create(ops.reduce, [scanned], [region(b, [x, x], lambda p, q: [p + q])], axis=0)
            return b.emit(ops.histogram, row, b.const(True, types.i1, row.shape), bins=size)

        return len(kinds(to_primitives(Program(body, np.zeros((size, size), np.int32)).function)))

    assert size_of_code(1023) < 2.5 * size_of_code(31)


@pytest.mark.parametrize("k_packed", [(True, False), (False, True)])
@pytest.mark.parametrize("scaled", [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("other", [np.uint8, np.float16])
def test_dot_scaled(k_packed, scaled, other):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 256, (2, 4, 16) if k_packed[0] else (2, 2, 32)).astype(np.uint8)
    packed = (2, 16, 6) if k_packed[1] else (2, 32, 3)
    b = rng.integers(0, 256, packed) if other is np.uint8 else rng.integers(-4, 5, (2, 32, 6))
    exponents, floats = rng.integers(125, 130, (2, 4, 2)).astype(np.uint8), rng.integers(1, 4, (2, 6, 2))
    exponents[0, :3] = [[0, 0], [255, 127], [135, 127]]
    scales = [scale for scale, given in zip((exponents, floats.astype("f2")), scaled, strict=True) if given]

    def body(builder, *operands):
        return builder.emit(ops.dot_scaled, *operands, scaled=scaled, k_packed=k_packed)

    program = Program(body, a, b.astype(other), np.zeros((2, 4, 6), np.float32), *scales)
    assert ops.dot_scaled not in kinds(program.check(decompose_optional_ops))
    assert decompose_optional_ops(program.function, ["dot_scaled"]) is program.function
