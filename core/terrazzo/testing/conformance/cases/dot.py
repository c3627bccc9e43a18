"""Matrix products."""

import ml_dtypes
import numpy as np

from terrazzo.testing.conformance.catalog import parametrize

bf16, e5m2, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn


@parametrize(
    ("type", "result"),
    [(np.int8, "i4"), (e5m2, "f4"), (np.float16, "f4"), (bf16, "f4"), (np.float32, "f4"), (np.float64, "f8")],
)
def test_dot(check, rng, type, result):
    a, b = rng.integers(-4, 5, (2, 5, 7)), rng.integers(-4, 5, (2, 7, 3))
    c = rng.integers(-4, 5, (2, 5, 3)).astype(result)
    expected = ((a[0] @ b[0]).astype(result), (a @ b + c).astype(result))
    check("tl.dot(a[0], b[0]), tl.dot(a, b, c)", expected, a=a.astype(type), b=b.astype(type), c=c)


@parametrize(
    ("option", "bits"),
    [
        ("allow_tf32=True", 9),
        ("input_precision='bf16x3'", 15),
        ("input_precision='tf32x3'", 19),
        ("input_precision='ieee'", 20),
    ],
)
def test_dot_of_float32_keeps_its_precision(check, rng, option, bits):
    """A target may keep only these bits of a product."""
    a = rng.uniform(1, 2, (8, 8)).astype(np.float32)
    check(f"tl.dot(a, a, {option})", a @ a, rtol=2**-bits, a=a)


def test_dot_of_unsigned_bytes(check, rng):
    a = rng.integers(0, 256, (9, 9)).astype(np.uint8)
    check("tl.dot(a, a)", a.astype(np.int32) @ a, a=a)


def test_dot_sums_in_float16_when_asked(check):
    a = np.eye(4, dtype=np.float16) * 3
    check("tl.dot(a, a, out_dtype=tl.float16), tl.dot(a, a, a)", (a @ a, a @ a + a), a=a)


@parametrize("along_k", [True, False])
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
