"""Record a plan's launch as a native recipe, which takes the operands and then the results."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.dependencies import Guards
from terrazzo.host import cpython
from terrazzo.runtime.arguments.tensors import element_name
from terrazzo.runtime.replay.builtin import native_launcher
from terrazzo.runtime.replay.recipe import Fact, Recipe, Unsupported

if TYPE_CHECKING:
    from terrazzo._ufunc.launch import Plan


def native_launch(plan: Plan, given: Sequence[Any], reads: Guards | None) -> Callable[..., Any] | None:
    """A function that launches and returns the kernel, or else returns None, for arguments like `given`.

    Its caller vouches for all that the library's `guards` test.
    """
    try:
        return types.MethodType(native_launcher([_record(plan, given, reads)], lambda *args: None), plan.grid)
    except Unsupported:
        return None


def _record(plan: Plan, given: Sequence[Any], reads: Guards | None) -> Recipe:
    assert plan.latest is not None
    (kernel, at), inputs = plan.latest, plan.formula.inputs
    recipe = Recipe(kernel, at, plan.mode)
    aligned = Fact.IS_ALIGNED if kernel.src.divisibility() else 0
    for position, (value, layout) in enumerate(zip(given, plan.layouts, strict=True)):
        recipe.argument(position, value)
        if layout is None and inputs[position].parts == 1:
            recipe.push_number(value, element_name(inputs[position].computed.part), 0)
        elif layout is not None and getattr(value, "ndim", None) and plan.library.is_plain(value):
            if aligned & ~Fact.of(plan.library.address(value)):
                raise Unsupported  # a result that was made for this recording is not like the launch's
            writeable = cpython.ARRAY_WRITEABLE * (position >= len(inputs))
            recipe.push_address(value, aligned, cpython.ARRAY_ALIGNED | writeable)
        else:
            raise Unsupported
    for integer in plan.integers:
        recipe.push_constant(integer)
    if forward_mode := sys.modules.get("torch.autograd.forward_ad"):
        if (guards := Guards()).entry(vars(forward_mode), "_current_level") >= 0:
            raise Unsupported
        recipe.require(guards)
    recipe.require(reads or Guards())
    return recipe.finish(len(given), (), {}, ())
