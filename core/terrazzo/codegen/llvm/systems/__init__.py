"""All that differs between Linux, macOS and Windows for generated code: its target, and its system calls.

Code can be generated for any of them on each. Code that is written with `clike` makes its calls by `calls`.
"""

from __future__ import annotations

import functools
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm.machine import Machine
from terrazzo.errors import TargetError

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.systems.interface import SystemCalls

#: Windows gets its own calling convention and stack probes, in an ELF file: LLVM's loader for COFF knows
#: neither weak variables nor sections that lie far apart.
_TRIPLES = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0.0", "windows": "pc-windows-msvc-elf"}
_CALLS = {"linux": "posix:LinuxCalls", "macos": "posix:MacOSCalls", "windows": "windows:WindowsCalls"}


@functools.cache
def calls_of(system: str) -> SystemCalls:
    """Imported only now, since few kernels make any."""
    return resolve_name(f"{__name__}.{_CALLS[system]}")()


def machine_for(system: str, kind: str, cpu: str = "", features: str = "") -> Machine:
    """The target for a system, by its name, and a kind of processor such as "x86_64"."""
    if system == "windows" and kind != "x86_64":
        raise TargetError(f"on Windows terrazzo needs a Python for x86-64, and this one is for {kind}")
    # Windows has no table of addresses, so only absolute ones reach from loaded code to a DLL's variables.
    code_model = "large" if system == "windows" else "small"
    return Machine(f"{kind}-{_TRIPLES[system]}", cpu, features, code_model=code_model)
