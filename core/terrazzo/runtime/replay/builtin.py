"""Make the builtin that launches one kernel."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from terrazzo.runtime.binder import complete_grid
from terrazzo.runtime.cache import load_native
from terrazzo.runtime.replay.recipe import INSTRUCTION, Code, Recipe

_FASTCALL_WITH_KEYWORDS = 0x82


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _definition() -> _MethodDef:
    function = load_native("terrazzo.runtime.replay.replay_code", ["replay"])["replay"]
    definition = _MethodDef(b"launch", function, _FASTCALL_WITH_KEYWORDS)
    # Builtins point at it for as long as they live.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def native_launcher(recipes: Sequence[Recipe], python_path: Callable[..., Any]) -> Callable[..., Any]:
    """Both it and `python_path` take the grid, and then the kernel's arguments."""
    code = b"".join([*(recipe.code for recipe in recipes), INSTRUCTION.pack(Code.END, 0, 0, 0)])
    return _new_builtin(
        ctypes.addressof(_definition()), (code, python_path, complete_grid, tuple(recipes)), None
    )
