"""What the passes need to know of a GPU, as data."""

from __future__ import annotations

from dataclasses import dataclass

from terrazzo.ir import DType

#: A step in a matrix, as (rows, columns). One of the two is a power of two, or both are zero.
Step = tuple[int, int]


@dataclass(frozen=True)
class Fragment:
    """How a warp holds one operand of a matrix instruction.

    Element `e` of lane `l` lies at the sum of `elements[k]` for each bit `k` set in `e` and of `lanes[k]`
    for each bit set in `l`. Lanes that differ in a bit whose step is `(0, 0)` hold the same elements.
    """

    elements: tuple[Step, ...]
    lanes: tuple[Step, ...]

    def transposed(self) -> Fragment:
        return Fragment(tuple((c, r) for r, c in self.elements), tuple((c, r) for r, c in self.lanes))


@dataclass(frozen=True)
class MatrixInstruction:
    """`c += a @ b` by one warp, where `a` is m x k and `b` is k x n. `name` means nothing to the core.

    One that rounds f32 operands has the `precision` "tf32", and is used only where a dot allows that.
    """

    name: str
    m: int
    n: int
    k: int
    a_dtype: DType
    b_dtype: DType
    c_dtype: DType
    a: Fragment
    b: Fragment
    c: Fragment
    precision: str = "ieee"


@dataclass(frozen=True)
class GroupInstruction:
    """`c += a @ b` by several warps in the background, with `b` in shared memory and `a` there or not.

    The warps lie one below another, and each does the work of `part` once or more along a row.
    """

    name: str
    part: MatrixInstruction
    warps: int
    most_columns: int
    #: Whether a shared operand may have its rows across K as well as along it.
    transposes: bool


@dataclass(frozen=True)
class Hardware:
    """One chip, and the number of warps that run a program on it."""

    warp_size: int
    num_warps: int
    #: In order of preference. A dot takes the first that every warp can fill, or else the smallest.
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    #: Whether `ThreadWriter.load_matrices` exists.
    loads_matrices: bool = False
    #: Of four bytes each.
    shared_banks: int = 32
    #: The most bytes that a thread moves at once, to or from global or shared memory.
    vector_bytes: int = 16
    #: The most bytes of floats that one atomic instruction adds.
    atomic_bytes: int = 4
    #: The sizes, in bytes, that `ThreadWriter.copy_async` moves.
    async_copy_bytes: tuple[int, ...] = ()
    #: How many 32-bit registers a thread can have.
    registers: int = 255
    #: Whether `ThreadWriter.store_matrices` exists.
    stores_matrices: bool = False
    #: A dot that is large enough prefers these. The writer must then be an `EngineWriter`.
    group_instructions: tuple[GroupInstruction, ...] = ()
    #: Whether an `EngineWriter` copies the blocks of tensor descriptors, and how many more warps are
    #: launched if one of them is to do only that.
    copies_boxes: bool = False
    producer_warps: int = 0

    @property
    def threads(self) -> int:
        return self.warp_size * self.num_warps

    @property
    def lane_bits(self) -> int:
        return self.warp_size.bit_length() - 1

    @property
    def warp_bits(self) -> int:
        return self.num_warps.bit_length() - 1
