"""The vendor interface: all that the emitter asks of a GPU, for one thread.

A plugin subclasses `ThreadWriter`. What is abstract it must write; the rest is portable LLVM, which it may
improve on. Arithmetic is `ArithmeticWriter`'s, where `_op_<name>` writes an elementwise op on scalars.

Pointers are generic `ptr`s, narrow floats are carried as their bits, and data moves as *words*: one, two
or four i32s, or a single i8 or i16. An access is always aligned to its whole size.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from terrazzo.codegen.llvm import Reg, constant, quoted, type_name
from terrazzo.codegen.simt.emitter.text import KernelText, LineTable
from terrazzo.codegen.simt.hardware import Hardware, MatrixInstruction
from terrazzo.errors import CompilationError
from terrazzo.ir import DType, Function, Op, OpKind, ops
from terrazzo.ir.types import bf16, f16, i1, i8, i32

_SHARED, _GLOBAL = "@shared_memory", "ptr addrspace(1)"
_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}
#: LLVM's own types for these, which are otherwise carried as their bits.
HALF_TYPES = {f16: "half", bf16: "bfloat"}


class ThreadWriter(KernelText, abc.ABC):
    """Writes one kernel. Make a new one for each."""

    #: Lines that open the module: the target's triple and data layout.
    preamble = ""
    #: The name of LLVM's `syncscope` for each of the IR's scopes: "cta", "gpu" and "sys".
    sync_scopes: dict[str, str]
    #: What follows each load and store of shared memory, from its comma on, such as alias scopes.
    shared_metadata = ""
    #: For ops on whole tiles, the plugin's own or in place of the core's: `(context, op)` to the results.
    emitters: Mapping[OpKind, Callable[..., Any]] = {}

    def __init__(self, hardware: Hardware, contract: bool = True, line_info: bool = True) -> None:
        super().__init__(contract)
        self.hardware = hardware
        self.shared_alignment = 16
        self._line_info = line_info

    # The kernel

    @abc.abstractmethod
    def header(self, name: str, parameters: list[str]) -> str:
        """The `define` line without its brace. `parameters` are such as `ptr addrspace(1) %arg0`."""

    def passed_types(self, function: Function) -> list[str]:
        """The LLVM type of each parameter. One that is left empty is not passed."""
        passed = [i8 if arg.dtype is i1 else arg.dtype for arg in function.body.args]
        return [_GLOBAL if dtype.is_pointer else type_name(dtype) for dtype in passed]

    def begin(self, function: Function) -> list[Reg]:
        """Start the kernel, and return its arguments. An i1 is passed as a byte."""
        span = next((op.span for op in function.body.walk() if op.span), None)
        if self._line_info and span:
            self.line_table = LineTable(function.name, span)
        self.locate(span)
        arguments = []
        for k, (arg, type) in enumerate(zip(function.body.args, self.passed_types(function), strict=True)):
            passed = Reg(i8 if arg.dtype is i1 else arg.dtype, 1, f"%arg{k}" if type else "poison")
            if type == _GLOBAL:
                passed = self.emit(arg.dtype, 1, f"addrspacecast {_GLOBAL} {passed.ref} to ptr")
            arguments.append(self.cast(passed, arg.dtype))
        return arguments

    def finish(self, function: Function) -> str:
        """End the kernel, and return the module."""
        self.do("ret void")
        types = self.passed_types(function)
        header = self.header(function.name, [f"{type} %arg{k}" for k, type in enumerate(types) if type])
        table = self.line_table
        module = self.module(f"{header} !dbg {table.subprogram}" if table else header)
        return "\n".join([self.preamble, module, *(table.lines() if table else ()), ""])

    def _saturate(self, value: Reg, dtype: DType) -> Reg:
        """A chip's own cast to 32 bits saturates."""
        if dtype.bits >= 32:
            return super()._saturate(value, dtype)
        whole = self.op(ops.maximum, self.cast(value, i32), dtype.lowest)
        return self.cast(self.op(ops.minimum, whole, dtype.highest), dtype)

    # Threads

    def opaque(self, word: Reg) -> Reg:
        """The same i32, if possible in a form of which LLVM knows nothing, and which it does not move."""
        return word

    @abc.abstractmethod
    def thread_id(self) -> Reg:
        """The i32 number of the thread in its program: its warp times the warp size, plus its lane."""

    @abc.abstractmethod
    def program_id(self, axis: int) -> Reg: ...

    @abc.abstractmethod
    def num_programs(self, axis: int) -> Reg: ...

    @abc.abstractmethod
    def barrier(self) -> None:
        """Wait for all threads of the program, and see their shared and global accesses so far."""

    @abc.abstractmethod
    def read_lane(self, word: Reg, lane: Reg) -> Reg:
        """The i32 `word` of another lane of the warp. All lanes take part, and each names its own source."""

    def exchange_lanes(self, word: Reg, mask: int) -> Reg:
        """`read_lane` from this lane's number xor `mask`."""
        lane = self.op(ops.and_, self.thread_id(), self.hardware.warp_size - 1)
        return self.read_lane(word, self.op(ops.xor, lane, mask))

    def shift_lanes(self, word: Reg, distance: int) -> Reg:
        """`read_lane` from `distance` lanes below, or any word if there is no such lane."""
        lane = self.op(ops.sub, self.thread_id(), distance)
        return self.read_lane(word, self.op(ops.and_, lane, self.hardware.warp_size - 1))

    def reduce_lanes(self, kind: OpKind, value: Reg, mask: int) -> Reg | None:
        """Fold `value` by a binary op over the lanes that differ in the bits of `mask`, if there is an
        instruction for that. All of them get the result. `minimum` and `maximum` skip NaN."""
        return None

    # Global memory. `op` has the attributes: `cache`, `eviction`, `volatile`, `ordering`, `scope`, `update`.

    def in_global_space(self, pointer: Reg) -> str:
        """`pointer` in the global address space, with its type."""
        return f"ptr addrspace(1) {self.raw(f'addrspacecast {pointer} to ptr addrspace(1)')}"

    def offset_pointer(self, pointer: Reg, offset: Reg) -> Reg:
        """`ops.addptr`, where LLVM would find nothing to share between addresses."""
        return self.op(ops.addptr, pointer, offset)

    def load_global(self, op: Op, pointer: Reg, mask: Reg, other: Sequence[Reg]) -> list[Reg]:
        """As many words as `other` has, or `other` where `mask` is false. `mask.known` may be set."""

        def load() -> list[Reg]:
            return self.load_words(self.in_global_space(pointer), _size(other), op.attrs["volatile"])

        return self.choose(mask, load, lambda: other)

    def store_global(self, op: Op, pointer: Reg, mask: Reg, words: Sequence[Reg]) -> None:
        def store() -> list[Reg]:
            self.do(f"store {self.vector(words)}, {self.in_global_space(pointer)}, align {_size(words)}")
            return []

        self.choose(mask, store, list)

    def atomic_width(self, op: Op) -> int:
        """How many neighbouring elements one `atomic_rmw` can update."""
        return 1

    def atomic_metadata(self, op: Op) -> str:
        """What follows an `atomicrmw` instruction, from its comma on."""
        return ""

    def atomic_rmw(self, op: Op, pointer: Reg, mask: Reg, values: Sequence[Reg]) -> list[Reg]:
        """Update the elements at `pointer`, and return what they held, or zeros where `mask` is false."""
        dtype, count, update = values[0].dtype, len(values), op.attrs["update"]
        if update in ("add", "max", "min"):
            update = ("f" if dtype.is_float else "" if dtype.is_signed or update == "add" else "u") + update

        def run() -> list[Reg]:
            value = self.vector(values)
            type, operand = value.type, value.ref
            if dtype in HALF_TYPES and update != "xchg":
                type = HALF_TYPES[dtype] if count == 1 else f"<{count} x {HALF_TYPES[dtype]}>"
                operand = self.raw(f"bitcast {value} to {type}")
            operands = f"{self.in_global_space(pointer)}, {type} {operand} {self._ordering(op)}"
            old = self.raw(f"atomicrmw {update} {operands}, align {_size(values)}{self.atomic_metadata(op)}")
            if type != value.type:
                old = self.raw(f"bitcast {type} {old} to {value.type}")
            return self.elements(Reg(dtype, count, old))

        return self.choose(mask, run, lambda: [constant(0, dtype)] * count)

    def atomic_cas(self, op: Op, pointer: Reg, mask: Reg, expected: Reg, value: Reg) -> Reg:
        """On integers. Returns what memory held, or zero where `mask` is false."""
        on_failure = "acquire" if op.attrs["ordering"] in ("acquire", "acq_rel") else "monotonic"

        def run() -> list[Reg]:
            operands = f"{self.in_global_space(pointer)}, {expected}, {value}"
            pair = self.raw(f"cmpxchg {operands} {self._ordering(op)} {on_failure}, align {_size([value])}")
            return [self.emit(value.dtype, 1, f"extractvalue {{{value.type}, i1}} {pair}, 0")]

        return self.choose(mask, run, lambda: [constant(0, value.dtype)])[0]

    def fence(self, ordering: str, scope: str) -> None:
        """Make the relaxed atomics that follow a "release", or those that came before an "acquire"."""
        self.do(f"fence {self._scope(scope)}{ordering}")

    def _ordering(self, op: Op) -> str:
        return f"{self._scope(op.attrs['scope'])}{_ORDERINGS[op.attrs['ordering']]}"

    def _scope(self, scope: str) -> str:
        return f"syncscope({quoted(name)}) " if (name := self.sync_scopes[scope]) else ""

    # Shared memory, which is dynamic. An address is an i32 offset in bytes, plus a constant one.

    def shared_address(self, offset: Reg, plus: int = 0) -> str:
        """The pointer to a byte of shared memory, with its type."""
        self.define(f"{_SHARED} = external addrspace(3) global [0 x i8], align {self.shared_alignment}")
        pointer = self.raw(f"getelementptr inbounds i8, ptr addrspace(3) {_SHARED}, {offset}")
        if plus:
            pointer = self.raw(f"getelementptr inbounds i8, ptr addrspace(3) {pointer}, i32 {plus}")
        return f"ptr addrspace(3) {pointer}"

    def load_shared(self, address: str, size: int) -> list[Reg]:
        """The words in `size` bytes."""
        return self.load_words(address, size, metadata=self.shared_metadata)

    def store_shared(self, address: str, words: Sequence[Reg]) -> None:
        self.do(f"store {self.vector(words)}, {address}, align {_size(words)}{self.shared_metadata}")

    def add_shared(self, address: str, value: Reg) -> None:
        """Add an i32 atomically."""
        self.raw(f"atomicrmw add {address}, {value} {self._scope('cta')}monotonic, align 4")

    def load_matrices(self, address: str, count: int, transposed: bool) -> list[Reg]:
        """One i32 from each of 1, 2 or 4 matrices of 8 x 8 16-bit elements, if `Hardware.loads_matrices`.

        Lane `8 * j + r` gives the address of row `r` of matrix `j`. Lane `l` gets the elements `2 * (l % 4)`
        and the next of row `l // 4`, or of that column if `transposed`. This is NVIDIA's `ldmatrix`.
        """
        raise NotImplementedError

    def store_matrices(self, address: str, words: Sequence[Reg], transposed: bool) -> None:
        """The reverse of `load_matrices`, if `Hardware.stores_matrices`. This is NVIDIA's `stmatrix`."""
        raise NotImplementedError

    def load_transposed(self, address: str, element_bytes: int) -> list[Reg]:
        """The words of this lane's column, by one of `Hardware.transposing_reads`."""
        raise NotImplementedError

    # Asynchronous copies (NVIDIA's `cp.async`), if `Hardware.async_copy_bytes`. Each thread awaits its own.

    def copy_async(self, op: Op, address: str, pointer: Reg, size: int, mask: Reg) -> None:
        """Start to fill `size` bytes at the shared `address` from `pointer`, or with zeros if not `mask`."""
        raise NotImplementedError

    def commit_copies(self) -> None:
        """Make a group of the copies that were started since the last one."""
        raise NotImplementedError

    def await_copies(self, pending: int) -> None:
        """Wait until all groups but the last `pending` have arrived."""
        raise NotImplementedError

    # Clusters, if the plugin runs the passes in `simt.clusters`. `program_id` then numbers the clusters.

    def block_rank(self) -> Reg:
        """The i32 number of the thread's block in its cluster."""
        raise NotImplementedError

    def cluster_barrier(self, orders: str) -> None:
        """`barrier`, for all the cluster's blocks. Between them, it `orders` "all" accesses, or "shared"."""
        raise NotImplementedError

    def load_from_block(self, rank: Reg, address: str, size: int) -> list[Reg]:
        """`load_shared` of up to 8 bytes, from the same address in the block of that rank."""
        raise NotImplementedError

    # Packed arithmetic

    def op_on_pairs(self, op: Op) -> bool:
        """Whether `emit_pair` has code for this elementwise op."""
        return False

    def emit_pair(self, op: Op, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
        """Two elements of the result, from two of each operand."""
        raise NotImplementedError

    # Matrix instructions

    def multiply(
        self, instruction: MatrixInstruction, a: Sequence[Reg], b: Sequence[Reg], c: Sequence[Reg]
    ) -> list[Reg]:
        """The new `c`. Each operand is its fragment's elements, in order; `pack` makes words of them."""
        raise NotImplementedError

    def multiply_scaled(
        self,
        instruction: MatrixInstruction,
        a: Sequence[Reg],
        b: Sequence[Reg],
        c: Sequence[Reg],
        scales: Sequence[Sequence[Reg]],
    ) -> list[Reg]:
        """`multiply`, with the fragments of the scales of `a` and of `b`."""
        raise NotImplementedError

    # Calls out of the language

    @abc.abstractmethod
    def print_line(self, format: str, args: Sequence[Reg]) -> None:
        """C's `printf`, for this thread. The arguments are 32-bit or 64-bit integers, or f64."""

    @abc.abstractmethod
    def fail(self, message: str) -> None:
        """End the launch: an assertion at `self.span` failed in this thread. Must not end the block."""

    def call_extern(self, op: Op, args: Sequence[Reg]) -> list[Reg]:
        """The results of `ops.extern` for one element."""
        if not op.results:
            self.call_void(op.attrs["symbol"], *args)
            return []
        return [self.call(op.attrs["symbol"], op.result.dtype, 1, *args)]

    def inline_asm(self, op: Op, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        """`ops.inline_asm` for one group: `pack` elements of each operand in, as many of each result out."""
        raise CompilationError("this target cannot assemble inline assembly", op.span)

    def emit_op(self, op: Op, operands: Sequence[Reg]) -> list[Reg]:
        """One element of each result of an op that the plugin defined and that has no `_op_` method."""
        raise CompilationError(f"this target has no code for {op.kind.name}", op.span)

    def zero(self, dtype: DType = i32) -> Reg:
        return constant(0, dtype)


def _size(parts: Sequence[Reg]) -> int:
    return parts[0].dtype.bytes * len(parts)
