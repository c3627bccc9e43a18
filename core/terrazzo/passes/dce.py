"""Dead code removal: fold the control flow that decides nothing, then drop what no effect depends on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from terrazzo.ir import Block, Builder, Function, Op, Value, constant_of, ops
from terrazzo.passes.rewrite import Copier, copy_function
from terrazzo.passes.waiting import make_spins_volatile

#: For each kind of loop, how many operands and region arguments come before the carried values.
_LOOPS = {ops.for_: (3, 1), ops.while_: (0, 0)}


def remove_dead_code(function: Function) -> Function:
    """Drop unused ops, results and carried values, and inline each `if_` whose condition is constant."""
    function = make_spins_volatile(function)  # a loop that spins has no effect, but is not dead
    aliases: dict[Value, Value] = {}
    _find_aliases(function.body, aliases)
    folded = copy_function(function, lambda builder: _Folder(builder, aliases))
    sweep_dead_code(folded.body)
    return folded


def sweep_dead_code(body: Block) -> None:
    """Drop what no effect depends on, in place. The ops and values that stay are the same objects."""
    _sweep(body, _Liveness(body))


def must_run(op: Op) -> bool:
    """Whether `op` itself, apart from its regions, has to stay even if its results are unused."""
    if op.kind is ops.extern or op.kind is ops.inline_asm:
        return not op.attrs["pure"]
    return op.kind.writes or (op.kind.reads and op.attrs.get("volatile", False))


def _find_aliases(block: Block, aliases: dict[Value, Value]) -> None:
    """Record the results and arguments of branches and loops that only pass another value along."""

    def origin(value: Value) -> Value:
        trail = []
        while value in aliases:
            trail.append(value)
            value = aliases[value]
        aliases.update(dict.fromkeys(trail, value))
        return value

    for op in block.ops:
        for region in op.regions:
            _find_aliases(region, aliases)
        if op.kind is ops.if_:
            known = constant_of(op.operands[0])
            for result, if_true, if_false in zip(op.results, *(r.results for r in op.regions), strict=True):
                if known is not None or origin(if_true) is origin(if_false):
                    aliases[result] = if_true if known else if_false
        elif op.kind in _LOOPS:
            (bounds, index), body = _LOOPS[op.kind], op.regions[-1]
            for k, initial in enumerate(op.operands[bounds:]):
                if origin(body.results[k]) in (body.args[index + k], origin(initial)):
                    aliases[op.results[k]] = initial
                    aliases.update((region.args[index + k], initial) for region in op.regions)


class _Folder(Copier):
    """Makes users of an alias use its origin, which leaves the alias dead."""

    def __init__(self, builder: Builder, aliases: dict[Value, Value]) -> None:
        super().__init__(builder)
        self._aliases = aliases

    def copy_op(self, op: Op) -> Sequence[Value]:
        if not op.regions:
            return super().copy_op(op)
        operands = self.lookup(op.operands)
        if op.kind is ops.if_:
            return self._copy_if(op, operands)
        if op.kind in _LOOPS:
            return self._copy_loop(op, operands)
        return super().copy_op(op)

    def _copy_if(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        known = constant_of(operands[0])
        if known is not None:
            return self.inline(op.regions[0 if known else 1], ())
        taken, skipped = (self.copy_region(region) for region in op.regions)
        results = self.b.create(ops.if_, operands, (taken, skipped))
        return [a if a is b else r for r, a, b in zip(results, taken.results, skipped.results, strict=True)]

    def _copy_loop(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        bounds, index = _LOOPS[op.kind]

        def bypass(carried: Sequence[Value]) -> list[Value]:
            entries = zip(op.results, operands[bounds:], carried, strict=True)
            return [initial if result in self._aliases else value for result, initial, value in entries]

        def copy(region: Block) -> Block:
            types = [arg.type for arg in region.args]
            return self.b.region(types, lambda *a: self.inline(region, [*a[:index], *bypass(a[index:])]))

        return bypass(self.b.create(op.kind, operands, [copy(region) for region in op.regions], **op.attrs))


class _Liveness:
    """The ops and values that an effect depends on. Each is visited once."""

    def __init__(self, body: Block) -> None:
        self.ops: set[Op] = set()
        self.values: set[Value] = set()
        self._parents: dict[Op, Op | None] = {}
        #: For a result of a branch, or a carried value, the values that are alive if it is.
        self._sources: dict[Value, Sequence[Value]] = {}
        self._pending = list(body.results)
        self._index(body, None)
        while self._pending:
            value = self._pending.pop()
            if value not in self.values:
                self.values.add(value)
                self._pending += self._sources.get(value, ())
                self._keep(value.op)

    def _index(self, block: Block, parent: Op | None) -> None:
        for op in block.ops:
            self._parents[op] = parent
            if must_run(op):
                self._keep(op)
            if op.kind is ops.if_:
                yielded = zip(*(region.results for region in op.regions), strict=True)
                self._sources.update(zip(op.results, yielded, strict=True))
            elif op.kind in _LOOPS:
                bounds, index = _LOOPS[op.kind]
                for k, result in enumerate(op.results):
                    self._sources[result] = op.operands[bounds + k], op.regions[-1].results[k]
                    self._sources.update((region.args[index + k], [result]) for region in op.regions)
            for region in op.regions:
                self._index(region, op)

    def _keep(self, op: Op | None) -> None:
        while op is not None and op not in self.ops:
            self.ops.add(op)
            self._pending += _always_needed(op)
            op = self._parents[op]


def _always_needed(op: Op) -> Iterable[Value]:
    """What `op` needs in order to run, whichever of its results are used."""
    if op.kind is ops.for_:
        return op.operands[:3]
    if op.kind is ops.while_:
        return op.regions[0].results
    if op.kind is ops.if_ or not op.regions:
        return op.operands
    return [*op.operands, *(value for region in op.regions for value in region.results)]


def _sweep(block: Block, live: _Liveness) -> None:
    block.ops = [op for op in block.ops if op in live.ops]
    for op in block.ops:
        for region in op.regions:
            _sweep(region, live)
        if op.kind is not ops.if_ and op.kind not in _LOOPS:
            continue
        used = [result in live.values for result in op.results]
        op.results = tuple(compress(op.results, used))
        for region in op.regions if op.kind is ops.if_ else op.regions[-1:]:
            region.results = list(compress(region.results, used))
        if op.kind in _LOOPS:
            bounds, index = _LOOPS[op.kind]
            op.operands = (*op.operands[:bounds], *compress(op.operands[bounds:], used))
            for region in op.regions:
                region.args[index:] = compress(region.args[index:], used)
