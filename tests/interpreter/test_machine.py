import mmap

import numpy as np
import pytest
from terrazzo import interpreter, ir
from terrazzo.errors import Span
from terrazzo.interpreter import OutOfBoundsError
from terrazzo.ir import Block, Builder, Expr, Function, Parameter, Type, ops, types

from ..passes.harness import branch, load, loop, region, write


def launch(code, grid=(1, 1, 1), known_extents=True, **arguments):
    """Run `code(b, *parameters)`. An array is passed as a pointer, and an int as an i64."""
    arg_types, numbers, extents = [], [], []
    for argument in arguments.values():
        if isinstance(argument, np.ndarray):
            dtype = ir.DType.named(f"{argument.dtype.kind}{8 * argument.itemsize}")
            arg_types.append(Type(types.pointer_to(dtype)))
            numbers.append(argument.ctypes.data)
            extents.append((numbers[-1], numbers[-1] + argument.nbytes))
        else:
            arg_types.append(Type(types.i64))
            numbers.append(argument)
            extents.append(None)
    b = Builder(Block(arg_types), Span("kernel.py", 12, function="kernel"))
    code(b, *(Expr(b, arg) for arg in b.block.args))
    function = Function("kernel", [Parameter(name) for name in arguments], b.block)
    interpreter.run(function, grid, numbers, extents if known_extents else None)


def iota(b, size):
    return Expr(b, b.emit(ops.iota, size=size))


def program_id(b, axis=0):
    return Expr(b, b.emit(ops.program_id, axis=axis))


def test_programs_run_in_order_with_axis_0_fastest():
    def code(b, counter, out):
        zero = Expr(b, b.const(0, types.i32))
        (ticket,) = write(ops.atomic_rmw, counter, zero, zero + 1, update="add")
        label = program_id(b) + 10 * program_id(b, 1) + 100 * program_id(b, 2)
        write(ops.store, out, ticket, label + 1000 * Expr(b, b.emit(ops.num_programs, axis=1)))

    launch(code, (2, 3, 2), counter=np.zeros(1, np.int32), out=(out := np.zeros(12, np.int32)))
    assert out.tolist() == [3000 + 100 * z + 10 * y + x for z in range(2) for y in range(3) for x in range(2)]


def test_a_load_is_a_snapshot_and_is_repeated_in_a_loop():
    def code(b, x, n):
        def swap_and_count(i):
            first, second = load(x, iota(b, 2)), load(x, iota(b, 2) + 2)
            write(ops.store, x, iota(b, 2), second)
            return write(ops.store, x, iota(b, 2) + 2, first + 10)

        loop(0, n, 1, [], swap_and_count)

    launch(code, x=(x := np.arange(4)), n=3)
    assert x.tolist() == [12, 13, 20, 21]


def test_unaligned_addresses():
    x = np.zeros(17, np.uint8)[1:].view(np.float64)
    x[:] = 1.5, 2.5
    launch(lambda b, x: write(ops.store, x, iota(b, 2), load(x, 1 - iota(b, 2))), x=x)
    assert x.tolist() == [2.5, 1.5]


def test_masked_lanes_may_point_anywhere():
    def code(b, x):
        pointers = x.apply(ops.addptr, iota(b, 3).cast(types.i64) << 60).value
        loaded = b.emit(ops.load, pointers, b.const(7, types.i64, (3,)), iota(b, 3).eq(0).value)
        write(ops.store, x, iota(b, 3), Expr(b, loaded))

    launch(code, x=(x := np.array([1, 2, 3])))
    assert x.tolist() == [1, 7, 7]


@pytest.mark.parametrize(
    ("update", "combine"),
    [("add", int.__add__), ("max", max), ("min", min), ("xor", int.__xor__), ("xchg", lambda old, new: new)],
)
def test_atomic_lanes_take_turns(update, combine):
    def code(b, cells, index, values):
        (olds,) = write(
            ops.atomic_rmw, cells, load(index, iota(b, 64)), load(values, iota(b, 64)), update=update
        )
        write(ops.store, values, iota(b, 64), olds)

    cells, (index, values) = np.arange(20), np.random.default_rng(0).integers(0, 20, (2, 64))
    expected_cells, expected_olds = cells.tolist(), []
    for k, value in zip(index.tolist(), values.tolist(), strict=True):
        expected_olds.append(expected_cells[k])
        expected_cells[k] = combine(expected_cells[k], value)
    launch(code, cells=cells, index=index, values=values)
    assert (cells.tolist(), values.tolist()) == (expected_cells, expected_olds)


