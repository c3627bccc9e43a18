"""Where fields lie inside CPython's, NumPy's and torch's objects, for launches that cannot afford a call."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

_word_at = ctypes.c_size_t.from_address

# Where fields lie in objects, in bytes. CPython's and NumPy's ABIs fix these.
OBJECT_CLASS_OFFSET = object.__basicsize__ - 8
CLASS_VECTORCALL_OFFSET = object.__basicsize__ + 40
LENGTH_OFFSET = FLOAT_VALUE_OFFSET = ARRAY_DATA_OFFSET = object.__basicsize__
ARRAY_FLAGS_OFFSET = object.__basicsize__ + 48
ARRAY_ALIGNED, ARRAY_WRITEABLE = 0x100, 0x400
_TENSOR_IMPL_BYTES = 208


def array_address(ndarray: Any) -> int:
    """`ndarray.ctypes.data`, ten times as fast."""
    return _word_at(id(ndarray) + ARRAY_DATA_OFFSET).value


def dispatch_keys(tensor: Any) -> int:
    """A torch tensor's `DispatchKeySet`, as a signed word."""
    return ctypes.c_int64(sys.modules["torch"]._C._dispatch_keys(tensor).raw_repr()).value


@functools.cache
def dispatch_key_offsets() -> tuple[int, int] | None:
    """Where a tensor holds its `TensorImpl`, and that its keys. No ABI fixes these, so samples show them."""
    torch = sys.modules["torch"]
    plain = torch.Tensor()
    samples = plain, plain._neg_view()

    def find(size: int, holds: Callable[[Any, int], bool]) -> int | None:
        return next((at for at in range(0, size, 8) if all(holds(each, at) for each in samples)), None)

    word = ctypes.c_int64.from_address
    impl = find(torch._C.TensorBase.__basicsize__, lambda x, at: word(id(x) + at).value == x._cdata)
    keys = find(_TENSOR_IMPL_BYTES, lambda x, at: word(x._cdata + at).value == dispatch_keys(x))
    return None if impl is None or keys is None else (impl, keys)
