"""Which memory a kernel may read and write, as far as its IR tells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from terrazzo.ir import Function, Op, Value, constant_of, flows, ops, unbroadcast
from terrazzo.ir.nodes import reachable

STORES = (ops.store, ops.atomic_rmw, ops.atomic_cas)
HARMLESS = (ops.print_, ops.host_call, ops.assert_, ops.assume, ops.barrier, ops.fence)
_ADVANCES = (ops.addptr, ops.strided)
#: These pass on the bits of their sources unchanged.
_MOVES = (
    *ops.CONTROL,
    *(ops.select, ops.guarded, ops.hint, ops.bitcast),
    *(ops.broadcast, ops.reshape, ops.permute, ops.slice_, ops.concat, ops.gather),
)
#: A remainder of an address by at most this much tells its alignment, and leads to no other allocation.
_PAGE = 4096


class Footprint(NamedTuple):
    """The allocations that a kernel may touch, by the positions of the IR function's pointer parameters.

    An access is untraced if its address need not lie in the allocation of any of them: it was loaded from
    memory or made from an integer, or code that the IR does not show makes it.
    """

    read: tuple[int, ...]
    written: tuple[int, ...]
    reads_untraced: bool
    writes_untraced: bool
    prints: bool = False

    @classmethod
    def of(cls, function: Function) -> Footprint:
        tracer = AddressTracer(function)
        accesses = [op for op in function.body.walk() if op.kind not in HARMLESS]
        read, reads_untraced = tracer.trace(op for op in accesses if _may_read(op))
        written, writes_untraced = tracer.trace(op for op in accesses if may_write(op))
        prints = any(op.kind is ops.print_ or op.kind is ops.host_call for op in function.body.walk())
        return cls(read, written, reads_untraced, writes_untraced, prints)

    @classmethod
    def recorded(cls, metadata: Any) -> Footprint:
        """That of a compiled kernel. One that was stored without a footprint may touch anything."""
        if hasattr(metadata, "footprint"):
            read, written, *flags = metadata.footprint
            return cls(tuple(read), tuple(written), *flags)
        return cls((), (), True, True).widened(metadata.parameters)

    def widened(self, parameters: Iterable[str]) -> Footprint:
        """For code that the IR does not describe: it may read and write every pointer among these types."""
        pointers = tuple(i for i, name in enumerate(parameters) if name.startswith("*"))
        return self._replace(read=pointers, written=pointers)


def written_parameters(function: Function) -> list[int]:
    """The positions of the pointers that are the base of a store or an atomic, and so cannot be read-only."""
    sources = _sources(function)

    def bases(value: Value) -> list[Value]:
        return sources[value][:1] if value.op and value.op.kind in _ADVANCES else sources[value]

    addresses = [op.operands[0] for op in function.body.walk() if op.kind in STORES]
    return list(_pointer_positions(function, reachable(addresses, bases)))


class AddressTracer:
    """Follows addresses back to the parameters whose allocations they lie in."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._sources = _sources(function)
        users: dict[Value, list[Value]] = defaultdict(list)
        for value, sources in self._sources.items():
            for source in sources:
                users[source].append(value)
        pointers = [value for value in (*users, *self._sources) if value.dtype.is_pointer]
        #: The pointers, and the numbers that were computed from them.
        self._addresses = reachable(pointers, users.__getitem__)
        #: The addresses that were computed from a parameter.
        self._anchored = reachable((x for x in function.body.args if x.dtype.is_pointer), users.__getitem__)
        #: The results of branches, and the values that loops carry.
        self._carriers = {
            value for op in function.body.walk() if op.kind in ops.CONTROL for value, _ in address_flows(op)
        }

    def trace(self, accesses: Iterable[Op]) -> tuple[tuple[int, ...], bool]:
        """The parameters that these ops access memory through, and whether any access is untraced."""
        addresses, is_opaque = [], False
        for op in accesses:
            if op.kind is ops.load or op.kind in STORES:
                addresses.append(op.operands[0])
            else:
                given = [value for value in op.operands if self._may_be_address(value)]
                addresses += given
                has_own_state = op.kind is not ops.inline_asm and not op.attrs.get("pure")
                is_opaque |= bool(given) or has_own_state
        reached = reachable(addresses, self._addresses_behind)
        return _pointer_positions(self._function, reached), is_opaque or not all(
            map(self._is_traced, reached)
        )

    def stores_an_address(self) -> bool:
        """Whether the kernel may put a parameter's address in memory, as in filling a pointer table."""
        stores = (op for op in self._function.body.walk() if op.kind in STORES)
        return any(op.operands[-2] in self._anchored for op in stores)

    def _may_be_address(self, value: Value) -> bool:
        is_wide = value.dtype.is_integer and value.dtype.bits == 64
        return is_wide or value.dtype.is_pointer or value in self._addresses

    def _is_move(self, value: Value) -> bool:
        op = value.op
        if op is None:
            return value in self._carriers
        keeps_bits = all(x.dtype.is_integer and x.dtype.bits == 64 for x in (*op.operands, value))
        return op.kind in _MOVES or (op.kind is ops.cast and keeps_bits)

    def _addresses_behind(self, value: Value) -> list[Value]:
        sources = self._sources[value]
        if self._is_move(value):  # the front end gives null to a pointer that a path leaves unset
            return [x for x in sources if not _is_null(x)]
        return [x for x in sources if x in self._addresses]

    def _is_traced(self, value: Value) -> bool:
        """Whether `value` stays in the allocations of the addresses behind it."""
        if value not in self._anchored:
            return False
        if self._is_move(value):
            return True
        if value.op is None:
            return not self._sources[value]
        kind, behind = value.op.kind, self._addresses_behind(value)
        if kind is ops.sub or kind in _ADVANCES:
            return behind == [value.op.operands[0]]
        if kind is ops.and_:  # rounds an address down
            return len(behind) == 1 and any(-_PAGE <= mask < 0 for mask in _constants(value.op.operands))
        return kind is ops.add and len(behind) == 1


