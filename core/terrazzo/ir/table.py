"""The op table. An op is declared once, and everything else reads the declaration.

    @define(same(Kind.NUMBER), Trait.ELEMENTWISE | Trait.COMMUTATIVE)
    def add(lhs, rhs):
        return np.add(lhs, rhs)

The function is the op's meaning on NumPy arrays. Its positional parameters name the operands, and its
keyword-only ones the attributes, with their defaults. Two keyword names are not attributes: a meaning
that asks for `op` is given the op itself, and one that asks for `machine` the running `Machine`.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from terrazzo.errors import IRError
from terrazzo.ir.nodes import Block, Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.types import DType, Type

TypeRule = Callable[[Op], Type | Sequence[Type]]


class Trait(enum.Flag):
    """An op with neither READS nor WRITES is pure: it cannot trap, and may be moved, merged or dropped."""

    NONE = 0
    #: Operands and results have one shape, and each element depends on the same element only.
    ELEMENTWISE = enum.auto()
    COMMUTATIVE = enum.auto()
    READS = enum.auto()
    #: Changes memory or is otherwise seen from outside, and so keeps its place among all effects.
    WRITES = enum.auto()


@dataclass(frozen=True)
class BufferEffect:
    """What an op does to those of its operands that are buffers in shared memory: "read", "write" or "".

    An asynchronous access `starts` in one op, which must follow other threads' earlier accesses. It `ends`
    in another op, which their later accesses must follow. An op that declares no effect reads its buffers.
    """

    starts: str = ""
    ends: str = ""


class Machine(Protocol):
    """What the meaning of an op may ask of the interpreter. Addresses and masks have one shape."""

    program_id: tuple[int, int, int]
    grid: tuple[int, int, int]

    def run(self, block: Block, args: Sequence[Array]) -> list[Array]:
        """Run a region and return what it yields."""

    def run_lanes(self, block: Block, args: Sequence[Array]) -> list[Array]:
        """Run a region over scalars for each element of `args`, which have one shape."""

    def read(self, addresses: Array, mask: Array, dtype: DType) -> Array:
        """The elements at the live addresses, in row-major order."""

    def write(self, addresses: Array, mask: Array, values: Array) -> None:
        """Store the live elements of `values`; of several at one address, the last stays."""


class OpKind:
    """One row of the table."""

    def __init__(
        self,
        name: str,
        meaning: Callable[..., Any],
        rule: TypeRule,
        traits: Trait,
        regions: int,
        buffers: BufferEffect | None,
    ):
        self.name = name
        self.meaning = meaning
        self.region_count = regions
        self.elementwise = Trait.ELEMENTWISE in traits
        self.commutative = Trait.COMMUTATIVE in traits
        self.reads = Trait.READS in traits
        self.writes = Trait.WRITES in traits
        self.buffers = buffers
        self._rule = rule

        code = meaning.__code__
        keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        self.operand_names = code.co_varnames[: code.co_argcount]
        self.variadic = bool(code.co_flags & inspect.CO_VARARGS)
        self.attribute_names = tuple(name for name in keywords if name not in ("op", "machine"))
        self.defaults: dict[str, Any] = meaning.__kwdefaults__ or {}
        self.needs_machine = "machine" in keywords
        self._needs_op = "op" in keywords

    def infer(self, op: Op) -> Sequence[Type]:
        """Check `op` against this row and return the types of its results."""
        extra = len(op.operands) - len(self.operand_names)
        # Every op comes this way, and the messages take longer to format than the checks to make.
        if extra < 0 or (extra > 0 and not self.variadic):
            require(op, False, f"takes the operands {self.operand_names}")
        if len(op.regions) != self.region_count:
            require(op, False, f"takes {self.region_count} regions")
        if tuple(op.attrs) != self.attribute_names:
            require(op, False, f"takes the attributes {self.attribute_names}, not {tuple(op.attrs)}")
        types = self._rule(op)
        return (types,) if isinstance(types, Type) else types

    def complete(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """`attrs` with defaults filled in, in the declared order."""
        if not self.attribute_names:
            return attrs
        given = self.defaults | attrs
        return {name: given[name] for name in self.attribute_names if name in given} | attrs

    def evaluate(self, op: Op, operands: Sequence[Array], machine: Machine | None = None) -> Sequence[Array]:
        """Apply the meaning. The caller silences NumPy's floating-point warnings."""
        context: dict[str, Any] = {"op": op} if self._needs_op else {}
        if self.needs_machine:
            context["machine"] = machine
        results = self.meaning(*operands, **op.attrs, **context)
        return () if results is None else results if isinstance(results, list) else (results,)

    def __repr__(self) -> str:
        return self.name


TABLE: dict[str, OpKind] = {}


def define(
    rule: TypeRule,
    traits: Trait = Trait.NONE,
    *,
    name: str = "",
    regions: int = 0,
    buffers: BufferEffect | None = None,
) -> Callable[[Callable[..., Any]], OpKind]:
    """Add an op to the table. A plugin prefixes `name` with its own, as in `acme.prefetch`.

    The meaning returns an array, a list of arrays, or None.
    """

    def register(meaning: Callable[..., Any]) -> OpKind:
        kind = OpKind(name or meaning.__name__.rstrip("_"), meaning, rule, traits, regions, buffers)
        # A module runs a second time if Ctrl-C stopped its first import.
        known = TABLE.get(kind.name, kind).meaning
        if (known.__module__, known.__code__) != (meaning.__module__, meaning.__code__):
            raise ValueError(f"an op named {kind.name!r} exists already")
        TABLE[kind.name] = kind
        return kind

    return register


def require(op: Op, condition: object, expectation: str) -> None:
    """For type rules: fail, naming the op and its operands, unless `condition` holds."""
    if not condition:
        operands = ", ".join(str(value.type) for value in op.operands)
        raise IRError(f"{op.kind.name}({operands}): {expectation}", op.span)


def has_effects(op: Op) -> bool:
    """Whether running `op` can be seen other than through its results."""
    return op.kind.writes or any(has_effects(inner) for region in op.regions for inner in region.ops)


def is_pure(op: Op) -> bool:
    """Whether `op` neither has effects nor depends on memory."""
    kind = op.kind
    return not (kind.reads or kind.writes) and all(is_pure(inner) for r in op.regions for inner in r.ops)
