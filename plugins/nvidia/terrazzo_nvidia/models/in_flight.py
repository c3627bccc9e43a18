"""The accumulator registers that a `wgmma` is still writing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from terrazzo.simulator import Array, CustomValue, RaceError


class InFlight(CustomValue, NDArrayOperatorsMixin):
    """A register that may be moved about, but used only once `is_due(tickets)`.

    A thread's ticket is the number of the wgmma group that writes its value, or 0 if the value is there.
    """

    __slots__ = ("is_due", "tickets", "value")

    def __init__(self, value: Array, tickets: Array, is_due: Callable[[Array], bool]) -> None:
        self.value, self.tickets, self.is_due = value, tickets, is_due

    def choose(self, condition: Array, chosen: Any, other: Any) -> InFlight:
        (a, a_tickets), (b, b_tickets) = (
            (x.value, x.tickets) if type(x) is InFlight else (x, 0) for x in (chosen, other)
        )
        value = np.where(condition[:, None] if condition.ndim < a.ndim else condition, a, b)
        return InFlight(value, np.where(condition, a_tickets, b_tickets), self.is_due)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not self.is_due(self.tickets):
            raise RaceError("the result of an asynchronous instruction is used before the wait for it")
        return self.value if dtype is None else self.value.astype(dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(
            *[x.__array__() if type(x) is InFlight else x for x in inputs], **options
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__array__(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.__array__()[index]

    def __len__(self) -> int:
        return len(self.value)
