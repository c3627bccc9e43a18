"""How LLVM's JIT links an object file on each system."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from terrazzo.host.systems import system


class Loader(NamedTuple):
    #: Tells a `JITLibraryBuilder` where to find what an object file leaves undefined.
    resolve: Callable[[Any, bytes], None]
    #: JITLink keeps an object's sections together, which the older RuntimeDyld does not promise.
    uses_jitlink: bool = False


def _search_process(builder: Any, code: bytes) -> None:
    builder.add_current_process()


def _import_each(builder: Any, code: bytes) -> None:
    """LLVM would take a name from whichever DLL was loaded last, which may be another C library."""
    for symbol in undefined_symbols(code):
        if address := system.function_address(symbol):
            builder.import_symbol(symbol, address)


def undefined_symbols(elf: bytes) -> Iterator[str]:
    file = llvm.ObjectFileRef.from_data(elf)
    tables = {each.name(): each.data() for each in file.sections() if each.name() in (b".symtab", b".strtab")}
    names = tables[b".strtab"]
    for name, section in struct.iter_unpack("<I2xH16x", tables[b".symtab"]):
        if name and not section:
            yield names[name : names.index(0, name)].decode(errors="replace")


LOADERS = {
    "linux": Loader(_search_process),
    "macos": Loader(_search_process, uses_jitlink=True),
    "windows": Loader(_import_each),
}
