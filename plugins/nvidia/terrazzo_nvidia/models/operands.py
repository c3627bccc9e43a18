"""The operands of inline PTX, as functions that fetch their values."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from terrazzo.ptx.syntax import Address, Name, Number, Operand, Vector
from terrazzo.simulator import Array, Block, UnsupportedError

from terrazzo_nvidia.models.instruction import DTYPES, RAW, as_size, as_type, is_float

#: The values of registers by name. LLVM's operands are `$0`, `$1` and so on.
Registers = dict[str, Array]
Reader = Callable[[Block, Registers], Any]


def reader(operand: Operand, type: str) -> Reader:
    match operand:
        case Vector(elements):
            readers = [reader(element, type) for element in elements]
            return lambda block, registers: [read(block, registers) for read in readers]
        case Address(base, offset, None):
            return _address_reader(reader(base, RAW), offset)
        case Address(base, offset, coordinates) if coordinates is not None:
            read_map, read_corner = reader(Address(base, offset), RAW), reader(coordinates, "s32")
            return lambda block, registers: (read_map(block, registers), read_corner(block, registers))
        case Number():
            number = _immediate(operand, type)
            return lambda block, registers: number.repeat(block.threads, axis=0)
        case Name(name, negated=True):
            positive = _register_reader(name, "pred")
            return lambda block, registers: ~positive(block, registers)
    assert isinstance(operand, Name)
    return _register_reader(operand.text, type)


def _register_reader(name: str, type: str) -> Reader:
    if name.lstrip("%") in SPECIAL_REGISTERS and (name[0] == "%" or name == "WARP_SZ"):
        special = SPECIAL_REGISTERS[name.lstrip("%")]
        return lambda block, registers: as_type(special(block), type)

    def read(block: Block, registers: Registers) -> Array:
        if name not in registers:
            written = Name(name).written
            raise UnsupportedError(f"inline PTX reads `{written}`, which is not a register that it has set")
        return as_type(registers[name], type)

    return read


def _address_reader(base: Reader, offset: int) -> Reader:
    step = np.array(offset % 2**64, np.uint64)

    def read(block: Block, registers: Registers) -> Array:
        address = base(block, registers)
        address = as_size(address, address.itemsize)
        return address + step.astype(address.dtype) if offset else address

    return read


def _immediate(literal: Number, type: str) -> Array:
    if literal.encoding:
        number = np.frombuffer(literal.encoding, f"<f{len(literal.encoding)}")
    elif isinstance(literal.value, float):
        number = np.array([literal.value], np.float32 if type == "b32" else np.float64)
    else:
        number = np.array([literal.value % 2**64], np.uint64)
    return (
        number.astype(DTYPES[type]) if number.dtype.kind == "f" and is_float(type) else as_type(number, type)
    )


def _lanes_below(block: Block) -> Array:
    return (np.uint32(1) << block.lane) - np.uint32(1)


def _constant(number: int) -> Callable[[Block], Array]:
    return lambda block: block.uniform(number)


def _along(axis: int) -> dict[str, Callable[[Block], Array]]:
    """The threads of a block, and the blocks of a cluster, lie along the first axis."""
    x = "xyz"[axis]
    rank = _constant(0) if axis else lambda block: block.cluster.rank
    size = _constant(1) if axis else lambda block: block.uniform(block.cluster.size)
    return {
        f"tid.{x}": _constant(0) if axis else lambda block: block.cluster.thread,
        f"ntid.{x}": _constant(1) if axis else lambda block: block.uniform(block.cluster.block_threads),
        f"ctaid.{x}": lambda block: size(block) * block.program_id[axis] + rank(block),
        f"nctaid.{x}": lambda block: size(block) * block.grid[axis],
        f"clusterid.{x}": lambda block: block.uniform(block.program_id[axis]),
        f"nclusterid.{x}": lambda block: block.uniform(block.grid[axis]),
        f"cluster_ctaid.{x}": rank,
        f"cluster_nctaid.{x}": size,
    }


SPECIAL_REGISTERS: dict[str, Callable[[Block], Array]] = {
    **_along(0),
    **_along(1),
    **_along(2),
    "laneid": lambda block: block.lane,
    "warpid": lambda block: block.cluster.thread // block.warp_size,
    "lanemask_eq": lambda block: _lanes_below(block) + np.uint32(1),
    "lanemask_lt": _lanes_below,
    "lanemask_le": lambda block: _lanes_below(block) << np.uint32(1) | np.uint32(1),
    "lanemask_ge": lambda block: ~_lanes_below(block),
    "lanemask_gt": lambda block: ~_lanes_below(block) << np.uint32(1),
    "dynamic_smem_size": lambda block: block.uniform(block.shared_bytes),
    **dict.fromkeys(("warpsize", "WARP_SZ"), _constant(32)),
    **dict.fromkeys(("smid", "cluster_ctarank"), lambda block: block.cluster.rank),
    **dict.fromkeys(("nsmid", "cluster_nctarank"), lambda block: block.uniform(block.cluster.size)),
    **dict.fromkeys(
        ("clock", "clock64", "globaltimer", "globaltimer_lo"),
        lambda block: block.uniform(time.monotonic_ns(), np.uint64),
    ),
}
