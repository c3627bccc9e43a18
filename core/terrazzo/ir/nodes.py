"""The four things that a program is made of: values, ops, blocks and functions."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from terrazzo.errors import Span
from terrazzo.ir.parameters import DescriptorPositions, Parameter, find_descriptors
from terrazzo.ir.types import DType, Placement, Shape, Type

if TYPE_CHECKING:
    from terrazzo.ir.table import OpKind

_Node = TypeVar("_Node")
_NO_NOTES: Mapping[str, Any] = MappingProxyType({})


class Value:
    """A result of `op`, or an argument of a block when `op` is None."""

    __slots__ = ("dtype", "op", "shape", "type")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type = type
        self.dtype: DType = type.dtype
        self.shape: Shape = type.shape
        self.op = op

    def defined_by(self, kind: OpKind) -> Op | None:
        """The op that gives this value, if it is of that kind."""
        return self.op if self.op is not None and self.op.kind is kind else None

    def __repr__(self) -> str:
        return f"<{self.op.kind.name if self.op else 'argument'}: {self.type}>"


class Op:
    """One use of an entry in the op table. Ops do not change once built; passes build new ones.

    `attrs` are part of the op's meaning. `notes` are attributes that are not: they say how a back end has
    decided to compile the op. The kind's rule gives the types of the results, and `placements` adds to them.
    """

    __slots__ = ("attrs", "kind", "notes", "operands", "regions", "results", "span")

    def __init__(
        self,
        kind: OpKind,
        operands: tuple[Value, ...],
        attrs: dict[str, Any],
        regions: tuple[Block, ...] = (),
        span: Span | None = None,
        placements: Sequence[Placement | None] = (),
        notes: Mapping[str, Any] = _NO_NOTES,
    ) -> None:
        self.kind = kind
        self.operands = operands
        self.attrs = attrs
        self.regions = regions
        self.span = span
        self.notes = notes
        if placements:
            types = map(Type.placed, kind.infer(self), itertools.chain(placements, itertools.repeat(None)))
            self.results = tuple([Value(type, self) for type in types])
        else:
            self.results = tuple([Value(type.tile, self) for type in kind.infer(self)])

    def replaced(self, **fields: Any) -> Op:
        """An op to put in this one's place. It takes over the results, so their users need no rewriting."""
        new = copy.copy(self)
        for name, value in fields.items():
            setattr(new, name, value)
        for result in new.results:
            result.op = new
        return new

    def noted(self, **notes: Any) -> Op:
        """`replaced`, with more notes."""
        return self.replaced(notes={**self.notes, **notes})

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def __repr__(self) -> str:
        return f"<{self.kind.name} {self.attrs or ''}{[value.type for value in self.results]}>"


class Block:
    """A sequence of ops that takes `args` and yields `results`. It sees the values of enclosing blocks."""

    __slots__ = ("args", "ops", "results")

    def __init__(self, arg_types: Iterable[Type] = ()) -> None:
        self.args = [Value(type) for type in arg_types]
        self.ops: list[Op] = []
        self.results: list[Value] = []

    def walk(self) -> Iterator[Op]:
        return all_ops(self.ops)


def all_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """`ops` in program order, each before those in its regions."""
    for op in ops:
        yield op
        for region in op.regions:
            yield from all_ops(region.ops)


def all_blocks(block: Block) -> list[Block]:
    """`block` and every region within it, outermost first."""
    return [block, *(region for op in block.walk() for region in op.regions)]


def defined_within(op: Op) -> set[Value]:
    """The values that the regions of `op` define, at any depth."""
    blocks = [block for region in op.regions for block in all_blocks(region)]
    return {x for block in blocks for group in (block.args, *(y.results for y in block.ops)) for x in group}


def used_values(op: Op) -> Iterator[Value]:
    """The operands of `op` and all that its regions use, their own values included."""
    yield from op.operands
    for region in op.regions:
        yield from region.results
        for inner in region.ops:
            yield from used_values(inner)


def reachable(values: Iterable[_Node], sources: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    """`values`, their `sources`, the sources of those, and so on."""
    seen = set(values)
    pending = list(seen)
    while pending:
        found = set(sources(pending.pop())) - seen
        seen |= found
        pending += found
    return seen


@dataclass
class Function:
    """A kernel with every call inlined. `body.args` are scalars, one for each of `parameters`."""

    name: str
    parameters: list[Parameter]
    body: Block
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def descriptors(self) -> list[DescriptorPositions]:
        """The tensor descriptors that the host passes, in order."""
        return find_descriptors(self.parameters)
