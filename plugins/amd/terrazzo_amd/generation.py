"""Machine code from LLVM IR, with a second try at scheduling where a few registers spill.

LLVM may end the process in any of these functions, so they run in a compile worker.
"""

from __future__ import annotations

import re

from terrazzo.codegen.llvm import machine
from terrazzo.errors import CompilationError

from terrazzo_amd import hsaco

#: Beyond this many bytes for each thread, no order of the instructions will fit.
_AVOIDABLE_SPILLS = 256


def object_code(llir: str, chip: machine.Machine) -> bytes:
    return _with_least_spills(llir, chip)[1]


def assembly(llir: str, chip: machine.Machine) -> str:
    text = machine.assembly(llir, chip)
    if re.search(r"\.private_segment_fixed_size: +0$", text, re.M):  # nothing spills, so no second try
        return text
    return machine.assembly(_with_least_spills(llir, chip)[0], chip)


def _with_least_spills(llir: str, chip: machine.Machine) -> tuple[str, bytes]:
    code = machine.object_code(llir, chip)
    if 0 < _spilled_bytes(code) <= _AVOIDABLE_SPILLS:
        frugal = _scheduled_for_registers(llir)
        if _spilled_bytes(other := machine.object_code(frugal, chip)) < _spilled_bytes(code):
            return frugal, other
    return llir, code


def _scheduled_for_registers(llir: str) -> str:
    """llvmlite cannot give a function a string attribute, so it goes into the text of the kernel's group."""
    group = re.search(r"^define .*amdgpu_kernel .* (#\d+)", llir, re.M)
    opening = group and f"\nattributes {group[1]} = {{"
    if not opening or opening not in llir:
        raise CompilationError("the kernel has no group of attributes, as in LLVM's own printing of a module")
    return llir.replace(opening, f'{opening} "amdgpu-sched-strategy"="iterative-minreg"')


def _spilled_bytes(code: bytes) -> int:
    return hsaco.kernel_metadata(code)[".private_segment_fixed_size"]
