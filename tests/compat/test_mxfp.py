"""The microscaling test data, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from terrazzo.compat._mxfp import MXFP4Tensor, MXScaleTensor  # noqa: E402


def test_fp4_rounds_to_nearest_even_and_saturates():
    values = np.arange(-8, 8, 1 / 16, dtype=np.float32)
    expected = values.astype(ml_dtypes.float4_e2m1fn)
    encoded = MXFP4Tensor(torch.from_numpy(values))
    np.testing.assert_array_equal(encoded.data, expected.view(np.uint8))
    np.testing.assert_array_equal(encoded.to(torch.float32), expected.astype(np.float32))


@pytest.mark.parametrize(("dim", "packed"), [(0, [[0x41, 0x52, 0x63]]), (1, [[0x21, 0x03], [0x54, 0x06]])])
def test_fp4_packs_the_first_code_into_the_low_half(dim, packed):
    tensor = MXFP4Tensor(torch.tensor([[0.5, 1, 1.5], [2, 3, 4]]))
    assert tensor.to_packed_tensor(dim).tolist() == packed
    assert tensor.unpack_packed_tensor(tensor.to_packed_tensor(dim), dim, (2, 3)).equal(tensor.data)


def test_every_scale_decodes_and_encodes():
    scales = MXScaleTensor(size=256)
    scales.data = torch.arange(256).byte()
    values = scales.to(torch.float32)
    np.testing.assert_array_equal(
        values, scales.data.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    )
    assert MXScaleTensor(values).data.equal(scales.data)
    assert MXScaleTensor(torch.tensor([1.99, 0, -1, np.inf])).data.tolist() == [127, 255, 255, 255]


def test_random_data_fills_its_range():
    torch.manual_seed(0)
    assert MXScaleTensor(size=(500,)).random(0.5, 4).to(torch.float32).unique().tolist() == [0.5, 1, 2, 4]
    assert MXFP4Tensor(size=(500,)).random().data.unique().tolist() == list(range(16))
