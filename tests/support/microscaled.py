"""Block-scaled matrices whose products are exact, with their values as ml_dtypes decodes them."""

import ml_dtypes
import numpy as np

_ELEMENTS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
#: The formats of the two factors, and how many elements share a scale. 16 is NVIDIA's fp4.
KINDS = [("e4m3", "e5m2", 32), ("e2m1", "e2m1", 32), ("e2m1", "e2m1", 16), ("e4m3", "e2m1", 32)]


def matrix(rows, depth, format, group):
    """The bytes of the elements, the scales, and the numbers that they stand for."""
    rng = np.random.default_rng([rows, depth, group])
    elements = rng.choice([0, 0.5, -1, 1.5, -2, 3, -4, 6], (rows, depth)).astype(_ELEMENTS[format])
    codes = elements.view(np.uint8)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if format == "e2m1" else codes
    choices, dtype = (
        ([1, 2, 4], ml_dtypes.float8_e8m0fnu) if group == 32 else ([1, 1.5, 4], _ELEMENTS["e4m3"])
    )
    scales = rng.choice(choices, (rows, depth // group)).astype(dtype)
    numbers = elements.astype(np.float64) * scales.astype(np.float64).repeat(group, axis=1)
    return codes, scales.view(np.uint8) if group == 32 else scales, numbers


def check_product(scaled_matmul, shape, kind, tile, **options):
    (m, n, k), (*formats, group) = shape, kind
    (*a, left), (*b, right) = (matrix(rows, k, x, group) for rows, x in zip((m, n), formats, strict=True))
    out = scaled_matmul(*a, *b, np.zeros((m, n), np.float32), formats, tile, **options)
    np.testing.assert_array_equal(out, left @ right.T)


def in_blocks(scales):
    """As `products.blocked_scales_matmul` takes them."""
    down, across = len(scales) // 128, scales.shape[1] // 4
    return scales.reshape(down, 4, 32, across, 4).transpose(0, 3, 2, 1, 4).reshape(down, across, 2, 256)


def check_blocked_product(blocked_scales_matmul, format, tile, **options):
    """Of one tile and three trips. Returns the kernel."""
    codes, scales, numbers = matrix(384, 3 * tile[2], format, 32)
    codes = codes if format == "e2m1" else codes.view(_ELEMENTS[format])
    (m, n), out = tile[:2], np.zeros(tile[:2], np.float32)
    operands = codes[:m], in_blocks(scales[:m]), codes[-n:], in_blocks(scales[-n:])
    kernel = blocked_scales_matmul(*operands, out, format, tile, **options)
    np.testing.assert_array_equal(out, numbers[:m] @ numbers[-n:].T)
    return kernel
