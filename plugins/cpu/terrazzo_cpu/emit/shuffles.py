"""Networks of shuffles over a square of elements, held as one vector for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from terrazzo.codegen.llvm import FunctionWriter, Reg

#: Shuffles within this many bytes of a vector are the cheapest.
_GROUP_BYTES = 16


def transposed(w: FunctionWriter, rows: list[Reg]) -> list[Reg]:
    """The rows `abcd efgh ijkl mnop` become `aibj emfn ckdl gohp`, and then `aeim bfjn cgko dhlp`."""
    for bit, halves in _rounds(rows):
        rows = [w.shuffle(rows[k & ~bit], halves[bool(k & bit)], rows[k | bit]) for k in range(len(rows))]
    return rows


def fold_each(w: FunctionWriter, rows: list[Reg], combine: Callable[[Reg, Reg], Reg]) -> Reg:
    """A vector with each row's total in its lane. It is `transposed`, with rows combined as they are made."""
    left = dict(enumerate(rows))
    for bit, halves in _rounds(rows):
        pairs = {k: (row, left[k | bit]) for k, row in left.items() if not k & bit}
        left = {
            k: combine(*(w.shuffle(low, half, high) for half in halves)) for k, (low, high) in pairs.items()
        }
    return left[0]


def _rounds(rows: list[Reg]) -> Iterator[tuple[int, tuple[list[int], list[int]]]]:
    """Each pairs the rows whose numbers differ in one bit, and picks two new rows from the lanes of a pair.

    The first rounds interleave lanes within groups. The others part a pair's even groups from its odd ones.
    Either kind takes one instruction for each row.
    """
    side = len(rows)
    group, lanes = min(side, _GROUP_BYTES // rows[0].dtype.bytes), range(side)
    zipped = [lane // group * group + lane % group // 2 + lane % 2 * side for lane in lanes], group // 2
    parted = [lane // group * 2 * group + lane % group for lane in lanes], group
    bits = [1 << power for power in range(side.bit_length() - 1)]
    for bit in [*(bit for bit in bits[::-1] if bit < group), *(bit for bit in bits if bit >= group)]:
        low, distance = zipped if bit < group else parted
        yield bit, (low, [pick + distance for pick in low])
