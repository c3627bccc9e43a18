"""Linear algebra over GF(2). A vector is an integer, and a matrix is the sequence of its columns.

A sum is an xor, so `apply((1, 6, 4), 0b110)` is `6 ^ 4`, which is 2.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def bits(mask: int) -> list[int]:
    """The powers of two that make up `mask`, lowest first."""
    found = []
    while mask:
        found.append(mask & -mask)
        mask &= mask - 1
    return found


def log2(power: int) -> int:
    return power.bit_length() - 1


def apply(matrix: Sequence[int], vector: int) -> int:
    image = 0
    for column in matrix:
        if vector & 1:
            image ^= column
        vector >>= 1
    return image


def span(vectors: Iterable[int]) -> list[int]:
    """Every sum of `vectors`: entry `k` is `apply(vectors, k)`."""
    sums = [0]
    for vector in vectors:
        sums += [each ^ vector for each in sums]
    return sums


def independent(candidates: Iterable[int], of: Iterable[int] = ()) -> list[int]:
    """Those candidates that are not a sum of earlier ones and of the vectors `of`."""
    echelon: list[int] = []

    def extends(vector: int) -> bool:
        for row in echelon:
            vector = min(vector, vector ^ row)
        if vector:
            echelon.append(vector)
        return bool(vector)

    for vector in of:
        extends(vector)
    return [vector for vector in candidates if extends(vector)]


def invert(matrix: Sequence[int]) -> tuple[int, ...]:
    """The inverse of a square matrix, which must have one."""
    pairs = [(column, 1 << k) for k, column in enumerate(matrix)]
    for k in range(len(pairs)):
        pivot = next(j for j in range(k, len(pairs)) if pairs[j][0] >> k & 1)
        pairs[k], pairs[pivot] = pairs[pivot], pairs[k]
        image, source = pairs[k]
        pairs = [
            (i ^ image, s ^ source) if j != k and i >> k & 1 else (i, s) for j, (i, s) in enumerate(pairs)
        ]
    return tuple(source for _, source in pairs)
