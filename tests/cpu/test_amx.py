"""Products in AMX's tiles, on a model of its instructions. A host that has them runs them in other tests."""

import ml_dtypes
import numpy as np
import pytest
from terrazzo import knobs

from . import amx_model, test_products
from .levels import LIKE_AMX, add_like_v4


@pytest.fixture
def modelled(monkeypatch, tmp_path):
    add_like_v4(monkeypatch)
    with knobs.runtime.scope(), knobs.cache.scope():
        knobs.runtime.override_arch, knobs.cache.dir = LIKE_AMX, str(tmp_path)
        yield
    assert amx_model.faults == []


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(16, 16, 4), (32, 96, 128), (48, 32, 40), (64, 48, 64)])
def test_tiles_of_each_size(modelled, dtype, shape):
    (m, n, k), rng, is_float = shape, np.random.default_rng(0), dtype is ml_dtypes.bfloat16
    a, b = (rng.integers(-128, 128, size).astype(dtype) for size in [(m, k), (k, n)])
    c = rng.integers(-9, 9, (m, n)).astype(np.float32 if is_float else np.int32)
    expected = c + a.astype(np.int32) @ b.astype(np.int32)
    kernel = test_products.product_onto[(1,)](a, b, c, *shape)
    np.testing.assert_array_equal(c, expected)
    assert "call void inttoptr" in kernel.asm["llir"]


def test_denormals_are_kept(modelled):
    test_products.test_bf16_products_keep_denormals(LIKE_AMX, (16, 32, 16))


@pytest.mark.parametrize(("dtype", "instruction"), [(np.int8, "tdpbusd"), (ml_dtypes.bfloat16, "tdpbf16ps")])
def test_the_chip_gets_its_instructions(dtype, instruction):
    a, c = np.zeros(1, dtype), np.zeros(1, np.float32)
    assembly = test_products.product.warmup(a, a, c, 64, 64, 64, grid=(1,), arch="x86-64-v4-amx").asm["asm"]
    assert f"{instruction}\t%tmm7, %tmm5, %tmm3" in assembly
    assert assembly.count("ldtilecfg") == assembly.count("tilerelease") == 1
