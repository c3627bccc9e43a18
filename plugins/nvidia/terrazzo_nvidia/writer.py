"""A kernel's thread on an NVIDIA chip: its entry, its warp, `ldmatrix`, `mma.sync` and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.llvm import Reg, Variable, constant, quoted
from terrazzo.codegen.simt import MatrixInstruction
from terrazzo.codegen.simt.hardware import WarpRole
from terrazzo.codegen.simt.native import HalfArithmetic
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import Span
from terrazzo.ir import DType, Function, Op, OpKind, Value, ops, types
from terrazzo.ir.numerics import Number
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, i1, i16, i32, i64, u32
from terrazzo.plugin.gpu.report_writer import ReportWriter

from terrazzo_nvidia import atomics, clusters, memory, multicast, producer_queues, proxy_fences
from terrazzo_nvidia.assembly import COLLECTIVE, AssemblyWriter, constraint, operand_list
from terrazzo_nvidia.chips import BLOCK_REGISTERS, WARP_SIZE
from terrazzo_nvidia.matrix import mma
from terrazzo_nvidia.persistent import store_waits
from terrazzo_nvidia.ptx import symbol_for
from terrazzo_nvidia.tcgen05 import emitter as tcgen05_emitter
from terrazzo_nvidia.tensor_maps import MAP_BYTES, put_map
from terrazzo_nvidia.tma import emitter as tma_emitter
from terrazzo_nvidia.tma import map_emitter, mbarrier
from terrazzo_nvidia.wgmma import emitter as wgmma_emitter
from terrazzo_nvidia.wgmma import turns

_ALL_LANES, _LAST_LANE = constant(-1, i32), constant(WARP_SIZE - 1, i32)
_WARP_FOLDS = {ops.add: "add", ops.and_: "and", ops.or_: "or", ops.xor: "xor"} | {
    ops.minimum: "min",
    ops.maximum: "max",
}
_BYTES = types.pointer_to(types.u8)
_HALVES = (f16, bf16)
_PAIRED = (ops.add, ops.sub, ops.mul, ops.fma)
_FP8_FORMATS = {f8e4nv: "e4m3x2", f8e5: "e5m2x2"}
_EMITTING = (
    map_emitter,
    mbarrier,
    multicast,
    producer_queues,
    proxy_fences,
    store_waits,
    tcgen05_emitter,
    tma_emitter,
    turns,
    wgmma_emitter,
)
_MAP_TYPE = f'ptr byval([{MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'


class PTXWriter(AssemblyWriter, HalfArithmetic, ReportWriter):
    report_buffer = "ptr addrspace(1) %profile_scratch"
    sync_scopes = {"cta": "block", "gpu": "device", "sys": ""}  # noqa: RUF012
    emitters = {kind: emit for module in _EMITTING for kind, emit in module.EMITTERS.items()}  # noqa: RUF012

    offset_pointer, load_global, store_global = memory.offset_pointer, memory.load_global, memory.store_global
    copy_async, commit_copies, await_copies = memory.copy_async, memory.commit_copies, memory.await_copies
    block_rank, cluster_barrier = clusters.block_rank, clusters.cluster_barrier
    load_from_block, meet_cluster = clusters.load_from_block, clusters.meet_cluster
    atomic_width, atomic_rmw, atomic_cas = atomics.atomic_width, atomics.atomic_rmw, atomics.atomic_cas

    def begin(self, function: Function) -> list[Reg]:
        self.passed_maps = map_emitter.passed_maps(function)
        #: The counters, by name, that say where a ring of mbarriers has got to.
        self.queue_state: dict[Value, dict[str, Variable]] = {}
        self._extra_warps = Program(function, self.hardware).extra_warps
        self.cluster_size = Program(function, self.hardware).cluster_size
        # Consumers that overlap their dots hold two tiles of scores, and need every register there is.
        self._producer_registers = 24 if "overlap" in function.attrs.get("applied", ()) else 40
        self._has_forked, self._leading_warp = False, 0
        self._has_tensor_memory = "tensor_columns" in function.attrs
        self._strings: dict[bytes, str] = {}
        arguments = super().begin(function)
        self.map_arguments: dict[Op, Reg] = {each.op: each.take(self, arguments) for each in self.passed_maps}
        self.derived_maps, numbers = map_emitter.derived_maps(function)
        self.map_arguments |= {op: Reg(op.result.dtype, 1, f"%map{k}") for op, k in numbers.items()}
        return arguments

    def passed_types(self, function: Function) -> list[str]:
        types = super().passed_types(function)
        for each in self.passed_maps:
            put_map(types, each.positions, _MAP_TYPE, with_address=False)  # an address comes as an i64
        return [type or "" for type in types]

    @property
    def _threads(self) -> int:
        return self.hardware.threads + self._extra_warps * WARP_SIZE

    @property
    def traded_registers(self) -> int | None:
        """The registers that each thread must start with, if the producer hands some to the others."""
        even = min(BLOCK_REGISTERS // self._threads, self.options.maxnreg or 255) // 8 * 8
        return even if self._extra_warps == 4 and even > self._producer_registers else None

    def take_role(self, role: WarpRole | None) -> None:
        """Go on as the warps of `role`, or else as the consumers, whom alone `barrier` then joins."""
        self._has_forked, self._leading_warp = True, self.hardware.num_warps if role else 0
        if (even := self.traded_registers) is None:
            return
        gain = (even - self._producer_registers) * self._extra_warps // self.hardware.num_warps // 8 * 8
        action, count = ("dec", self._producer_registers) if role else ("inc", even + gain)
        self.perform(f"setmaxnreg.{action}.sync.aligned.u32 {count};")

    def header(self, name: str, parameters: list[str]) -> str:
        # PyTorch launches cubins itself, and always passes two pointers to scratch memory last.
        maps = [f"{_MAP_TYPE} %map{k}" for k in range(len(self.derived_maps))]
        parameters = [*parameters, *maps, "ptr addrspace(1) %scratch", self.report_buffer]
        limits = {"reqntid": self._threads, "maxnreg": self.traded_registers or self.options.maxnreg}
        attributes = " ".join(f'"nvvm.{limit}"="{value}"' for limit, value in limits.items() if value)
        return f"define ptx_kernel void @{symbol_for(name)}({', '.join(parameters)}) nounwind {attributes}"

    def finish(self, function: Function) -> str:
        if self.options.enable_reflect_ftz:  # libdevice asks
            self.define('!1 = !{i32 4, !"nvvm-reflect-ftz", i32 1}')
            self.define("!llvm.module.flags = !{!1}")
        return super().finish(function)

    def _special_register(self, name: str) -> Reg:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{name}", i32, 1)

    def thread_id(self) -> Reg:
        return self._special_register("tid.x")

    def opaque(self, word: Reg) -> Reg:
        return self.assemble("mov.b32 $0, $1;", "=r,r", [i32], [word], "")[0]

    @property
    def _program_unit(self) -> str:
        return "cluster" if self.cluster_size > 1 else "cta"

    def program_id(self, axis: int) -> Reg:
        return self._special_register(f"{self._program_unit}id.{'xyz'[axis]}")

    def num_programs(self, axis: int) -> Reg:
        return self._special_register(f"n{self._program_unit}id.{'xyz'[axis]}")

    def barrier(self) -> None:
        if self._has_forked:
            self.named_barrier(1, self.hardware.threads)
        else:
            self.call_void("llvm.nvvm.barrier.cta.sync.aligned.all", self.zero())

    def named_barrier(self, name: int, threads: int) -> None:
        self.call_void(
            "llvm.nvvm.barrier.cta.sync.aligned.count", constant(name, i32), constant(threads, i32)
        )

    def sync_warp(self) -> None:
        self.call_void("llvm.nvvm.bar.warp.sync", _ALL_LANES)

    def lane_id(self) -> Reg:
        return self.op(ops.and_, self.thread_id(), _LAST_LANE)

    def warp_number(self) -> Reg:
        """It comes through a shuffle, after which ptxas knows that all lanes have the same."""

        def shuffled() -> Reg:
            thread, shift = self.remember("thread", self.thread_id), constant(self.hardware.lane_bits, i32)
            return self.read_lane(self.instruction("lshr", thread, shift), self.zero())

        return self.remember("warp", shuffled)

    def in_leading_warp(self) -> Reg:
        """Whether this is the first warp of its role, which starts the TMA copies."""
        return self.op(ops.eq, self.warp_number(), self._leading_warp)

    def elect(self) -> Reg:
        """True in one lane of the warp, which is always the same."""
        return self.assemble("elect.sync _|$0, -1;", "=b", [i1], [], "")[0]

    def _shuffle(self, mode: str, word: Reg, operand: Reg, bound: Reg = _LAST_LANE) -> Reg:
        return self.call(f"llvm.nvvm.shfl.sync.{mode}.i32", word.dtype, 1, _ALL_LANES, word, operand, bound)

    def read_lane(self, word: Reg, lane: Reg) -> Reg:
        return self._shuffle("idx", word, lane)

    def exchange_lanes(self, word: Reg, mask: int) -> Reg:
        return self._shuffle("bfly", word, constant(mask, i32))

    def shift_lanes(self, word: Reg, distance: int) -> Reg:
        return self._shuffle("up", word, constant(distance, i32), bound=self.zero())

    def reduce_lanes(self, kind: OpKind, value: Reg, mask: int) -> Reg | None:
        dtype = value.dtype
        if mask != WARP_SIZE - 1 or kind not in _WARP_FOLDS or not dtype.is_integer or dtype.bits != 32:
            return None
        unsigned = not dtype.is_signed and kind in (ops.minimum, ops.maximum)
        return self.call(
            f"llvm.nvvm.redux.sync.{'u' * unsigned}{_WARP_FOLDS[kind]}", dtype, 1, value, _ALL_LANES
        )

    def load_matrices(self, address: str, count: int, transposed: bool) -> list[Reg]:
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p3"
        type = "{" + ", ".join(["i32"] * count) + "}" if count > 1 else "i32"
        words = self.emit(i32, 1, f"call {type} {self.declare(name, type, ['ptr addrspace(3)'])}({address})")
        if count == 1:
            return [words]
        return [self.emit(i32, 1, f"extractvalue {type} {words.ref}, {k}") for k in range(count)]

    def store_matrices(self, address: str, words: Sequence[Reg], transposed: bool) -> None:
        name = f"stmatrix.sync.aligned.m8n8.x{len(words)}{'.trans' * transposed}.shared.b16"
        self.perform(f"{name} [$0], {operand_list(1, len(words))};", "r" + ",r" * len(words), address, *words)

    def multiply(
        self, instruction: MatrixInstruction, a: Sequence[Reg], b: Sequence[Reg], c: Sequence[Reg]
    ) -> list[Reg]:
        if self.chip.is_hopper and instruction.a_dtype in _FP8_FORMATS:
            return self._multiply_as_f16(a, b, c)
        a, b = (fragment if fragment[0].dtype.bytes == 8 else self.pack(fragment) for fragment in (a, b))
        return self._mma(instruction, a, b, c)

    def multiply_scaled(
        self,
        instruction: MatrixInstruction,
        a: Sequence[Reg],
        b: Sequence[Reg],
        c: Sequence[Reg],
        scales: Sequence[Sequence[Reg]],
    ) -> list[Reg]:
        """Each factor's scales are bytes of a word, which the first lanes of each four supply."""
        words = []
        for fragment in scales:
            word, byte = self.places.get(fragment[0].ref, (fragment[0], 0))
            places = [self.places.get(x.ref) for x in fragment]
            if byte % len(fragment) or places != [(word, byte + k) for k in range(len(fragment))]:
                word, byte = self.pack(fragment)[0], 0
            words.append((self.scale_word(word, fragment[0].dtype), byte))
        return self._mma(instruction, self.pack(a), self.pack(b), c, words)

    def scale_word(self, word: Reg, dtype: DType) -> Reg:
        """PTX wants the top bit of an e4m3 scale clear."""
        return self.op(ops.and_, self.cast(word, i32), 0x7F7F7F7F if dtype is f8e4nv else -1)

    def _mma(
        self,
        instruction: MatrixInstruction,
        a: Sequence[Reg],
        b: Sequence[Reg],
        c: Sequence[Reg],
        scales: Sequence[tuple[Reg, int]] = (),
    ) -> list[Reg]:
        is_packed = instruction.c_dtype is f16
        c = self.pack(c) if is_packed else c
        sums = operand_list(0, len(c))
        factors = f"{operand_list(2 * len(c), len(a))}, {operand_list(2 * len(c) + len(a), len(b))}"
        letters = [f"={constraint(reg.dtype)}" for reg in c] + [str(k) for k in range(len(c))]
        scaling = (
            f", ${k}, {{{byte}, 0}}" for k, (_, byte) in enumerate(scales, len(letters) + len(a) + len(b))
        )
        text = f"{instruction.name} {sums}, {factors}, {sums}{''.join(scaling)};"
        inputs = [*a, *b, *(word for word, _ in scales)]
        letters += [constraint(reg.dtype) for reg in inputs]
        results = self.assemble(text, ",".join(letters), [reg.dtype for reg in c], [*c, *inputs], COLLECTIVE)
        return self.unpack(results, f16) if is_packed else results

    def _multiply_as_f16(self, a: Sequence[Reg], b: Sequence[Reg], c: Sequence[Reg]) -> list[Reg]:
        """Hopper's `mma.sync` has no fp8. ptxas would widen it too, but sum apart and add that to `c`.

        Each four neighbours along K become the two pairs that a lane has of a row of f16.
        """
        pairs = zip([*a[::2], *b[::2]], [*a[1::2], *b[1::2]], strict=True)
        wide = [element for pair in pairs for element in self._convert_pair(pair, f16)]
        a, b = wide[: len(a)], wide[len(a) :]
        for half in (0, 1):
            rows = [a[8 * half + k] for k in (0, 1, 4, 5, 2, 3, 6, 7)]
            c = self.multiply(mma(f16, f16, f32), rows, b[4 * half : 4 * half + 4], c)
        return list(c)

    def op(self, kind: OpKind, *operands: Reg | Number, **attrs: Any) -> Reg:
        first = operands[0]
        if kind is ops.sqrt and attrs.get("approximate") and isinstance(first, Reg) and first.dtype is f32:
            return self.call("llvm.nvvm.sqrt.approx.f", f32, 1, first)
        return super().op(kind, *operands, **attrs)

    def op_on_pairs(self, op: Op) -> bool:
        if op.kind is ops.cast and _converts_pairs(op.operands[0].dtype, op.result.dtype):
            return op.attrs["rounding"] == "rtne"
        return self._is_f32x2(op) or super().op_on_pairs(op)

    def _is_f32x2(self, op: Op) -> bool:
        """Its operands are pairs of neighbouring registers, as sums from tensor memory already are.

        It is left out where nothing may be fused, since only scalars are known to be kept apart by ptxas.
        """
        is_allowed = self._has_tensor_memory and self.options.enable_fp_fusion
        return is_allowed and op.kind in _PAIRED and op.result.dtype is f32

    def emit_pair(self, op: Op, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
        if op.kind is ops.cast and _converts_pairs(op.operands[0].dtype, op.result.dtype):
            return self._convert_pair(operands[0], op.result.dtype)
        if self._is_f32x2(op):
            return self.elements(self.op(op.kind, *map(self.vector, operands)))
        return super().emit_pair(op, operands)

    def _convert_pair(self, pair: Sequence[Reg], dtype: DType) -> list[Reg]:
        if dtype in _FP8_FORMATS:  # the first operand goes in the upper half
            word = self.compute(f"cvt.rn.satfinite.{_FP8_FORMATS[dtype]}.f32", i16, *pair[::-1])
        elif pair[0].dtype in _FP8_FORMATS:
            word = self.compute(f"cvt.rn.f16x2.{_FP8_FORMATS[pair[0].dtype]}", i32, *self.pack(pair))
        else:
            word = self.compute(f"cvt.rn.{dtype.name}x2.f32", i32, *pair[::-1])
        return self.unpack([word], dtype)

    def _op_cast(self, value: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        source = value.dtype
        if source is f32 and dtype in _HALVES:
            mode = "rn" if rounding == "rtne" else "rz"
            return self.compute(f"cvt.{mode}.{dtype.name}.f32", dtype, value)
        if source is f32 and dtype in (i32, u32):  # this saturates, and makes zero of NaN
            return self.compute(f"cvt.rzi.{'s' if dtype.is_signed else 'u'}32.f32", dtype, value)
        if _converts_pairs(source, dtype):
            return self._convert_pair([value, value], dtype)[0]
        return super()._op_cast(value, dtype, rounding)

    def _op_div(self, lhs: Reg, rhs: Reg, approximate: bool = False) -> Reg:
        if approximate and lhs.dtype is f32:
            return self.call("llvm.nvvm.div.full", f32, 1, lhs, rhs)
        return super()._op_div(lhs, rhs)

    def _op_exp(self, value: Reg, approximate: bool) -> Reg:
        return self.call("llvm.nvvm.ex2.approx.f", f32, 1, self.op(ops.mul, value, math.log2(math.e)))

    def _op_exp2(self, value: Reg) -> Reg:
        if self.options.enable_reflect_ftz:
            return self._op_exp2_ftz(value)
        return self.call("llvm.nvvm.ex2.approx.f", f32, 1, value)

    def _op_exp2_ftz(self, value: Reg) -> Reg:
        return self.call("llvm.nvvm.ex2.approx.ftz.f", f32, 1, value)

    def _op_rcp_ftz(self, value: Reg) -> Reg:
        return self.call("llvm.nvvm.rcp.approx.ftz.f", f32, 1, value)

    def _op_rsqrt(self, value: Reg) -> Reg:
        return self.call("llvm.nvvm.rsqrt.approx.f", f32, 1, value)

    def print_without_buffer(self, format: str, args: Sequence[Reg]) -> None:
        """`vprintf` reads its arguments from a struct."""
        type, buffer = "{" + ", ".join(arg.type for arg in args) + "}", Reg(_BYTES, 1, "null")
        if args:
            buffer = Reg(_BYTES, 1, f"%arguments{next(self._numbers)}")
            self._slots.append(f"  {buffer.ref} = alloca {type}, align 8")
        for k, arg in enumerate(args):
            self.do(f"store {arg}, ptr {self.raw(f'getelementptr {type}, {buffer}, i32 0, i32 {k}')}")
        self.call("vprintf", i32, 1, self._text(format), buffer)

    def fail(self, message: str) -> None:
        span = self.span or Span("unknown", 0)
        where = self._text(span.file), constant(span.line, i32), self._text(span.function)
        self.call_void("__assertfail", self._text(message), *where, constant(1, i64))

    def _text(self, text: str) -> Reg:
        """The address of a C string, which is in the module once."""
        data = text.encode(errors="replace") + b"\0"
        name = self._strings.setdefault(data, f"@.text{len(self._strings)}")
        self.define(f"{name} = private unnamed_addr addrspace(1) constant [{len(data)} x i8] c{quoted(data)}")
        return Reg(_BYTES, 1, f"addrspacecast (ptr addrspace(1) {name} to ptr)")


def _converts_pairs(source: DType, target: DType) -> bool:
    narrows = source is f32 and (target in _HALVES or target in _FP8_FORMATS)
    return narrows or (source is f8e4nv and target is f16)
