"""What `for` and `while` statements take besides Python's `range`."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterator
from typing import Any

from terrazzo.language.values import base_value, unwrap


class _bounds(base_value):
    start: Any
    end: Any

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        arg1, arg2, step = map(unwrap, (arg1, arg2, step))
        self.start, self.end = (0, arg1) if arg2 is None else (arg1, arg2)
        self.step = 1 if step is None else step


class static_range(_bounds):
    """A range of constexprs. The loop is unrolled, and its index is a constexpr."""

    def __iter__(self) -> Iterator[int]:
        return iter(builtins.range(*map(operator.index, (self.start, self.end, self.step))))


class range(_bounds):
    """Python's `range`, with hints for the back end that do not change the result."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step)
        counts: dict[str, Any] = {"num_stages": num_stages, "loop_unroll_factor": loop_unroll_factor}
        switches = {
            "disallow_acc_multi_buffer": disallow_acc_multi_buffer,
            "flatten": flatten,
            "warp_specialize": warp_specialize,
            "disable_licm": disable_licm,
        }
        self.hints = (
            *((name, operator.index(count)) for name, count in counts.items() if unwrap(count) is not None),
            *((name, 1) for name, switch in switches.items() if switch),
        )

    def __iter__(self) -> Iterator[int]:
        """For comprehensions, which are always unrolled."""
        return iter(static_range(self.start, self.end, self.step))


class condition(base_value):
    """The condition of a `while` loop, with a hint that does not change the result."""

    def __init__(self, arg1: Any, disable_licm: bool = False) -> None:
        self.condition = arg1
        self.disable_licm = disable_licm
