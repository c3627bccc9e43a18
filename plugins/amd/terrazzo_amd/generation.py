"""Machine code from LLVM IR, with a second try at scheduling where a few registers spill.

LLVM may end the process in any of these functions, so they run in a compile worker.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from terrazzo.codegen.llvm import machine
from terrazzo.errors import CompilationError

from terrazzo_amd import hsaco

#: Beyond this many bytes for each thread, no order of the instructions will fit.
_AVOIDABLE_SPILLS = 256


class _Generated(NamedTuple):
    #: What LLVM was given.
    llir: str
    relocatable: bytes
    #: The object's note on its kernel.
    kernel: dict[str, Any]

    @classmethod
    def of(cls, llir: str, chip: machine.Machine) -> _Generated:
        relocatable = machine.object_code(llir, chip)
        return cls(llir, relocatable, hsaco.kernel_metadata(relocatable))

    @property
    def spilled_bytes(self) -> int:
        return self.kernel[".private_segment_fixed_size"]


def object_code(llir: str, chip: machine.Machine) -> tuple[bytes, dict[str, Any]]:
    """A relocatable object, and its note on its kernel."""
    return _with_least_spills(llir, chip)[1:]


def assembly(llir: str, chip: machine.Machine) -> str:
    text = machine.assembly(llir, chip)
    if re.search(r"\.private_segment_fixed_size: +0$", text, re.M):  # nothing spills, so no second try
        return text
    return machine.assembly(_with_least_spills(llir, chip).llir, chip)


def _with_least_spills(llir: str, chip: machine.Machine) -> _Generated:
    first = _Generated.of(llir, chip)
    if not 0 < first.spilled_bytes <= _AVOIDABLE_SPILLS:
        return first
    second = _Generated.of(_scheduled_for_registers(llir), chip)
    return second if second.spilled_bytes < first.spilled_bytes else first


def _scheduled_for_registers(llir: str) -> str:
    """llvmlite cannot give a function a string attribute, so it goes into the text of the kernel's group."""
    group = re.search(r"^define .*amdgpu_kernel .* (#\d+)", llir, re.M)
    opening = group and f"\nattributes {group[1]} = {{"
    if not opening or opening not in llir:
        raise CompilationError("the kernel has no group of attributes, as in LLVM's own printing of a module")
    return llir.replace(opening, f'{opening} "amdgpu-sched-strategy"="iterative-minreg"')
