"""The recipe for a call of a compiled kernel, whose signature says how each argument is passed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.relaunch.signature import Constant, Signature, Typed
from terrazzo.runtime.replay.calls import push_tensor, require_equal
from terrazzo.runtime.replay.recipe import Fact, Recipe, Unsupported

if TYPE_CHECKING:
    from terrazzo.runtime.arguments.placement import Placement
    from terrazzo.runtime.kernel import CompiledKernel

#: Other pairs of a class and a type fit or not by the number's value.
_PLAIN_NUMBERS = {(int, "i32"), (int, "i64"), (float, "fp32"), (float, "fp64"), (bool, "u1")}


def record_relaunch(
    kernel: CompiledKernel, at: Placement, signature: Signature, positions: Sequence[int], args: Sequence[Any]
) -> Recipe:
    """`args` have fitted the parameters at `positions`. Raises `Unsupported`."""
    recipe, forms = Recipe(kernel, at, launch_mode()), [each.form for each in signature.parameters]
    if not all(isinstance(form, Constant) or k in positions for k, form in enumerate(forms)):
        raise Unsupported
    for position, (form, value) in enumerate(zip((forms[k] for k in positions), args, strict=True)):
        if isinstance(form, Constant):
            require_equal(recipe, position, value)
            continue
        if not isinstance(form, Typed) or form.multiple_of not in (1, ALIGNMENT):
            raise Unsupported
        recipe.argument(position, value)
        aligned = Fact.IS_ALIGNED if form.multiple_of > 1 else 0
        if form.type.startswith("*") and not isinstance(value, int | None):
            push_tensor(recipe, value, aligned)
        elif (type(value), form.type) in _PLAIN_NUMBERS:
            recipe.push_number(value, form.type, aligned)
        else:
            raise Unsupported
    return recipe.finish(len(args), (), {}, [None] * len(args))
