"""The short way for a call that has been made often.

Python looks up the dtypes, shapes and strides, and allocates. A native recipe tests all else that the long
way depended on, and launches. If anything differs, the call goes the long way, which stays the definition.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from terrazzo._ufunc import overlap
from terrazzo._ufunc.arrays import ARRAYS
from terrazzo.runtime.tensors import HOST

if TYPE_CHECKING:
    from terrazzo._ufunc.launch import Plan
    from terrazzo.language.function import SourceFunction

#: Calls that go the long way before one is recorded: enough to repay that.
CALLS_PER_RECORDING = 16
_MAX_KEYS = 1024

#: Given the operands and the outs, it returns the results, or None if it has not run.
Shortcut = Callable[[Sequence[Any], Any], Any]


def _array_key(operands: Sequence[Any], variant: str) -> tuple[Any, ...]:
    return variant, *[(x.dtype, x.shape, x.strides) if type(x) is ndarray else type(x) for x in operands]


@functools.cache
def _tensor_keys() -> Callable[[Sequence[Any], str], tuple[Any, ...]]:
    import torch

    tensor, parameter, default_dtype = torch.Tensor, torch.nn.Parameter, torch.get_default_dtype
    modes, is_tracing, records = (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_tracing,
        torch.is_grad_enabled,
    )

    def key(operands: Sequence[Any], variant: str) -> tuple[Any, ...]:
        parts = [variant, default_dtype(), modes() or is_tracing()]
        for x in operands:
            kind = type(x)
            if kind is tensor or kind is parameter:
                parts += kind, x.dtype, x.shape, x.stride(), x.requires_grad and records()
            else:
                parts.append((x.dtype, x.shape, x.strides) if kind is ndarray else kind)
        return tuple(parts)

    return key


class Shortcuts:
    """Those of one ufunc. `variant` stands for the values of its constexprs."""

    def __init__(self) -> None:
        self._key: Callable[[Sequence[Any], str], tuple[Any, ...]] = _array_key
        self._known: dict[tuple[Any, ...], Shortcut] = {}
        self._counts: dict[tuple[Any, ...], int] = {}

    def take(self, operands: tuple[Any, ...], out: Any, variant: str) -> Any:
        """The results, or None if there is no shortcut."""
        if out is not None:
            operands = _joined(operands, out)
        try:
            shortcut = self._known.get(self._key(operands, variant))
        except RuntimeError:  # a tensor has no strides
            return None
        return None if shortcut is None else shortcut(operands, out)

    def count(
        self,
        fn: SourceFunction,
        plan: Plan,
        is_tuple: bool,
        operands: tuple[Any, ...],
        out: Any,
        variant: str,
    ) -> None:
        """Note a call that has gone the long way to a kernel."""
        if plan.kernel is None or plan.location != HOST:
            return
        if plan.library is not ARRAYS:
            self._key = _tensor_keys()
        given = operands if out is None else _joined(operands, out)
        key = self._key(given, variant)
        if len(self._counts) >= _MAX_KEYS and key not in self._counts:
            self._counts.clear()
            self._known.clear()
        self._counts[key] = count = self._counts.get(key, 0) + 1
        if count % CALLS_PER_RECORDING == 0 and (shortcut := _record(fn, plan, is_tuple, given)):
            self._known[key] = shortcut


def _joined(operands: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    return operands + out if type(out) is tuple else (*operands, out)


def _record(fn: SourceFunction, plan: Plan, is_tuple: bool, given: Sequence[Any]) -> Shortcut | None:
    from terrazzo._ufunc.recipe import native_launch

    allocates = len(given) == len(plan.formula.inputs)
    launch = native_launch(fn, plan, [*given, *(new() for new in plan.allocators if allocates)])
    if launch is None:
        return None
    if not allocates:
        return _into_outs(plan, launch, is_tuple)
    allocators = [_allocator(plan, position, given) for position in range(len(plan.allocators))]
    return _into_new_tuple(launch, allocators) if is_tuple else _into_new(launch, *allocators[0])


def _allocator(plan: Plan, position: int, operands: Sequence[Any]) -> tuple[Callable[[Any], Any], int]:
    """A function that makes a result, and the operand to give it. `empty_like` has the least to parse."""
    count, new = len(operands), plan.allocators[position]
    if plan.library is not ARRAYS and (layout := plan.layouts[count + position]) in plan.layouts[:count]:
        return sys.modules["torch"].empty_like, plan.layouts.index(layout)
    return lambda _: new(), 0


def _into_new(launch: Callable[..., Any], new: Callable[[Any], Any], like: int) -> Shortcut:
    def shortcut(operands: Sequence[Any], out: None) -> Any:
        result = new(operands[like])
        return result if launch(*operands, result) else None

    return shortcut


def _into_new_tuple(launch: Callable[..., Any], allocators: Sequence[tuple[Any, int]]) -> Shortcut:
    def shortcut(operands: Sequence[Any], out: None) -> Any:
        results = tuple([new(operands[like]) for new, like in allocators])
        return results if launch(*operands, *results) else None

    return shortcut


def _into_outs(plan: Plan, launch: Callable[..., Any], is_tuple: bool) -> Shortcut:
    """Tensors that lie near each other, and are not the same, go the long way to an exact test."""
    address, mark_written, count = plan.library.address, plan.library.mark_written, len(plan.formula.inputs)
    layouts: Any = plan.layouts
    rivals = [
        (out, other, overlap.near_distances(layouts[other], layouts[out]), plan.is_in_place(out, other))
        for out, other in plan.rivals
    ]

    def shortcut(given: Sequence[Any], out: Any) -> Any:
        try:
            for written, other, near, may_coincide in rivals:
                distance = address(given[other]) - address(given[written])
                if distance in near and (distance or not may_coincide):
                    return None
        except RuntimeError:  # a tensor has no memory
            return None
        if not launch(*given):
            return None
        outs = given[count:]
        for each in outs:
            mark_written(each)
        return outs if is_tuple else outs[0]

    return shortcut
