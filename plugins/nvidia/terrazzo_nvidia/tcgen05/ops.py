"""The ops on tensor memory. A *region* is the room for one tile there, and unlike a value it changes.

The `token` is the word of shared memory that has the address of the block's columns. A `fence` counts as
a write of it and an `mma` as a read, so the core puts a barrier between the two.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.views import View
from terrazzo.ir import BufferEffect, DType, Op, OpKind, Shape, Trait, Type, Value, define
from terrazzo.ir.numerics import Array, numpy_dtype
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i32

from terrazzo_nvidia.proxy_fences import AsyncEffect

#: Commits take turns on this many mbarriers, so one fewer products may be running.
MBARRIERS = 4


@define(no_results, Trait.WRITES, name="nvidia.tmem_alloc", buffers=AsyncEffect(ends="write"))
def alloc(token: Array, *, columns: int) -> None:
    """Wait for the multiprocessor to have so many columns free, and write their address to `token`."""


@define(lambda op: Type(i32), Trait.READS, name="nvidia.tmem_base", buffers=AsyncEffect(starts="read"))
def base(token: Array, mbarriers: Array) -> Array:
    return np.zeros((), np.int32)


@define(no_results, Trait.WRITES, name="nvidia.tmem_free", buffers=BufferEffect(starts="write"))
def free(base: Array, token: Array, mbarriers: Array, *, columns: int) -> None:
    """Give the columns back, once every warp has done with them."""


@define(lambda op: Type(op.attrs["dtype"], op.attrs["shape"]), Trait.READS, name="nvidia.tmem_region")
def region(base: Array, *, dtype: DType, shape: Shape) -> Array:
    """Its note `column` is its distance from `base`."""
    return np.zeros(shape, numpy_dtype(dtype))


@define(no_results, Trait.WRITES, name="nvidia.tmem_store")
def store(region: Array, tile: Array) -> None:
    region[...] = tile


@define(lambda op: Type(op.operands[0].dtype, op.attrs["shape"]), Trait.READS, name="nvidia.tmem_load")
def load(region: Array, *, shape: Shape, matrix: tuple[int, ...], start: int) -> Array:
    """The `View` of the region that `matrix` and `start` make."""
    return np.ravel(region)[np.array(gf2.span(matrix)) | start].reshape(shape)


def add_load(e: Editor, region: Value, like: Value, view: View | None = None) -> Value:
    """Load a view of a region, or all of it, in the shape and the layout of `like`."""
    matrix, start, _ = view or View(tuple(gf2.bits(region.type.size - 1)))
    return e.add(load, [region], e.program.layout(like), shape=like.shape, matrix=matrix, start=start).result


def view_of_load(op: Op) -> View:
    return View(op.attrs["matrix"], op.attrs["start"])


@define(no_results, Trait.WRITES, name="nvidia.tcgen05_mma", buffers=AsyncEffect(starts="read", proxy="read"))
def mma(
    a: Array, b: Array, sums: Array, *scales_token_mbarriers: Array, product: str, adds: bool, op: Op
) -> None:
    """Start a `dot` or a `dot_scaled` into the region `sums`, and commit it. It `adds`, or overwrites.

    The regions of any scales may be followed by two buffers, which are first copied to them.
    """
    operands = a, b, sums if adds else np.zeros_like(sums), *scales_token_mbarriers[-4:-2]
    (sums[...],) = (plain := as_product(op)).kind.evaluate(plain, operands)


def as_product(mma: Op) -> Op:
    """The op that `mma` does the work of."""
    kind: OpKind = next(each for each in simt.PRODUCTS if each.name == mma.attrs["product"])
    attrs: dict[str, Any] = {"scaled": (True, True)} if len(mma.operands) > 5 else {}
    return Op(kind, tuple(Value(x.type.tile) for x in mma.operands[:-2][:5]), kind.complete(attrs))


@define(no_results, Trait.WRITES, name="nvidia.tcgen05_wait", buffers=AsyncEffect())
def wait(mbarriers: Array, *used: Array, pending: int) -> None:
    """Wait for all products but the last `pending`. `used` are their buffers and regions."""


@define(no_results, Trait.WRITES, name="nvidia.tcgen05_fence", buffers=AsyncEffect(ends="write"))
def fence(token: Array) -> None:
    """The next product must follow this thread's loads, stores and waits so far."""
