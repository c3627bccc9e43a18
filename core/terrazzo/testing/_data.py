"""Test data: lists of dtype names, random arrays, and conversion between NumPy and torch."""

from __future__ import annotations

import sys
from typing import Any

import ml_dtypes
import numpy as np

import terrazzo.language as tl
from terrazzo import TensorWrapper, reinterpret
from terrazzo.ir import numerics, types
from terrazzo.runtime.arguments.tensors import element_name

int_dtypes = [f"int{bits}" for bits in (8, 16, 32, 64)]
uint_dtypes = [f"u{name}" for name in int_dtypes]
integral_dtypes = int_dtypes + uint_dtypes
float_dtypes = [f"float{bits}" for bits in (16, 32, 64)]
float_dtypes_with_bfloat16 = [*float_dtypes, "bfloat16"]
dtypes = integral_dtypes + float_dtypes
dtypes_with_bfloat16 = [*dtypes, "bfloat16"]
torch_float8_dtypes = ["float8_e4m3fn", "float8_e5m2"]
torch_dtypes = ["bool", *int_dtypes, "uint8", *float_dtypes_with_bfloat16]
tma_dtypes = sorted(name for name in dtypes_with_bfloat16 if not name.endswith("64"))

#: The bytes that stand for random fp8 values: small, positive and finite in every format.
_FLOAT8_CODES = (20, 40)


def numpy_random(
    shape: int | tuple[int, ...],
    dtype_str: str,
    rs: np.random.RandomState | None = None,
    low: int | None = None,
    high: int | None = None,
) -> np.ndarray:
    """A random array, the same one at every call unless `rs` is given.

    Integers lie in `[low, high)`, with 1 in place of 0 so that they can divide. Floats are standard normal.
    bfloat16 values come as float32, and fp8 values as their bytes.
    """
    rs = np.random.RandomState(17) if rs is None else rs
    if dtype_str in integral_dtypes:
        limits = np.iinfo(dtype_str)
        first = limits.min if low is None else max(low, limits.min)
        end = limits.max if high is None else min(high, limits.max)
        integers = rs.randint(first, end, shape, dtype=dtype_str)
        return np.where(integers == 0, np.ones_like(integers), integers)
    if "float8" in dtype_str:
        return rs.randint(*_FLOAT8_CODES, shape, dtype=np.int8)
    normal = np.asarray(rs.standard_normal(shape))
    if dtype_str in float_dtypes:
        return normal.astype(dtype_str)
    if dtype_str == "bfloat16":
        values = normal.astype(np.float32)
        values.view(np.uint32)[...] &= 0xFFFF0000
        return values
    if dtype_str in ("bool", "bool_", "int1"):
        return np.asarray(normal > 0)
    raise ValueError(
        f"unknown dtype {dtype_str!r}; expected bool, an fp8 type or one of {dtypes_with_bfloat16}"
    )


def to_triton(x: np.ndarray, device: Any, dst_type: str | None = None) -> Any:
    """A torch copy of `x` to pass to a kernel. `dst_type` names the type of bfloat16 and fp8 data.

    torch has few operations on unsigned and fp8 types, so these come wrapped by `reinterpret`.
    """
    import torch

    if x.dtype.kind == "u":
        return reinterpret(torch.tensor(x.view(f"i{x.itemsize}"), device=device), getattr(tl, x.dtype.name))
    tensor = torch.tensor(x, device=device)
    if dst_type is not None and "float8" in dst_type:
        return reinterpret(tensor, getattr(tl, dst_type))
    return tensor.bfloat16() if dst_type == "bfloat16" and tensor.dtype == torch.float32 else tensor


def to_numpy(x: Any) -> np.ndarray:
    """The values of a torch tensor, or of what `to_triton` made. Narrow floats but fp16 come as float32."""
    if not isinstance(x, TensorWrapper):
        array = _stored(x)
        return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
    dtype = tl.str_to_ty(element_name(x.dtype)).ir
    array = _stored(x.base).view(numerics.numpy_dtype(dtype))
    narrow = dtype.is_float and dtype.bits < 32 and dtype is not types.f16
    return numerics.convert(array, dtype, types.f32) if narrow else array


def _stored(x: Any) -> np.ndarray:
    """The elements in their own type."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        if x.is_floating_point() and x.itemsize < 4 and x.dtype != torch.half:
            bits = x.view(torch.int8 if x.itemsize == 1 else torch.int16)
            return bits.numpy().view(getattr(ml_dtypes, torch_dtype_name(x.dtype)))
        return x.numpy()
    if isinstance(x, np.ndarray):
        return x
    raise TypeError(
        f"expected a torch tensor, a NumPy array or a reinterpreted tensor, not {type(x).__name__}"
    )


def unwrap_tensor(t: Any) -> Any:
    """The tensor behind a `reinterpret`, or `t` itself."""
    return t.base if isinstance(t, TensorWrapper) else t


def torch_dtype_name(dtype: Any) -> str:
    """The name of a torch dtype without its `torch.`, or that of a `tl` dtype."""
    return str(dtype).removeprefix("torch.")
