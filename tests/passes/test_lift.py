import numpy as np
import pytest
from terrazzo.errors import DeviceAssertionError
from terrazzo.ir import Expr, ops, types
from terrazzo.passes import DECOMPOSITIONS, PRIMITIVES, decompose, flatten_combiners, remove_dead_code

from .harness import Program, branch, kinds, load, loop, region, repeat, write

VALUES = np.int32([[1, 6, 0, 27], [-3, 7, 2, -10], [5, 5, 12, 3]])


def without_maps(function):
    lifted = decompose(function, {ops.map_: DECOMPOSITIONS[ops.map_]})
    assert ops.map_ not in kinds(lifted)
    return lifted


def mapped(scalar_code, values=VALUES, buffers=()):
    """`scalar_code(x, n, *pointers)` for each element `x`, where `n` is a scalar 3 from outside."""

    def body(b, tile, n, *pointers):
        return b.create(
            ops.map_, [tile], [region(b, [tile], lambda x: scalar_code(x, Expr(b, n), *pointers))]
        )

    return Program(body, values, np.int32(3), buffers=buffers)


def check(scalar_code, reference=None, **keywords):
    program = mapped(scalar_code, **keywords)
    lifted = program.check(without_maps)
    assert set(kinds(program.check(lambda f: decompose(f, DECOMPOSITIONS)))) <= PRIMITIVES
    if reference:
        values = keywords.get("values", VALUES)
        np.testing.assert_array_equal(program.run(lifted)[-1], np.vectorize(reference)(values))
    return lifted


@pytest.mark.parametrize("values", [VALUES, np.int32([4]), np.int32(4)])
def test_nested_branches_become_selects(values):
    def code(x, n):
        return branch(x > n, lambda: branch(x > 6, lambda: [x * 2], lambda: [n]), lambda: [x.like(-1)])

    lifted = check(code, lambda x: (x * 2 if x > 6 else 3) if x > 3 else -1, values=values)
    assert (ops.if_ in kinds(lifted)) == (values.ndim == 0)


def test_control_flow_that_all_lanes_share_needs_no_mask():
    def code(x, n):
        return branch(n > 0, lambda: loop(0, n, 1, [x], lambda i, total: [total * 2 + i]), lambda: [x])

    lifted = check(code, lambda x: 8 * x + 4)
    assert {ops.if_, ops.for_} <= set(kinds(lifted)) and not {ops.select, ops.reduce} & set(kinds(lifted))


def test_each_lane_has_its_own_range():
    def code(x, n):
        return loop(n, x, x % 3, [x], lambda i, total: [total * 3 + i])

    def reference(x):
        total, step = x, int(np.fmod(x, 3))
        for i in range(3, x, step) if step else ():
            total = total * 3 + i
        return total

    check(code, reference, values=np.int32([-10, -8, -6, 0, 4, 8, 13, 14]))


