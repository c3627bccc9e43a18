"""What a ufunc needs to know of NumPy or of torch."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from terrazzo._ufunc.elements import Element, Promotion
from terrazzo._ufunc.geometry import Layout
from terrazzo.runtime.arguments.views import Location

NUMBERS: tuple[type, ...] = (bool, int, float, complex)
#: A quick test, and the position of the argument to give it.
Guard = tuple[Callable[[Any], bool], int]


class Library(abc.ABC):
    """An operand is one of the library's tensors, or a number whose class is one of `NUMBERS`."""

    #: Whether a result has the memory format of the first operand, where operands disagree.
    follows_first_operand: bool
    #: Whether an integer that the common dtype cannot hold wraps around. If not, it is an error.
    wraps_integers: bool
    #: Quicker than an `allocator`, for a result that has the layout of an operand.
    empty_like: Callable[[Any], Any]

    @abc.abstractmethod
    def operand(self, value: Any) -> Any:
        """An argument as an operand, or a TypeError."""

    @abc.abstractmethod
    def check_out(self, out: Any) -> None:
        """Raise unless this is a tensor that can be written."""

    @abc.abstractmethod
    def promote(self, operands: Sequence[Any]) -> Promotion: ...

    @abc.abstractmethod
    def can_cast(self, result: Element, out: Element) -> bool: ...

    @abc.abstractmethod
    def location(self, name: str, values: Sequence[Any]) -> Location:
        """Where the tensors among `values` are."""

    @abc.abstractmethod
    def is_by_value(self, tensor: Any) -> bool:
        """Whether it has no axes, and is on the host."""

    @abc.abstractmethod
    def is_plain(self, tensor: Any) -> bool:
        """Whether its memory holds its values, in a form that a kernel can read."""

    @abc.abstractmethod
    def plain_copy(self, tensor: Any) -> Any: ...

    @abc.abstractmethod
    def layout(self, tensor: Any) -> Layout: ...

    @abc.abstractmethod
    def address(self, tensor: Any) -> int: ...

    @abc.abstractmethod
    def allocator(self, layout: Layout, location: Location) -> Callable[[], Any]:
        """A function that makes a new tensor with this layout, which has no gaps."""

    @abc.abstractmethod
    def guards(self, tensors: Mapping[int, Any]) -> list[Guard]:
        """Tests that a call would be treated as the one that just had these arguments, addresses apart."""

    def must_intercept(self, values: Sequence[Any]) -> bool:
        """Whether torch has to see a call with these operands and outs. If not, a kernel is launched."""
        return False

    def mark_written(self, out: Any) -> None:  # noqa: B027  (only autograd needs to know)
        pass

    def as_result(self, tensor: Any) -> Any:
        return tensor
