"""Test data in the OCP microscaling formats, as torch tensors with one code in each byte."""

from __future__ import annotations

import math
from typing import Any

import torch

#: What the low three bits of an E2M1 code stand for. The fourth is the sign.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
_E8M0_NAN = 255


class _Codes:
    """Either encodes the values in `data`, or waits for `random()` to draw `size` codes."""

    def __init__(self, data: torch.Tensor | None = None, size: Any = None, device: Any = None) -> None:
        if data is not None:
            self.device, self.size = data.device, tuple(data.shape)
            self.data = self._encode(data.double()).to(torch.uint8)
        elif size is not None:
            self.device, self.size = device, (size,) if isinstance(size, int) else tuple(size)
        else:
            raise ValueError("give either `data` or `size`")

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _draw(self, first: int, last: int) -> None:
        self.data = torch.randint(first, last + 1, self.size, dtype=torch.uint8, device=self.device)


class MXFP4Tensor(_Codes):
    """E2M1 values. Encoding rounds to nearest even, and saturates."""

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        magnitudes = values.new_tensor(_E2M1_MAGNITUDES)
        midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
        size = values.abs().nan_to_num(math.inf).contiguous()
        down, up = (torch.bucketize(size, midpoints, right=tie_goes_up) for tie_goes_up in (False, True))
        return torch.where(down % 2 == 0, down, up) + 8 * values.signbit()

    def random(self) -> MXFP4Tensor:
        self._draw(0, 15)
        return self

    def to(self, dtype: torch.dtype) -> torch.Tensor:
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=dtype, device=self.data.device)
        return torch.cat([magnitudes, -magnitudes])[self.data.long()]

    def to_packed_tensor(self, dim: int) -> torch.Tensor:
        """Two neighbours along `dim` in each byte, the first in the low half. An odd one is paired with 0."""
        assert -self.data.ndim <= dim < self.data.ndim, f"a tensor of shape {self.size} has no axis {dim}"
        codes = self.data.movedim(dim, -1)
        codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        return (codes[..., 0::2] | codes[..., 1::2] << 4).movedim(-1, dim).contiguous()

    def unpack_packed_tensor(
        self, packed_tensor: torch.Tensor, dim: int, original_shape: Any
    ) -> torch.Tensor:
        """The codes that `to_packed_tensor` was given."""
        pairs = packed_tensor.movedim(dim, -1)
        codes = torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(-2)
        return codes[..., : original_shape[dim]].movedim(-1, dim).contiguous()


class MXScaleTensor(_Codes):
    """E8M0 scales: powers of two. Encoding rounds down, and gives NaN for all but positive finite values."""

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        codes = (torch.frexp(values).exponent - 1 + _E8M0_BIAS).clamp(0, _E8M0_NAN - 1)
        return codes.where(values.isfinite() & (values > 0), _E8M0_NAN)

    def random(self, low: float | None = None, high: float | None = None) -> MXScaleTensor:
        bounds = torch.tensor([low or 2.0**-_E8M0_BIAS, high or 2.0**_E8M0_BIAS], dtype=torch.float64)
        self._draw(*self._encode(bounds).tolist())
        return self

    def to(self, dtype: torch.dtype) -> torch.Tensor:
        return fp8e8m0_to_float32(self.data).to(dtype)


def fp8e8m0_to_float32(scale: torch.Tensor) -> torch.Tensor:
    codes = scale.view(torch.uint8)
    return torch.exp2(codes.double() - _E8M0_BIAS).float().where(codes != _E8M0_NAN, math.nan)
