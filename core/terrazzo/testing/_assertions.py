"""Comparing results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from terrazzo.testing._data import to_numpy

Tolerance = float | Callable[[Any], float] | None


def assert_close(x: Any, y: Any, atol: Tolerance = None, rtol: Tolerance = None, err_msg: str = "") -> None:
    """Assert that `abs(x - y) <= atol + rtol * abs(y)` everywhere. NaN matches NaN.

    `x` and `y` are tensors, arrays or numbers. `atol` is 0.01 and `rtol` is 0 unless given, and either may be
    a function of the dtype of `x`.
    """
    __tracebackhide__ = True
    actual, expected = _as_array(x), _as_array(y)
    dtype = getattr(x, "dtype", actual.dtype)

    def resolve(tolerance: Tolerance, default: float) -> float:
        return tolerance(dtype) if callable(tolerance) else default if tolerance is None else tolerance

    np.testing.assert_allclose(
        actual, expected, atol=resolve(atol, 0.01), rtol=resolve(rtol, 0.0), equal_nan=True, err_msg=err_msg
    )


def _as_array(value: Any) -> np.ndarray:
    return to_numpy(value if hasattr(value, "data_ptr") else np.asarray(value))
