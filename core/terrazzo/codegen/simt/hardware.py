"""What the passes need to know of a GPU, as data."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from terrazzo.codegen.simt.layouts.layout import Layout
from terrazzo.codegen.simt.ops import PRODUCTS
from terrazzo.ir import Block, DType, Op, Value, ops, record
from terrazzo.passes import ACCESSES

if TYPE_CHECKING:
    from terrazzo.codegen.simt.hooks import AsyncCopy, BulkCopy, DotPlanner

#: A step in a matrix, as (rows, columns). One of the two is a power of two, or both are zero.
Step = tuple[int, int]

ANY_GRID = (2**31 - 1, 2**31 - 1, 2**31 - 1)


@record("fragment")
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


@record("scaling")
@dataclass(frozen=True)
class Scaling:
    """The scales of an instruction's factors: `groups` of them along K, for each row of `a` or column of `b`.

    Both fragments have their steps as (rows or columns, groups).
    """

    dtype: DType
    groups: int
    a: Fragment
    b: Fragment


@record("instruction")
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
    #: For a `dot_scaled`. A factor of u8 is then pairs of e2m1, and `k` counts the longer factor's bytes.
    scaling: Scaling | None = field(default=None, kw_only=True)


@record("role")
@dataclass(frozen=True)
class WarpRole:
    """Warps that are launched beyond `num_warps`, hold no tiles, and run a part of the program alone."""

    name: str
    warps: int


@dataclass(frozen=True)
class TransposingRead:
    """A read of shared memory in which each group of `lanes` lanes reads a matrix of that many columns.

    The lanes give the addresses of its rows, piece by piece, and each gets one column. AMD calls it
    `ds_read_tr`. A piece and a column both have `size` bytes.
    """

    element_bytes: int
    lanes: int
    size: int


@dataclass(frozen=True)
class Hardware:
    """One chip, and the number of warps that run a program on it."""

    warp_size: int
    num_warps: int
    #: In order of preference. A dot takes the first that every warp can fill, or else the smallest.
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    #: Whether `ThreadWriter.load_matrices` exists, which NVIDIA calls `ldmatrix`.
    loads_matrices: bool = False
    #: The banks of shared memory, each four bytes wide.
    shared_banks: int = 32
    #: The most bytes that a thread moves at once, to or from global or shared memory.
    vector_bytes: int = 16
    #: The most bytes of floats that one atomic instruction adds.
    atomic_bytes: int = 4
    #: The sizes, in bytes, that `ThreadWriter.copy_async` moves. NVIDIA calls it `cp.async`.
    async_copy_bytes: tuple[int, ...] = ()
    #: How many 32-bit registers a thread can have.
    registers: int = 255
    #: Whether `ThreadWriter.store_matrices` exists, which NVIDIA calls `stmatrix`.
    stores_matrices: bool = False
    #: The reads that `ThreadWriter.load_transposed` makes.
    transposing_reads: tuple[TransposingRead, ...] = field(default=(), kw_only=True)
    #: In place of `ThreadCopy`, where the threads' own copies are not like `cp.async`.
    thread_copy: AsyncCopy | None = field(default=None, kw_only=True)
    #: Each dot is offered to these before `matrix_instructions`.
    dot_planners: tuple[DotPlanner, ...] = ()
    #: The units that move whole tiles between global and shared memory.
    bulk_copies: tuple[BulkCopy, ...] = ()
    #: The roles that a plugin's passes may give warps to.
    roles: tuple[WarpRole, ...] = ()
    #: Whether the writer has `_op_rcp_ftz` and `_op_exp2_ftz`, for the pass `estimates`.
    has_estimates: bool = False
    #: Whether the assembler computes cheap values again where they would crowd the registers, as ptxas does.
    rematerializes: bool = field(default=True, kw_only=True)
    #: Whether the writer's `shift_lanes` is as cheap as its `exchange_lanes`. Scans then need half the work.
    shifts_lanes: bool = False
    #: The most programs along each axis of a grid.
    max_grid: tuple[int, int, int] = ANY_GRID
    #: Those that have a `scaling`, for `ThreadWriter.multiply_scaled`.
    scaled_instructions: tuple[MatrixInstruction, ...] = ()
    #: The memory spaces, beside registers and shared memory, that a plugin's passes put tiles in.
    memory_spaces: tuple[str, ...] = ()

    def bulk_copy(self, op: Op) -> BulkCopy | None:
        """The unit whose load or store `op` is, if there is one."""
        return next((each for each in self.bulk_copies if op.kind in (each.load, each.store)), None)

    def is_bulk_loaded(self, tile: Value) -> bool:
        """Such a tile is never in registers: its `share` only names its buffer."""
        return tile.op is not None and self.bulk_copy(tile.op) is not None

    def accesses_memory(self, op: Op) -> bool:
        """Whether `op` reads or writes global memory, at a place that its first operand gives."""
        return op.kind in ACCESSES or self.bulk_copy(op) is not None

    def is_crowded(self, body: Block) -> bool:
        """Whether addresses must stay in this loop: hoisted, they would be held all through an inner loop
        of products, which needs the registers."""
        inner = () if self.rematerializes else (op.regions[-1] for op in body.walk() if op.kind in ops.LOOPS)
        return any(op.kind in PRODUCTS for loop in inner for op in loop.ops)

    def transposes(self, element_bytes: int) -> bool:
        """Whether shared memory has a read that transposes such elements."""
        if self.loads_matrices:
            return element_bytes > 1
        return any(read.element_bytes == element_bytes for read in self.transposing_reads)

    @functools.cached_property
    def scalar_layout(self) -> Layout:
        return Layout.dealt(1, (), self.lane_bits, self.warp_bits)

    @property
    def threads(self) -> int:
        return self.warp_size * self.num_warps

    @property
    def lane_bits(self) -> int:
        return self.warp_size.bit_length() - 1

    @property
    def warp_bits(self) -> int:
        return self.num_warps.bit_length() - 1
