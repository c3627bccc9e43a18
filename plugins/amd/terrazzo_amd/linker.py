"""A linker for one relocatable object, for machines that have no ld.lld.

It makes a shared object in which every address equals its offset in the file. There are three segments, on
pages of their own: read-only data with the dynamic symbols, code, and the dynamic section.
"""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass, field
from typing import Any

from elftools.elf.constants import P_FLAGS, SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_D_TAG, ENUM_E_TYPE, ENUM_P_TYPE_BASE, ENUM_SH_TYPE_BASE
from terrazzo.errors import CompilationError

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_PAGE, _SEGMENT_COUNT, _ABSOLUTE = 0x1000, 6, 0xFFF1
_ALLOC, _WRITE, _EXECUTE = SH_FLAGS.SHF_ALLOC, SH_FLAGS.SHF_WRITE, SH_FLAGS.SHF_EXECINSTR
#: The flags of the sections in each segment, and the segment's own.
_LOADS = {
    _ALLOC: P_FLAGS.PF_R,
    _ALLOC | _EXECUTE: P_FLAGS.PF_R | P_FLAGS.PF_X,
    _ALLOC | _WRITE: P_FLAGS.PF_R | P_FLAGS.PF_W,
}
#: For each type of relocation: whether it is relative to its place, the first bit that it keeps, its bytes.
_RELOCATIONS = {
    3: (False, 0, 8),  # R_AMDGPU_ABS64
    4: (True, 0, 4),  # R_AMDGPU_REL32
    5: (True, 0, 8),  # R_AMDGPU_REL64
    6: (False, 0, 4),  # R_AMDGPU_ABS32
    10: (True, 0, 4),  # R_AMDGPU_REL32_LO
    11: (True, 32, 4),  # R_AMDGPU_REL32_HI
}


@dataclass(eq=False)
class _Section:
    name: str
    type: str
    flags: int
    data: bytearray = field(default_factory=bytearray)
    alignment: int = 1
    entry_size: int = 0
    link: _Section | None = None
    info: int = 0
    #: Set when it has been given its place.
    number: int = 0
    offset: int = 0

    @property
    def address(self) -> int:
        return self.offset if self.flags & _ALLOC else 0

    def add_string(self, text: str) -> int:
        start = len(self.data)
        self.data += text.encode() + b"\0"
        return start


@dataclass
class _Symbol:
    name: str
    #: Its binding and type, and its visibility, as ELF packs them.
    info: int
    other: int
    #: None if it is absolute or undefined.
    section: _Section | None
    value: int
    size: int

    @property
    def is_global(self) -> bool:
        return self.info >> 4 != 0

    @property
    def address(self) -> int:
        return self.value + (self.section.address if self.section else 0)


class _SymbolTable:
    """A table and its strings. Both have their full size at once, and `fill` adds the addresses."""

    def __init__(self, names: tuple[str, str], type: str, flags: int, symbols: list[_Symbol]) -> None:
        self.symbols = sorted(symbols, key=lambda symbol: symbol.is_global)
        self.strings = _Section(names[1], "SHT_STRTAB", flags, bytearray(1))
        self._names = [self.strings.add_string(symbol.name) for symbol in self.symbols]
        entries = bytearray(_SYMBOL.size * (len(symbols) + 1))
        first_global = 1 + sum(not symbol.is_global for symbol in symbols)
        self.entries = _Section(names[0], type, flags, entries, 8, _SYMBOL.size, self.strings, first_global)

    def fill(self) -> None:
        for k, (name, symbol) in enumerate(zip(self._names, self.symbols, strict=True), 1):
            section = symbol.section.number if symbol.section else _ABSOLUTE
            fields = name, symbol.info, symbol.other, section, symbol.address, symbol.size
            _SYMBOL.pack_into(self.entries.data, k * _SYMBOL.size, *fields)


def link(relocatable: bytes) -> bytes:
    elf: Any = ELFFile(io.BytesIO(relocatable))
    copied = {k: _copy(section) for k, section in enumerate(elf.iter_sections()) if _is_kept(section)}
    symbols = _read_symbols(elf, copied)
    named = [symbol for symbol in symbols if symbol.name and symbol.section]
    static = _SymbolTable((".symtab", ".strtab"), "SHT_SYMTAB", 0, named)
    exported = [symbol for symbol in named if symbol.is_global and symbol.other & 3 in (0, 3)]
    dynamic = _SymbolTable((".dynsym", ".dynstr"), "SHT_DYNSYM", _ALLOC, exported)
    hashes = _Section(".hash", "SHT_HASH", _ALLOC, _one_bucket(len(exported)), 4, 4, dynamic.entries)
    tags = _Section(
        ".dynamic", "SHT_DYNAMIC", _ALLOC | _WRITE, _tags(dynamic, hashes), 8, 16, dynamic.strings
    )
    names = _Section(".shstrtab", "SHT_STRTAB", 0, bytearray(1))
    sections = [dynamic.entries, hashes, dynamic.strings, *copied.values(), tags]
    sections += [static.entries, static.strings, names]
    sections.sort(key=lambda section: ([*_LOADS, 0].index(section.flags), section.type != "SHT_NOTE"))
    name_offsets = [names.add_string(section.name) for section in sections]

    end = _place(sections)
    static.fill()
    dynamic.fill()
    tags.data = _tags(dynamic, hashes)
    for table in elf.iter_sections("SHT_RELA"):
        if target := copied.get(table["sh_info"]):
            for relocation in table.iter_relocations():
                _relocate(target, relocation, symbols[relocation["r_info_sym"]])

    image = bytearray(end + -end % 8)
    layout = (
        _HEADER.size,
        len(image),
        elf["e_flags"],
        _HEADER.size,
        _SEGMENT.size,
        _SEGMENT_COUNT,
        _SECTION.size,
    )
    identity = relocatable[:16], ENUM_E_TYPE["ET_DYN"], _HEADER.unpack_from(relocatable)[2], 1, 0
    headers = _HEADER.pack(*identity, *layout, len(sections) + 1, names.number) + _segments(sections)
    image[: len(headers)] = headers
    image += bytes(_SECTION.size)
    for name, section in zip(name_offsets, sections, strict=True):
        image[section.offset : section.offset + len(section.data)] = section.data
        image += _section_header(name, section)
    return bytes(image)


