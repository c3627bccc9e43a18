"""Reading what a code object says of its kernels."""

from __future__ import annotations

import io
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile
from terrazzo.errors import CompilationError

_NT_AMDGPU_METADATA = 32


def kernel_metadata(binary: bytes, symbol: str) -> dict[str, Any]:
    """The kernel's entry in the note, with such keys as `.vgpr_count` and `.args`."""
    notes = (
        note
        for section in ELFFile(io.BytesIO(binary)).iter_sections("SHT_NOTE")
        for note in section.iter_notes()
    )
    for note in notes:
        if (note["n_name"], note["n_type"]) == ("AMDGPU", _NT_AMDGPU_METADATA):
            for kernel in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]:
                if kernel[".name"] == symbol:
                    return kernel
    raise CompilationError(f"the code object has no kernel named {symbol!r}")
