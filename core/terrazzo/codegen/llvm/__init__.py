"""LLVM IR as text, for any back end that generates its code with LLVM."""

from terrazzo.codegen.llvm.arithmetic import ArithmeticWriter
from terrazzo.codegen.llvm.text import (
    FunctionWriter,
    Reg,
    Variable,
    constant,
    constants,
    quoted,
    type_name,
    type_suffix,
)

__all__ = [
    "ArithmeticWriter",
    "FunctionWriter",
    "Reg",
    "Variable",
    "constant",
    "constants",
    "quoted",
    "type_name",
    "type_suffix",
]