def test_compare_and_swap_compares_bits():
    def code(b, x, expected):
        pointers, mask = x.apply(ops.addptr, iota(b, 3)).value, b.const(True, types.i1, (3,))
        b.emit(ops.atomic_cas, pointers, load(expected, iota(b, 3)).value, b.const(9, types.f64, (3,)), mask)

    launch(code, x=(x := np.array([np.nan, -0.0, 1])), expected=np.array([np.nan, 0.0, 1]))
    assert x.tolist() == [9, 0, 9]


class TestBounds:
    def test_the_error_says_where(self):
        def code(b, x):
            rows = Expr(b, b.reshape(iota(b, 6).value, (2, 3)))
            write(ops.store, x, rows + 6 * program_id(b), rows)

        x = np.full(12, -1, np.int32)
        with pytest.raises(OutOfBoundsError) as caught:
            launch(code, (2, 1, 1), x=x[:10])
        assert str(caught.value) == (
            "store out of bounds in program (1, 0, 0), lane [1, 1]: element 10 is outside the argument 'x', "
            'which spans 10 elements\n  File "kernel.py", line 12, in kernel'
        )
        assert x.tolist() == [*range(6), *[-1] * 6]

    @pytest.mark.parametrize("offset", [-1, 4, 2**40, -(2**59)])
    def test_an_overrun_is_caught_even_inside_another_argument(self, offset):
        before, x, after = np.zeros((3, 4))
        with pytest.raises(OutOfBoundsError, match=f"element {offset} is outside the argument 'x'"):
            launch(lambda b, before, x, after, k: load(x, k), before=before, x=x, after=after, k=offset)

    def test_an_empty_argument_has_no_elements(self):
        with pytest.raises(OutOfBoundsError, match="spans 0 elements"):
            launch(lambda b, x, k: load(x, k), x=np.zeros(0), k=0)

    def test_a_wider_element_must_fit_whole(self):
        with pytest.raises(OutOfBoundsError, match="'x'"):
            launch(lambda b, x, k: load(x.bitcast(types.pointer_to(types.i32)), k), x=np.zeros(7, "u1"), k=1)

    @pytest.mark.parametrize("route", ["select", "concat", "loop", "map"])
    def test_each_lane_remembers_its_argument(self, route):
        def code(b, x, y, k):
            pointers = iota(b, 2).eq(0).where(x, y)
            if route == "concat":
                pair = b.emit(ops.concat, b.reshape(y.value, (1,)), b.reshape(x.value, (1,)), axis=0)
                pointers = Expr(b, b.emit(ops.slice_, pair, axis=0, start=1, size=2, step=-1))
            elif route == "loop":
                (pointers,) = loop(
                    0, k + 1, 1, [pointers], lambda i, p: branch(i < 0, lambda: [p], lambda: [p])
                )
            elif route == "map":
                (mapped,) = b.create(ops.map_, [pointers.value], [region(b, [pointers], lambda p: [p])])
                pointers = Expr(b, mapped)
            load(pointers, k)

        y, x = np.split(np.zeros(8), [2])
        launch(code, x=x, y=y, k=1)
        with pytest.raises(OutOfBoundsError, match=r"lane \[1\]: element 2 is outside the argument 'y'"):
            launch(code, x=x, y=y, k=2)

    def test_an_access_in_a_map_names_the_element(self):
        def code(b, x):
            b.create(ops.map_, [iota(b, 4).value], [region(b, [iota(b, 4)], lambda k: [load(x, k)])])

        with pytest.raises(OutOfBoundsError, match=r"lane \[3\]"):
            launch(code, x=np.zeros(3))


def increment_through_table(b, table):
    pointers = load(table, iota(b, 2)).bitcast(types.pointer_to(types.i64))
    zero = iota(b, 2) * 0
    write(ops.store, pointers, zero, load(pointers, zero) + 1)


class TestPointersWithoutExtents:
    def test_they_reach_memory_that_is_no_argument(self):
        near, far = np.array([1]), np.full(1 << 20, 5)
        launch(increment_through_table, table=np.array([near.ctypes.data, far.ctypes.data]))
        assert (near[0], far[0], far[1]) == (2, 6, 5)

    @pytest.mark.parametrize("address", [0, 8, -8, 2**62])
    def test_a_wild_one_is_an_error(self, address):
        x = np.array([1])
        with pytest.raises(OutOfBoundsError, match=r"load .* lane \[1\].* not in readable memory"):
            launch(increment_through_table, table=np.array([x.ctypes.data, address]))

    def test_read_only_pages_are_not_written(self):
        pages = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_READ), np.int64)
        with pytest.raises(OutOfBoundsError, match=r"store .* not in writable memory"):
            launch(increment_through_table, table=np.array([pages.ctypes.data] * 2))

    def test_an_argument_may_have_none(self):
        x = np.arange(4)
        launch(lambda b, x, k: write(ops.store, x, k, k * 10), known_extents=False, x=x[:1], k=2)
        assert x.tolist() == [0, 1, 20, 3]
