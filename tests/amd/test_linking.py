"""Finding ld.lld, and the built-in linker held against it."""

import io
import os
import struct

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from elftools.elf.elffile import ELFFile
from needs import require
from terrazzo.codegen.llvm import machine
from terrazzo.errors import CompilationError, TargetError
from terrazzo.host.workers import isolated
from terrazzo.plugin.tools import ToolError
from terrazzo_amd import hsaco, linker, tools
from terrazzo_amd.chips import CHIPS

#: Code that reaches a table in another section, which needs two more kinds of relocation.
LOOKUP = """
@table = {linkage} addrspace(4) constant [4 x i32] [i32 2, i32 3, i32 5, i32 7]
define amdgpu_kernel void @lookup(ptr addrspace(1) %out, i32 %i) {{
  %at = getelementptr i32, ptr addrspace(4) @table, i32 %i
  %value = load i32, ptr addrspace(4) %at
  store i32 %value, ptr addrspace(1) %out
  ret void
}}
!llvm.module.flags = !{{!0}}
!0 = !{{i32 1, !"amdhsa_code_object_version", i32 500}}
"""


@terrazzo.jit
def square(x, n):
    i = tl.arange(0, 32)
    at = x + i[:, None] * n + i[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)) * tl.num_programs(0))


def relocatable(llir, arch):
    return isolated(machine.object_code, llir, machine.Machine("amdgcn-amd-amdhsa", arch))


def link_with_lld(code):
    with tools.linking(tools.linker()) as link:
        return link(code)


@pytest.fixture
def both():
    """`both(llir, arch)`: the code object from the built-in linker, and that from ld.lld."""
    if not tools.linker():
        pytest.skip("needs ld.lld")
    return lambda *code: [Loaded(link(relocatable(*code))) for link in (linker.link, link_with_lld)]


class Loaded:
    """A code object as a loader sees it: through its segments."""

    def __init__(self, binary):
        self.binary, self.elf = binary, ELFFile(io.BytesIO(binary))
        self.segments = list(self.elf.iter_segments("PT_LOAD"))
        (dynamic,) = self.elf.iter_segments("PT_DYNAMIC")
        self.symbols = {symbol.name: symbol for symbol in dynamic.iter_symbols() if symbol.name}

    def read(self, address, size):
        """The bytes, and the flags of their segment."""
        (segment,) = (s for s in self.segments if 0 <= address - s["p_vaddr"] <= s["p_filesz"] - size)
        return segment.data()[address - segment["p_vaddr"] :][:size], segment["p_flags"]

    def contents(self, name):
        return self.read(self.symbols[name]["st_value"], self.symbols[name]["st_size"])

    def described(self, symbols):
        return {
            s.name: (s["st_size"], s["st_info"], s["st_other"], self.elf.get_section(s["st_shndx"]).name)
            for s in symbols
            if s["st_info"]["bind"] == "STB_GLOBAL"
        }

    def lines(self, name):
        dwarf, start = self.elf.get_dwarf_info(), self.symbols[name]["st_value"]
        entries = dwarf.line_program_for_CU(next(dwarf.iter_CUs())).get_entries()
        return [(entry.state.address - start, entry.state.line) for entry in entries if entry.state]


@pytest.mark.parametrize("arch", CHIPS)
def test_the_built_in_linker_agrees_with_lld(compile_for, both, arch):
    ours, theirs = both(compile_for(arch, square, np.zeros(1, np.float16), 32).asm["llir"], arch)
    for field in ("e_ident", "e_type", "e_machine", "e_version", "e_flags"):
        assert ours.elf[field] == theirs.elf[field]
    assert ours.symbols.keys() == {"square", "square.kd"}
    assert ours.described(ours.symbols.values()) == theirs.described(theirs.symbols.values())
    for table in (".symtab", ".dynsym"):
        first, second = (
            each.described(each.elf.get_section_by_name(table).iter_symbols()) for each in (ours, theirs)
        )
        assert first == second
    assert all(ours.elf.get_section_by_name(".hash").get_symbol(name) for name in ours.symbols)
    assert ours.contents("square") == theirs.contents("square")
    assert ours.elf.get_section_by_name(".text").data() == theirs.elf.get_section_by_name(".text").data()
    assert [s["p_flags"] for s in ours.segments] == [s["p_flags"] for s in theirs.segments]
    assert hsaco.kernel_metadata(ours.binary) == hsaco.kernel_metadata(theirs.binary)
    assert next(ours.elf.iter_segments("PT_NOTE")).data() == next(theirs.elf.iter_segments("PT_NOTE")).data()
    assert ours.lines("square") == theirs.lines("square") != []

    descriptors = []
    for each in (ours, theirs):
        (descriptor, flags), code, place = (
            each.contents("square.kd"),
            *(each.symbols[name]["st_value"] for name in ("square", "square.kd")),
        )
        assert struct.unpack_from("<q", descriptor, 16) == (code - place,)
        assert code % 256 == place % 64 == 0
        descriptors.append((descriptor[:16], descriptor[24:], flags))
    assert descriptors[0] == descriptors[1]


