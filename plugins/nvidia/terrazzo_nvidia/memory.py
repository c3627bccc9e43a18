"""`ld`, `st`, `atom` and `cp.async` on global memory, for the methods of `PTXWriter` with these names.

They are predicated instructions, so that masks leave a loop's body in one block.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.writer import ThreadWriter
from terrazzo.ir import DType, Op, ops, types
from terrazzo.ir.types import bf16, f16, f32, i1, i32, i64, u16

from terrazzo_nvidia.assembly import AssemblyWriter, constraint, operand_list

#: A thread has seven predicates. Beyond about twice as many masks, keeping each in a register is cheaper.
_MANY_MASKS = 16


def _access(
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
    words = _access(w, text, _widened(w, other), pointer, [], mask)
    return [w.cast(word, dtype) for word in words]


def store_global(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, words: Sequence[Reg]) -> None:
    shape = _shape(words[0].dtype, len(words))
    text = f"st.global{_cache_hint(op)}{shape} [$0], {operand_list(1, len(words))};"
    _access(w, text, [], pointer, _widened(w, words), mask)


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


def atomic_width(w: AssemblyWriter, op: Op) -> int:
    dtype = op.result.dtype
    if op.attrs["update"] != "add":
        return 1
    return 2 if dtype in (f16, bf16) else 4 if dtype is f32 and w.chip.capability >= 90 else 1


def atomic_rmw(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, values: Sequence[Reg]) -> list[Reg]:
    dtype, count, update = values[0].dtype, len(values), op.attrs["update"]
    is_half = dtype in (f16, bf16) and update == "add"
    if dtype.bits < 32 and not is_half:  # LLVM makes a loop on the word that holds it
        return ThreadWriter.atomic_rmw(w, op, pointer, mask, values)
    if dtype.is_float and update in ("max", "min"):
        return [_atomic_extremum(w, op, pointer, mask, values[0])]
    if is_half:
        operation, values = f"add.noftz.{dtype.name}{'x2' * (count == 2)}", w.pack(values)
    else:
        name = "add.noftz" if (dtype, update) == (f32, "add") and _adds_denormals(w) else update
        operation = f"{name.replace('xchg', 'exch')}{f'.v{count}' * (count > 1)}.{_type(dtype, update)}"
    olds = _atom(w, op, operation, pointer, mask, values, [w.zero(value.dtype) for value in values])
    return w.unpack(olds, dtype) if is_half else olds


def _adds_denormals(w: AssemblyWriter) -> bool:
    return (w.options.ptx_version or 0) >= 94 and w.chip.capability >= 90


def _atom(
    w: AssemblyWriter,
    op: Op,
    operation: str,
    pointer: Reg,
    mask: Reg,
    values: Sequence[Reg],
    other: Sequence[Reg],
) -> list[Reg]:
    size = len(values)
    old, new = (operand_list(first, size) if size > 1 else f"${first}" for first in (0, size + 1))
    text = f"atom.global.{op.attrs['scope']}.{op.attrs['ordering']}.{operation} {old}, [${size}], {new};"
    return _access(w, text, other, pointer, values, mask)


def _atomic_extremum(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, value: Reg) -> Reg:
    """Floats are ordered as their bits are, but backwards where the sign is set."""
    dtype, is_max = value.dtype, op.attrs["update"] == "max"
    signed, unsigned = types.integer(dtype.bits), types.integer(dtype.bits, signed=False)
    is_number = w.op(ops.eq, value, value)
    # In a NaN's place go the bits that lose to all others.
    loser = constant(-1 if is_max else (1 << dtype.bits - 1) - 1, signed)
    bits = w.op(ops.select, is_number, w.reinterpret(value, signed), loser)
    forwards, backwards = ("max", "min") if is_max else ("min", "max")
    olds = [w.zero(signed)]
    is_negative = w.op(ops.lt, bits, 0)
    for name, sign in ((f"{forwards}.s", False), (f"{backwards}.u", True)):
        live = w.op(ops.and_, mask, w.op(ops.xor, is_negative, not sign))
        olds = _atom(w, op, f"{name}{dtype.bits}", pointer, live, [bits], olds)

    # A NaN in memory whose bits lie beyond the infinity has stayed. LLVM's loop on a CAS replaces it.
    order = signed if is_max else unsigned
    infinity = w.reinterpret(constant(math.inf if is_max else -math.inf, dtype), order)
    has_stayed = w.op(ops.lt, infinity, w.reinterpret(olds[0], order))
    loop = functools.partial(ThreadWriter.atomic_rmw, w, op, pointer, constant(True, i1), [value])
    old = w.reinterpret(olds[0], dtype)
    return w.choose(w.op(ops.and_, has_stayed, is_number), loop, lambda: [old], likely=False)[0]


def atomic_cas(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, expected: Reg, value: Reg) -> Reg:
    if value.dtype.bits == 8:
        return ThreadWriter.atomic_cas(w, op, pointer, mask, expected, value)
    ordering, scope = op.attrs["ordering"], op.attrs["scope"]
    text = f"atom.global.{ordering}.{scope}.cas.b{value.dtype.bits} $0, [$1], $2, $3;"
    return _access(w, text, [w.zero(value.dtype)], pointer, [expected, value], mask)[0]


def _shape(dtype: DType, count: int) -> str:
    return f"{f'.v{count}' * (count > 1)}.b{dtype.bits}"


def _cache_hint(op: Op) -> str:
    """An instruction takes a cache operator or an eviction priority, and not both."""
    cache, eviction = op.attrs["cache"].lstrip("."), op.attrs["eviction"]
    return f".{cache}" if cache else f".L1::{eviction}" if eviction else ""


def _type(dtype: DType, update: str) -> str:
    if update not in ("add", "min", "max"):
        return f"b{dtype.bits}"
    return f"{'f' if dtype.is_float else 's' if dtype.is_signed and update != 'add' else 'u'}{dtype.bits}"
