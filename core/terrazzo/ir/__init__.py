"""The intermediate representation: SSA values with tile types, structured regions, and one op table."""

from terrazzo.ir import numerics, ops, types
from terrazzo.ir.builder import Builder
from terrazzo.ir.expr import Expr
from terrazzo.ir.nodes import Block, Function, Op, Value
from terrazzo.ir.parameters import DescriptorPositions, Parameter
from terrazzo.ir.parser import parse
from terrazzo.ir.printer import to_text
from terrazzo.ir.simplify import constant_of, unbroadcast
from terrazzo.ir.table import TABLE, Machine, OpKind, Trait, define, has_effects, is_pure, require
from terrazzo.ir.types import DType, Kind, Shape, Type
from terrazzo.ir.verifier import verify

__all__ = [
    "TABLE",
    "Block",
    "Builder",
    "DType",
    "DescriptorPositions",
    "Expr",
    "Function",
    "Kind",
    "Machine",
    "Op",
    "OpKind",
    "Parameter",
    "Shape",
    "Trait",
    "Type",
    "Value",
    "constant_of",
    "define",
    "has_effects",
    "is_pure",
    "numerics",
    "ops",
    "parse",
    "require",
    "to_text",
    "types",
    "unbroadcast",
    "verify",
]
