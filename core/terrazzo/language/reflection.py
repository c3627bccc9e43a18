"""What Python's functions and objects hold, for the code that keys, fingerprints or guards them.

Stored tunings and bundles are labelled with text that is made from these, so their order must not change.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Callable
from typing import Any


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """`code`, then that of the functions, lambdas and comprehensions in it, the outer ones first."""
    found = [code]
    for each in found:
        found += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
    return found


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> list[str]:
    steps = (step for each in nested_code(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]


def globals_of(function: Any) -> list[tuple[str, Any]]:
    """The name and the value of a global, for each place where the function reads one that is defined."""
    namespace = function.__globals__
    return [(name, namespace[name]) for name in _global_names(function.__code__) if name in namespace]


def closure_of(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not bound yet
            variables[name] = cell.cell_contents
    return variables


def state_of(value: Any) -> dict[str, Any]:
    """An object's slots, and then its `__dict__`."""
    members = [item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def members_of(kind: type, is_library: Callable[[type], bool]) -> list[tuple[type, str, Any]]:
    """Each member of a class and of its bases, after the class that defines it. Libraries' are left out."""
    return [(base, *member) for base in kind.__mro__ if not is_library(base) for member in vars(base).items()]


def code_within(value: Any) -> tuple[Any, ...]:
    """What a code object, a method or a property consists of. Empty for anything else."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property | functools.cached_property):
        return (value.fget if isinstance(value, property) else value.func,)
    return ()
