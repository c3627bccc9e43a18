"""The instruction sets that tests can run code for on this machine."""

import re

from terrazzo_cpu.chips import AMX, CHIPS, Chip, host_chip, runs_here
from terrazzo_cpu.emit.vectors import VectorWriter

from .amx_model import calling_the_model

WIDEST, LIKE_V4 = "x86-64-v4-bf16", "like-v4"
#: The chip with VNNI alone adds nothing to those on either side of it.
LEVELS = [name for name, chip in CHIPS.items() if runs_here(chip) and not name.endswith("vnni")]
LEVELS += [LIKE_V4] * (WIDEST not in LEVELS)
#: `LIKE_V4` with a model of AMX, which is too slow for more than a few products.
LIKE_AMX = "like-amx"


def _sum_of_products(name, total, parts, widen, add, multiply):
    """One of AVX-512's instructions in plain LLVM IR. `widen` is for its first factor, then its second."""
    count, part = parts
    wide, narrow, picked = f"<16 x {total}>", f"<{16 * count} x {part}>", f"<16 x {part}>"
    first = f"{wide} %sum0, " if "dp" in name else ""
    lines = [f'define internal {wide} @"emulated.{name}"({first}{narrow} %a, {narrow} %b) {{']
    lines += [] if first else [f"%sum0 = add {wide} zeroinitializer, zeroinitializer"]
    for k in range(count):
        order = ", ".join(f"i32 {count * lane + k}" for lane in range(16))
        for operand, extend in zip("ab", widen, strict=True):
            lines += [
                f"%{operand}{k} = shufflevector {narrow} %{operand}, {narrow} poison, <16 x i32> <{order}>"
            ]
            if part == "bfloat":
                lines += [f"%{operand}{k}.bits = bitcast {picked} %{operand}{k} to <16 x i16>"]
                lines += [f"%{operand}{k}.low = zext <16 x i16> %{operand}{k}.bits to <16 x i32>"]
                lines += [f"%{operand}{k}.high = shl <16 x i32> %{operand}{k}.low, splat (i32 16)"]
            source = f"<16 x i32> %{operand}{k}.high" if part == "bfloat" else f"{picked} %{operand}{k}"
            lines += [f"%{operand}{k}.wide = {extend} {source} to {wide}"]
        lines += [f"%product{k} = {multiply} {wide} %a{k}.wide, %b{k}.wide"]
        lines += [f"%sum{k + 1} = {add} {wide} %sum{k}, %product{k}"]
    return "\n".join([*lines, f"ret {wide} %sum{count}", "}"])


EMULATED = {
    "avx512.pmaddw.d.512": ("i32", (2, "i16"), ("sext", "sext"), "add", "mul"),
    "avx512.vpdpbusd.512": ("i32", (4, "i8"), ("zext", "sext"), "add", "mul"),
    "avx512bf16.dpbf16ps.512": ("float", (2, "bfloat"), ("bitcast", "bitcast"), "fadd", "fmul"),
}


def add_like_v4(monkeypatch):
    """A chip with AVX-512's vectors, registers, masks and products, on the host's instructions."""
    host, widest, module = host_chip(), CHIPS[WIDEST], VectorWriter.module
    fields = ("vector_bytes", "vector_registers", "masked_bits", "packed_products")
    shape = {field: getattr(widest, field) for field in fields}
    like_v4 = host._replace(name=LIKE_V4, cpu=host.for_llvm.cpu, features=host.features - AMX, **shape)
    monkeypatch.setitem(CHIPS, LIKE_V4, like_v4)
    monkeypatch.setitem(CHIPS, LIKE_AMX, like_v4._replace(name=LIKE_AMX))
    has_amx = Chip.has_amx.fget
    monkeypatch.setattr(Chip, "has_amx", property(lambda chip: chip.name == LIKE_AMX or has_amx(chip)))

    def emulating(writer, header):
        text = module(writer, header)
        for name, meaning in EMULATED.items() if writer.chip.name in (LIKE_V4, LIKE_AMX) else ():
            text = re.sub(rf'declare .*"llvm\.x86\.{name}".*', _sum_of_products(name, *meaning), text)
            text = text.replace(f"llvm.x86.{name}", f"emulated.{name}")
        return calling_the_model(text) if writer.chip.name == LIKE_AMX else text

    monkeypatch.setattr(VectorWriter, "module", emulating)
