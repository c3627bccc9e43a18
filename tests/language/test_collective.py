import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

bf16, e5m2, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("keep", [False, True])
def test_reductions(check, rng, axis, keep):
    x = rng.integers(-9, 9, (5, 19)).astype(np.int32)
    references = {
        "sum": np.sum,
        "max": np.max,
        "min": np.min,
        "argmax": np.argmax,
        "argmin": np.argmin,
        "xor_sum": np.bitwise_xor.reduce,
        "reduce_or": np.bitwise_or.reduce,
    }
    code = ", ".join(f"tl.{name}(x, {axis}, keep_dims={keep})" for name in references)
    check(code, tuple(f(x, axis, keepdims=keep).astype(np.int32) for f in references.values()), x=x)


def test_narrow_types_widen_in_reductions(check):
    x, h = np.uint8([200, 250, 100]), np.float16([1, 3, 3])
    code = "x.sum(), (x > 150).sum(), x.sum(dtype=tl.uint8), x.max(), h.sum(), h.min(), *h.max(0, True)"
    expected = (
        np.uint32(550),
        np.uint32(2),
        np.uint8(38),
        np.int32(250),
        h.sum(),
        np.float32(1),
        h[1],
        np.int32(1),
    )
    check(code, expected, x=x, h=h)


def test_long_sums_of_narrow_floats_do_not_stall(check):
    counts = np.arange(1, 4097, dtype=np.float32).astype(bf16)
    check("tl.sum(x), tl.cumsum(x)", (counts[-1], counts), x=np.ones(4096, bf16))


def test_argmax_skips_nan_and_stays_in_range(check):
    x = np.float32([[np.nan, 1, 2, 2], [np.nan] * 4])
    check("x.argmax(1)[0], x.argmax(1)[1] < 4", (np.int32(2), np.True_), x=x)


@terrazzo.jit
def merge_moments(count_a, mean_a, count_b, mean_b):
    count = count_a + count_b
    return count, (count_a * mean_a + count_b * mean_b) / count


@terrazzo.jit
def last_nonzero(earlier, later):
    if later == 0:
        return earlier
    return later


def test_reduce_with_several_operands(check, rng):
    x = rng.standard_normal((3, 10)).astype(np.float32)
    code = "tl.reduce((tl.full(x.shape, 1, tl.float32), x), 1, merge)"
    check(code, (np.float32([10] * 3), x.mean(1)), atol=1e-6, x=x, merge=merge_moments)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
def test_scans(check, rng, axis, reverse):
    x = rng.integers(-2, 3, (6, 21)).astype(np.int32)
    turn = (lambda a: np.flip(a, axis)) if reverse else (lambda a: a)
    fill = np.frompyfunc(lambda a, b: b or a, 2, 1)
    scans = (np.add.accumulate, np.multiply.accumulate, fill.accumulate)
    expected = tuple(turn(scan(turn(x).astype(object), axis)).astype(np.int32) for scan in scans)
    where = f"{axis}, reverse={reverse}"
    code = f"tl.cumsum(x, {where}), x.cumprod({where}), tl.associative_scan(x, {where}, combine_fn=fill)"
    check(code, expected, x=x, fill=last_nonzero)


def test_softmax(check, rng):
    x = rng.standard_normal((3, 7)).astype(np.float32) + 100
    weights = np.exp(x.astype(np.float64))
    expected = tuple((weights / weights.sum(axis, keepdims=True)).astype(np.float32) for axis in (0, 1))
    check("tl.softmax(x), x.softmax(1)", expected, rtol=1e-5, x=x)


@pytest.mark.parametrize(
    ("type", "size"), [(np.float32, 16), (np.uint8, 11), (bf16, 5), (np.int64, 1), (bool, 3)]
)
def test_sort_and_topk(check, rng, type, size):
    x = rng.integers(-50, 50, (3, size)).astype(type)
    up, k = np.sort(x.astype(np.float64)).astype(type), min(size, 3)
    columns = np.sort(x.astype(np.float64), 0).astype(type)
    code = f"x.sort(), tl.sort(x, descending=True), tl.sort(x, 0), tl.topk(x, {k}), tl.topk(x, 1, -1, False)"
    check(code, (up, up[:, ::-1], columns, up[:, ::-1][:, :k], up[:, :1]), x=x)


def test_sort_keeps_every_element_and_puts_nan_last(check):
    x = np.float32([3, -np.nan, -np.inf, np.nan, 0, np.inf, -1])
    check("tl.sort(x)", np.sort(x), x=x)


def test_bitonic_merge(check):
    x = np.int32([1, 4, 6, 9, 8, 5, 3, 0])
    check("tl.bitonic_merge(x), tl.bitonic_merge(x, descending=True)", (np.sort(x), np.sort(x)[::-1]), x=x)


