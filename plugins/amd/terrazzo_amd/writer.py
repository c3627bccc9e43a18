"""A kernel's thread on an AMD chip: its entry, its wave, atomics, and the matrix cores."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import Hardware, MatrixInstruction
from terrazzo.errors import CompilationError
from terrazzo.ir import Function, Op, ops
from terrazzo.ir.types import bf16, f16, i1, i32, i64
from terrazzo.plugin.gpu.report_writer import ReportWriter

from terrazzo_amd import windows
from terrazzo_amd.arithmetic import ArithmeticInstructions
from terrazzo_amd.chips import Chip
from terrazzo_amd.lds import emitter as direct_copies
from terrazzo_amd.matrix import Intrinsic
from terrazzo_amd.memory import MemoryInstructions
from terrazzo_amd.pingpong import turns

if TYPE_CHECKING:
    from terrazzo_amd.backend import HIPOptions

#: The oldest that has the grid's size among the hidden arguments. Every release of HIP 6 loads it.
_CODE_OBJECT_VERSION = 500
_TRUE, _FALSE = constant(True, i1), constant(False, i1)

#: For a mask, the DPP control with which a lane reads lane `lane ^ mask` of its row of 16, on every chip.
#: 0xB1 is quad_perm:[1,0,3,2], 0x141 is row_half_mirror, 0x128 is row_ror:8, and 0x140 is row_mirror.
_ROW_XOR = {1: 0xB1, 2: 0x4E, 3: 0x1B, 7: 0x141, 8: 0x128, 15: 0x140}
#: quad_perm:[0,1,2,3].
_OWN_LANE = 0xE4
#: RDNA's row_xmask, which takes any mask in its low four bits.
_ROW_XMASK = 0x160

#: On gfx1250, a wave's first vector instruction must be a safe one, and its first access to memory must be in
#: no clause. LLVM 22 does not see to that, so kernels start with the machine code that later releases write.
_GFX1250_ENTRY = (
    *(0xB980_0641, 1),  # s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1
    0xBEC0_0180,  # s_mov_b64 s[64:65], 0
    0x7E00_0000,  # v_nop
    *(0xEE17_4040, 0x0004_0000, 0),  # global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE
)

_GET_REALTIME = 0x83
#: The fields that tell a compute unit apart, most significant first, as (hardware register, offset, bits).
_UNIT_FIELDS = {
    "gfx90a": [(4, 13, 3), (4, 8, 4)],
    "gfx942": [(20, 0, 4), (4, 13, 2), (4, 8, 4)],
    "gfx950": [(20, 0, 4), (4, 13, 2), (4, 8, 4)],
    "gfx1100": [(23, 18, 3), (23, 16, 1), (23, 10, 4)],
    "gfx1201": [(23, 18, 3), (23, 16, 1), (23, 10, 4)],
}


def symbol_for(name: str) -> str:
    """The kernel's name, in letters that every tool takes."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"kernel_{plain}" if re.fullmatch(r"|\d.*|shared_memory|__.*|_DYNAMIC", plain) else plain


