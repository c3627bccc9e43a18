"""Make the builtin that launches one kernel."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite

from terrazzo.codegen.llvm import host, machine
from terrazzo.runtime.binder import complete_grid
from terrazzo.runtime.cache import cached_bytes
from terrazzo.runtime.replay.recipe import INSTRUCTION, Code, Recipe
from terrazzo.runtime.replay.replay import SYMBOL, replay_module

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
    chip = host.host_machine()
    key = f"{SYMBOL} {chip.triple} {llvmlite.__version__} {sys.version} {object.__basicsize__}"
    code = cached_bytes(key, lambda: machine.object_code(replay_module(), chip, tidy=True))
    definition = _MethodDef(
        b"launch", host.load(code, [SYMBOL], permanent=True)[SYMBOL], _FASTCALL_WITH_KEYWORDS
    )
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