def _may_read(op: Op) -> bool:
    """Foreign code has the trait WRITES alone, and even if pure it may load."""
    return op.kind.reads or (op.kind.writes and op.kind is not ops.store)


def may_write(op: Op) -> bool:
    return op.kind.writes and not op.attrs.get("pure")


def _pointer_positions(function: Function, values: set[Value]) -> tuple[int, ...]:
    return tuple(i for i, x in enumerate(function.body.args) if x in values and x.dtype.is_pointer)


def _sources(function: Function) -> dict[Value, list[Value]]:
    sources: dict[Value, list[Value]] = defaultdict(list)
    for op in function.body.walk():
        for value, source in address_flows(op):
            sources[value].append(source)
    return sources


def address_flows(op: Op) -> Iterable[tuple[Value, Value]]:
    """Pairs of a value that `op` defines and one that it may take an address from."""
    if op.kind in ops.CONTROL:
        carried = [(value, source) for value, sources in flows(op) for source in sources]
        return [*carried, (op.regions[0].args[0], op.operands[0])] if op.kind is ops.for_ else carried
    if op.kind.reads or _drops_address(op):
        return []
    if op.kind is ops.select or op.kind is ops.guarded:
        return [(op.result, operand) for operand in op.operands[1:]]
    if op.kind is ops.gather:
        return [(op.result, op.operands[0])]
    holders = [op.results, *[region.args for region in op.regions]]
    givers = [op.operands, *[region.results for region in op.regions]]
    return [(value, source) for held in holders for value in held for given in givers for source in given]


def _drops_address(op: Op) -> bool:
    if op.kind is ops.and_ or op.kind is ops.rem:
        limits = op.operands if op.kind is ops.and_ else op.operands[1:]
        return any(0 <= limit <= _PAGE for limit in _constants(limits))
    return op.kind in (ops.eq, ops.ne, ops.lt, ops.le)


def _is_null(value: Value) -> bool:
    op = unbroadcast(value).defined_by(ops.bitcast)
    return op is not None and value.dtype.is_pointer and constant_of(op.operands[0]) == 0


def _constants(values: Iterable[Value]) -> Iterator[int]:
    """The integer constants among `values`, with 64 bits read as signed."""
    for value in values:
        if isinstance(number := constant_of(value), int):
            yield (number + 2**63) % 2**64 - 2**63
