"""`dot_scaled` by gfx950's scaled MFMA, simulated against ml_dtypes and assembled."""

import re
from unittest import mock

import microscaled
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

MXFP8, MXFP4, NVFP4, MIXED = microscaled.KINDS


@pytest.fixture(autouse=True)
def _on_gfx950(simulate):
    simulate("gfx950")


@pytest.mark.parametrize(
    ("kind", "tile", "stages", "instruction"),
    [
        (MXFP8, (64, 64, 128), 3, "32x32x64"),
        (MXFP8, (16, 32, 128), 1, "16x16x128"),
        (MXFP4, (64, 64, 128), 2, "32x32x64"),
        (MXFP4, (32, 16, 256), 2, "16x16x128"),
        (MIXED, (32, 32, 64), 2, "32x32x64"),
        (MIXED, (16, 32, 256), 1, "16x16x128"),
        (("e2m1", "e5m2", 32), (64, 64, 128), 3, "32x32x64"),
        (NVFP4, (16, 16, 32), 1, None),
    ],
    ids=str,
)
def test_each_format_and_shape(example, kind, tile, stages, instruction):
    products, launched = example("../benchmarks/gpu/products"), []
    kernel, shape = products.scaled_matmul_kernel, (tile[0] + 3, tile[1] - 5, 3 * tile[2])
    with mock.patch.object(kernel, "run", lambda *x, run=kernel.run, **y: launched.append(run(*x, **y))):
        microscaled.check_product(products.scaled_matmul, shape, kind, tile, num_stages=stages)
    assembly = launched[0].asm["amdgcn"]
    assert f"v_mfma_scale_f32_{instruction}" in assembly if instruction else "v_mfma_scale" not in assembly
    if instruction:  # each factor goes in as it is stored: these modifiers name fp4
        assert len({*re.findall("cbsz:4|blgp:4", assembly)}) == kind.count("e2m1")
    if kind in (MXFP8, MXFP4) and stages > 1:
        assert "global_load_lds_dwordx4" in assembly


@terrazzo.jit
def with_constant_scales(x, out, CODE: tl.constexpr):
    i, k = tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :]
    tile, scale = tl.load(x + i * 64 + k), tl.full((32, 2), CODE, tl.uint8)
    tl.store(out + i * 32 + i.T, tl.dot_scaled(tile, scale, "e4m3", tile.T, scale, "e4m3"))


@pytest.mark.parametrize(("code", "factor"), [(0, 0), (128, 4), (255, np.nan)])
def test_constant_scales(code, factor):
    x, out = np.ones((32, 64), "float8_e4m3fn"), np.ones((32, 32), np.float32)
    assert "v_mfma_scale" in with_constant_scales[(1,)](x, out, code, num_warps=1).asm["amdgcn"]
    np.testing.assert_array_equal(out, 64 * factor)
