"""Loading object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from terrazzo.codegen.llvm.machine import Machine
from terrazzo.codegen.llvm.systems import machine_for
from terrazzo.codegen.llvm.systems.loaders import LOADERS
from terrazzo.errors import TargetError
from terrazzo.host.systems import system

_library_numbers = itertools.count()


def host_machine() -> Machine:
    """Any processor of this one's kind."""
    return machine_for(system.name, system.machine)


def has_function(symbol: str) -> bool:
    """Whether loading would find this function, as it does those of the C library."""
    return "\0" not in symbol and system.function_address(symbol) is not None


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=LOADERS[system.name].uses_jitlink)


def load(code: bytes, symbols: Sequence[str], permanent: bool = False) -> Any:
    """Link an object file. The result maps each symbol to its address, and dropping it unloads the code.

    `permanent` code stays even through the interpreter's clean-up, during which it may still run.
    """
    jit = _jit()
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    LOADERS[system.name].resolve(builder, code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        library = builder.link(jit, f"terrazzo{next(_library_numbers)}")
    except RuntimeError as error:
        raise TargetError(f"cannot load the compiled code: {error}") from None
    for kept in (library, jit) if permanent else ():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    return library
