"""The intermediate representation: SSA values with tile types, structured regions, and one op table."""

import importlib
from typing import TYPE_CHECKING, Any

from terrazzo.ir import numerics, ops, types
from terrazzo.ir.control_flow import flows
from terrazzo.ir.nodes import Block, Function, Op, Value
from terrazzo.ir.parameters import DescriptorPositions, Parameter
from terrazzo.ir.records import record
from terrazzo.ir.simplify import constant_of, unbroadcast
from terrazzo.ir.table import (
    TABLE,
    BufferEffect,
    Machine,
    OpKind,
    Trait,
    define,
    has_effects,
    is_pure,
    require,
)
from terrazzo.ir.types import DType, Kind, Placement, Shape, Type

if TYPE_CHECKING:
    from terrazzo.ir.builder import Builder
    from terrazzo.ir.expr import Expr
    from terrazzo.ir.parser import parse
    from terrazzo.ir.printer import to_text
    from terrazzo.ir.verifier import verify
else:
    #: A process that finds its kernels in the cache needs none of these, so they are imported on first use.
    _LAZY = {
        "Builder": "builder",
        "Expr": "expr",
        "parse": "parser",
        "to_text": "printer",
        "verify": "verifier",
    }

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
        return globals().setdefault(name, getattr(module, name))


__all__ = [
    "TABLE",
    "Block",
    "BufferEffect",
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
    "Placement",
    "Shape",
    "Trait",
    "Type",
    "Value",
    "constant_of",
    "define",
    "flows",
    "has_effects",
    "is_pure",
    "numerics",
    "ops",
    "parse",
    "record",
    "require",
    "to_text",
    "types",
    "unbroadcast",
    "verify",
]
