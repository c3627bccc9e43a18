"""Registers that an instruction is still writing in the background."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from terrazzo.simulator.faults import RaceError

Array = Any


class InFlight(NDArrayOperatorsMixin):
    """It may be moved about, but whatever else is done with it first asks `is_due(tickets)`.

    Each thread has a ticket, which is 0 if its value is there already.
    """

    __slots__ = ("is_due", "tickets", "value")

    def __init__(self, value: Array, tickets: Array, is_due: Callable[[Array], bool]) -> None:
        self.value, self.tickets, self.is_due = value, tickets, is_due

    @staticmethod
    def choose(condition: Array, chosen: Any, other: Any) -> InFlight:
        (a, a_tickets), (b, b_tickets) = (
            (x.value, x.tickets) if type(x) is InFlight else (x, 0) for x in (chosen, other)
        )
        value = np.where(condition[:, None] if condition.ndim < a.ndim else condition, a, b)
        is_due = (chosen if type(chosen) is InFlight else other).is_due
        return InFlight(value, np.where(condition, a_tickets, b_tickets), is_due)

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
