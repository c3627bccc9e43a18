"""The recipe for a call of a @jit function: it tests and flattens the arguments as the binder does."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.host import cpython
from terrazzo.language.core import dtype
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.readers import REGULAR_STRIDE_BYTES, Spec
from terrazzo.runtime.arguments.tensors import (
    element_bytes,
    element_name,
    is_array_type,
    is_plain_torch_type,
    view_of,
)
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
            require_equal(recipe, *given[name], by_value=True)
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
            require_equal(recipe, *given.pop(param.name))
    for position, option in given.values():
        require_equal(recipe, position, option)
    recipe.require(route.guards)
    if tuning:
        recipe.add(Code.ASSIGN, *map(recipe.keep, tuning.assignment))
    return recipe.finish(len(args), tuple(kwargs), defaults, [x if x in defaults else None for x in names])


def require_equal(recipe: Recipe, position: int, value: Any, by_value: bool = False) -> None:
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
    if type(value) is TensorDescriptor:
        _descriptor(recipe, position, value, part)
        return
    is_one = 0 if param.do_not_specialize else Fact.IS_ONE
    aligned = Fact.IS_ALIGNED if is_one and not param.do_not_specialize_on_alignment else 0
    if not part.element:  # which holds too for a tensor that an annotation has made a number
        recipe.push_number(value, part.type, Fact.FITS_I32 | is_one | aligned)
    else:
        push_tensor(recipe, value, aligned)


def push_tensor(recipe: Recipe, tensor: Any, facts: int) -> None:
    if is_plain_torch_type(type(tensor)):
        _device(recipe, tensor)
    elif not is_array_type(type(tensor)):
        raise Unsupported
    recipe.attribute(tensor, "dtype")
    recipe.push_address(tensor, facts, cpython.ARRAY_WRITEABLE)


def _descriptor(recipe: Recipe, position: int, descriptor: TensorDescriptor, part: Spec) -> None:
    """Each field is read at every launch, since a program may change them."""
    if part.is_irregular or not part.type.startswith("tensordesc"):
        raise Unsupported

    def elements(name: str) -> Iterator[int]:
        items = recipe.member(position, descriptor, name)
        if type(items) not in (list, tuple, getattr(sys.modules.get("torch"), "Size", None)):
            raise Unsupported
        for index, item in enumerate(items):
            recipe.add(Code.ELEMENT, index, len(items))
            yield int(item)

    push_tensor(recipe, recipe.member(position, descriptor, "base"), Fact.IS_ALIGNED)
    unit = element_bytes(element_name(view_of(descriptor.base).dtype))
    for name, limit in ("shape", 2**31), ("strides", REGULAR_STRIDE_BYTES // unit):
        for _ in elements(name):
            recipe.add(Code.BELOW, limit)
            recipe.add(Code.PUSH)
    for size in elements("block_shape"):
        recipe.add(Code.IS, size)
    _require_immutable(padding := recipe.member(position, descriptor, "padding"))
    recipe.add(Code.EQUAL, recipe.keep(padding), True)
    recipe.push_constant(padding == "nan")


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
