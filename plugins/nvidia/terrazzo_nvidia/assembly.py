"""PTX inside LLVM IR: the plugin's own instructions, and those of `tl.inline_asm_elementwise`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, cast

from terrazzo.codegen.llvm import Reg, quoted, type_name
from terrazzo.codegen.simt import Hardware, ThreadWriter
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.errors import CompilationError
from terrazzo.ir import DType, Op
from terrazzo.ir.types import f32, f64, i1
from terrazzo.ptx.constraints import check_constraints, registers_for
from terrazzo.ptx.syntax import PTXError

from terrazzo_nvidia.chips import Chip

if TYPE_CHECKING:
    from terrazzo_nvidia.backend import CUDAOptions
    from terrazzo_nvidia.writer import PTXWriter

#: What a call promises if it is a function of its operands alone, so that LLVM may merge, move or drop it.
PURE = "nounwind willreturn memory(none)"
#: `PURE`, for an instruction that the lanes of a warp run together.
COLLECTIVE = f"convergent {PURE}"


def constraint(dtype: DType) -> str:
    """The letter of the registers that hold this type."""
    return {f32: "f", f64: "d", i1: "b"}.get(dtype) or {8: "c", 16: "h", 32: "r", 64: "l"}[dtype.bits]


def operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def writer_of(context: Context) -> PTXWriter:
    return cast("PTXWriter", context.w)


def as_leader(context: Context, *conditions: Reg) -> AbstractContextManager[object]:
    """Code for one thread, which is always the same, and only if `conditions` hold."""
    w = writer_of(context)
    chosen = w.elect()
    return w.when(context.all_of([w.in_leading_warp(), *conditions, chosen]))


class AssemblyWriter(ThreadWriter):
    def __init__(self, hardware: Hardware, chip: Chip, options: CUDAOptions, line_info: bool) -> None:
        super().__init__(hardware, options.enable_fp_fusion, line_info)
        self.chip = chip
        self.options = options

    def assemble(
        self, text: str, constraints: str, results: Sequence[DType], operands: Sequence[object], promise: str
    ) -> list[Reg]:
        """Write inline PTX. With no `promise`, it keeps its place among the other effects."""
        names = [type_name(dtype) for dtype in results]
        type = "{" + ", ".join(names) + "}" if len(names) > 1 else names[0] if names else "void"
        code = f"asm {'' if promise else 'sideeffect '}{quoted(text)}, {quoted(constraints)}"
        call = f"call {type} {code}({', '.join(map(str, operands))}) {promise or 'convergent nounwind'}"
        if not results:
            self.do(call)
            return []
        if len(results) == 1:
            return [self.emit(results[0], 1, call)]
        whole = self.raw(call)
        return [self.emit(dtype, 1, f"extractvalue {type} {whole}, {k}") for k, dtype in enumerate(results)]

    def perform(self, text: str, constraints: str = "", *operands: object) -> None:
        """Instructions that have effects and no result."""
        self.assemble(text, constraints, [], operands, "")

    def compute(self, instruction: str, dtype: DType, *operands: Reg) -> Reg:
        """One instruction that has no effect but its result."""
        text = f"{instruction} {', '.join(f'${k}' for k in range(len(operands) + 1))};"
        letters = ",".join(constraint(each) for each in (dtype, *(operand.dtype for operand in operands)))
        return self.assemble(text, f"={letters}", [dtype], operands, PURE)[0]

    def inline_asm(self, op: Op, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        """Elements narrower than 32 bits share registers, as many as fit and as `pack` allows."""
        pack, dtypes = op.attrs["pack"], op.attrs["dtypes"]
        operands = [operand for group in args for operand in self._operands(group)]
        registers = [registers_for(dtype, pack) for dtype in dtypes]
        results = [register for group in registers for register in group]
        constraints = "".join(op.attrs["constraints"].split())
        try:  # LLVM would end its process on these mistakes, with no word of where they are.
            check_constraints(op.attrs["text"], constraints, pack, len(results), len(operands))
        except PTXError as error:
            raise CompilationError(str(error), op.span) from None
        promise = COLLECTIVE if op.attrs["pure"] and results else ""
        made = iter(self.assemble(op.attrs["text"], constraints, results, operands, promise))
        return [
            [element for _ in group for element in self._elements(next(made), dtype)][:pack]
            for dtype, group in zip(dtypes, registers, strict=True)
        ]

    def _operands(self, group: Sequence[Reg]) -> Sequence[object]:
        dtype = group[0].dtype
        if dtype.is_pointer:
            return [self.in_global_space(pointer) for pointer in group]
        registers = registers_for(dtype, len(group))
        if registers[0] is dtype:
            return group
        unused = sum(register.bits for register in registers) // dtype.bits - len(group)
        return self.pack([*group, *[self.zero(dtype)] * unused])

    def _elements(self, register: Reg, dtype: DType) -> list[Reg]:
        if dtype.is_pointer:
            return [self._op_bitcast(register, dtype)]
        return [register] if register.dtype is dtype else self.unpack([register], dtype)
