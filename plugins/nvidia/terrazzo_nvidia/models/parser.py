"""Reading inline PTX into statements, and its operands into functions that fetch their values."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from terrazzo.simulator import Array, Block, UnsupportedError

from terrazzo_nvidia.models.instruction import DTYPES, RAW, as_size, as_type, is_float

#: The values of registers by name. LLVM's operands are `$0`, `$1` and so on.
Registers = dict[str, Array]
Reader = Callable[[Block, Registers], Any]

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_STATEMENT = re.compile(r"[\s{}]*((?:[\w$]+:(?!:)[\s{}]*)*)(?:@(!?\s*[\w$%]+)\s+)?([\w.:]*)(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[([^-+]+)\+?(.*)\]")
#: A tensor map and the coordinates of a box in it.
_BOX = re.compile(r"\[([^,]+),(\{.*\})\]")


class Statement(NamedTuple):
    labels: list[str]
    guard: str | None
    name: str
    #: Without white space.
    operands: list[str]


def parse(text: str) -> list[Statement]:
    """Scopes and declarations are dropped: a register holds whatever was last put in it."""
    text = _COMMENT.sub("", text).replace("${:uid}", "")
    statements = []
    for source in text.split(";"):
        match = _STATEMENT.fullmatch(source)
        assert match is not None
        labels, guard, name, rest = match.groups()
        if rest.strip() and not name:
            raise UnsupportedError(f"the simulator cannot read the PTX `{source.strip()}`")
        name = "" if name.startswith((".reg", ".pragma")) else name
        operands = ["".join(operand.split()) for operand in _OPERAND.findall(rest)] if name else []
        if name or labels:
            guard = guard and "".join(guard.split())
            statements.append(Statement(re.findall(r"[\w$]+", labels), guard, name, operands))
    return statements


def elements(operand: str) -> list[str] | None:
    """The parts of `{a,b}` or `a|b`."""
    return re.split("[,|]", operand.strip("{}")) if operand[0] == "{" or "|" in operand else None


def reader(operand: str, type: str) -> Reader:
    if (parts := elements(operand)) is not None:
        readers = [reader(part, type) for part in parts]
        return lambda block, registers: [read(block, registers) for read in readers]
    if box := _BOX.fullmatch(operand):
        read_map, read_corner = reader(f"[{box[1]}]", RAW), reader(box[2], "s32")
        return lambda block, registers: (read_map(block, registers), read_corner(block, registers))
    if address := _ADDRESS.fullmatch(operand):
        base, offset = reader(address[1], RAW), np.array(_integer(address[2] or "0"), np.int64)
        if not offset:
            return lambda block, registers: _unsigned(base(block, registers))
        return lambda block, registers: (at := _unsigned(base(block, registers))) + offset.astype(at.dtype)
    if operand[0] == "!":
        positive = reader(operand[1:], "pred")
        return lambda block, registers: ~positive(block, registers)
    if operand[0] in "0123456789-+.(":
        number = _immediate(operand.strip("()"), type)
        return lambda block, registers: number.repeat(block.threads, axis=0)
    if operand.lstrip("%") in SPECIAL_REGISTERS and (operand[0] == "%" or operand == "WARP_SZ"):
        special = SPECIAL_REGISTERS[operand.lstrip("%")]
        return lambda block, registers: as_type(special(block), type)

    def read(block: Block, registers: Registers) -> Array:
        if operand not in registers:
            raise UnsupportedError(f"inline PTX reads `{operand}`, which is not a register that it has set")
        return as_type(registers[operand], type)

    return read


def _unsigned(address: Array) -> Array:
    return as_size(address, address.itemsize)


def _integer(text: str) -> int:
    return int(re.sub(r"^(-?)0(?=\d)", r"\g<1>0o", text.rstrip("uU")), 0)


def _immediate(text: str, type: str) -> Array:
    if text[:2].lower() in ("0f", "0d"):
        size = len(text[2:]) // 2
        number = np.array([int(text[2:], 16)], f"u{size}").view(f"f{size}")
    elif "." in text or ("e" in text.lower() and "x" not in text.lower()):
        number = np.array([float(text)], np.float32 if type == "b32" else np.float64)
    else:
        number = np.array([_integer(text) % 2**64], np.uint64)
    return (
        number.astype(DTYPES[type]) if number.dtype.kind == "f" and is_float(type) else as_type(number, type)
    )


def _lanes_below(block: Block) -> Array:
    return (np.uint32(1) << block.lane) - np.uint32(1)


def _constant(number: int) -> Callable[[Block], Array]:
    return lambda block: block.uniform(number)


def _along(axis: int) -> dict[str, Callable[[Block], Array]]:
    x = "xyz"[axis]
    return {
        f"tid.{x}": _constant(0) if axis else lambda block: block.thread,
        f"ntid.{x}": _constant(1) if axis else lambda block: block.uniform(block.threads),
        **dict.fromkeys(
            (f"ctaid.{x}", f"clusterid.{x}"), lambda block: block.uniform(block.program_id[axis])
        ),
        **dict.fromkeys((f"nctaid.{x}", f"nclusterid.{x}"), lambda block: block.uniform(block.grid[axis])),
    }


SPECIAL_REGISTERS: dict[str, Callable[[Block], Array]] = {
    **_along(0),
    **_along(1),
    **_along(2),
    "laneid": lambda block: block.lane,
    "warpid": lambda block: block.warp,
    "lanemask_eq": lambda block: _lanes_below(block) + np.uint32(1),
    "lanemask_lt": _lanes_below,
    "lanemask_le": lambda block: _lanes_below(block) << np.uint32(1) | np.uint32(1),
    "lanemask_ge": lambda block: ~_lanes_below(block),
    "lanemask_gt": lambda block: ~_lanes_below(block) << np.uint32(1),
    "dynamic_smem_size": lambda block: block.uniform(block.shared_bytes),
    **dict.fromkeys(("warpsize", "WARP_SZ"), _constant(32)),
    **dict.fromkeys(("smid", "cluster_ctarank"), _constant(0)),
    **dict.fromkeys(("nsmid", "cluster_nctarank"), _constant(1)),
    **dict.fromkeys(
        ("clock", "clock64", "globaltimer", "globaltimer_lo"),
        lambda block: block.uniform(time.monotonic_ns(), np.uint64),
    ),
}
