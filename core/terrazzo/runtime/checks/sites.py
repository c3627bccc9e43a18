"""What the monitor needs to know of each access in a kernel."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from terrazzo import passes
from terrazzo.errors import Span
from terrazzo.ir import Function, Op, OpKind, constant_of, ops
from terrazzo.ir.nodes import all_ops
from terrazzo.runtime.checks.layout import Access
from terrazzo.runtime.compile.footprint import AddressTracer

_ACQUIRING, _RELEASING = ("acquire", "acq_rel"), ("release", "acq_rel")


class Site(NamedTuple):
    access: Access
    #: Of an element, in bytes.
    width: int
    shape: tuple[int, ...]
    #: The positions of the parameters that its pointer may come from. None if it may come from elsewhere.
    parameters: Sequence[int] | None
    acquires: bool
    releases: bool
    is_compare_and_swap: bool
    #: Whether a program may be waiting here for another.
    polls: bool
    #: Whether a program may be taking its next job here, as with `tl.atomic_add(counter, 1)` in a loop.
    draws: bool
    span: Span | None

    @classmethod
    def from_json(cls, fields: Iterable[Any]) -> Site:
        site = cls._make(fields)
        return site._replace(access=Access(site.access), span=Span._from_json(site.span))

    @property
    def shows_values(self) -> bool:
        """Whether the monitor needs the op's second operand."""
        return self.access is Access.WRITE or self.is_compare_and_swap


def drop_blind_acquires(function: Function) -> Function:
    """An atomic whose result is unused cannot tell who came before it, so no program can rely on its order.

    Such an atomic still acquires if the kernel looks at the same argument with one that does not.
    """
    users, tracer = passes.find_users(function.body), AddressTracer(function)
    atomics = [op for op in function.body.walk() if op.kind in passes.ACCESSES and _access(op).is_atomic]
    looks = [op for op in atomics if users.get(op.result) and op.attrs.get("ordering") not in _ACQUIRING]
    seen, is_untraced = tracer.trace(looks)
    blind = {op for op in atomics if op.attrs.get("ordering") in _ACQUIRING and not users.get(op.result)}
    if looks:
        traces = {op: tracer.trace([op]) for op in blind if not is_untraced}
        blind = {op for op, (found, untraced) in traces.items() if not untraced and not {*found} & {*seen}}

    class Weakener(passes.Copier):
        def copy_op(self, op: Op) -> Any:
            if op not in blind:
                return super().copy_op(op)
            ordering = "release" if op.attrs["ordering"] in _RELEASING else "relaxed"
            return self.b.create(op.kind, self.lookup(op.operands), **op.attrs | {"ordering": ordering})

    return passes.copy_function(function, Weakener) if blind else function


def find_sites(function: Function, accesses: Iterable[Op]) -> dict[Op, Site]:
    users, tracer = passes.find_users(function.body), AddressTracer(function)
    in_while, in_loop = (_within(function, kinds) for kinds in ((ops.while_,), ops.LOOPS))
    after_fence, before_fence = _around_fences(function)

    def site_of(op: Op) -> Site:
        access, pointer, ordering = _access(op), op.operands[0], op.attrs.get("ordering")
        assert pointer.dtype.pointee is not None
        parameters, is_untraced = tracer.trace([op])
        is_seen = access is not Access.WRITE and bool(users.get(op.result))
        is_scalar = pointer.type.size == 1
        orders = access.is_atomic and op.attrs.get("scope") != "cta"
        counts = (
            access is Access.ATOMIC_WRITE and op.attrs.get("update") == "add" and op.result.dtype.is_integer
        )
        return Site(
            access,
            pointer.dtype.pointee.bytes,
            pointer.shape,
            None if is_untraced else parameters,
            acquires=orders and (ordering in _ACQUIRING or op in before_fence),
            releases=orders and (ordering in _RELEASING or (access.writes and op in after_fence)),
            is_compare_and_swap=op.kind is ops.atomic_cas,
            polls=is_seen and op in in_while and (access.is_atomic or is_scalar),
            draws=is_seen and op in in_loop and counts and is_scalar,
            span=op.span,
        )

    return {op: site_of(op) for op in accesses}


def _access(op: Op) -> Access:
    if op.kind is ops.store:
        return Access.WRITE
    if op.kind is ops.load:  # on a GPU, a volatile load is a relaxed atomic one
        return Access.ATOMIC_READ if op.attrs["volatile"] else Access.READ
    if op.kind is ops.atomic_cas:
        changes_nothing = op.operands[1] is op.operands[2]
    else:
        changes_nothing = op.attrs["update"] in ("add", "or", "xor") and constant_of(op.operands[1]) == 0
    return Access.ATOMIC_READ if changes_nothing else Access.ATOMIC_WRITE


def _within(function: Function, kinds: Container[OpKind]) -> set[Op]:
    return set(all_ops(op for op in function.body.walk() if op.kind in kinds))


def _around_fences(function: Function) -> tuple[set[Op], set[Op]]:
    """The ops that may run after a fence, and so release, and those that may run before one, and acquire."""
    order = list(function.body.walk())
    fences = [position for position, op in enumerate(order) if op.kind is ops.fence]
    if not fences:
        return set(), set()
    loops = [set(all_ops([op])) for op in order if op.kind in ops.LOOPS]
    beside = {op for loop in loops if any(order[fence] in loop for fence in fences) for op in loop}
    return {*order[fences[0] :], *beside}, {*order[: fences[-1]], *beside}
