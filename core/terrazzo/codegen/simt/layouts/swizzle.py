"""Shared layouts that one layout writes and another reads, in wide accesses and without bank conflicts.

A position has three fields: the *vector*, which one thread moves at once, the *bank*, and the *row*. The
lanes that are served together conflict if some sum of their index bits changes only the row. So the rows
are spanned by bits that neither side's lanes use, and by sums of one bit from each side.

Take f32[32, 32], written with lanes along its rows and read with lanes down its columns. Row-major order
puts all of a read in one bank. With row bit k paired with column bit k, element (r, c) goes to bank r ^ c,
and neither side conflicts.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout

if TYPE_CHECKING:
    from terrazzo.codegen.simt.hardware import Hardware


class Transfer(NamedTuple):
    """How a layout moves to or from a buffer, with one instruction for each setting of `repeats`."""

    #: The index bits that a thread's instruction covers, in the order of its words.
    vector: tuple[int, ...]
    #: What each bit of the lane number adds to the index that the thread gives the address of.
    lanes: tuple[int, ...]
    repeats: tuple[int, ...]
    #: How many bytes lie at each address.
    size: int
    #: For `ldmatrix`, `stmatrix` and a `TransposingRead`, whether it transposes. Else None.
    transposed: bool | None = None


def plain_transfer(vector: Sequence[int], layout: Layout, registers: Sequence[int], unit: int) -> Transfer:
    """`vector` is the shared layout's, and `registers` the bits to move."""
    held = next((k for k, bit in enumerate(vector) if bit not in registers), len(vector))
    repeats = tuple(bit for bit in registers if bit not in vector[:held])
    return Transfer(tuple(vector[:held]), layout.lanes, repeats, unit << held)


