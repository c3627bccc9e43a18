"""Hopper's tensor cores, which four warps drive together."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.engines import EngineWriter, GroupInstruction, SharedMatrix
from terrazzo.ir import ops
from terrazzo.ir.types import f16, i32, i64, u32

from terrazzo_nvidia.assembly import AssemblyWriter, constraint, operand_list

#: A descriptor's code for the swizzle of rows of so many bytes.
_SWIZZLES = {128: 1, 64: 2, 32: 3}


class GroupInstructions(AssemblyWriter, EngineWriter):
    def fence(self) -> None:
        self.perform("fence.proxy.async.shared::cta;")

    def begin_products(self, factors: Sequence[Reg], sums: Sequence[Reg]) -> list[Reg]:
        """If they only passed through, LLVM might give `factors` and a loop's next ones the same names."""
        regs = [*factors, *sums]
        letters = _updated(regs)
        letters[: len(factors)] = [f"=&{constraint(reg.dtype)}" for reg in factors]
        letters[len(regs) : len(regs) + len(factors)] = [constraint(reg.dtype) for reg in factors]
        copies = [f"mov.b32 ${k}, ${len(regs) + k};" for k in range(len(factors))]
        text = "\n".join([*copies, "wgmma.fence.sync.aligned;"])
        return self.assemble(text, ",".join(letters), [reg.dtype for reg in regs], regs, "")

    def commit_products(self) -> None:
        self.perform("wgmma.commit_group.sync.aligned;")

    def await_products(self, sums: Sequence[Reg], pending: int) -> list[Reg]:
        """`sums` pass through the instruction, so that LLVM moves no work on them across it."""
        text = f"wgmma.wait_group.sync.aligned {pending};"
        return self.assemble(text, ",".join(_updated(sums)), [reg.dtype for reg in sums], sums, "")

    def start_product(
        self,
        instruction: GroupInstruction,
        n: int,
        a: Sequence[Reg] | SharedMatrix,
        b: SharedMatrix,
        c: Sequence[Reg],
    ) -> list[Reg]:
        dtype = instruction.part.c_dtype
        sums = c or ([self.zero()] * (n // 4) if dtype is f16 else [self.zero(dtype)] * (n // 2))
        letters = _updated(sums)[: None if c else len(sums)]
        matrices = [x for x in (a, b) if isinstance(x, SharedMatrix)]
        factors = [*(() if isinstance(a, SharedMatrix) else a), *map(self._descriptor, matrices)]
        first, last = len(letters), len(letters) + len(factors) - 1
        fields = [
            operand_list(0, len(sums)),
            f"${first}" if isinstance(a, SharedMatrix) else operand_list(first, len(a)),
            f"${last}",
            "1" if c else "0",
            *["1", "1"] * dtype.is_float,  # the signs of a and b
            *(str(int(x.transposed)) for x in matrices if instruction.transposes),
        ]
        text = f"{instruction.name.format(n=n)} {', '.join(fields)};"
        letters += [constraint(reg.dtype) for reg in factors]
        return self.assemble(text, ",".join(letters), [x.dtype for x in sums], [*c, *factors], "")

    def _descriptor(self, matrix: SharedMatrix) -> Reg:
        """In units of 16 bytes: the address, at bit 16 the step to the next panel, and at bit 32 the step
        to the next eight rows. The swizzle is at bit 62."""

        def start() -> Reg:
            address = self.emit(i32, 1, f"ptrtoint {self.shared_address(matrix.offset)} to i32")
            return self.op(ops.and_, self.instruction("lshr", address, constant(4, i32)), 0x3FFF)

        low = self.remember(("descriptor", matrix.offset), start)
        low = self.op(ops.add, low, matrix.plus >> 4 | matrix.panel_bytes >> 4 << 16)
        high = 8 * matrix.row_bytes >> 4 | _SWIZZLES[matrix.row_bytes] << 30
        # Left to LLVM, this becomes sums of 64 bits, which take two instructions each.
        text = f"mov.b64 $0, {{$1, {high:#x}}};"
        return self.assemble(text, "=l,r", [i64], [Reg(u32, 1, low.ref)], "")[0]


def _updated(regs: Sequence[Reg]) -> list[str]:
    """The constraints of registers that are both results and operands."""
    return [f"={constraint(reg.dtype)}" for reg in regs] + [str(k) for k in range(len(regs))]
