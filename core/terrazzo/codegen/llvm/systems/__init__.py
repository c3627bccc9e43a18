"""All that differs between Linux, macOS and Windows for generated code: its target, and its system calls.

Code can be generated for any of them on each. Importing this is cheap; the calls are in `calls`.
"""

from __future__ import annotations

from terrazzo.codegen.llvm.machine import Machine
from terrazzo.errors import TargetError

#: Windows gets its own calling convention and stack probes, in an ELF file: LLVM's loader for COFF knows
#: neither weak variables nor sections that lie far apart.
_TRIPLES = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0.0", "windows": "pc-windows-msvc-elf"}


def machine_for(system: str, kind: str, cpu: str = "", features: str = "") -> Machine:
    """The target for a system, by its name, and a kind of processor such as "x86_64"."""
    if system == "windows" and kind != "x86_64":
        raise TargetError(f"on Windows terrazzo needs a Python for x86-64, and this one is for {kind}")
    # Windows has no table of addresses, so only absolute ones reach from loaded code to a DLL's variables.
    code_model = "large" if system == "windows" else "small"
    return Machine(f"{kind}-{_TRIPLES[system]}", cpu, features, code_model=code_model)