def read_transfer(
    vector: Sequence[int], layout: Layout, registers: Sequence[int], unit: int, hardware: Hardware
) -> Transfer:
    for read in hardware.transposing_reads:
        piece, columns = gf2.log2(read.size // read.element_bytes), gf2.log2(read.lanes)
        is_across = tuple(vector[:piece]) == layout.lanes[:piece] and len(registers) >= piece
        if read.element_bytes == unit and is_across:
            # The lanes of a group step along a row from piece to piece, and then down the rows.
            lanes = (*layout.lanes[piece:columns], *registers[:piece], *layout.lanes[columns:])
            return Transfer(tuple(registers[:piece]), lanes, tuple(registers[piece:]), read.size, True)
    return _transfer(vector, layout, registers, unit, hardware.loads_matrices)


def write_transfer(
    vector: Sequence[int], layout: Layout, registers: Sequence[int], unit: int, hardware: Hardware
) -> Transfer:
    return _transfer(vector, layout, registers, unit, _stores_matrices(layout, hardware))


def _stores_matrices(layout: Layout, hardware: Hardware) -> bool:
    """Every lane writes in `store_matrices`, so none may hold a copy."""
    return hardware.stores_matrices and all(layout.lanes)


def _transfer(
    vector: Sequence[int], layout: Layout, registers: Sequence[int], unit: int, by_matrices: bool
) -> Transfer:
    for row, transposed in _matrix_rows(layout, registers, unit, by_matrices):
        if row == tuple(vector):
            packed = gf2.log2(4 // unit)
            word, matrices, repeats = (
                registers[:packed],
                registers[packed : packed + 2],
                registers[packed + 2 :],
            )
            rows = (*word, *layout.lanes[:2]) if transposed else layout.lanes[2:]
            return Transfer((*word, *matrices), (*rows, *matrices, 0, 0)[:5], tuple(repeats), 16, transposed)
    return plain_transfer(vector, layout, registers, unit)


def _matrix_rows(
    layout: Layout, registers: Sequence[int], unit: int, by_matrices: bool
) -> Iterator[tuple[tuple[int, ...], bool]]:
    """The vectors with which whole matrices can be moved, and whether they are then transposed."""
    if by_matrices and unit <= 4 and unit << len(registers) >= 4:
        if all(layout.lanes[:2]):
            yield (*registers[: gf2.log2(4 // unit)], *layout.lanes[:2]), False
        if unit == 2 and all(layout.lanes[2:]):
            yield layout.lanes[2:], True


def served_together(transfer: Transfer, hardware: Hardware) -> list[int]:
    """The index bits that tell apart the lanes of one pass through the banks."""
    count = gf2.log2(4 * hardware.shared_banks // max(transfer.size, 4))
    return [bit for bit in transfer.lanes[:count] if bit]


def conflicts(shared: SharedLayout, transfer: Transfer, unit: int, hardware: Hardware) -> int:
    """The degree of the bank conflict: how many turns the lanes that could be served together take."""
    words = [shared.position(bit) * unit // 4 for bit in served_together(transfer, hardware)]
    return 1 << len(gf2.independent(words)) - len(gf2.independent(x % hardware.shared_banks for x in words))


def _arranged(
    size: int, kept: Sequence[int], vector: Sequence[int], sides: list[list[int]], banks: int
) -> SharedLayout:
    first, second = ([bit for bit in side if bit not in vector][:banks] for side in sides)
    others = [bit for bit in kept if bit not in vector]
    rows = [bit for bit in reversed(others) if bit not in first and bit not in second]
    only_first, only_second = [x for x in first if x not in second], [x for x in second if x not in first]
    rows += [x ^ y for x, y in zip(only_first, only_second, strict=False)]
    rows = rows[: max(len(others) - banks, 0)]
    left_out = [bit for bit in gf2.bits(size - 1) if bit not in kept]
    basis = [*vector, *gf2.independent(others, of=rows), *reversed(rows), *left_out]
    return SharedLayout(tuple(x % (1 << len(kept)) for x in gf2.invert(basis)), tuple(vector))


@functools.lru_cache(maxsize=1024)
def swizzled(
    writer: Layout,
    reader: Layout,
    registers: tuple[int, ...],
    unit: int,
    hardware: Hardware,
    rounds: int = 0,
    whole: tuple[int, ...] = (),
) -> SharedLayout:
    """The cheapest buffer for elements of `unit` bytes, whose reader takes the bits `registers` at a time.

    The bits `rounds` get no room: the tile passes through the buffer once for each setting of them.
    The bits `whole` are written at once, in that order.
    """
    kept = gf2.bits(writer.size - 1 & ~rounds)
    written = gf2.bits(writer.register_mask & ~rounds)
    widest, word = gf2.log2(hardware.vector_bytes // unit), gf2.log2(max(4 // unit, 1))
    common = [bit for bit in registers if bit in written]
    vectors = [row for row, _ in _matrix_rows(writer, written, unit, _stores_matrices(writer, hardware))]
    vectors += [row for row, _ in _matrix_rows(reader, registers, unit, hardware.loads_matrices)]
    for preferred in (written, registers, (*common, *written), (*common, *registers)):
        bits = tuple(dict.fromkeys([*preferred, *kept]))
        vectors += [bits[:length] for length in range(widest, word - 1, -1)]
    vectors = [vector for vector in vectors if vector[: len(whole)] == whole] or [whole]

    def candidate(vector: tuple[int, ...]) -> tuple[float, SharedLayout]:
        write = write_transfer(vector, writer, written, unit, hardware)
        read = read_transfer(vector, reader, registers, unit, hardware)
        banks = max(gf2.log2(4 * hardware.shared_banks // unit) - len(vector), 0)
        shared = _arranged(
            writer.size, kept, vector, [served_together(x, hardware) for x in (write, read)], banks
        )
        cost = _cost(shared, write, written[:word], unit, hardware)
        return cost + _cost(shared, read, registers, unit, hardware), shared

    return min(map(candidate, dict.fromkeys(vectors)), key=lambda pair: pair[0])[1]


def read_cost(
    shared: SharedLayout, layout: Layout, registers: Sequence[int], unit: int, hardware: Hardware
) -> float:
    transfer = read_transfer(shared.vector, layout, registers, unit, hardware)
    return _cost(shared, transfer, registers, unit, hardware)


def _cost(
    shared: SharedLayout, transfer: Transfer, order: Sequence[int], unit: int, hardware: Hardware
) -> float:
    """The cost of a transfer in passes through the banks, plus a little for instructions and repacking.

    `order` has the index bits that should lie in one word, and then those of neighbouring registers.
    """
    passes, word = max(unit << len(transfer.vector), 4) // 4, gf2.log2(max(4 // unit, 1))
    if transfer.vector[:word] != tuple(order[:word]):
        repacking = passes / 2
    else:
        repacking = passes / 4 if any(x != y for x, y in zip(transfer.vector, order, strict=False)) else 0
    return (passes * conflicts(shared, transfer, unit, hardware) ** 3 + repacking + 1) * (
        1 << len(transfer.repeats)
    )


def row_major(size: int, unit: int, hardware: Hardware) -> SharedLayout:
    bits = tuple(gf2.bits(size - 1))
    return SharedLayout(bits, bits[: gf2.log2(hardware.vector_bytes // unit)])