def test_a_loop_that_would_not_end_in_a_masked_lane():
    def collatz(x, n):
        def step(x, count):
            return [*branch((x & 1).eq(0), lambda: [x / 2], lambda: [x * n + 1]), count + 1]

        return branch(x > 0, lambda: repeat([x, x.like(0)], lambda x, _: [x.ne(1)], step)[1:], lambda: [x])

    def reference(x):
        return x if x <= 0 else 0 if x == 1 else 1 + reference(3 * x + 1 if x % 2 else x // 2)

    check(collatz, reference)


def test_a_shared_loop_is_skipped_when_no_lane_reaches_it():
    def code(x, n):
        return branch(x > 100, lambda: loop(0, n << 29, 1, [x], lambda i, total: [total ^ i]), lambda: [x])

    check(code, lambda x: x)


def test_accesses_are_masked():
    def code(x, n, table, counts, seen):
        def inside():
            write(ops.atomic_rmw, counts, x & 1, x, update="add")
            write(ops.store, seen, x, x.like(1))
            return [load(table, x) + load(table, n)]

        return branch((x >= 0) & (x < 8), inside, lambda: [x])

    buffers = [np.arange(8, dtype=np.int32) * 10, np.zeros(2, np.int32), np.zeros(8, np.int32)]
    check(code, lambda x: 10 * x + 30 if 0 <= x < 8 else x, buffers=buffers)


def test_a_condition_with_effects_runs_once_more_than_the_body():
    def code(x, n, counter):
        def condition(left):
            write(ops.atomic_rmw, counter, x.like(0), x.like(1), update="add")
            return [left > 0]

        return repeat([x], condition, lambda left: [left - 1])

    program = mapped(code, buffers=[np.zeros(1, np.int32)])
    assert program.run(without_maps(program.function))[0] == (np.maximum(VALUES, 0) + 1).sum()


@pytest.mark.parametrize("limit", [27, 28])
def test_assertions_hold_only_for_lanes_that_reach_them(limit):
    def code(x, n):
        branch(x > 0, lambda: x.b.create(ops.assert_, [((x > 0) & (x < limit)).value], message="big"), list)
        return [x]

    program = mapped(code)
    if limit == 28:
        program.check(without_maps)
    else:
        with pytest.raises(DeviceAssertionError, match="big"):
            program.run(without_maps(program.function))


def test_printing_goes_lane_by_lane(capsys):
    def code(x, n):
        branch(x > 6, lambda: x.b.create(ops.print_, [x.value], prefix=" x: "), list)
        return [x]

    program = mapped(code)
    program.run(without_maps(program.function))
    assert capsys.readouterr().out.splitlines() == [f"pid (0, 0, 0) idx () x: {x}" for x in (27, 7, 12)]


def test_tiles_inside_the_region():
    def code(x, n):
        b = x.b
        row = (Expr(b, b.emit(ops.iota, size=4)) * x).value
        square = b.reshape(
            b.emit(ops.concat, row, b.emit(ops.slice_, row, axis=0, start=3, size=4, step=-1), axis=0), (2, 4)
        )
        (sums,) = b.create(ops.reduce, [square], [region(b, [row, row], lambda p, q: [p + q + x])], axis=0)
        return [b.reshape(b.emit(ops.gather, sums, b.broadcast((x & 3).value, (1,)), axis=0), ())]

    check(code, lambda x: 4 * x)


def combining(kind, combine, buffers=()):
    def body(b, tile, n, *pointers):
        combiner = region(b, [tile, tile], lambda p, q: combine(p, q, Expr(b, n), *pointers))
        return b.create(kind, [tile], [combiner], axis=1)

    return Program(body, np.int32([[12, 18, 30, 8, 20], [35, 21, 14, 49, 7]]), np.int32(3), buffers=buffers)


@pytest.mark.parametrize("kind", [ops.reduce, ops.scan], ids=str)
class TestFlattenCombiners:
    def test_branches_and_invariants_leave_the_region(self, kind):
        def combine(p, q, n):
            limit = n * 10 + p.b.emit(ops.program_id, axis=0)
            p.b.create(ops.assume, [(p > 0).value])
            p = Expr(p.b, p.b.emit(ops.hint, p.value, fact="divisibility", per_axis=(1,)))
            return branch(p + q > limit, lambda: [limit], lambda: [p + q])

        flat = combining(kind, combine).check(flatten_combiners)
        (op,) = [op for op in remove_dead_code(flat).body.ops if op.kind is kind]
        assert [inner.kind for inner in op.regions[0].ops] == [ops.add, ops.lt, ops.select]

    def test_a_loop_takes_the_decomposition(self, kind):
        program = combining(
            kind, lambda p, q, n: repeat([p, q], lambda p, q: [q.ne(0)], lambda p, q: [q, p % q])[:1]
        )
        flat = program.check(flatten_combiners)
        assert program.run(flat)[0].reshape(2, -1)[:, -1].tolist() == [2, 7]
        combiners = [op.regions[0] for op in flat.body.walk() if op.kind in (ops.reduce, ops.scan)]
        assert all(inner.kind is ops.or_ for combiner in combiners for inner in combiner.ops)

    def test_a_load_takes_the_decomposition(self, kind):
        program = combining(
            kind, lambda p, q, n, table: [load(table, p.maximum(q))], [np.arange(50, dtype="i4")]
        )
        assert kind not in kinds(program.check(flatten_combiners))

    def test_an_assertion_sees_only_real_elements(self, kind):
        def combine(p, q, n):
            p.b.create(ops.assert_, [((p > 0) & (q > 0)).value], message="")
            return [p + q]

        assert ops.assert_ in kinds(combining(kind, combine).check(flatten_combiners))


def test_pointers_pass_through_a_map():
    def body(b, tile, first, second):
        pick = region(b, [tile], lambda x: branch(x > 2, lambda: [first], lambda: [second]))
        (pointers,) = b.create(ops.map_, [tile], [pick])
        return b.emit(ops.load, pointers, tile, b.const(True, types.i1, tile.shape))

    program = Program(body, VALUES, buffers=[np.int32([7]), np.int32([9])])
    np.testing.assert_array_equal(program.run(program.check(without_maps))[-1], np.where(VALUES > 2, 7, 9))