def test_histogram(check, rng):
    x = rng.integers(-1, 7, 50).astype(np.int32)
    expected = tuple(np.int32([(live == k).sum() for k in range(5)]) for live in (x, x[:20]))
    check("tl.histogram(x, 5), tl.histogram(x, 5, mask=tl.arange(0, 50) < 20)", expected, x=x)


@terrazzo.jit
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@terrazzo.jit
def swap_and_sum(a0, a1, b0, b1):
    return a1, a0, a0 + b0, a1 + b1


def test_map_elementwise(check, rng):
    x, y = rng.integers(1, 99, (2, 3, 4))
    check("tl.map_elementwise(f, x, y)", np.gcd(x, y), x=x, y=y, f=gcd)
    swapped = x.reshape(-1, 2)[:, ::-1].reshape(x.shape)
    check("tl.map_elementwise(f, x, y, pack=2)", (swapped, x + y), x=x, y=y, f=swap_and_sum)


@pytest.mark.parametrize(
    ("type", "result"),
    [(np.int8, "i4"), (e5m2, "f4"), (np.float16, "f4"), (bf16, "f4"), (np.float32, "f4"), (np.float64, "f8")],
)
def test_dot(check, rng, type, result):
    a, b = rng.integers(-4, 5, (2, 5, 7)), rng.integers(-4, 5, (2, 7, 3))
    c = rng.integers(-4, 5, (2, 5, 3)).astype(result)
    expected = ((a[0] @ b[0]).astype(result), (a @ b + c).astype(result))
    check("tl.dot(a[0], b[0]), tl.dot(a, b, c)", expected, a=a.astype(type), b=b.astype(type), c=c)


@pytest.mark.parametrize(
    ("option", "bits"),
    [
        ("allow_tf32=True", 9),
        ("input_precision='bf16x3'", 15),
        ("input_precision='tf32x3'", 19),
        ("input_precision='ieee'", 20),
    ],
)
def test_dot_of_float32_keeps_its_precision(check, mode, rng, option, bits):
    """A GPU may keep only these bits of a product. The CPU and the interpreter keep all."""
    a = rng.uniform(1, 2, (8, 8)).astype(np.float32)
    check(f"tl.dot(a, a, {option})", a @ a, rtol=1e-6 if mode in ("cpu", "interpreter") else 2**-bits, a=a)


def test_dot_of_unsigned_bytes(check, rng):
    a = rng.integers(0, 256, (9, 9)).astype(np.uint8)
    check("tl.dot(a, a)", a.astype(np.int32) @ a, a=a)


def test_dot_sums_in_float16_when_asked(check):
    a = np.eye(4, dtype=np.float16) * 3
    check("tl.dot(a, a, out_dtype=tl.float16), tl.dot(a, a, a)", (a @ a, a @ a + a), a=a)


@pytest.mark.parametrize("along_k", [True, False])
def test_dot_scaled(check, rng, along_k):
    codes, b = rng.integers(0, 16, (4, 64)).astype(np.uint8), rng.integers(-3, 4, (64, 6)).astype(e4m3)
    s, t = rng.integers(125, 130, (4, 2)).astype(np.uint8), rng.integers(125, 130, (6, 2)).astype(np.uint8)
    s[3, 0] = 255
    a = codes[:, ::2] | codes[:, 1::2] << 4 if along_k else codes[::2] | codes[1::2] << 4

    def powers(scale):
        return scale.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, 1)

    left = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * powers(s)
    expected = (left @ (b.astype(np.float32) * powers(t).T), left @ b.astype(np.float32))
    code = f"""
        both = tl.dot_scaled(a, s, "e2m1", b, t, "e4m3", lhs_k_pack={along_k})
        both, tl.dot_scaled(a, s, "e2m1", b.to(tl.bfloat16), None, "bf16", lhs_k_pack={along_k})
    """
    check(code, expected, a=a, b=b, s=s, t=t)


def test_foreign_code_reaches_the_ir(build):
    symbols = tl.constexpr({(tl.float32, tl.float32): ("hypotf", tl.float32)})
    code = """
        x = tl.zeros((4,), tl.float32)
        y = tl.core.extern_elementwise("", "", [x, 2], symbols, is_pure=True)
        a, b = tl.inline_asm_elementwise("op $0, $1, $2", "=r,=r,r", [y], (tl.int32, tl.int8), True, 1)
    """
    extern, asm = (op for op in build(code, {"symbols": symbols}).body.ops if op.kind.writes)
    assert extern.attrs["symbol"] == "hypotf"
    assert [str(value.type) for value in asm.results] == ["i32[4]", "i8[4]"]
