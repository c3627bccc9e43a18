"""The PTX of `tcgen05`: tensor memory, the products with their instruction descriptors, and the waits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from terrazzo.codegen.llvm import Reg, Variable, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.emitter.products import steps
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.mma import Axes, scale_bits
from terrazzo.ir import Op, OpKind, Value, ops
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, i1, i8, i16, i32, u8

from terrazzo_nvidia.assembly import as_leader, constraint, operand_list, writer_of
from terrazzo_nvidia.factors import SharedMatrix
from terrazzo_nvidia.swizzle_modes import CHUNK_BYTES
from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tcgen05.layouts import QUARTER_BITS, tensor_layout
from terrazzo_nvidia.tcgen05.pairs import PAIRED
from terrazzo_nvidia.tcgen05.plan import DEPTH_BYTES, MOST_COLUMNS, MOST_ROWS
from terrazzo_nvidia.tcgen05.scales import ScaleBlocks
from terrazzo_nvidia.tma import mbarrier

#: The codes of types in an instruction descriptor.
_SUMS, _FACTORS = {f16: 0, f32: 1, i32: 2}, {f16: 0, bf16: 1, f32: 2, f8e4nv: 0, f8e5: 1, u8: 0, i8: 1}
_E2M1 = 1


def _blocks(context: Context) -> int:
    """How many make each product: the `cta_group` of every instruction."""
    return 2 if PAIRED in context.program.function.attrs else 1


def _alloc(context: Context, op: Op) -> None:
    w, address = writer_of(context), Buffer.of(context, op.operands[0]).address()
    with w.when(w.in_leading_warp()):
        name = f"tcgen05.alloc.cta_group::{_blocks(context)}.sync.aligned.shared::cta.b32"
        w.perform(f"{name} [$0], {op.attrs['columns']};", "r", address)
        w.perform(f"tcgen05.relinquish_alloc_permit.cta_group::{_blocks(context)}.sync.aligned;")
    w.perform("tcgen05.fence::before_thread_sync;")


def _base(context: Context, op: Op) -> Sequence[Tile]:
    """The address comes through a shuffle, after which ptxas knows that all lanes have the same."""
    w, (token, mbarriers) = writer_of(context), op.operands
    w.queue_state[mbarriers] = {"commits": w.variable(i32, initial=w.zero())}
    w.perform("tcgen05.fence::after_thread_sync;")
    return [{0: w.read_lane(w.load_shared(Buffer.of(context, token).address(), 4)[0], w.zero())}]


def _free(context: Context, op: Op) -> None:
    w = writer_of(context)
    text = f"tcgen05.dealloc.cta_group::{_blocks(context)}.sync.aligned.b32 $0, {op.attrs['columns']};"
    with w.when(w.in_leading_warp()):
        w.perform(f"tcgen05.fence::after_thread_sync;\n{text}", "r", context.tiles[op.operands[0]][0])


def _moves(
    context: Context, region: Value, absent: int = 0, start: int = 0
) -> Iterator[tuple[str, str, Reg, list[int]]]:
    """For each load or store of a region: its shape, its address as text and as a number, and its elements.

    For a slice, the index bits `absent` are fixed at those of `start`.
    An address has the lane from bit 16 on, so a warp's 32 lanes start at its number times 2^21.
    """
    w, layout, warps = writer_of(context), tensor_layout(region), context.hardware.num_warps
    steps = [bit // layout.per_column for bit in layout.dealt(warps)]
    shape, split = ("16x32bx2", f", {steps.pop(0)}") if layout.is_sparse else ("32x32b", "")
    address = w.op(
        ops.add, context.tiles[region][0], context.linear([1 << 21, 1 << 22, *steps], w.warp_number())
    )
    for run in layout.runs(warps, absent):
        column, count = run.start // layout.per_column + layout.column(start), len(run) // layout.per_column
        elements = [gf2.apply(layout.positions, position) for position in run]
        yield f"sync.aligned.{shape}.x{count}.b32", f"+{column}]{split}", address, elements


def _load(context: Context, op: Op) -> Sequence[Tile]:
    w, dtype, tile = writer_of(context), op.result.dtype, Tile()
    word = dtype if dtype.bytes == 4 else i32
    (region,), view = op.operands, tcgen05.view_of_load(op)
    absent, renamed = region.type.size - 1 - sum(view.matrix), view.inverse(region.type.size)
    for shape, place, address, in_region in _moves(context, region, absent, view.start):
        count, elements = len(in_region), [gf2.apply(renamed, index) for index in in_region]
        text = f"tcgen05.ld.{shape} {operand_list(0, count)}, [${count}{place};"
        words = w.assemble(text, f"={constraint(word)}," * count + "r", [word] * count, [address], "")
        tile.update(
            zip(elements, words if word is dtype else [w.unpack([x], dtype)[0] for x in words], strict=True)
        )
    w.perform("tcgen05.wait::ld.sync.aligned;")
    return [tile]


def _store(context: Context, op: Op) -> None:
    w, (region, value) = writer_of(context), op.operands
    layout, tile = tensor_layout(region), context.tiles[value]
    acting = layout.warpgroups(warps := context.hardware.num_warps) << QUARTER_BITS
    moves = list(_moves(context, region))
    with w.when(w.op(ops.lt, w.warp_number(), acting) if acting < warps else constant(True, i1)):
        for shape, place, address, elements in moves:
            regs, step = [tile[k] for k in elements], layout.per_column
            words = [w.cast(w.pack(regs[k : k + step])[0], i32) for k in range(0, len(regs), step)]
            words = [w.scale_word(word, value.dtype) for word in words] if layout.has_scales else words
            text = f"tcgen05.st.{shape} [$0{place}, {operand_list(1, len(words))};"
            w.perform(text, "r" + ",r" * len(words), address, *words)
        w.perform("tcgen05.wait::st.sync.aligned;")


def _instruction_descriptor(op: Op, m: int, n: int, transposed: Sequence[bool], index: Sequence[int]) -> int:
    """`index` has the first element of each of the scales that the instruction uses.

    For 128 x 256 of f16 into f32, with `b` across K, it is 8 << 24 | 32 << 17 | 1 << 16 | 1 << 4.
    """
    (a, b, sums, *scales), kind = op.operands[:-2][:5], op.notes["plan"].kind
    a_code, b_code = (_E2M1 if kind.startswith("mxf4") else _FACTORS[x.dtype] for x in (a, b))
    word = (
        m >> 4 << 24 | n >> 3 << 17 | transposed[1] << 16 | transposed[0] << 15 | b_code << 10 | a_code << 7
    )
    if not scales:
        return word | _SUMS[sums.dtype] << 4
    a_byte, b_byte = (tensor_layout(x).position(at) % 4 for x, at in zip(scales, index, strict=True))
    return word | a_byte << 29 | (scales[0].dtype is u8) << 23 | b_byte << 4


def _mma(context: Context, op: Op) -> None:
    w, plan, (a, _, sums, *rest, _, mbarriers) = writer_of(context), op.notes["plan"], op.operands
    scales, buffers = rest[:2], rest[2:]
    m, n, k = min(sums.shape[-2], MOST_ROWS), min(sums.shape[-1], MOST_COLUMNS), DEPTH_BYTES // a.dtype.bytes
    axes, commits, blocks = Axes(op), _commits(context, mbarriers), _blocks(context)
    name = f"tcgen05.mma.cta_group::{blocks}.kind::{plan.kind}"
    if scales:  # PTX 8.8 has a new spelling, and only that is for sm_103
        old, new = (
            f"scale_vec::{k * scales[0].shape[-1] // a.shape[-1]}X",
            "block16" if "nv" in plan.kind else "block32",
        )
        name += f".block_scale.{new if (w.options.ptx_version or 0) >= 88 else old}"

    def address(region: Value, index: int) -> Reg:
        return w.op(ops.add, context.tiles[region][0], tensor_layout(region).column(index))

    def parts(which: int) -> Callable[[int], SharedMatrix | Reg]:
        if not simt.is_buffer(value := op.operands[which]):
            return lambda index: address(value, index)
        return plan.factor(op, which).parts(Buffer.of(context, value), (m, n // blocks)[which])

    a_parts, b_parts, to_scales = parts(0), parts(1), [scale_bits(op, x) for x in range(len(scales))]

    def multiply(i: int, j: int, at: int, adds: bool) -> None:
        factors, index = [a_parts(i), b_parts(j)], list(map(gf2.apply, to_scales, (i, j)))
        transposed = [isinstance(x, SharedMatrix) and x.transposed for x in factors]
        operands = [
            address(sums, at),
            *(x.descriptor(w) if isinstance(x, SharedMatrix) else x for x in factors),
            constant(_instruction_descriptor(op, m * blocks, n, transposed, index), i32),
            *map(address, scales, index),
            constant(adds, i1),
        ]
        is_address = [True, not simt.is_buffer(a), False, False, *[True] * len(scales), False]
        fields = ", ".join(f"[${k}]" if each else f"${k}" for k, each in enumerate(is_address))
        w.perform(f"{name} {fields};", ",".join(constraint(x.dtype) for x in operands), *operands)

    with as_leader(context, *([w.op(ops.eq, w.block_rank(), 0)] if blocks > 1 else [])):
        w.perform("tcgen05.fence::after_thread_sync;")
        for region, buffer in zip(scales, buffers, strict=False):
            _copy_scales(context, region, buffer)
        for i, j, at in steps([*axes.n[gf2.log2(n) :], *axes.m[gf2.log2(m) :]]):
            for down_a, down_b, _ in steps(axes.k[gf2.log2(k) :]):
                multiply(i | down_a, j | down_b, at, op.attrs["adds"] or down_a > 0)
        _commit(context, _mbarrier(context, mbarriers, commits.get()))
    commits.set(w.op(ops.add, commits.get(), 1))


def _copy_scales(context: Context, region: Value, source: Value) -> None:
    """A thread's copies and products run in order, so the last product may still be reading `region`."""
    w, buffer = writer_of(context), Buffer.of(context, source)
    for first in gf2.span(ScaleBlocks.of(source).between):
        address = w.op(ops.add, context.tiles[region][0], tensor_layout(region).column(first))
        start = buffer.start + buffer.shared.position(first)
        block = SharedMatrix(buffer.moved or w.zero(), start, CHUNK_BYTES, 0, transposed=False)
        w.perform("tcgen05.cp.cta_group::1.warpx4.32x128b [$0], $1;", "r,l", address, block.descriptor(w))


