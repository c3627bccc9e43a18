"""The registers that the operands of inline assembly go in, and the constraints that name their kinds."""

from __future__ import annotations

import re

from terrazzo.ir import DType
from terrazzo.ir.types import i16, i32, i64
from terrazzo.ptx.syntax import PTXError

#: The width of each kind of PTX register. There are none of 8 bits, so `c` has 16.
WIDTHS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}
_CONSTRAINT = re.compile(r"=&?[bchrlfd]|[bchrlfdni]|\d{1,9}")


def registers_for(dtype: DType, count: int) -> list[DType]:
    """The types of the registers that `count` elements go in. Those of 8 and 16 bits share registers."""
    if dtype.bits not in (8, 16) or count == 1:
        return [i64 if dtype.is_pointer else dtype] * count
    bits = count * dtype.bits
    return [i16] if bits == 16 else [i32] * -(-bits // 32)


def split_constraints(constraints: str) -> list[str]:
    """One for each register, so without the clobbers."""
    return [each for each in "".join(constraints.split()).split(",") if each and not each.startswith("~")]


def is_ptx_constraint(constraint: str) -> bool:
    return _CONSTRAINT.fullmatch(constraint) is not None


def check_constraints(text: str, constraints: str, pack: int, outputs: int, inputs: int) -> None:
    """Raise `PTXError` unless the text and its constraints fit this many registers."""
    given = split_constraints(constraints)
    for each in given:
        if not is_ptx_constraint(each):
            raise PTXError(
                f"{each!r} is not a constraint of PTX; use b, c, h, r, l, f, d or n, and = for a result"
            )
        if each.isdigit() and int(each) >= outputs:
            raise PTXError(f"the constraint {each!r} ties an operand to a result that does not exist")
    if [each.startswith("=") for each in given] != [True] * outputs + [False] * inputs:
        raise PTXError(
            f"with pack={pack} this assembly has {outputs} result and {inputs} operand registers, "
            f"so the constraints {constraints!r} do not fit"
        )
    for number in re.findall(r"\$\{?(\d{1,9})", text.replace("$$", "")):
        if int(number) >= len(given):
            raise PTXError(f"the assembly uses ${number}, but has {len(given)} registers")
