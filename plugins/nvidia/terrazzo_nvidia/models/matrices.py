"""`mma.sync`, `ldmatrix`, `stmatrix` and `movmatrix`, whose operands are matrices spread over a warp.

Lane `4 * group + member` holds a part of row `group` of each 8-row matrix: the four members of a group share
that row in order, a register each.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from terrazzo.simulator import Array, Block, floats, reinterpret

from terrazzo_nvidia.models.arithmetic import ROUNDINGS
from terrazzo_nvidia.models.conversions import decode, nibbles
from terrazzo_nvidia.models.instruction import DTYPES, NARROW, RAW, Instruction, Meaning, define

_ROW_BYTES = 16


def _transposed(registers: Array) -> Array:
    """Transpose the 8x8 matrices of 16-bit elements in `(threads, matrices)` registers."""
    count = registers.shape[1]
    halves = reinterpret(registers, np.uint16).reshape(-1, 8, 4, count, 2)
    matrices = halves.transpose(0, 3, 1, 2, 4).reshape(-1, count, 8, 8).swapaxes(2, 3)
    halves = matrices.reshape(-1, count, 8, 4, 2).transpose(0, 2, 3, 1, 4)
    return reinterpret(halves.reshape(len(registers), -1), np.uint32)


@define("ldmatrix stmatrix")
def _matrix_access(instruction: Instruction) -> Meaning:
    instruction.ignore("sync", "aligned", "m8n8")
    count = {"x1": 1, "x2": 2, "x4": 4}[instruction.pick(("x1", "x2", "x4"))]
    space, arrange = instruction.space(), _transposed if instruction.has("trans") else np.asarray
    if instruction.type != "b16":
        raise ValueError(instruction.type)

    def load(block: Block, pointers: Array) -> list[Array]:
        block.require_whole_warps("ldmatrix")
        rows = block.load(space, pointers, _ROW_BYTES, block.lane < 8 * count).view(np.uint32)
        registers = rows.reshape(-1, 4, 32)[:, :count].swapaxes(1, 2).reshape(-1, count)
        return list(arrange(registers).T)

    def store(block: Block, pointers: Array, registers: list[Array]) -> None:
        block.require_whole_warps("stmatrix")
        rows = np.zeros((block.threads // 32, 4, 32), np.uint32)
        rows[:, :count] = block.by_warp(arrange(np.stack(registers, axis=1))).swapaxes(1, 2)
        block.store(space, pointers, rows.reshape(-1, 4), block.lane < 8 * count)

    return Meaning(load, (RAW,)) if instruction.opcode == "ldmatrix" else Meaning(store, (RAW, "b32"), False)


@define("movmatrix")
def _transpose(instruction: Instruction) -> Meaning:
    instruction.ignore("sync", "aligned", "m8n8", "trans")

    def transpose(block: Block, register: Array) -> Array:
        block.require_whole_warps("movmatrix")
        return _transposed(register[:, None])

    return Meaning(transpose, ("b32",))


def fragment_elements(registers: list[Array], type: str, padded: bool = False) -> Array:
    """The numbers in each thread's registers, in order, as f64. `padded` gives each a byte."""
    words = np.array(registers).T.copy()
    if type == "tf32":
        return (words & np.uint32(0xFFFFE000)).view(np.float32).astype(np.float64)
    if type in DTYPES:
        return words.view(DTYPES[type]).astype(np.float64)
    codes = words.view(np.uint8)
    if type in ("e2m1", "s4", "u4"):
        codes = codes >> 2 if padded else nibbles(codes)
    if type in NARROW:
        return decode(codes, type)
    return codes - 16.0 * (codes >> 3) * (type == "s4")


def fragment_matrix(elements: Array, rows: int, width: int) -> Array:
    """`(warps, rows, columns)`, from runs of `width` elements that go down the matrix and then across."""
    runs = elements.reshape(len(elements) // 32, 8, 4, -1, rows // 8, width)
    return runs.transpose(0, 4, 1, 3, 2, 5).reshape(len(runs), rows, -1)


def _scales(block: Block, operands: Sequence[Any], rows: int, count: int, type: str) -> Array:
    """`(warps, rows, count)`. Within each group, one member supplies each row, from consecutive bytes."""
    data, selectors = operands
    byte, chosen = (int(selector[block.active.argmax()]) for selector in selectors)
    members = rows // 8
    codes = reinterpret(data, np.uint8).reshape(-1, 8, 4, 4)
    codes = codes[:, :, chosen * members : (chosen + 1) * members, byte : byte + count]
    return decode(codes.swapaxes(1, 2).reshape(-1, rows, count), type)


@define("mma")
def _multiply(instruction: Instruction) -> Meaning:
    shape = next((word for word in instruction.unread if re.fullmatch(r"m(8|16)n8k\d+", word)), "")
    m, _, k = map(int, re.findall(r"\d+", shape))
    d_type, a_type, b_type, c_type, *scale_type = instruction.types
    kind = instruction.pick([f"kind::{name}" for name in ("f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4")])
    given = instruction.pick([f"scale_vec::{count}X" for count in "124"])
    scales = int(given[-2]) if given else 2 if kind == "kind::mxf4" else 1
    padded, saturates = kind.endswith("f8f6f4"), instruction.has("satfinite")
    mode = instruction.pick(ROUNDINGS, "rn")
    if instruction.pick(("row", "col")) != "row" or not instruction.has("col") or (m, a_type) == (8, "f16"):
        raise ValueError("only row.col, and not Volta's shape")
    instruction.ignore("sync", "aligned", shape, "block_scale")
    word = "b64" if a_type == "f64" else "b32"

    def multiply(
        block: Block, a: list[Array], b: list[Array], c: list[Array], *scaling: Array
    ) -> list[Array]:
        block.require_whole_warps("mma")
        width = k // 4 // len(b)
        lhs = fragment_matrix(fragment_elements(a, a_type, padded), m, width)
        rhs = fragment_matrix(fragment_elements(b, b_type, padded), 8, width)
        if scaling:
            lhs = lhs * _scales(block, scaling[:2], m, scales, scale_type[0]).repeat(k // scales, axis=2)
            rhs = rhs * _scales(block, scaling[2:], 8, scales, scale_type[0]).repeat(k // scales, axis=2)
        product = (lhs @ rhs.swapaxes(1, 2)).reshape(-1, m // 8, 32, 2).swapaxes(1, 2)
        total = product.reshape(block.threads, -1) + fragment_elements(c, c_type)
        if d_type == "s32":
            total = np.clip(total, -(2**31), 2**31 - 1) if saturates else total
            result = total.astype(np.int64).astype(np.int32)
        else:
            result = floats.round_to(total, DTYPES[d_type], mode)
        return list(result.view(DTYPES[word]).T)

    return Meaning(multiply, (word, word, word, "b32", "u16", "b32", "u16"))
