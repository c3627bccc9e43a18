"""The recipe for a call of a @jit function: it tests and flattens the arguments as the binder does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.host import cpython
from terrazzo.language.core import dtype
from terrazzo.runtime.arguments.readers import Spec
from terrazzo.runtime.arguments.tensors import is_array_type, is_plain_torch_type
from terrazzo.runtime.replay.recipe import Code, Fact, Recipe, Unsupported

if TYPE_CHECKING:
    from terrazzo.runtime.binder import KernelParam
    from terrazzo.runtime.replay import Route, Tuning


def record_call(
    args: Sequence[Any], kwargs: Mapping[str, Any], route: Route, tuning: Tuning | None
) -> Recipe:
    """Raises `Unsupported`."""
    if any(param.kind is param.kind.VAR_POSITIONAL for param in route.params):
        raise Unsupported
    recipe = Recipe(route.kernel, route.at, route.mode)
    defaults = {param.name: param.default if param.has_default else None for param in route.params}
    names = [*[*defaults][: len(args)], *kwargs]
    given = dict(zip(names, enumerate([*args, *kwargs.values()]), strict=True))
    if tuning:
        for name in given.keys() & tuning.keys:
            _equal(recipe, *given[name], by_value=True)
        for name, value in tuning.keywords.items():
            _require_immutable(value)
            if name in defaults:
                defaults[name] = value
    for param, part in zip(route.params, route.parts, strict=True):
        if param.name not in given:
            _default(recipe, defaults[param.name], part)
        elif isinstance(part, Spec):
            _variable(recipe, *given.pop(param.name), param, part)
        else:
            _equal(recipe, *given.pop(param.name))
    for position, option in given.values():
        _equal(recipe, position, option)
    recipe.require(route.guards)
    if tuning:
        recipe.add(Code.ASSIGN, *map(recipe.keep, tuning.assignment))
    return recipe.finish(len(args), tuple(kwargs), defaults, [x if x in defaults else None for x in names])


def _equal(recipe: Recipe, position: int, value: Any, by_value: bool = False) -> None:
    """A constant float must be that very object, since 0.0 equals -0.0."""
    _require_immutable(value)
    recipe.argument(position, value)
    recipe.add(Code.EQUAL, recipe.keep(value), by_value or type(value) in (int, str))


def _default(recipe: Recipe, value: Any, part: Any) -> None:
    if not isinstance(part, Spec):
        _require_immutable(value)
    elif (type(value), part.type) in ((int, "i32"), (bool, "u1")) and Fact.of(value) & Fact.FITS_I32:
        recipe.push_constant(value)
    else:
        raise Unsupported


def _variable(recipe: Recipe, position: int, value: Any, param: KernelParam, part: Spec) -> None:
    recipe.argument(position, value)
    is_one = 0 if param.do_not_specialize else Fact.IS_ONE
    aligned = Fact.IS_ALIGNED if is_one and not param.do_not_specialize_on_alignment else 0
    if not part.element:  # which holds too for a tensor that an annotation has made a number
        recipe.push_number(value, part.type, Fact.FITS_I32 | is_one | aligned)
        return
    if is_plain_torch_type(type(value)):
        _device(recipe, value)
    elif not is_array_type(type(value)):
        raise Unsupported
    recipe.attribute(value, "dtype")
    recipe.push_address(value, aligned, cpython.ARRAY_WRITEABLE)


def _device(recipe: Recipe, tensor: Any) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Unsupported
    if not hasattr(tensor, "_cdata"):
        recipe.attribute(tensor, "is_cpu" if tensor.is_cpu else "is_cuda")
    elif offsets := cpython.dispatch_key_offsets():
        # The dispatch keys tell the kind of device and the lazy flags, for less than one method call costs.
        recipe.add(Code.FIELD, 0, offsets[0], -1)
        recipe.add(Code.FOLLOW, offsets[1])
        recipe.add(Code.IS, cpython.dispatch_keys(tensor))
    else:
        raise Unsupported
    if not tensor.is_cpu:
        recipe.add(Code.ADDRESS, recipe.keep("get_device"))
        recipe.add(Code.IS, tensor.get_device())


def _require_immutable(value: object) -> None:
    """Then being the same object means having the same value."""
    if type(value) not in (bool, int, float, str, type(None), dtype):
        raise Unsupported