def test_code_finds_its_table(both):
    for each in both(LOOKUP.format(linkage="internal"), "gfx942"):
        words = np.frombuffer(each.contents("lookup")[0], "<u4").tolist()
        # s_getpc_b64 gives the next address, and the two additions that follow have the distance as literals.
        at = next(k for k, word in enumerate(words) if word & 0xFF80FFFF == 0xBE801C00)
        distance = words[at + 2] | words[at + 4] << 32
        address = (each.symbols["lookup"]["st_value"] + 4 * (at + 1) + distance) % 2**64
        assert each.read(address, 16)[0] == struct.pack("<4i", 2, 3, 5, 7)


def test_what_it_cannot_link_is_an_error():
    with pytest.raises(CompilationError, match=r"relocation of type \d+ against 'table'; install ld\.lld"):
        linker.link(relocatable(LOOKUP.format(linkage=""), "gfx942"))


@pytest.fixture
def lld(write):
    """`lld(path, version)` makes a program that only says its version."""
    require("shell")

    def lld(path, version):
        program = write(path, f"#!/bin/sh\necho 'Debian LLD {version} (compatible with GNU linkers)'\n")
        program.chmod(0o755)
        return str(program)

    return lld


@pytest.fixture
def bare_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    if tools.linker():
        pytest.skip("this machine has ROCm")


def test_the_order_of_the_search(bare_path, lld, monkeypatch):
    for path, version in [("bin/ld.lld-17", "17.0.1"), ("bin/ld.lld-19", "19.1.7"), ("bin/ld.lld", "18.0.0"),
                          ("rocm/llvm/bin/ld.lld", "16.0.0")]:  # fmt: skip
        made = lld(path, version)
        assert tools.linker().path == made
    monkeypatch.setenv("TERRAZZO_HIP_LLD_PATH", chosen := lld("chosen", "20.1.0"))
    assert tools.linker().path == chosen
    monkeypatch.setenv("TERRAZZO_HIP_LLD_PATH", "builtin")
    assert tools.linker() is None


def test_an_old_lld_is_passed_over(bare_path, lld, compile_for, python, monkeypatch):
    old = lld("bin/ld.lld", "14.0.6")
    assert (
        compile_for("gfx90a", square, np.zeros(1, np.float16), 32, num_warps=1).metadata.linker
        == "the built-in linker"
    )
    assert f"{old}: version 14.0.6 is too old" in python("-m", "terrazzo", "targets").stdout
    monkeypatch.setenv("TERRAZZO_HIP_LLD_PATH", old)
    with pytest.raises(TargetError, match="too old"):
        compile_for("gfx90a", square, np.zeros(1, np.float16), 32, num_warps=2)


def test_lld_links_the_same_from_a_pipe(compile_for):
    if tools.linker() is None:
        pytest.skip("needs ld.lld")
    code = relocatable(compile_for("gfx942", square, np.zeros(1, np.float16), 32).asm["llir"], "gfx942")
    from_a_file = ["-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco"]
    assert link_with_lld(code) == tools.Lld().run(from_a_file, {"kernel.o": code}, "kernel.hsaco").product
    with pytest.raises(ToolError, match=r"ld\.lld exited with status 1"):
        link_with_lld(b"no object")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.needs("fork")
def test_a_process_that_is_forked_meanwhile_does_not_hold_up_lld(monkeypatch):
    if tools.linker() is None:
        pytest.skip("needs ld.lld")
    code, (hold, release) = relocatable(LOOKUP.format(linkage="internal"), "gfx942"), os.pipe()
    monkeypatch.setenv("TERRAZZO_COMPILE_TIMEOUT", "20")
    with tools.linking(tools.linker()) as link:
        if not (child := os.fork()):
            os._exit(len(os.read(hold, 1)))
        try:
            assert link(code).startswith(b"\x7fELF")
        finally:
            os.write(release, b".")
            os.waitpid(child, 0)
            os.close(hold)
            os.close(release)
