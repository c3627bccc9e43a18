"""`ld`, `st` and `cp.async` on global memory, for the methods of `PTXWriter` with these names.

They are predicated instructions, so that masks leave a loop's body in one block.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.writer import ThreadWriter
from terrazzo.ir import DType, Op, ops
from terrazzo.ir.types import i32, i64, u16

from terrazzo_nvidia.assembly import AssemblyWriter, constraint, operand_list

#: A thread has seven predicates. Beyond about twice as many masks, keeping each in a register is cheaper.
_MANY_MASKS = 16


def access(
    w: AssemblyWriter, text: str, results: Sequence[Reg], pointer: Reg, values: Sequence[Reg], mask: Reg
) -> list[Reg]:
    """`text` numbers the results, the address and `values` in turn. `results` stay where masked."""
    if mask.known is not None and not mask.known:
        return list(results)
    operands: list[object] = [w.in_global_space(pointer), *values]
    letters = [f"={constraint(reg.dtype)}" for reg in results]
    letters += ["l", *(constraint(reg.dtype) for reg in values)]
    if mask.known is None:
        text = f"@${len(letters)} {text}"
        operands += [mask, *results]
        letters += ["b", *map(str, range(len(results)))]
    return w.assemble(text, ",".join(letters), [reg.dtype for reg in results], operands, "")


def _widened(w: AssemblyWriter, words: Sequence[Reg]) -> list[Reg]:
    """There are no registers of 8 bits."""
    return [w.convert("zext", word, u16) if word.dtype.bits == 8 else word for word in words]


def offset_pointer(w: AssemblyWriter, pointer: Reg, offset: Reg) -> Reg:
    """ptxas joins this to the sum. LLVM would widen each offset once, and keep it in two registers."""
    if offset.dtype is not i32 or pointer.dtype.pointee is None:
        return ThreadWriter.offset_pointer(w, pointer, offset)
    distance = w.compute("mul.wide.s32", i64, offset, constant(pointer.dtype.pointee.bytes, i32))
    return w.emit(pointer.dtype, 1, f"getelementptr i8, {pointer}, {distance}")


def load_global(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, other: Sequence[Reg]) -> list[Reg]:
    dtype, count = other[0].dtype, len(other)
    space = "volatile.global" if op.attrs["volatile"] else f"global{_cache_hint(op)}"
    text = f"ld.{space}{_shape(dtype, count)} {operand_list(0, count)}, [${count}];"
    words = access(w, text, _widened(w, other), pointer, [], mask)
    return [w.cast(word, dtype) for word in words]


def store_global(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, words: Sequence[Reg]) -> None:
    shape = _shape(words[0].dtype, len(words))
    text = f"st.global{_cache_hint(op)}{shape} [$0], {operand_list(1, len(words))};"
    access(w, text, [], pointer, _widened(w, words), mask)


def copy_async(w: AssemblyWriter, op: Op, address: str, pointer: Reg, size: int, mask: Reg) -> None:
    """Only a copy of 16 bytes can go round the L1 cache, which a tile that is read once should."""
    level = "cg" if size == 16 and op.attrs["cache"] != ".ca" else "ca"
    text = f"cp.async.{level}.shared.global [$0], [$1], {size}, $2;"
    # The last operand is whether to read nothing, or else how many bytes to read.
    if op.operands[1].type.bytes < _MANY_MASKS * size * w.hardware.threads:
        last = w.op(ops.xor, mask, True)
    else:
        last = w.op(ops.select, mask, constant(size, i32), constant(0, i32))
    w.assemble(text, f"r,l,{constraint(last.dtype)}", [], [address, w.in_global_space(pointer), last], "")


def commit_copies(w: AssemblyWriter) -> None:
    w.call_void("llvm.nvvm.cp.async.commit.group")


def await_copies(w: AssemblyWriter, pending: int) -> None:
    w.call_void("llvm.nvvm.cp.async.wait.group", constant(pending, i32))


def _shape(dtype: DType, count: int) -> str:
    return f"{f'.v{count}' * (count > 1)}.b{dtype.bits}"


def _cache_hint(op: Op) -> str:
    """An instruction takes a cache operator or an eviction priority, and not both."""
    cache, eviction = op.attrs["cache"].lstrip("."), op.attrs["eviction"]
    return f".{cache}" if cache else f".L1::{eviction}" if eviction else ""
