"""Putting the tiles of products in tensor memory, and leaving sums there for as long as can be.

A *chain* is the values that take one region in turn: a sum, the next product's sum that starts from it, and
what a loop carries of them. A value is loaded only for a use that is not its chain's next link.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Type, Value, ops
from terrazzo.ir.nodes import used_values
from terrazzo.ir.types import u32

from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tcgen05.layouts import TensorLayout
from terrazzo_nvidia.tcgen05.plan import Tcgen05Plan
from terrazzo_nvidia.tma import mbarrier

#: The attribute of a function that has run out of tensor memory once, and keeps only running sums there.
CROWDED = "crowded_tensor_memory"


@dataclass(eq=False)
class _Chain:
    layout: TensorLayout
    region: Value | None = None
    #: The value that the region has, and whether that is nowhere else.
    content: Value | None = None
    is_only_copy: bool = False


def use_tensor_memory(program: Program) -> None:
    """Turn each dot that has a `Tcgen05Plan` into an `mma`. `allocation` sets how many columns there are."""
    body = program.function.body
    if not any(map(_plan_of, body.walk())):
        return
    e = Editor(program, None)
    token, mbarriers = e.ring(Type(u32), SharedLayout(()), 1), mbarrier.new_ring(e, tcgen05.MBARRIERS, 1)
    e.add(tcgen05.alloc, [token], columns=0)
    base = e.add(tcgen05.base, [token, mbarriers]).result
    _Lowering(program, body, (base, token, mbarriers), {}).run()
    body.ops = [*e.ops, *body.ops, Op(tcgen05.free, (base, token, mbarriers), {"columns": 0})]


def _plan_of(op: Op) -> Tcgen05Plan | None:
    return plan if isinstance(plan := op.notes.get("plan"), Tcgen05Plan) else None


def _sums_of(op: Op) -> dict[Value, tuple[Value, TensorLayout]]:
    """The results that `op` leaves in tensor memory, each with the value that it starts from."""
    if plan := _plan_of(op):
        assert plan.operands[2] is not None
        return {op.result: (op.operands[2], plan.operands[2])}
    if op.kind is not ops.for_:
        return {}
    made = {value: layout for each in op.regions[0].ops for value, (_, layout) in _sums_of(each).items()}
    carried = zip(op.results, op.operands[3:], op.regions[0].results, strict=True)
    return {result: (first, made.pop(last)) for result, first, last in carried if last in made}


class _Lowering:
    """Of one block. `chains` has the arguments and results that its loop keeps in tensor memory."""

    def __init__(
        self, program: Program, block: Block, handles: tuple[Value, Value, Value], chains: dict[Value, _Chain]
    ) -> None:
        self._program, self._block, self._handles, self._chains = program, block, handles, chains
        self._e, self._position = Editor(program, None), 0
        uses = [*map(used_values, block.ops), block.results]
        self._last_use = {value: position for position, used in enumerate(uses) for value in used}
        self._sums = {op: _sums_of(op) for op in block.ops}
        #: The sums that the next product or trip goes on with.
        self._continued = set(chains)
        made = {value for sums in self._sums.values() for value in sums}
        for sums in reversed(self._sums.values()):
            for result, (first, layout) in sums.items():
                chain = chains.setdefault(result, _Chain(layout))
                if first in made and first not in chains:
                    chains[first] = chain
                    self._continued.add(first)

    def run(self, carried: Sequence[tuple[_Chain, Value]] = ()) -> None:
        """`carried` says what each region must have at the end."""
        for position, op in enumerate(self._block.ops):
            self._position, self._e.span = position, op.span
            if plan := _plan_of(op):
                self._product(op, plan)
            elif self._sums[op]:
                self._loop(op)
            else:
                self._load(*used_values(op))
                for region in op.regions if op.kind in ops.CONTROL else ():
                    _Lowering(self._program, region, self._handles, {}).run()
                self._e.ops.append(op)
            for result in self._sums[op]:
                self._chains[result].content, self._chains[result].is_only_copy = result, True
                if CROWDED in self._program.function.attrs and result not in self._continued:
                    self._load(result)
        self._position = len(self._block.ops)
        for _, value in carried:
            self._block.results.remove(value)
        self._load(*self._block.results)
        for chain, value in carried:
            self._fill(chain, value)
        self._block.ops = self._e.ops

    def _load(self, *values: Value) -> None:
        for value in values:
            if (chain := self._chains.get(value)) and chain.content is value and chain.is_only_copy:
                assert chain.region is not None
                self._e.redefine(value, tcgen05.add_load(self._e, chain.region, value))
                chain.is_only_copy = False

    def _fill(self, chain: _Chain, value: Value, stores: bool = True) -> Value:
        """The chain's region, which now has `value`, and which the present op is free to overwrite."""
        if chain.region is None:
            attrs = {"dtype": value.dtype, "shape": value.shape}
            self._e.ops.append(Op(tcgen05.region, self._handles[:1], attrs, (), self._e.span, [chain.layout]))
            chain.region = self._e.ops[-1].result
        if (old := chain.content) and self._last_use.get(old, -1) >= self._position + (old is value):
            self._load(old)
        if old is not value and stores:
            self._load(value)
            self._e.add(tcgen05.store, [chain.region, value])
            chain.content, chain.is_only_copy = value, False
        return chain.region

    def _product(self, dot: Op, plan: Tcgen05Plan) -> None:
        operands, adds = list(dot.operands), not simt.is_zero(dot.operands[2])
        for which, layout in enumerate(plan.operands):
            if layout and which != 2:
                operands[which] = self._fill(
                    _Chain(layout), operands[which], stores=not simt.is_buffer(operands[which])
                )
        operands[2] = self._fill(self._chains[dot.result], operands[2], stores=adds)
        operands += [*filter(simt.is_buffer, dot.operands[3:]), *self._handles[1:]]
        self._e.add(tcgen05.mma, operands, notes={"plan": plan}, product=dot.kind.name, adds=adds)

    def _loop(self, loop: Op) -> None:
        """The loop no longer carries its sums."""
        (body,), sums = loop.regions, self._sums[loop]
        kept = [k for k, result in enumerate(loop.results) if result not in sums]
        operands = *loop.operands[:3], *(loop.operands[3 + k] for k in kept)
        firsts = [first for first, _ in sums.values()]
        self._load(*operands, *list(used_values(loop))[len(loop.operands) :])
        self._load(*(first for first in firsts if firsts.count(first) > 1))
        inner, carried = dict[Value, _Chain](), []
        for result, argument, last in zip(loop.results, body.args[1:], body.results, strict=True):
            if result in sums:
                first, layout = sums[result]
                inner[argument] = inner[last] = _Chain(
                    layout, self._fill(self._chains[result], first), argument, True
                )
                carried.append((inner[last], last))
        body.args = [body.args[0], *(body.args[1 + k] for k in kept)]
        results = [body.results[k] for k in kept]
        _Lowering(self._program, body, self._handles, inner).run(carried)
        body.results = results
        self._e.ops.append(loop.replaced(operands=operands, results=tuple(loop.results[k] for k in kept)))
