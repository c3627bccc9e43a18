"""The short way for a call that has been made often.

A guard tests each tensor's dtype, shape, strides and state. A native recipe tests all else that the long way
depended on, and launches. If anything differs, the call goes the long way, which stays the definition.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import generic, ndarray

from terrazzo._ufunc import collisions
from terrazzo._ufunc.library import NUMBERS, Guard
from terrazzo.host.locks import unforked

if TYPE_CHECKING:
    from terrazzo._ufunc.launch import Plan
    from terrazzo.dependencies import Guards

#: Calls that go the long way before one is recorded: enough to repay that.
CALLS_PER_RECORDING = 16
_MAX_KEYS = 1024
#: The modules of `Tensor` and `Parameter`. A tracer's tensors may have sizes that cannot be hashed.
_PLAIN_TENSORS = ("torch", "torch.nn.parameter")

#: Given the operands and then the outs, it returns the results, or None if it has not launched.
Run = Callable[[Sequence[Any]], Any]


class _Shortcut(NamedTuple):
    variant: Hashable
    arity: int
    guards: Sequence[Guard]
    run: Run


class Shortcuts:
    """A function's shortcuts. `given` is its operands and then its outs. `variant` names its constexprs."""

    def __init__(self) -> None:
        self._known: dict[Any, _Shortcut] = {}
        self._counts: dict[Any, int] = {}
        self._last = _Shortcut(None, -1, (), lambda given: None)

    def take(self, given: Sequence[Any], variant: Hashable = None, shortcut: _Shortcut | None = None) -> Any:
        """The results, or None. The last shortcut is tried first, since a key costs more than its guards."""
        its_variant, arity, guards, run = shortcut or self._last
        if arity == len(given) and its_variant == variant:
            for fits, position in guards:
                if not fits(given[position]):
                    break
            else:
                if (results := run(given)) is not None:
                    return results
        if shortcut or not self._known or not (shortcut := self._known.get(_key(given, variant))):
            return None
        self._last = shortcut
        return self.take(given, variant, shortcut)

    def count(
        self,
        plan: Plan,
        given: Sequence[Any],
        is_tuple: bool = True,
        variant: Hashable = None,
        reads: Guards | None = None,
    ) -> None:
        """Note a call that has gone the long way to a kernel. `reads` guards what the body read."""
        if plan.latest is None or (key := _key(given, variant)) is None:
            return
        if len(self._counts) >= _MAX_KEYS and key not in self._counts:
            self._counts.clear()
            self._known.clear()
        self._counts[key] = count = self._counts.get(key, 0) + 1
        if count % CALLS_PER_RECORDING == 0 and (run := _record(plan, given, is_tuple, reads)):
            guards = plan.library.guards({k: x for k, x in enumerate(given) if type(x) not in NUMBERS})
            self._last = self._known[key] = _Shortcut(variant, len(given), guards, run)


def _key(given: Sequence[Any], variant: Hashable) -> Any:
    """Calls that differ should have different keys, but it is the guards that decide."""
    parts: list[Any] = [variant]
    try:
        for x in given:
            if (kind := type(x)) is ndarray:
                parts += x.dtype, x.shape, x.strides
            elif kind.__module__ in _PLAIN_TENSORS:
                parts += kind, x.dtype, x.shape, x.stride(), x.requires_grad
            elif kind in NUMBERS or issubclass(kind, generic):
                parts.append(kind)
            else:
                return None
    except (AttributeError, RuntimeError):  # it is not a dense tensor
        return None
    return tuple(parts)


@unforked()
def _record(plan: Plan, given: Sequence[Any], is_tuple: bool, reads: Guards | None) -> Run | None:
    from terrazzo._ufunc.recording import native_launch

    count = len(plan.formula.inputs)
    boxed = [k for k in range(count) if plan.layouts[k] is None and type(given[k]) not in NUMBERS]

    def unboxed(given: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([x.item() if k in boxed else x for k, x in enumerate(given)])

    results = [new() for new in plan.allocators if len(given) == count]
    if (launch := native_launch(plan, [*unboxed(given), *results], reads)) is None:
        return None
    run = (_into_new if results else _into_outs)(plan, launch, is_tuple)
    return (lambda given: run(unboxed(given))) if boxed else run


def _into_new(plan: Plan, launch: Callable[..., Any], is_tuple: bool) -> Run:
    allocators = [_allocator(plan, position) for position in range(len(plan.allocators))]
    only, like = allocators[0]

    def one(operands: Sequence[Any]) -> Any:
        result = only(operands[like])
        return result if launch(*operands, result) else None

    def several(operands: Sequence[Any]) -> Any:
        results = tuple([new(operands[like]) for new, like in allocators])
        return results if launch(*operands, *results) else None

    return several if is_tuple else one


def _allocator(plan: Plan, position: int) -> tuple[Callable[[Any], Any], int]:
    """A function that makes a result, and the operand to give it."""
    count, new = len(plan.formula.inputs), plan.allocators[position]
    if (layout := plan.layouts[count + position]) in plan.layouts[:count]:
        return plan.library.empty_like, plan.layouts.index(layout)
    return lambda _: new(), 0


def _into_outs(plan: Plan, launch: Callable[..., Any], is_tuple: bool) -> Run:
    """Tensors that lie near each other, and are not the same, go the long way to an exact test."""
    address, mark_written, count = plan.library.address, plan.library.mark_written, len(plan.formula.inputs)
    layouts: Any = plan.layouts
    rivals = [
        (out, other, collisions.near_distances(layouts[other], layouts[out]), plan.is_in_place(out, other))
        for out, other in plan.rivals
    ]

    def run(given: Sequence[Any]) -> Any:
        for written, other, near, may_coincide in rivals:
            distance = address(given[other]) - address(given[written])
            if distance in near and (distance or not may_coincide):
                return None
        if not launch(*given):
            return None
        outs = given[count:]
        for out in outs:
            mark_written(out)
        return outs if is_tuple else outs[0]

    return run