def _commit(context: Context, address: str) -> None:
    w, name = (
        writer_of(context),
        f"tcgen05.commit.cta_group::{_blocks(context)}.mbarrier::arrive::one.shared::cluster",
    )
    if _blocks(context) > 1:
        w.perform(f"{name}.multicast::cluster.b64 [$0], $1;", "r,h", address, constant(0b11, i16))
    else:
        w.perform(f"{name}.b64 [$0];", "r", address)


def _commits(context: Context, mbarriers: Value) -> Variable:
    return writer_of(context).queue_state[mbarriers]["commits"]


def _mbarrier(context: Context, mbarriers: Value, commit: Reg) -> str:
    slot = context.w.op(ops.and_, commit, tcgen05.MBARRIERS - 1)
    return (
        Buffer.of(context, mbarriers)
        ._replace(moved=context.w.op(ops.mul, slot, mbarrier.MBARRIER_BYTES))
        .address()
    )


def _wait(context: Context, op: Op) -> None:
    """A commit of a negative number was never made. Its parity is odd, which a new mbarrier has ended."""
    w, mbarriers = writer_of(context), op.operands[0]
    commit = w.op(ops.sub, _commits(context, mbarriers).get(), op.attrs["pending"] + 1)
    parity = context.linear([0] * gf2.log2(tcgen05.MBARRIERS) + [1], commit)
    mbarrier.await_phase(w, _mbarrier(context, mbarriers, commit), parity)
    w.perform("tcgen05.fence::after_thread_sync;")


EMITTERS: dict[OpKind, Emitter] = {
    tcgen05.alloc: _alloc,
    tcgen05.base: _base,
    tcgen05.free: _free,
    tcgen05.region: lambda context, op: [
        {0: context.w.op(ops.add, *context.scalars(op.operands), op.notes["column"])}
    ],
    tcgen05.load: _load,
    tcgen05.store: _store,
    tcgen05.mma: _mma,
    tcgen05.wait: _wait,
    tcgen05.fence: lambda context, op: writer_of(context).perform("tcgen05.fence::before_thread_sync;"),
}
