"""A kernel's thread on an NVIDIA chip: its entry, its warp, the tensor cores, and printing."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant, quoted
from terrazzo.codegen.simt import MatrixInstruction
from terrazzo.codegen.simt.engines import MAP_BYTES
from terrazzo.errors import Span
from terrazzo.ir import Function, OpKind, ops, types
from terrazzo.ir.types import f16, i32, i64
from terrazzo.plugin.gpu.report_writer import ReportWriter

from terrazzo_nvidia.arithmetic import ArithmeticInstructions
from terrazzo_nvidia.assembly import COLLECTIVE, constraint, operand_list
from terrazzo_nvidia.chips import BLOCK_REGISTERS, WARP_SIZE
from terrazzo_nvidia.memory import MemoryInstructions
from terrazzo_nvidia.ptx import symbol_for
from terrazzo_nvidia.tma import BoxInstructions
from terrazzo_nvidia.wgmma import GroupInstructions

_ALL_LANES, _LAST_LANE = constant(-1, i32), constant(WARP_SIZE - 1, i32)
_WARP_FOLDS = {ops.add: "add", ops.and_: "and", ops.or_: "or", ops.xor: "xor"} | {
    ops.minimum: "min",
    ops.maximum: "max",
}
_BYTES = types.pointer_to(types.u8)
_PRODUCER_REGISTERS = 40


class PTXWriter(ArithmeticInstructions, MemoryInstructions, GroupInstructions, BoxInstructions, ReportWriter):
    report_buffer = "ptr addrspace(1) %profile_scratch"
    sync_scopes = {"cta": "block", "gpu": "device", "sys": ""}  # noqa: RUF012
    _has_forked = False

    @functools.cached_property
    def _strings(self) -> dict[bytes, str]:
        return {}

    def passed_types(self, function: Function) -> list[str]:
        """As in Triton, a tensor map takes the place of a descriptor's address, and holds its padding."""
        types = super().passed_types(function)
        for position, shape in self.given_maps.items():
            types[position] = f'ptr byval([{MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
            types[position + 1 + 2 * len(shape.box)] = ""
        return types

    @property
    def _threads(self) -> int:
        return self.hardware.threads + self.extra_warps * WARP_SIZE

    @property
    def traded_registers(self) -> int | None:
        """The registers that each thread must start with, if the producer hands some to the others."""
        even = min(BLOCK_REGISTERS // self._threads, self.options.maxnreg or 255) // 8 * 8
        return even if self.extra_warps == 4 and even > _PRODUCER_REGISTERS else None

    def take_role(self, producer: bool) -> None:
        self._has_forked = True
        if (even := self.traded_registers) is None:
            return
        gain = (even - _PRODUCER_REGISTERS) * self.extra_warps // self.hardware.num_warps // 8 * 8
        action, count = ("dec", _PRODUCER_REGISTERS) if producer else ("inc", even + gain)
        self.perform(f"setmaxnreg.{action}.sync.aligned.u32 {count};")

    def header(self, name: str, parameters: list[str]) -> str:
        # PyTorch launches cubins itself, and always passes two pointers to scratch memory last.
        parameters = [*parameters, "ptr addrspace(1) %scratch", self.report_buffer]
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

    def program_id(self, axis: int) -> Reg:
        return self._special_register(f"ctaid.{'xyz'[axis]}")

    def num_programs(self, axis: int) -> Reg:
        return self._special_register(f"nctaid.{'xyz'[axis]}")

    def barrier(self) -> None:
        if self._has_forked:
            threads = constant(self.hardware.threads, i32)
            self.call_void("llvm.nvvm.barrier.cta.sync.aligned.count", constant(1, i32), threads)
        else:
            self.call_void("llvm.nvvm.barrier.cta.sync.aligned.all", self.zero())

    def _shuffle(self, mode: str, word: Reg, operand: Reg) -> Reg:
        return self.call(
            f"llvm.nvvm.shfl.sync.{mode}.i32", word.dtype, 1, _ALL_LANES, word, operand, _LAST_LANE
        )

    def read_lane(self, word: Reg, lane: Reg) -> Reg:
        return self._shuffle("idx", word, lane)

    def exchange_lanes(self, word: Reg, mask: int) -> Reg:
        return self._shuffle("bfly", word, constant(mask, i32))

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
        a, b = (fragment if fragment[0].dtype.bytes == 8 else self.pack(fragment) for fragment in (a, b))
        is_packed = instruction.c_dtype is f16
        c = self.pack(c) if is_packed else c
        sums = operand_list(0, len(c))
        factors = f"{operand_list(2 * len(c), len(a))}, {operand_list(2 * len(c) + len(a), len(b))}"
        letters = [f"={constraint(reg.dtype)}" for reg in c] + [str(k) for k in range(len(c))]
        letters += [constraint(reg.dtype) for reg in (*a, *b)]
        text = f"{instruction.name} {sums}, {factors}, {sums};"
        results = self.assemble(text, ",".join(letters), [reg.dtype for reg in c], [*c, *a, *b], COLLECTIVE)
        return self.unpack(results, f16) if is_packed else results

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
