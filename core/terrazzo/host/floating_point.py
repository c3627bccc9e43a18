"""The thread's floating-point environment, which `torch.set_flush_denormal` and `fesetround` change."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

#: Python itself is linked with the maths library.
_libm = ctypes.CDLL(None)
_FE_DFL_ENV = ctypes.c_void_p(-1)
#: Larger than any system's `fenv_t`.
_Environment = ctypes.c_uint64 * 8


@contextlib.contextmanager
def default_environment() -> Iterator[None]:
    """Round to nearest and keep denormals, so that a constant folds to the same bits in every thread."""
    _libm.fegetenv(saved := _Environment())
    _libm.fesetenv(_FE_DFL_ENV)
    try:
        yield
    finally:
        _libm.fesetenv(saved)
