import numpy as np
import pytest
from terrazzo.ir import Expr, ops, types
from terrazzo.passes import remove_dead_code

from .harness import Program, branch, kinds, load, loop, region, repeat, write


def cleaned(code, buffers=()):
    """The ops left of `code(x, n, *pointers)`, for each way that its branches on `n` may go."""
    for n in (0, 4):
        body = lambda b, x, n, *pointers: code(Expr(b, x), Expr(b, n), *pointers)  # noqa: E731
        function = Program(body, np.int32([1, 2, 3]), np.int32(n), buffers=buffers).check(remove_dead_code)
    assert kinds(remove_dead_code(function)) == kinds(function)
    return function


def only(function, kind):
    (op,) = [op for op in function.body.walk() if op.kind is kind]
    return op


def test_unused_work_goes():
    def code(x, n):
        x.b.create(ops.reduce, [(x * x).value], [region(x.b, [x, x], lambda p, q: [p + q])], axis=0)
        loop(0, n, 1, [x], lambda i, y: branch(i > 1, lambda: [y * y], lambda: [y]))
        repeat([n], lambda k: [k > 0], lambda k: [k - 1])
        return x

    assert not {ops.mul, ops.reduce, ops.for_, ops.if_, ops.while_} & set(kinds(cleaned(code)))


def test_a_branch_keeps_the_results_that_are_used():
    def code(x, n):
        same, _, used = branch(n > 0, lambda: [x, x * x, x + 1], lambda: [x, x, x - 1])
        return same, used

    function = cleaned(code)
    assert len(only(function, ops.if_).results) == 1 and ops.mul not in kinds(function)


def test_a_carried_value_that_feeds_only_itself_goes():
    def code(x, n):
        return loop(
            0, n, 1, [x, x, x], lambda i, dead, feeder, used: [dead * dead, feeder + i, used + feeder]
        )[2]

    function = cleaned(code)
    assert len(only(function, ops.for_).results) == 2 and ops.mul not in kinds(function)


def test_a_value_unchanged_by_nested_control_flow_is_not_carried():
    def inner(j, same, total):
        return branch(j > 1, lambda: [same, total + same], lambda: [same, total])

    function = cleaned(lambda x, n: loop(0, n, 1, [x, x], lambda i, *carried: loop(0, i, 1, carried, inner)))
    assert [len(op.results) for op in function.body.walk() if op.regions] == [1, 1, 1]


def test_swapped_values_do_change():
    function = cleaned(lambda x, n: loop(1, n, 1, [x, x + 1], lambda i, p, q: [q, p])[0])
    assert len(only(function, ops.for_).results) == 2


def test_a_value_that_a_loop_overwrites_is_still_carried():
    assert ops.for_ in kinds(cleaned(lambda x, n: loop(0, n, 1, [x], lambda i, _: [x + 1])))


def test_a_while_keeps_what_its_condition_reads():
    def code(x, n):
        step = lambda k, limit, dead, y: [k + 1, limit, dead * dead, y + y]  # noqa: E731
        return repeat([n.like(0), n, x, x], lambda k, limit, *_: [k < limit], step)[3]

    assert len(only(cleaned(code), ops.while_).results) == 2


def test_constant_conditions_fold_in_a_chain():
    def code(x, n):
        (flag,) = branch(Expr(x.b, x.b.const(True, types.i1)), lambda: [n.like(0)], lambda: [n])
        return branch(flag > 0, lambda: [x * x], lambda: [x + 1])

    assert not {ops.if_, ops.mul} & set(kinds(cleaned(code)))


def test_effects_keep_the_control_flow_around_them():
    def code(x, n, out):
        def body(i, total):
            branch(i > 1, lambda: write(ops.store, out, i, total), list)
            return [total + i]

        loop(0, n, 1, [n], body)
        write(ops.atomic_rmw, out, n.like(0), n, update="add")
        return []

    assert {ops.for_, ops.if_, ops.store, ops.atomic_rmw} <= set(
        kinds(cleaned(code, [np.zeros(4, np.int32)]))
    )


@pytest.mark.parametrize("volatile", [False, True])
def test_only_a_volatile_load_stays_unused(volatile):
    def code(x, n, pointer):
        load(pointer, n.like(0), volatile=volatile)
        return []

    assert (ops.load in kinds(cleaned(code, [np.zeros(1)]))) == volatile


@pytest.mark.parametrize("pure", [False, True])
def test_only_impure_foreign_calls_stay_unused(pure):
    def body(b, x):
        b.create(ops.extern, [x], symbol="f", dtypes=(types.i32,), pure=pure)
        b.create(ops.inline_asm, [x], text="nop", constraints="", dtypes=(types.i32,), pure=pure, pack=1)
        return []

    left = set(kinds(remove_dead_code(Program(body, np.int32([1])).function)))
    assert left & {ops.extern, ops.inline_asm} == (set() if pure else {ops.extern, ops.inline_asm})


def test_a_long_chain_needs_no_deep_recursion():
    def code(x, n):
        for _ in range(1500):
            (x,) = branch(n > 0, lambda x=x: [x + 1], lambda x=x: [x])
        return x

    assert kinds(cleaned(code)).count(ops.if_) == 1500
