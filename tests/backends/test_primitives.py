"""`lower_to_primitives`, by running its output in the interpreter."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import interpreter, ir, passes
from terrazzo.codegen.primitives import lower_to_primitives
from terrazzo.errors import CompilationError
from terrazzo.ir import Expr, ops, types


def lowered(kind, dtype, size, /, keep=(), **attrs):
    """A function that applies the op to the rows of its first argument, and stores to its second."""
    inputs = [ir.Value(ir.Type(dtype))] * len(kind.operand_names)
    result = ir.Op(kind, tuple(inputs), kind.complete(attrs)).result.dtype
    block = ir.Block(ir.Type(types.pointer_to(each)) for each in (dtype, result))
    b = ir.Builder(block)
    index, live = Expr(b, b.emit(ops.iota, size=size)), b.const(True, types.i1, (size,))
    source, target = (Expr(b, base) for base in block.args)
    rows = [source.apply(ops.addptr, index + k * size).value for k in range(len(inputs))]
    tiles = [b.emit(ops.load, row, b.const(0, dtype, (size,)), live) for row in rows]
    b.create(ops.store, [target.apply(ops.addptr, index).value, b.emit(kind, *tiles, **attrs), live])
    return lower_to_primitives(ir.Function("f", [ir.Parameter("x"), ir.Parameter("y")], block), keep)


def run(function, x, like):
    out = np.zeros_like(like)
    interpreter.run(function, (1,), [x.ctypes.data, out.ctypes.data])
    return out


@pytest.mark.parametrize("name", ["sqrt", "floor", "ceil", "trunc", "rint"])
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_roots_and_roundings_are_exact(name, bits):
    rng, info = np.random.default_rng(0), np.finfo(f"f{bits // 8}")
    edges = np.array([0, 0.5, 1, 1.5, 2.5, 4, info.max, info.tiny, 2.0**info.nmant, np.inf], info.dtype)
    anything = rng.integers(0, 2**bits, 4000, f"u{bits // 8}")
    with np.errstate(all="ignore"):
        edges = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
        denormals, ordinary = (anything >> info.nexp + 1).view(info.dtype), rng.normal(0, 9, 500)
        x = np.concatenate([edges, -edges, anything.view(info.dtype), denormals, ordinary], dtype=info.dtype)
        expected = getattr(np, name)(x)
    function = lowered(ir.TABLE[name], ir.DType.named(f"f{bits}"), len(x))
    assert {op.kind for op in function.body.walk()} <= passes.PRIMITIVES
    actual = run(function, x, expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[x == 0]), np.signbit(x[x == 0]))


#: What a back end may take for granted, by the op and its operands.
PROMISES = {
    ops.div: lambda x, y, **_: (y != 0) & ~((x == np.iinfo(x.dtype).min) & (y.astype(object) == -1)),
    ops.shl: lambda x, y: (y >= 0) & (y < 8 * x.itemsize),
    ops.cast: lambda x, dtype, **_: (
        (dtype.lowest <= x.astype(object)) & (x.astype(object) < dtype.highest + 1)
    ),
}
PROMISES |= {ops.rem: PROMISES[ops.div], ops.shr: PROMISES[ops.shl]}


@pytest.mark.parametrize("kind", PROMISES, ids=repr)
@pytest.mark.parametrize("dtype", [types.i8, types.u16, types.i32, types.i64, types.u64], ids=repr)
def test_no_edge_case_reaches_the_back_end(monkeypatch, kind, dtype):
    edges = [0, 1, 2, -1, dtype.bits - 1, dtype.bits, dtype.lowest, dtype.highest]
    if kind is ops.cast:
        x = np.float32([[*edges, np.nan, np.inf, -np.inf, -0.5, 2.7, dtype.lowest - 1, dtype.highest + 1]])
        source, attrs = types.f32, {"dtype": dtype}
    else:
        row = np.array([ir.numerics.to_array(edge, dtype) for edge in edges])
        x, source, attrs = np.stack(np.meshgrid(row, row)).reshape(2, -1), dtype, {}
    op = ir.Op(kind, (ir.Value(ir.Type(source)),) * len(x), kind.complete(attrs))
    with np.errstate(all="ignore"):
        (expected,) = kind.evaluate(op, x)
    function, evaluate, seen = lowered(kind, source, x.shape[1], **attrs), kind.evaluate, []

    def strictly(op, operands, machine):
        seen.append(PROMISES[kind](*operands, **op.attrs).all())
        return evaluate(op, operands, machine)

    monkeypatch.setattr(kind, "evaluate", strictly)
    np.testing.assert_array_equal(run(function, x, expected), expected)
    assert seen == [True]


def test_a_kept_op_is_left_on_wide_floats():
    kept = [op for op in lowered(ops.exp, types.f16, 4, keep=[ops.exp]).body.walk() if op.kind is ops.exp]
    assert [op.result.dtype for op in kept] == [types.f32]


def test_an_op_with_no_rule_is_refused_at_its_line(monkeypatch):
    @terrazzo.jit
    def kernel(x):
        tl.store(x, tl.inline_asm_elementwise("nop", "=r", [], tl.int32, True, 1))

    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    function = ir.parse(kernel.warmup(np.int32, grid=(1,)).asm["ttir"])
    with pytest.raises(CompilationError, match=r"(?s)tl.store\(x, .*no code for `inline_asm`"):
        lower_to_primitives(function)
