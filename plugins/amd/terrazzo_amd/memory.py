"""A thread's instructions for global memory and LDS, and the waits between them."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ThreadWriter
from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import DType, Function, Op, ops
from terrazzo.ir.types import i1, i16, i32, i64, pointer_to

_ZEROS = "@.zeros"
_ARITHMETIC_MAY_CROSS = 0b111
_TRUE = constant(True, i1)

#: LLVM awaits all direct copies before any access to LDS, unless alias scopes tell the two apart. That is
#: safe, since a barrier lies between any two that touch the same bytes.
_SCOPES = (
    '!2 = distinct !{!2, !"LDS"}',
    '!3 = distinct !{!3, !2, !"direct copies"}',
    '!4 = distinct !{!4, !2, !"other accesses"}',
    "!5 = !{!3}",
    "!6 = !{!4}",
    '!7 = !{!"amdgpu-synchronize-as", !"global"}',
)
_OF_COPIES, _OF_OTHERS = ", !alias.scope !5", ", !alias.scope !6, !noalias !5"
_GLOBAL_ONLY = ", !mmra !7"


class MemoryInstructions(ThreadWriter):
    #: The number of the wave's first thread, in a scalar register.
    wave: Reg
    _copies_directly = _has_just_shared = False

    def begin(self, function: Function) -> list[Reg]:
        arguments = super().begin(function)
        if any(op.kind is simt.copy for op in function.body.walk()):
            self._copies_directly, self.shared_metadata = True, _OF_OTHERS
            self.wave = self._gcn("readfirstlane.i32", i32, self.thread_id())
            for node in _SCOPES:
                self.define(node)
        return arguments

    def _gcn(self, name: str, dtype: DType, *args: Reg | int) -> Reg:
        operands = (arg if isinstance(arg, Reg) else constant(arg, i32) for arg in args)
        return self.call(f"llvm.amdgcn.{name}", dtype, 1, *operands)

    def in_all_lanes(self, condition: Reg) -> Reg:
        return self.op(ops.eq, self._gcn("ballot.i64", i64, self.op(ops.xor, condition, _TRUE)), 0)

    def barrier(self) -> None:
        self._has_just_shared = False
        if self._copies_directly:  # a fence for LDS would await the copies of later trips too
            self.do(f'fence syncscope("workgroup") release{_GLOBAL_ONLY}')
            self._await_counters(lgkmcnt=0)
        else:
            self.do('fence syncscope("workgroup") release')
        self.call_void("llvm.amdgcn.s.barrier")
        self.do('fence syncscope("workgroup") acquire')

    def await_loads(self, pending: int) -> None:
        """Wait until at most so many of the wave's instructions for global memory are in flight."""
        self._await_counters(vmcnt=pending)

    def _await_counters(self, vmcnt: int = 63, lgkmcnt: int = 15) -> None:
        """On CDNA, `vmcnt` is in bits 0-3 and 14-15, `expcnt` in 4-6, and `lgkmcnt` in 8-11."""
        counters = vmcnt & 15 | vmcnt >> 4 << 14 | 7 << 4 | lgkmcnt << 8
        self.call_void("llvm.amdgcn.s.waitcnt", constant(counters, i32))

    def load_global(self, op: Op, pointer: Reg, mask: Reg, other: Sequence[Reg]) -> list[Reg]:
        """A masked lane reads zeros instead. LLVM cannot schedule loads that are behind branches."""
        if self._has_just_shared:  # the load can then reuse the registers that were stored
            self.call_void("llvm.amdgcn.sched.barrier", constant(_ARITHMETIC_MAY_CROSS, i32))
            self._has_just_shared = False
        if mask.known is not None:
            return super().load_global(op, pointer, mask, other)
        words = super().load_global(op, self._or_zeros(pointer, mask), _TRUE, other)
        pairs = zip(words, other, strict=True)
        return [word if fill.known == 0 else self.op(ops.select, mask, word, fill) for word, fill in pairs]

    def copy_to_lds(self, address: str, pointer: Reg, size: int, mask: Reg) -> None:
        """Start to copy `size` bytes of each lane, or zeros. `address` is that of the first lane's."""
        source = self.in_global_space(self._or_zeros(pointer, mask))
        operands = f"{source}, {address}, i32 {size}, i32 0, i32 0"
        self.do(f"call void @llvm.amdgcn.global.load.lds({operands}){_OF_COPIES}")

    def _or_zeros(self, pointer: Reg, mask: Reg) -> Reg:
        return self.op(ops.select, mask, pointer, self.remember(_ZEROS, self._zeros))

    def _zeros(self) -> Reg:
        """The address differs between lanes, or LLVM would compute it again in each trip of a loop."""
        storage = "externally_initialized constant [32 x i8] zeroinitializer, align 16"
        self.define(f"{_ZEROS} = internal addrspace(1) {storage}")
        half = self.op(ops.and_, self.thread_id(), 16)
        address = self.raw(f"getelementptr inbounds i8, ptr addrspace(1) {_ZEROS}, {half}")
        return self.emit(pointer_to(i32), 1, f"addrspacecast ptr addrspace(1) {address} to ptr")

    def store_shared(self, address: str, words: Sequence[Reg]) -> None:
        super().store_shared(address, words)
        self._has_just_shared = True

    def load_transposed(self, address: str, element_bytes: int) -> list[Reg]:
        dtype, lanes = (i16, 4) if element_bytes == 2 else (i32, 2)
        name = f"llvm.amdgcn.ds.read.tr{8 * element_bytes}.b64"
        column = self.emit(
            dtype, lanes, f"call <{lanes} x i{dtype.bits}> @{name}({address}){self.shared_metadata}"
        )
        return self.elements(self.reinterpret(column, i32))
