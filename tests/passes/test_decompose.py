import numpy as np
import pytest
from terrazzo.errors import IRError, Span
from terrazzo.ir import Expr, ops, types
from terrazzo.passes import chain_rules, decompose

from .harness import Program, kinds, region


def sub_by_neg(b, op):
    return b.emit(ops.add, op.operands[0], b.emit(ops.neg, op.operands[1]))


def neg_by_xor(b, op):
    x = Expr(b, *op.operands)
    return (~x + 1).value if x.dtype.is_integer else None


def neg_by_mul(b, op):
    return (Expr(b, *op.operands) * -1).value


def difference(dtype):
    return Program(lambda b, x, y: b.emit(ops.sub, x, y), np.array([5, 1], dtype), np.array([2, 7], dtype))


def test_what_a_rule_builds_is_decomposed():
    function = difference("i4").check(lambda f: decompose(f, {ops.sub: sub_by_neg, ops.neg: neg_by_xor}))
    assert ops.xor in kinds(function) and not {ops.sub, ops.neg} & set(kinds(function))


def test_a_rule_may_decline():
    function = difference("f4").check(lambda f: decompose(f, {ops.sub: sub_by_neg, ops.neg: neg_by_xor}))
    assert ops.neg in kinds(function)


@pytest.mark.parametrize(("dtype", "used", "unused"), [("i4", ops.xor, ops.mul), ("f4", ops.mul, ops.xor)])
def test_the_first_rule_that_answers_wins(dtype, used, unused):
    rules = chain_rules({ops.neg: neg_by_xor}, {ops.neg: neg_by_mul, ops.sub: sub_by_neg})
    left = kinds(difference(dtype).check(lambda f: decompose(f, rules)))
    assert used in left and unused not in left and ops.neg not in left


def test_regions_are_decomposed_whoever_built_them():
    def running_sum(b, op):
        tile = op.operands[0]
        return b.create(ops.scan, [tile], [region(b, [tile, tile], lambda p, q: [p - -q])], axis=0)

    program = Program(lambda b, x: b.emit(ops.abs_, x), np.int32([1, 2, 3]))
    function = decompose(program.function, {ops.abs_: running_sum, ops.sub: sub_by_neg, ops.neg: neg_by_xor})
    assert not {ops.sub, ops.neg} & set(kinds(function))
    assert program.run(function)[0].tolist() == [1, 3, 6]


def test_new_ops_keep_the_span():
    def body(b, x):
        b.span = Span("kernel.py", 7)
        return b.emit(ops.neg, x)

    function = decompose(Program(body, np.int32([1, 2])).function, {ops.neg: neg_by_xor})
    assert [op.span for op in function.body.ops if op.kind is ops.xor] == [Span("kernel.py", 7)]


def test_faulty_rules_are_reported():
    function = difference("i4").function
    with pytest.raises(IRError, match="never finish decomposing <sub"):
        decompose(function, {ops.sub: lambda b, op: b.emit(ops.sub, *op.operands)})
    with pytest.raises(IRError, match="a rule replaced <sub"):
        decompose(function, {ops.sub: lambda b, op: b.cast(op.operands[0], types.i64)})
