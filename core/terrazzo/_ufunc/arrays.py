"""NumPy's rules. They also serve a call that has only Python's numbers and lists."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from terrazzo._ufunc.elements import FLOAT64, Element, Promotion, element_of, name_of
from terrazzo._ufunc.geometry import Layout
from terrazzo._ufunc.library import NUMBERS, Guard, Library
from terrazzo.host.cpython import array_address
from terrazzo.ir.numerics import numpy_dtype
from terrazzo.runtime.arguments.views import HOST, Location


def _dtype(element: Element) -> np.dtype:
    return np.dtype(element.name) if element.kind == "complex" else numpy_dtype(element.part.ir)


def _is_masked(value: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def _guard(array: Any) -> Callable[[Any], bool]:
    kind, dtype, shape, strides = type(array), array.dtype, array.shape, array.strides
    return lambda x: type(x) is kind and x.dtype == dtype and x.shape == shape and x.strides == strides


class _Arrays(Library):
    follows_first_operand = False
    wraps_integers = False
    empty_like = staticmethod(np.empty_like)

    def operand(self, value: Any) -> Any:
        if type(value) in NUMBERS or type(value) is np.ndarray:
            return value
        if _is_masked(value) or not isinstance(value, (np.ndarray, np.generic, list, tuple, *NUMBERS)):
            raise TypeError(f"expected a torch tensor, a NumPy array or a number, not {type(value).__name__}")
        return np.asarray(value)

    def check_out(self, out: Any) -> None:
        if not isinstance(out, np.ndarray) or _is_masked(out):
            raise TypeError(f"expected a NumPy array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError("the array is read-only")

    def promote(self, operands: Sequence[Any]) -> Promotion:
        # A number's value must not matter, as it did before NumPy 2.
        kinds = [type(x)() if type(x) in NUMBERS else x.dtype for x in operands]
        return Promotion(name_of(np.result_type(*kinds)), FLOAT64)

    def can_cast(self, result: Element, out: Element) -> bool:
        return bool(np.can_cast(_dtype(result), _dtype(out), "same_kind"))

    def location(self, name: str, values: Sequence[Any]) -> Location:
        return HOST

    def is_by_value(self, tensor: Any) -> bool:
        return not tensor.ndim

    def is_plain(self, tensor: Any) -> bool:
        whole_steps = not any(stride % tensor.itemsize for stride in tensor.strides)
        return whole_steps and tensor.flags.aligned and tensor.dtype.isnative

    def plain_copy(self, tensor: Any) -> Any:
        return tensor.astype(tensor.dtype.newbyteorder("="))

    def layout(self, tensor: Any) -> Layout:
        strides = tuple([stride // tensor.itemsize for stride in tensor.strides])
        return Layout(element_of(tensor.dtype), tensor.shape, strides)

    def address(self, tensor: Any) -> int:
        return array_address(tensor)

    def allocator(self, layout: Layout, location: Location) -> Callable[[], Any]:
        dtype = _dtype(layout.element)
        strides = tuple(stride * dtype.itemsize for stride in layout.strides)
        return functools.partial(np.ndarray, layout.shape, dtype, None, 0, strides)

    def guards(self, tensors: Mapping[int, Any]) -> list[Guard]:
        return [(_guard(array), position) for position, array in tensors.items()]

    def as_result(self, tensor: Any) -> Any:
        return tensor if tensor.ndim else tensor[()]


ARRAYS = _Arrays()
