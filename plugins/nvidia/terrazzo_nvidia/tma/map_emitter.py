"""How a kernel gets its tensor maps: as arguments from the launcher, or built with `tensormap.replace`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.ir import DescriptorPositions, Function, Op, OpKind, Type, ops
from terrazzo.ir.types import bf16, f16, f32, f64, i32, i64, pointer_to, u8
from terrazzo.passes import find_users

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.tensor_maps import MAP_BYTES, STRIDE_LIMIT
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.emitter import await_stores

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter

#: As `tensormap.replace` numbers them. Other types are moved as the unsigned integers of their size.
_ELEMENT_TYPES = {i32: 3, i64: 5, f16: 6, f32: 7, f64: 9, bf16: 10}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


def map_fields(op: Op) -> dict[str, Any]:
    """What the map that `op` gives holds beside its tensor, in the terms of Triton's `tensordesc_meta`."""
    dtype = op.result.dtype.pointee
    assert dtype is not None
    box = tma.Box.through(op.result, Type(dtype, op.attrs["block"]))
    return {
        "swizzle": _SWIZZLES[box.panels.row_bytes],
        "elem_size": dtype.bytes,
        "elem_type": _ELEMENT_TYPES.get(dtype, _UNSIGNED[dtype.bytes]),
        "block_size": [1, box.shape[1]] if op.attrs["by_rows"] else list(box.shape),
        "fp4_padded": False,
    }


class PassedMap(NamedTuple):
    """A descriptor that the launcher passes as a tensor map."""

    op: Op
    positions: DescriptorPositions
    #: Whether the kernel needs the tensor's address for something else too.
    with_address: bool

    @property
    def metadata(self) -> dict[str, Any]:
        return map_fields(self.op) | {"with_address": self.with_address, "parameter": self.positions.base}

    def take(self, w: PTXWriter, arguments: list[Reg]) -> Reg:
        """Undo `put_map`: return the map, and give the arguments that it displaced their values."""
        base, last_stride = self.positions.base, self.positions.strides[-1]
        map = arguments[base]
        if self.with_address:
            arguments[base] = w.op(ops.bitcast, arguments[last_stride], dtype=map.dtype)
            arguments[last_stride] = constant(1, i64)
        return map


def passed_maps(function: Function) -> list[PassedMap]:
    """In a lowered function, where every other `tensor_map` has become a `build_tensor_map`."""
    if not (descriptors := {function.body.args[each.base]: each for each in function.descriptors}):
        return []
    users, maps = find_users(function.body), (op for op in _maps(function) if "formulas" not in op.notes)
    return [PassedMap(op, descriptors[op.operands[0]], len(users[op.operands[0]]) > 1) for op in maps]


def derived_maps(function: Function) -> tuple[list[dict[str, Any]], dict[Op, int]]:
    """The metadata of the maps that the launcher derives from arguments, and which one each op gives."""
    found = {
        op: map_fields(op) | {"formulas": op.notes["formulas"]}
        for op in _maps(function)
        if "formulas" in op.notes
    }
    distinct = list({repr(fields): fields for fields in found.values()}.values())
    return distinct, {op: distinct.index(fields) for op, fields in found.items()}


def _maps(function: Function) -> Iterator[Op]:
    return (op for op in function.body.walk() if op.kind is tma.tensor_map)


def scratch_bytes(function: Function) -> int:
    """The global memory that each program needs for the maps that it builds."""
    return function.attrs.get("built_maps", 0) * MAP_BYTES


def _build(context: Context, op: Op) -> Sequence[Tile]:
    w, fields, (base, pads, *rest) = writer_of(context), map_fields(op), context.scalars(op.operands[1:])
    sizes, steps = tma.halves(rest)
    # A stride can be out of range only if the map goes unused.
    strides = [w.op(ops.and_, w.op(ops.mul, x, fields["elem_size"]), STRIDE_LIMIT - 1) for x in steps[:-1]]
    map = Reg(
        op.result.dtype, 1, _own_map(w, op.attrs["number"], scratch_bytes(context.program.function)).ref
    )
    sizes = [w.op(ops.select, w.op(ops.lt, 0, size), size, constant(1, i32)) for size in sizes]
    if op.attrs["by_rows"]:  # all warps use such a map, and may be using the last one that was here
        w.barrier()
    with w.when(w.in_leading_warp()):
        _write_map(w, map, Buffer.of(context, op.operands[0]).start, fields, base, pads, sizes, strides)
    if op.attrs["by_rows"]:
        w.barrier()
    return [{0: map}]


def _own_map(w: PTXWriter, number: int, program_bytes: int) -> Reg:
    """A map's address in the scratch memory that follows the arguments, where each program has its part."""
    program = w.zero(i64)
    for axis in (2, 1, 0):
        size, index = (w.cast(x, i64) for x in (w.num_programs(axis), w.program_id(axis)))
        program = w.op(ops.add, w.op(ops.mul, program, size), index)
    if w.cluster_size > 1:  # each block builds its own
        program = w.op(ops.add, w.op(ops.mul, program, w.cluster_size), w.cast(w.block_rank(), i64))
    offset = w.op(ops.add, w.op(ops.mul, program, program_bytes), number * MAP_BYTES)
    return w.op(
        ops.addptr, w.emit(pointer_to(u8), 1, "addrspacecast ptr addrspace(1) %scratch to ptr"), offset
    )


def _write_map(
    w: PTXWriter,
    map: Reg,
    staging: int,
    fields: dict[str, Any],
    base: Reg,
    pads_with_nan: Reg,
    sizes: Sequence[Reg],
    strides: Sequence[Reg],
) -> None:
    """By the warp that will use the map, through shared memory at `staging`. `strides` count bytes."""
    draft = w.shared_address(w.zero(), staging)

    def replace(field: str, value: Reg | int, axis: int | None = None) -> None:
        is_wide = isinstance(value, Reg) and value.dtype.bits == 64
        name = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{64 if is_wide else 32}"
        place = "[$0]" if axis is None else f"[$0], {axis}"
        if isinstance(value, Reg):
            w.perform(f"{name} {place}, $1;", "r,l" if is_wide else "r,r", draft, value)
        else:
            w.perform(f"{name} {place}, {value};", "r", draft)

    w.sync_warp()
    w.store_shared(w.shared_address(w.op(ops.mul, w.lane_id(), 4), staging), [w.zero()])
    w.sync_warp()
    with w.when(w.op(ops.eq, w.lane_id(), 0)):
        replace("global_address", base)
        replace("rank", len(sizes) - 1)
        for axis, (size, extent) in enumerate(zip(sizes[::-1], fields["block_size"][::-1], strict=True)):
            replace("box_dim", constant(extent, i32), axis)
            replace("global_dim", size, axis)
            replace("element_stride", constant(1, i32), axis)
        for axis, stride in enumerate(strides[::-1]):
            replace("global_stride", stride, axis)
        replace("elemtype", fields["elem_type"])
        replace("swizzle_mode", fields["swizzle"])
        with w.when(pads_with_nan):
            replace("fill_mode", 1)
    w.sync_warp()
    publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    w.perform(f"{publish} [$0], [$1], {MAP_BYTES};", "l,r", w.in_global_space(map), draft)
    w.perform(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};", "l", map)
    # The manual asks for no more, but Triton always follows the fence with an empty group.
    await_stores(w, complete=False)


EMITTERS: dict[OpKind, Emitter] = {
    tma.tensor_map: lambda context, op: [{0: writer_of(context).map_arguments[op]}],
    tma.build_tensor_map: _build,
}