def _cannot(what: str) -> CompilationError:
    return CompilationError(f"the built-in linker cannot link {what}; install ld.lld")


def _is_kept(section: Any) -> bool:
    return bool(section["sh_flags"] & _ALLOC or section.name.startswith(".debug_"))


def _copy(section: Any) -> _Section:
    flags = section["sh_flags"] & (_ALLOC | _WRITE | _EXECUTE)
    if flags not in (0, *_LOADS) or section["sh_type"] not in ("SHT_PROGBITS", "SHT_NOBITS", "SHT_NOTE"):
        raise _cannot(f"the section {section.name}")
    type = "SHT_NOTE" if section["sh_type"] == "SHT_NOTE" else "SHT_PROGBITS"
    return _Section(section.name, type, flags, bytearray(section.data()), section["sh_addralign"] or 1)


def _read_symbols(elf: Any, sections: dict[int, _Section]) -> list[_Symbol]:
    table = elf.get_section_by_name(".symtab")
    return [
        _Symbol(table.stringtable.get_string(name), info, other, sections.get(section), value, size)
        for name, info, other, section, value, size in _SYMBOL.iter_unpack(table.data())
    ]


def _one_bucket(count: int) -> bytearray:
    """A hash table whose only chain runs from the last symbol to the first."""
    return bytearray(struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count)))


def _tags(table: _SymbolTable, hashes: _Section) -> bytearray:
    values = {
        "DT_SYMTAB": table.entries.address,
        "DT_SYMENT": _SYMBOL.size,
        "DT_STRTAB": table.strings.address,
        "DT_STRSZ": len(table.strings.data),
        "DT_HASH": hashes.address,
        "DT_NULL": 0,
    }
    return bytearray().join(struct.pack("<QQ", ENUM_D_TAG[tag], value) for tag, value in values.items())


def _place(sections: list[_Section]) -> int:
    """Number the sections and give them offsets. Returns where the last one ends."""
    end, flags = _HEADER.size + _SEGMENT_COUNT * _SEGMENT.size, _ALLOC
    for number, section in enumerate(sections, 1):
        starts_segment = section.flags not in (flags, 0)
        end += -end % max(section.alignment, _PAGE * starts_segment)
        section.number, section.offset = number, end
        end, flags = end + len(section.data), section.flags
    return end


def _relocate(section: _Section, relocation: Any, symbol: _Symbol) -> None:
    type, place = relocation["r_info_type"], relocation["r_offset"]
    if symbol.section is None:
        raise CompilationError(f"the kernel uses {symbol.name!r}, which nothing defines")
    # An absolute address in memory would have to be left to the loader.
    if type not in _RELOCATIONS or (section.flags and not _RELOCATIONS[type][0]):
        raise _cannot(f"a relocation of type {type} against {symbol.name or symbol.section.name!r}")
    is_relative, shift, size = _RELOCATIONS[type]
    value = symbol.address + relocation["r_addend"] - (section.address + place if is_relative else 0)
    section.data[place : place + size] = ((value >> shift) % (1 << 8 * size)).to_bytes(size, "little")


def _segments(sections: list[_Section]) -> bytes:
    def segment(type: str, flags: int, start: int, end: int, alignment: int) -> bytes:
        size = end - start
        return _SEGMENT.pack(ENUM_P_TYPE_BASE[type], flags, start, start, start, size, size, alignment)

    def extent(members: list[_Section]) -> tuple[int, int]:
        return members[0].offset, members[-1].offset + len(members[-1].data)

    headers = [
        segment("PT_PHDR", P_FLAGS.PF_R, _HEADER.size, _HEADER.size + _SEGMENT_COUNT * _SEGMENT.size, 8)
    ]
    for flags, access in _LOADS.items():
        start, end = extent([section for section in sections if section.flags == flags])
        headers.append(segment("PT_LOAD", access, 0 if flags == _ALLOC else start, end, _PAGE))
    for kind in ("DYNAMIC", "NOTE"):
        members = [section for section in sections if section.type == f"SHT_{kind}"]
        headers.append(
            segment(f"PT_{kind}", _LOADS[members[0].flags], *extent(members), members[0].alignment)
        )
    return b"".join(headers)


def _section_header(name: int, section: _Section) -> bytes:
    place = section.address, section.offset, len(section.data)
    links = section.link.number if section.link else 0, section.info
    type = ENUM_SH_TYPE_BASE[section.type]
    return _SECTION.pack(name, type, section.flags, *place, *links, section.alignment, section.entry_size)
