"""What a cubin says that its kernel needs."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

#: The format of an entry of `.nv.info` that has a length and a payload. The others have a 16-bit value.
_SIZED = 4
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F


class Resources(NamedTuple):
    registers: int
    #: The size of each thread's stack frame, which holds the spilled registers and the arguments of a print.
    local_bytes: int
    #: From sm_90 on, this includes the KiB that the driver reserves in a block that has shared memory.
    static_shared_bytes: int


def resources(cubin: bytes, symbol: str) -> Resources:
    elf: Any = ELFFile(io.BytesIO(cubin))
    index = [entry.name for entry in elf.get_section_by_name(".symtab").iter_symbols()].index(symbol)
    facts = {}
    for attribute, payload in _entries(elf.get_section_by_name(".nv.info").data()):
        if len(payload) == 8 and (pair := struct.unpack("<II", payload))[0] == index:
            facts[attribute] = pair[1]
    shared = elf.get_section_by_name(f".nv.shared.{symbol}")
    return Resources(facts[_REGISTER_COUNT], facts.get(_FRAME_SIZE, 0), shared["sh_size"] if shared else 0)


def _entries(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(section):
        format, attribute, value = struct.unpack_from("<BBH", section, position)
        length = value if format == _SIZED else 0
        yield attribute, section[position + 4 : position + 4 + length]
        position += 4 + length
