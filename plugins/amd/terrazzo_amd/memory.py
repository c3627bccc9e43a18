"""A thread's instructions for global memory and LDS, and the waits between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg, constant, type_name
from terrazzo.codegen.simt import ThreadWriter
from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import DType, Function, Op, ops
from terrazzo.ir.types import i1, i16, i32, i64, integer, pointer_to

_ZEROS = "@.zeros"
#: For `sched.barrier`: the kinds of instruction that the scheduler may still move across it.
_ARITHMETIC_MAY_CROSS, _ALL_BUT_GLOBAL_MAY_CROSS = 0b111, 0b111_1000_1111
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

#: A buffer's size, and the last word of its descriptor: raw 32-bit data, with no stride and no swizzle.
_BUFFER_BYTES, _BUFFER_FLAGS = 2**31 - 2, 0x27000
_OUT_OF_RANGE = constant(-(2**31), i32)
#: An instruction's own offset has 12 bits for a buffer, and 16 for LDS.
_IMMEDIATE_BYTES, _LDS_IMMEDIATE_BYTES = 1 << 12, 1 << 16


class BufferAddress(NamedTuple):
    #: The descriptor, with its type.
    resource: str
    #: The bytes from its base: the lane's own, and a constant. Neither is negative.
    offset: Reg
    further: int


class MemoryInstructions(ThreadWriter):
    #: The number of the wave's first thread, in a scalar register.
    wave: Reg
    #: For the pointers of the current access that a buffer instruction can reach, how it does.
    in_buffers: dict[Reg, BufferAddress]
    _copies_directly = _has_just_shared = False

    def begin(self, function: Function) -> list[Reg]:
        arguments = super().begin(function)
        self.wave, self.in_buffers = self.of_first_lane(self.thread_id()), {}
        if any(op.kind is simt.copy for op in function.body.walk()):
            self._copies_directly, self.shared_metadata = True, _OF_OTHERS
            for node in _SCOPES:
                self.define(node)
        return arguments

    def _gcn(self, name: str, dtype: DType, *args: Reg | int) -> Reg:
        operands = (arg if isinstance(arg, Reg) else constant(arg, i32) for arg in args)
        return self.call(f"llvm.amdgcn.{name}", dtype, 1, *operands)

    def of_first_lane(self, value: Reg) -> Reg:
        return self.emit(value.dtype, 1, f"call {value.type} @llvm.amdgcn.readfirstlane({value})")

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

    def commit_copies(self) -> None:
        """A wait counts instructions, so those of one group must not change places with the next's."""
        self.call_void("llvm.amdgcn.sched.barrier", constant(_ALL_BUT_GLOBAL_MAY_CROSS, i32))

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
        if address := self.in_buffers.get(pointer):
            dtype, operands = integer(other[0].dtype.bits), self._buffer_operands(address, mask)
            call = f"call {type_name(dtype, len(other))} @llvm.amdgcn.raw.ptr.buffer.load({operands})"
            words = self.elements(self.emit(dtype, len(other), call))
        elif mask.known is None:
            words = super().load_global(op, self._or_zeros(pointer, mask), _TRUE, other)
        else:
            return super().load_global(op, pointer, mask, other)
        pairs = zip(words, other, strict=True)
        return [word if fill.known == 0 else self.op(ops.select, mask, word, fill) for word, fill in pairs]

    def store_global(self, op: Op, pointer: Reg, mask: Reg, words: Sequence[Reg]) -> None:
        if address := self.in_buffers.get(pointer):
            operands = f"{self.vector(words)}, {self._buffer_operands(address, mask)}"
            self.do(f"call void @llvm.amdgcn.raw.ptr.buffer.store({operands})")
        else:
            super().store_global(op, pointer, mask, words)

    def copy_to_lds(self, target: str, source: Reg | BufferAddress, size: int, mask: Reg) -> None:
        """Start to copy `size` bytes of each lane, or zeros. `target` is where the first lane's go."""
        if isinstance(source, BufferAddress):  # an immediate offset would move the target too
            offsets = f"{self._or_out_of_range(source.offset, mask)}, i32 {source.further}"
            call = (
                f"raw.ptr.buffer.load.lds({source.resource}, {target}, i32 {size}, {offsets}, i32 0, i32 0)"
            )
        else:
            pointer = self.in_global_space(self._or_zeros(source, mask))
            call = f"global.load.lds({pointer}, {target}, i32 {size}, i32 0, i32 0)"
        self.do(f"call void @llvm.amdgcn.{call}{_OF_COPIES}")

    def buffer_resource(self, pointer: Reg, plus: int) -> str:
        """For a buffer from `plus` bytes after `pointer`, which is the same in all lanes."""
        start = self.raw(f"getelementptr i8, {self.in_global_space(pointer)}, i64 {plus}")
        # If the base were in vector registers, LLVM would write a loop over its values round each access.
        base = self.raw(f"call ptr addrspace(1) @llvm.amdgcn.readfirstlane(ptr addrspace(1) {start})")
        operands = f"ptr addrspace(1) {base}, i16 0, i64 {_BUFFER_BYTES}, i32 {_BUFFER_FLAGS}"
        return (
            f"ptr addrspace(8) {self.raw(f'call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc({operands})')}"
        )

    def _buffer_operands(self, address: BufferAddress, mask: Reg) -> str:
        immediate = address.further % _IMMEDIATE_BYTES
        offset = self.op(ops.add, self._or_out_of_range(address.offset, mask), immediate)
        return f"{address.resource}, {offset}, i32 {address.further - immediate}, i32 0"

    def _or_out_of_range(self, offset: Reg, mask: Reg) -> Reg:
        return self.op(ops.select, mask, offset, _OUT_OF_RANGE)

    def _op_addptr(self, pointer: Reg, offset: Reg) -> Reg:
        """The elements of a vector that its mask cuts are in the vector's buffer."""
        moved = super()._op_addptr(pointer, offset)
        if (address := self.in_buffers.get(pointer)) and pointer.dtype.pointee and offset.known is not None:
            further = address.further + int(offset.known) * pointer.dtype.pointee.bytes
            self.in_buffers[moved] = address._replace(further=further)
        return moved

    def _or_zeros(self, pointer: Reg, mask: Reg) -> Reg:
        return self.op(ops.select, mask, pointer, self.remember(_ZEROS, self._zeros))

    def _zeros(self) -> Reg:
        """The address differs between lanes, or LLVM would compute it again in each trip of a loop."""
        storage = "externally_initialized constant [32 x i8] zeroinitializer, align 16"
        self.define(f"{_ZEROS} = internal addrspace(1) {storage}")
        half = self.op(ops.and_, self.thread_id(), 16)
        address = self.raw(f"getelementptr inbounds i8, ptr addrspace(1) {_ZEROS}, {half}")
        return self.emit(pointer_to(i32), 1, f"addrspacecast ptr addrspace(1) {address} to ptr")

    def shared_address(self, offset: Reg, plus: int = 0) -> str:
        """What an instruction's own offset has no room for is hidden from LLVM, behind a shift by zero.

        It is then added once, and not again for each access.
        """
        if far := plus - plus % _LDS_IMMEDIATE_BYTES:
            hidden = self.remember(
                ("far", far), lambda: self.op(ops.shr, far, self.op(ops.and_, self.wave, 1))
            )
            offset = self.op(ops.add, offset, hidden)
        return super().shared_address(offset, plus - far)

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
