"""The two functions that an exported kernel's header declares."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm import machine
from terrazzo.codegen.llvm.clike import Value
from terrazzo.plugin.export import CLauncher
from terrazzo.runtime.arguments.tensors import element_bytes

if TYPE_CHECKING:
    from terrazzo.aot._c import _Argument

_BAD_GRID = -1000
#: By the name of an argument's type, or of a context's type in LLVM.
_CTYPES = {"ptr": c_void_p, "fp32": c_float, "float": c_float, "fp64": c_double, "double": c_double} | {
    f"{sign}{bits}": getattr(ctypes, f"c_{prefix}int{bits}")
    for sign, prefix in (("i", ""), ("u", "u"))
    for bits in (8, 16, 32, 64)
}


def object_code(name: str, arguments: Sequence[_Argument], launcher: CLauncher) -> bytes:
    functions = {f"{name}_launch": _launch(arguments, launcher), f"{name}_error": _error(arguments, launcher)}
    text = f"{launcher.llir}\n{c.write_module(functions, attributes=launcher.attributes)}"
    return machine.object_code(text, launcher.machine, tidy=True)


def _ctype(argument: _Argument) -> Any:
    type = argument.form.type
    return c_void_p if type[0] == "*" else _CTYPES.get(type) or _CTYPES[f"u{8 * element_bytes(type)}"]


def _status_of(position: int) -> int:
    return _BAD_GRID - 1 - position


def _launch(arguments: Sequence[_Argument], launcher: CLauncher) -> c.Function:
    def body(context: Value, x: Value, y: Value, z: Value, *values: Value) -> Value:
        c.return_if((x | y | z) < 0, _BAD_GRID)
        c.return_if((x == 0) | (y == 0) | (z == 0), 0)
        words = c.local(c_int64 * (len(arguments) + launcher.spare_words), 0)
        for position, (argument, value) in enumerate(zip(arguments, values, strict=True)):
            if (multiple := argument.form.multiple_of) > 1:
                wide = value.cast(c_int64 if argument.form.type[0] == "i" else c_uint64)
                c.return_if(wide % multiple, _status_of(position))
            (words + position).cast(POINTER(_ctype(argument))).store(value)
        return c.External("terrazzo.launch", linkage=None)(context, x, y, z, words)

    parameters = [_CTYPES[launcher.context_type], *[c_int32] * 3, *map(_ctype, arguments)]
    return c.Function("typed_launch", body, parameters, c_int32)


def _error(arguments: Sequence[_Argument], launcher: CLauncher) -> c.Function:
    messages = {
        0: "success",
        _BAD_GRID: "an extent of the grid is negative",
        **{_status_of(k): each.requirement for k, each in enumerate(arguments) if each.form.multiple_of > 1},
        **launcher.messages,
    }

    def body(status: Value) -> Value:
        for known, message in messages.items():
            c.return_if(status == known, c.data(message))
        text = c.External("terrazzo.explain", linkage=None)(status, returns=c_void_p)
        return c.select(text, text, c.data("an unknown status"))

    return c.Function("error_message", body, [c_int32], c_void_p)