class GCNWriter(ArithmeticInstructions, MemoryInstructions, ReportWriter):
    """Only intrinsics are used, since the LLVM at hand cannot parse assembly."""

    report_buffer = "ptr addrspace(1) %reports"
    sync_scopes = {"cta": "workgroup", "gpu": "agent", "sys": ""}  # noqa: RUF012
    emitters = direct_copies.EMITTERS | turns.EMITTERS | windows.EMITTERS

    def __init__(self, hardware: Hardware, chip: Chip, options: HIPOptions, line_info: bool) -> None:
        super().__init__(hardware, options.enable_fp_fusion, line_info)
        self.chip, self.options = chip, options

    def begin(self, function: Function) -> list[Reg]:
        self._asserts = any(op.kind is ops.assert_ for op in function.body.walk())
        return super().begin(function)

    def header(self, name: str, parameters: list[str]) -> str:
        # PyTorch launches code objects itself, and always passes two more pointers.
        parameters = [*parameters, self.report_buffer, "ptr addrspace(1) %unused"]
        attributes = {
            "amdgpu-flat-work-group-size": f"1,{self.hardware.threads}",
            "amdgpu-waves-per-eu": self.options.waves_per_eu,
            "uniform-work-group-size": "true",
        }
        listed = " ".join(f'"{key}"="{value}"' for key, value in attributes.items() if value)
        if self.chip.isa == "gfx1250":
            words = ", ".join(f"i32 {word}" for word in _GFX1250_ENTRY)
            listed += f" prologue [{len(_GFX1250_ENTRY)} x i32] [{words}]"
        return f"define amdgpu_kernel void @{symbol_for(name)}({', '.join(parameters)}) nounwind {listed}"

    def finish(self, function: Function) -> str:
        self.define(f'!1 = !{{i32 1, !"amdhsa_code_object_version", i32 {_CODE_OBJECT_VERSION}}}')
        self.define("!llvm.module.flags = !{!1}")
        return super().finish(function)

    def thread_id(self) -> Reg:
        return self._gcn("workitem.id.x", i32)

    def program_id(self, axis: int) -> Reg:
        number = self._gcn(f"workgroup.id.{'xyz'[axis]}", i32)
        # LLVM masks the Z id off only in a kernel that reads it, but any kernel's grid may have three axes.
        return self.op(ops.and_, number, 0xFFFF) if axis == 1 and self.chip.packs_program_ids else number

    def num_programs(self, axis: int) -> Reg:
        """The grid's extents are the first of the hidden arguments."""
        type = "ptr addrspace(4)"
        hidden = self.raw(f"call {type} {self.declare('llvm.amdgcn.implicitarg.ptr', type, [])}()")
        address = self.raw(f"getelementptr inbounds i32, {type} {hidden}, i32 {axis}")
        return self.emit(i32, 1, f"load i32, {type} {address}, align 4")

    def barrier(self) -> None:
        super().barrier()
        if self._asserts:  # a barrier does not wait for a wave that has failed, so the others must end too
            with self.when(self.has_buffer()), self.when(self.has_failed(), likely=False):
                self.call_void("llvm.amdgcn.endpgm")

    def fail(self, message: str) -> None:
        """HIP's own assertion traps, which ends the process. That is left for a kernel with no buffer."""
        with self.when(self.has_buffer()) as otherwise:
            self.report_failure(message)
            # `endpgm` ends the whole wave, so all its failing lanes must have reported by then.
            self.call_void("llvm.amdgcn.wave.barrier")
            self.call_void("llvm.amdgcn.endpgm")
            otherwise()
            self.call_void("llvm.trap")

    def read_lane(self, word: Reg, lane: Reg) -> Reg:
        return self._gcn("ds.bpermute", word.dtype, self.op(ops.mul, lane, 4), word)

    def exchange_lanes(self, word: Reg, mask: int) -> Reg:
        if mask >= 32:
            return super().exchange_lanes(word, mask)
        if mask >= 16 and self.chip.is_cdna:
            # ds_swizzle has three masks for the lane's number: xor in bits 10-14, or in 5-9, and in 0-4.
            return self._gcn("ds.swizzle", word.dtype, word, mask << 10 | 31)
        if mask >= 16:
            # v_permlanex16 reads from the other row of 16, at the lane that a nibble of `picks` names.
            picks = sum((lane ^ mask & 15) << 4 * lane for lane in range(16))
            return self._gcn("permlanex16.i32", word.dtype, word, word, picks, picks >> 32, _FALSE, _FALSE)
        if not self.chip.is_cdna:
            return self._dpp(word, _ROW_XMASK | mask)
        # CDNA takes two steps for other masks: 5 is 7 and then 2, since 7 ^ 2 == 5.
        coarse = {0: 0, 4: 7, 8: 8, 12: 15}[mask & 12]
        for step in filter(None, (coarse, mask ^ coarse)):
            word = self._dpp(word, _ROW_XOR[step])
        return word

    def _dpp(self, word: Reg, control: int) -> Reg:
        """With nothing to keep of the destination, LLVM can fold this into the instruction that uses it."""
        return self._gcn("update.dpp.i32", word.dtype, self.zero(), word, control, 15, 15, _TRUE)

    def opaque(self, word: Reg) -> Reg:
        """Each lane reads itself. LLVM moves no exchange between lanes out of its block."""
        return self._dpp(word, _OWN_LANE)

    def atomic_width(self, op: Op) -> int:
        return 2 if op.attrs["update"] == "add" and op.result.dtype in (f16, bf16) else 1

    def atomic_metadata(self, op: Op) -> str:
        """Without this metadata, LLVM writes a compare-and-swap loop wherever the chip's own instruction
        would lose updates of pinned memory, or flush denormals."""
        if op.attrs["scope"] == "sys" or not self.options.unsafe_atomics:
            return ""
        return ", !amdgpu.no.fine.grained.memory !{}, !amdgpu.ignore.denormal.mode !{}"

    def multiply(
        self, instruction: MatrixInstruction, a: Sequence[Reg], b: Sequence[Reg], c: Sequence[Reg]
    ) -> list[Reg]:
        return self.multiply_scaled(instruction, a, b, c, ())

    def multiply_scaled(
        self,
        instruction: MatrixInstruction,
        a: Sequence[Reg],
        b: Sequence[Reg],
        c: Sequence[Reg],
        scales: Sequence[Sequence[Reg]],
    ) -> list[Reg]:
        assert isinstance(instruction, Intrinsic)
        sums = self.vector(c)
        matrices = {"a": self._factor(a, instruction), "b": self._factor(b, instruction), "c": str(sums)}
        operands = [matrices.get(operand, operand) for operand in instruction.operands]
        operands += [self._scale(scale) for (scale,) in scales]
        # LLVM declares an intrinsic itself, and works out its overloads from the call.
        call = f"call {sums.type} @llvm.amdgcn.{instruction.name}({', '.join(operands)})"
        return self.elements(self.emit(sums.dtype, sums.lanes, call))

    def _scale(self, code: Reg) -> str:
        """Which byte of a word it is, and that word."""
        word, byte = self.places.get(code.ref, (code, 0))
        word = self.cast(word, i32)
        # LLVM takes a constant zero to mean no scale, and not 2^-127. So such a word gets another byte set.
        is_constant = self.call("llvm.is.constant.i32", i1, 1, word)
        marked = self.op(ops.or_, word, 1 << 8 * (byte ^ 1))
        return f"i32 {byte}, {self.op(ops.select, is_constant, marked, word)}"

    def _factor(self, elements: Sequence[Reg], instruction: Intrinsic) -> str:
        dtype = elements[0].dtype
        bits = self.vector(elements if dtype.bits >= 32 else self.pack(elements))
        value = self.reinterpret(bits, instruction.carrier or dtype)
        return str(value) if instruction.carrier else " ".join(self.as_halves(value))

    def call_extern(self, op: Op, args: Sequence[Reg]) -> list[Reg]:
        if op.attrs["symbol"] == "hip.memrealtime":
            if self.chip.is_cdna:
                return [self._gcn("s.memrealtime", i64)]
            return [self._gcn("s.sendmsg.rtn.i64", i64, _GET_REALTIME)]
        if op.attrs["symbol"] == "hip.smid":
            return [self._compute_unit()]
        return super().call_extern(op, args)

    def _compute_unit(self) -> Reg:
        if self.chip.isa not in _UNIT_FIELDS:
            raise CompilationError(f"tl.extra.hip.smid is not available on {self.chip.name}", self.span)
        number = self.zero()
        for register, offset, bits in _UNIT_FIELDS[self.chip.isa]:
            # s_getreg's operand has the register in bits 0-5, the offset in 6-10, and the size less 1 above.
            field = self._gcn("s.getreg", i32, register | offset << 6 | bits - 1 << 11)
            number = self.op(ops.add, self.op(ops.mul, number, 1 << bits), field)
        return number

    def inline_asm(self, op: Op, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        raise CompilationError(
            f"this inline assembly cannot be compiled for {self.chip.name}; write it in the language or in "
            "PTX, or call an `llvm.amdgcn` intrinsic with extern_elementwise",
            op.span,
        )
