"""Reading what a code object says of its kernel."""

from __future__ import annotations

import io
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile
from terrazzo.errors import CompilationError

_NT_AMDGPU_METADATA = 32


def kernel_metadata(binary: bytes) -> dict[str, Any]:
    """The note on an object's one kernel, with such keys as `.vgpr_count`. Unlinked objects have it too."""
    elf: Any = ELFFile(io.BytesIO(binary))
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if (note["n_name"], note["n_type"]) == ("AMDGPU", _NT_AMDGPU_METADATA):
                for kernel in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]:
                    return kernel
    raise CompilationError("the code object has no kernel")
