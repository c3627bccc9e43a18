"""Loading object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from terrazzo.codegen.llvm.machine import Machine
from terrazzo.errors import TargetError

_library_numbers = itertools.count()


def host_machine() -> Machine:
    """Any processor of this one's kind."""
    return Machine(llvm.get_process_triple(), "")


def has_function(symbol: str) -> bool:
    """Whether loading would find this function, as it does those of the C library."""
    return "\0" not in symbol and hasattr(ctypes.CDLL(None), symbol)


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def load(code: bytes, symbols: Sequence[str], permanent: bool = False) -> Any:
    """Link an object file. The result maps each symbol to its address, and dropping it unloads the code.

    `permanent` code stays even through the interpreter's clean-up, during which it may still run.
    """
    jit = _jit()
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        library = builder.link(jit, f"terrazzo{next(_library_numbers)}")
    except RuntimeError as error:
        raise TargetError(f"cannot load the compiled code: {error}") from None
    for kept in (library, jit) if permanent else ():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    return library
