"""The analysis that finds the `Facts` of each integer and pointer in a function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from terrazzo.codegen.simt.analysis.facts import LARGEST, Facts, divisor_of
from terrazzo.codegen.simt.analysis.speculation import DIVISIONS, has_floats, is_formula
from terrazzo.codegen.simt.hardware import ANY_GRID
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import axis_bits
from terrazzo.codegen.simt.layouts.views import VIEWS, view_of
from terrazzo.ir import Block, DType, Function, Op, Value, constant_of, ops
from terrazzo.passes.rewrite import RuleTable


def analyse(function: Function, max_grid: Sequence[int] = ANY_GRID) -> dict[Value, Facts]:
    """The facts of every value of a `prepare`d function."""
    return _Analysis(function, max_grid).facts


def analyse_scalars(function: Function) -> dict[Value, Facts]:
    """The facts of the scalars of any function. Its tiles get none."""
    return _ScalarAnalysis(function).facts


def shared_quotients(division: Op, dividend: Facts) -> int:
    """Index bits such that elements that differ only in those, and have any of them, share a quotient.

    That holds for negative dividends too: of -8, -7, -6 and -5, only the first has another quotient by 4.
    """
    if not (divisor := constant_of(division.operands[1])):
        return 0
    dividend = dividend.proven()
    return dividend.block(divisor_of(int(divisor)))[1] & ~dividend.constant_bits


def steps_of_gap(lhs: Facts, rhs: Facts, mask: int) -> tuple[tuple[int, int], ...]:
    """The index bits in `mask` that move `lhs - rhs` by a known distance, with no wrap on either side."""
    pairs = enumerate(zip(_widened(lhs).proven().steps, _widened(rhs).proven().steps, strict=True))
    steps = [
        (1 << k, x - y)
        for k, (x, y) in pairs
        if x is not None and y is not None and (x or y) and mask >> k & 1
    ]
    return tuple(steps) if sum(abs(step) for _, step in steps) < LARGEST else ()


def _meet(a: Facts, b: Facts) -> Facts:
    """The facts of a tile that is wholly `a` or wholly `b`."""
    differ = sum(1 << k for k, (x, y) in enumerate(zip(a.steps, b.steps, strict=True)) if x != y)
    a, b = a.forgetting(differ), b.forgetting(differ)
    return Facts(a.steps, min(a.divisor, b.divisor), a.doubtful | b.doubtful, _limit(max, a, b))


def _widen(old: Facts, new: Facts) -> Facts:
    """`_meet`, but a limit that grows is dropped, so that the rounds of a loop come to an end."""
    facts = _meet(old, new)
    return facts if facts.limit == old.limit else facts._replace(limit=None)


def _counter_limit(loop: Op, position: int, initial: Facts) -> int | None:
    """The `limit` of a carried value that counts up by a constant, if no number of trips can overflow it."""
    body = loop.regions[-1]
    if (
        loop.kind is not ops.for_
        or initial.limit is None
        or not (add := body.results[position].defined_by(ops.add))
    ):
        return None
    step = constant_of(add.operands[1])
    if (
        add.operands[0] is not body.args[position + 1]
        or step is None
        or step < 0
        or add.result.dtype.is_float
    ):
        return None
    limit = initial.limit + (int(step) << body.args[0].dtype.bits)
    return limit if limit <= _highest(add.result.dtype) else None


def _limit(combine: Callable[[int, int], int], a: Facts, b: Facts) -> int | None:
    return None if a.limit is None or b.limit is None else combine(a.limit, b.limit)


def _highest(dtype: DType) -> int:
    """The greatest `limit`: no value up to it is negative, even if it is read as signed."""
    return (1 << dtype.bits - 1) - 1


def _equal_along(mask: int, count: int, divisor: int = 1) -> Facts:
    return Facts(tuple(0 if mask >> k & 1 else None for k in range(count)), divisor)


def _unknown(value: Value) -> Facts:
    return _equal_along(0, gf2.log2(value.type.size))


def _fitted(facts: Facts, dtype: DType) -> Facts:
    """`facts`, cut to the range of `dtype`. The divisor is at most half of it, where the sign changes."""
    half = _highest(dtype) + 1
    limit = facts.limit if facts.limit is not None and facts.limit < half else None
    steps = tuple(step and (step + half) % (2 * half) - half for step in facts.steps)
    certain = Facts(steps, min(facts.divisor, half, LARGEST), facts.doubtful, limit)
    if facts.speculative is None or (usual := _fitted(facts.speculative, dtype)) == certain:
        return certain
    return certain._replace(speculative=usual)


class _Analysis:
    def __init__(self, function: Function, max_grid: Sequence[int] = ANY_GRID) -> None:
        self._max_grid = max_grid
        self.facts: dict[Value, Facts] = {}
        self._carried: dict[Op, list[Facts]] = {}
        self.run(function.body, [Facts((), divisor_of(each.divisibility)) for each in function.parameters])

    def run(self, block: Block, args: Iterable[Facts]) -> list[Facts]:
        self._record(block.args, args)
        for op in block.ops:
            self._record(op.results, self._results(op, [self.facts[value] for value in op.operands]))
        return [self.facts[value] for value in block.results]

    def _record(self, values: Sequence[Value], facts: Iterable[Facts]) -> None:
        for value, each in zip(values, facts, strict=True):
            self.facts[value] = each if value.dtype.is_float else _fitted(each, value.dtype)

    def _results(self, op: Op, operands: list[Facts]) -> Iterable[Facts]:
        if op.kind is ops.if_:
            return map(_meet, *(self.run(region, ()) for region in op.regions))
        if op.kind is ops.for_:
            start, stop, step, *initial = operands
            limit = _limit(max, start, stop)
            if limit is None and start.natural and step.natural and op.operands[0].dtype.is_signed:
                limit = _highest(op.operands[0].dtype)
            return self._loop(op, [Facts((), min(start.divisor, step.divisor), limit=limit)], initial)
        if op.kind is ops.while_:
            return self._loop(op, [], operands)
        if op.kind in (ops.program_id, ops.num_programs):
            return [Facts((), limit=self._max_grid[op.attrs["axis"]])]
        return self._computed(op, operands)

    def _computed(self, op: Op, operands: list[Facts]) -> Iterable[Facts]:
        if (rule := _rule_for(op)) is None:
            return map(_unknown, op.results)
        facts = rule(op, *(each.certain for each in operands))
        divides = op.kind in DIVISIONS
        if not (divides or any(each.speculative for each in operands)):
            return [facts]
        if op.kind is ops.hint:
            return [self._promised(op, facts)]
        if not is_formula(op):
            return [facts]
        usual = (_usual_division if divides else rule)(op, *(each.usual for each in operands))
        return [facts._replace(speculative=usual)]

    def _promised(self, hint: Op, facts: Facts) -> Facts:
        """`tl.multiple_of` speaks of the start of each run. If no run is certain, it means the usual runs."""
        operand, inner = self.facts[hint.operands[0]], hint.operands[0].defined_by(ops.hint)
        usual = _hint(hint, operand.usual)
        divisor = usual.forgetting(~facts.bits_with(lambda _: True)).divisor
        if hint.attrs["fact"] == "divisibility":
            facts = operand._replace(divisor=max(operand.divisor, divisor))
        elif inner is not None and inner.attrs["fact"] == "divisibility":  # whose runs are now promised too
            facts = facts._replace(divisor=max(facts.divisor, min(divisor, _hint(inner, facts).divisor)))
        return facts._replace(speculative=usual)

    def _loop(self, op: Op, index: list[Facts], initial: list[Facts]) -> list[Facts]:
        limits = [_counter_limit(op, k, each) for k, each in enumerate(initial)]

        def widened(olds: list[Facts], news: list[Facts]) -> list[Facts]:
            pairs = zip(map(_widen, olds, news), limits, strict=True)
            return [facts if limit is None else facts._replace(limit=limit) for facts, limit in pairs]

        # Starting from what an outer loop's last round found keeps nested loops from taking exponential time.
        carried = widened(self._carried.get(op, initial), initial)
        while True:
            yielded = [self.run(region, [*index, *carried]) for region in op.regions][-1]
            weaker = widened(carried, yielded)
            if weaker == carried:
                self._carried[op] = carried
                return carried
            carried = weaker


class _ScalarAnalysis(_Analysis):
    def __init__(self, function: Function) -> None:
        promises = (op.operands[0] for op in function.body.ops if op.kind is ops.assume)
        self._assumed = {value for condition in promises for value in _bounded(condition)}
        super().__init__(function)

    def _record(self, values: Sequence[Value], facts: Iterable[Facts]) -> None:
        super()._record(values, facts)
        for value in self._assumed.intersection(values):
            if value.dtype.is_signed and not self.facts[value].natural:
                self.facts[value] = self.facts[value]._replace(limit=_highest(value.dtype))

    def _computed(self, op: Op, operands: list[Facts]) -> Iterable[Facts]:
        if any(value.shape for value in (*op.operands, *op.results)):
            return map(_unknown, op.results)
        return super()._computed(op, operands)


def _bounded(condition: Value) -> Iterator[Value]:
    """The values that are not negative if `condition` holds."""
    op = condition.op
    if op is not None and op.kind is ops.and_:
        yield from (value for term in op.operands for value in _bounded(term))
    elif op is not None and op.kind in (ops.lt, ops.le):
        bound = constant_of(op.operands[0])
        yield from op.operands[1:] if bound is not None and bound >= 0 else ()


def _view(op: Op, source: Facts, *others: Facts) -> Facts:
    view = view_of(op)
    for other in others:
        source = _meet(source, other)
    source = source.forgetting(view.start)
    steps = tuple(source.steps[gf2.log2(bit)] if bit else 0 for bit in view.matrix)
    doubtful = sum(1 << k for k, bit in enumerate(view.matrix) if bit & source.doubtful)
    return source._replace(steps=steps, doubtful=doubtful).forgetting(sum(view.choice))


_Rule = Callable[..., Facts]
_RULES = RuleTable[_Rule]()


def _rule_for(op: Op) -> _Rule | None:
    if op.kind in VIEWS:
        return _view
    if op.kind in _RULES and (op.kind is ops.hint or not has_floats(op)):
        return _RULES[op.kind]
    return _pointwise if len(op.results) == 1 and (op.kind.elementwise or op.kind is ops.load) else None


def _pointwise(op: Op, *operands: Facts) -> Facts:
    """Equal operands give equal results."""
    constant = 0 if op.attrs.get("volatile") or op.kind.writes else -1
    for each in operands:
        constant &= each.constant_bits
    return _equal_along(constant, gf2.log2(op.result.type.size))


@_RULES.rule(ops.const)
def _const(op: Op) -> Facts:
    number = int(op.attrs["value"])
    return Facts((), divisor_of(number), limit=number if number >= 0 else None)


@_RULES.rule(ops.iota)
def _iota(op: Op) -> Facts:
    return Facts(tuple(gf2.bits(op.attrs["size"] - 1)), LARGEST, limit=op.attrs["size"] - 1)


def _scaled(a: Facts, factor: int) -> Facts:
    steps = tuple(step and step * factor for step in a.steps)
    limit = a.limit * factor if a.limit is not None and factor >= 0 else None
    return Facts(steps, a.divisor * divisor_of(factor), a.doubtful, limit)


def _widened(a: Facts) -> Facts:
    if a.limit is not None and not a.doubtful and sum(abs(step or 0) for step in a.steps) <= a.limit:
        return a
    return a._replace(doubtful=a.doubtful | a.bits_with(bool) & ~a.block(LARGEST)[1])


@_RULES.rule(ops.add, ops.sub, ops.addptr)
def _add(op: Op, a: Facts, b: Facts) -> Facts:
    if pointee := op.result.dtype.pointee:
        b = _scaled(b if op.operands[1].dtype.bits == 64 else _widened(b), pointee.bytes)
    elif op.kind is ops.sub:
        b = _scaled(b, -1)
    steps = tuple(None if x is None or y is None else x + y for x, y in zip(a.steps, b.steps, strict=True))
    known = Facts(steps).bits_with(lambda _: True)
    divisor = min(a.alignment(known), b.alignment(known))
    return Facts(steps, divisor, (a.doubtful | b.doubtful) & known, _limit(operator.add, a, b))


@_RULES.rule(ops.neg)
def _neg(op: Op, a: Facts) -> Facts:
    return _scaled(a, -1)


@_RULES.rule(ops.mul)
def _mul(op: Op, a: Facts, b: Facts) -> Facts:
    if (factor := constant_of(op.operands[1])) is not None:
        return _scaled(a, int(factor))
    return _pointwise(op, a, b)._replace(
        divisor=a.alignment() * b.alignment(), limit=_limit(operator.mul, a, b)
    )


def _shift_count(op: Op) -> int | None:
    count = constant_of(op.operands[1])
    return int(count) if count is not None and 0 <= count < op.result.dtype.bits else None


@_RULES.rule(ops.shl)
def _shl(op: Op, a: Facts, b: Facts) -> Facts:
    count = _shift_count(op)
    return _pointwise(op, a, b)._replace(divisor=a.alignment()) if count is None else _scaled(a, 1 << count)


@_RULES.rule(ops.shr)
def _shr(op: Op, a: Facts, b: Facts) -> Facts:
    if (count := _shift_count(op)) is None:
        return _pointwise(op, a, b)
    facts = _equal_along(a.proven().block(1 << count)[1], len(a.steps), a.alignment() >> count or 1)
    return facts._replace(limit=a.limit and a.limit >> count)


@_RULES.rule(ops.and_)
def _and(op: Op, a: Facts, b: Facts) -> Facts:
    if (number := constant_of(op.operands[1])) is None or op.result.dtype.bits == 1:
        return _pointwise(op, a, b)._replace(divisor=max(a.alignment(), b.alignment()))
    mask, a = int(number), a.proven()
    if mask & 1:
        size, inner = a.block(divisor_of(mask + 1))
        facts = Facts(a.forgetting(~inner).steps, size)
    else:
        facts = _equal_along(a.block(divisor_of(mask))[1], len(a.steps), divisor_of(mask))
    return facts._replace(limit=b.limit)


@_RULES.rule(*DIVISIONS)
def _divide(op: Op, a: Facts, b: Facts) -> Facts:
    """Runs are certain only if the dividend is not negative, which rounds up, and the divisor is not 0."""
    is_usual = (a.natural or not op.result.dtype.is_signed) and constant_of(op.operands[1])
    return _divided(op, a, b, b.alignment() if is_usual else 1)


def _usual_division(op: Op, a: Facts, b: Facts) -> Facts:
    return _divided(op, a, b, 1 if constant_of(op.operands[1]) == 0 else b.alignment())


def _divided(op: Op, a: Facts, b: Facts, block: int) -> Facts:
    """The numbers of an aligned `block` share their quotient."""
    a = a.proven()
    inner = a.block(block)[1] & b.constant_bits
    if op.kind is ops.div:
        return _equal_along(inner, len(a.steps))._replace(limit=a.limit if b.natural else None)
    kept = a.forgetting(~inner)
    return Facts(kept.steps, min(kept.divisor, b.alignment()), 0, a.limit)


@_RULES.rule(ops.lt, ops.le)
def _compare(op: Op, a: Facts, b: Facts) -> Facts:
    """A block is wholly below an aligned bound, or wholly at or above it."""
    moving, bound = (a, b) if op.kind is ops.lt else (b, a)
    return _equal_along(moving.proven().block(bound.alignment())[1] & bound.constant_bits, len(a.steps))


@_RULES.rule(ops.minimum, ops.maximum)
def _extremum(op: Op, a: Facts, b: Facts) -> Facts:
    limit, dtype = _limit(min if op.kind is ops.minimum else max, a, b), op.result.dtype
    if limit is None and op.kind is ops.maximum and dtype.is_signed and (a.natural or b.natural):
        limit = _highest(dtype)
    return _pointwise(op, a, b)._replace(divisor=min(a.alignment(), b.alignment()), limit=limit)


@_RULES.rule(ops.select)
def _select(op: Op, condition: Facts, a: Facts, b: Facts) -> Facts:
    return _meet(a, b).forgetting(~condition.constant_bits)


@_RULES.rule(ops.cast, ops.bitcast)
def _cast(op: Op, a: Facts) -> Facts:
    source, target = op.operands[0].dtype, op.result.dtype
    if 1 in (source.bits, target.bits):
        return _pointwise(op, a)
    return _widened(a) if target.bits > source.bits else a


@_RULES.rule(ops.hint)
def _hint(op: Op, a: Facts) -> Facts:
    fact, per_axis, dtype = op.attrs["fact"], op.attrs["per_axis"], op.result.dtype
    if fact == "divisibility":
        a = a._replace(divisor=max((a.divisor, *map(divisor_of, filter(None, per_axis)))))
        return a._replace(doubtful=a.doubtful & ~a.block(LARGEST)[1])  # nothing wraps within an aligned run
    unit = 0 if fact == "constancy" else dtype.pointee.bytes if dtype.pointee else 1
    steps, promised = list(a.steps), 0
    for axis, length in enumerate(per_axis[: len(op.result.shape)]):
        for k, bit in enumerate(axis_bits(op.result.shape, axis)[: gf2.log2(divisor_of(length or 1))]):
            steps[gf2.log2(bit)] = unit << k
            promised |= bit
    return a._replace(steps=tuple(steps), doubtful=a.doubtful & ~promised)
