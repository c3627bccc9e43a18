"""Hopper's copy engine: tensor maps, bulk copies of boxes, and the `mbarrier`s that tell of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.engines import MAP_BYTES, EngineWriter, MapShape
from terrazzo.ir import DType, ops
from terrazzo.ir.types import bf16, f16, f32, f64, i1, i32, i64, pointer_to, u8

from terrazzo_nvidia.assembly import AssemblyWriter, operand_list
from terrazzo_nvidia.chips import WARP_SIZE

#: As `tensormap.replace` numbers them. Other types are moved as the unsigned integers of their size.
_ELEMENT_TYPES = {i32: 3, i64: 5, f16: 6, f32: 7, f64: 9, bf16: 10}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
#: The barriers below this one are for the whole block, and for all its warps but the producer's.
_MEETING = 2
_WAIT = """{
.reg .pred done;
again:
mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
@!done bra.uni again;
}"""


def map_fields(shape: MapShape) -> dict[str, Any]:
    """What a map holds beside its tensor, in the terms of Triton's `tensordesc_meta`."""
    return {
        "swizzle": _SWIZZLES[shape.row_bytes],
        "elem_size": shape.dtype.bytes,
        "elem_type": _ELEMENT_TYPES.get(shape.dtype, _UNSIGNED[shape.dtype.bytes]),
        "block_size": list(shape.box),
        "fp4_padded": False,
        "with_address": shape.with_address,
    }


class BoxInstructions(AssemblyWriter, EngineWriter):
    scratch_bytes = 0

    def elect(self) -> Reg:
        return self.assemble("elect.sync _|$0, -1;", "=b", [i1], [], "")[0]

    def open_signal(self, address: str, arrivals: int) -> None:
        self.perform(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", "r", address)

    def close_signal(self, address: str) -> None:
        self.perform("mbarrier.inval.shared::cta.b64 [$0];", "r", address)

    def arrive(self, address: str, expected_bytes: Reg) -> None:
        self.perform("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r,r", address, expected_bytes)

    def arrive_as_warp(self, address: str) -> None:
        self.join_lanes()
        self.perform("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "r,b", address, self._is_first_lane())

    def await_signal(self, address: str, phase: Reg) -> None:
        self.perform(_WAIT, "r,r", address, phase)

    def join_lanes(self) -> None:
        self.call_void("llvm.nvvm.bar.warp.sync", constant(-1, i32))

    def _lane(self) -> Reg:
        return self.op(ops.and_, self.thread_id(), WARP_SIZE - 1)

    def _is_first_lane(self) -> Reg:
        return self.op(ops.eq, self._lane(), 0)

    def own_map(self, number: int, count: int, dtype: DType) -> Reg:
        """In the scratch memory that follows the kernel's arguments, where each program has its part."""
        self.scratch_bytes, program = count * MAP_BYTES, self.zero(i64)
        for axis in (2, 1, 0):
            size, index = (self.cast(x, i64) for x in (self.num_programs(axis), self.program_id(axis)))
            program = self.op(ops.add, self.op(ops.mul, program, size), index)
        offset = self.op(ops.add, self.op(ops.mul, program, self.scratch_bytes), number * MAP_BYTES)
        scratch = self.emit(pointer_to(u8), 1, "addrspacecast ptr addrspace(1) %scratch to ptr")
        return Reg(dtype, 1, self.op(ops.addptr, scratch, offset).ref)

    def build_map(
        self,
        map: Reg,
        staging: int,
        shape: MapShape,
        base: Reg,
        pads_with_nan: Reg,
        sizes: Sequence[Reg],
        strides: Sequence[Reg],
    ) -> None:
        draft, fields = self.shared_address(self.zero(), staging), map_fields(shape)

        def replace(field: str, value: Reg | int, axis: int | None = None) -> None:
            is_wide = isinstance(value, Reg) and value.dtype.bits == 64
            name = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{64 if is_wide else 32}"
            place = "[$0]" if axis is None else f"[$0], {axis}"
            if isinstance(value, Reg):
                self.perform(f"{name} {place}, $1;", "r,l" if is_wide else "r,r", draft, value)
            else:
                self.perform(f"{name} {place}, {value};", "r", draft)

        self.join_lanes()
        self.store_shared(self.shared_address(self.op(ops.mul, self._lane(), 4), staging), [self.zero()])
        self.join_lanes()
        with self.when(self._is_first_lane()):
            replace("global_address", base)
            replace("rank", len(sizes) - 1)
            for axis, (size, extent) in enumerate(zip(sizes[::-1], shape.box[::-1], strict=True)):
                replace("box_dim", constant(extent, i32), axis)
                replace("global_dim", size, axis)
                replace("element_stride", constant(1, i32), axis)
            for axis, stride in enumerate(strides[::-1]):
                replace("global_stride", stride, axis)
            replace("elemtype", fields["elem_type"])
            replace("swizzle_mode", fields["swizzle"])
            with self.when(pads_with_nan):
                replace("fill_mode", 1)
        self.join_lanes()
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        self.perform(f"{publish} [$0], [$1], {MAP_BYTES};", "l,r", self.in_global_space(map), draft)
        self.perform(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};", "l", map)
        # The manual asks for no more, but Triton always follows the fence with an empty group.
        self.await_stores(complete=False)

    def load_box(self, address: str, map: Reg, corner: Sequence[Reg], signal: str) -> None:
        name = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        text = f"{name} [$0], [$1, {operand_list(3, len(corner))}], [$2];"
        self.perform(text, "r,l,r" + ",r" * len(corner), address, map, signal, *corner[::-1])

    def store_box(self, address: str, map: Reg, corner: Sequence[Reg], update: str) -> None:
        copy, action = ("cp.reduce", f".{update}") if update else ("cp", "")
        name = f"{copy}.async.bulk.tensor.{len(corner)}d.global.shared::cta{action}.bulk_group"
        text = f"{name} [$1, {operand_list(2, len(corner))}], [$0];"
        self.perform(text, "r,l" + ",r" * len(corner), address, map, *corner[::-1])

    def await_stores(self, complete: bool) -> None:
        self.perform("cp.async.bulk.commit_group;")
        self.perform(f"cp.async.bulk.wait_group{'' if complete else '.read'} 0;")

    def flush(self) -> None:
        self.perform("cp.async.bulk.wait_group 0;")
        self.perform("fence.proxy.async;")

    def meet_producer(self) -> None:
        name, threads = constant(_MEETING, i32), constant(self.hardware.threads + WARP_SIZE, i32)
        self.call_void("llvm.nvvm.barrier.cta.sync.aligned.count", name, threads)
