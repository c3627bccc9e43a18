"""Checked mode on the CPU, whose verdicts must be the interpreter's."""

import mmap
import types

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from pages import protect
from terrazzo.interpreter import OutOfBoundsError


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setenv("TERRAZZO_CHECK", "1")
    monkeypatch.setenv("TERRAZZO_INTERPRET", "0")
    monkeypatch.setenv("TERRAZZO_NUM_THREADS", "1")  # so that the same program fails first


@pytest.fixture
def verdict(monkeypatch):
    """`verdict(kernel, grid, *args)` is the error's message or None, and must be the same both ways."""

    def outcome(kernel, grid, args):
        try:
            kernel[grid](*args)
            error = None
        except OutOfBoundsError as raised:
            error = str(raised)
        return error, [array.tolist() for array in args if isinstance(array, np.ndarray)]

    def verdict(kernel, grid, *args):
        saved = [(a, a.copy()) for a in args if isinstance(a, np.ndarray) and a.flags.writeable]
        with monkeypatch.context() as patch:
            patch.setenv("TERRAZZO_INTERPRET", "1")
            expected = outcome(kernel, grid, args)
        for array, before in saved:
            array[...] = before
        assert outcome(kernel, grid, args) == expected
        return expected[0]

    return verdict


def numbers(size, dtype=np.int32):
    """Has room on either side, so that a fault that is missed spoils nothing."""
    return np.arange(size + 2000, dtype=dtype)[1000:-1000]


@terrazzo.jit(do_not_specialize=["start", "stride", "n"])
def copy(x, out, start, stride, n):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(x + start + i * stride, i < n), i < n)


def test_an_error_names_the_line_the_program_and_the_argument(verdict):
    message = verdict(copy, (3,), numbers(40), numbers(37), 0, 1, 40)
    assert (
        "store out of bounds in program (2, 0, 0), lane [5]: element 37 is outside the argument 'out'"
        in message
    )
    assert "tl.store(out + i" in message


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_views_and_negative_strides(verdict, step):
    x, out = numbers(60)[::step][:20], numbers(32)
    assert verdict(copy, (2,), x, out, 0, step, 20) is None
    assert verdict(copy, (2,), x, out, 0, step, 21)
    assert verdict(copy, (2,), x, out, 0, -step, 2)
    assert verdict(copy, (2,), x, out, 19 * step, -step, 20) is None


def test_masked_lanes_may_point_anywhere(verdict):
    assert verdict(copy, (2,), numbers(1), numbers(1), 0, 1 << 30, 1) is None
    assert verdict(copy, (2,), numbers(1)[:0], numbers(1)[:0], -(1 << 30), 1, 0) is None
    assert verdict(copy, (2,), numbers(1)[:0], numbers(1), 0, 1, 1)


def test_masks_that_are_not_boxes_and_indices_that_wrap(verdict):
    @terrazzo.jit(do_not_specialize=["skew", "period"])
    def triangle(x, out, skew, period):
        i, j = tl.arange(0, 8)[:, None], tl.arange(0, 12)[None, :]
        tl.store(out + (i * 12 + j) % period, tl.load(x + i + j, i + j < skew), i * 12 + j < period)

    assert verdict(triangle, (1,), numbers(9), numbers(50), 9, 50) is None
    assert "lane [0, 9]" in verdict(triangle, (1,), numbers(9), numbers(50), 10, 50)
    assert "lane [4, 2]" in verdict(triangle, (1,), numbers(9), numbers(50), 9, 51)


def test_gathers_scatters_and_atomics(verdict):
    @terrazzo.jit
    def route(x, out, sources, targets):
        i = tl.arange(0, 24)
        source = tl.load(sources + i)
        tl.atomic_add(out + tl.load(targets + i), tl.load(x + source, source >= 0, 0))

    good = np.arange(24) % 10
    assert verdict(route, (1,), numbers(10), numbers(10), good - 1, good) is None
    assert "'x'" in verdict(route, (1,), numbers(10), numbers(10), good + 1, good)
    assert "atomic_rmw" in verdict(route, (1,), numbers(10), numbers(10), good, good - 1)


def test_gathered_rows(verdict):
    @terrazzo.jit
    def rows(x, chosen, out, stride):
        i, j = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
        tl.store(out + i * 8 + j, tl.load(x + (tl.load(chosen + i) * stride + j), j < 6))

    x, out = numbers(60), numbers(32)
    assert verdict(rows, (1,), x, np.int32([0, 9, 3, 1]), out, 6) is None
    assert "lane [2, 0]" in verdict(rows, (1,), x, np.int32([0, 9, 10, 1]), out, 6)
    assert "element -6" in verdict(rows, (1,), x, np.int32([0, 2, 3, -1]), out, 6)
    with pytest.raises(OutOfBoundsError, match="overflows"):
        rows[(1,)](x, np.int32([0, 1 << 30, 0, 0]), out, 4)


def test_pointers_can_be_compared(verdict):
    @terrazzo.jit(do_not_specialize=["shift"])
    def same(x, out, shift):
        i = tl.arange(0, 8)
        tl.store(out + i, (x + shift + i == x + i * i).to(tl.int32))

    out = numbers(8)
    assert verdict(same, (1,), out, out, 2) is None
    assert out.tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


def test_a_pointer_chosen_by_where_keeps_its_own_argument(verdict):
    @terrazzo.jit(do_not_specialize=["split"])
    def join(a, b, out, split):
        i = tl.arange(0, 16)
        tl.store(out + i, tl.load(tl.where(i < split, a + i, b + (i - split))))
        tl.store(tl.where(split > 8, a, b) + 6, 0)

    whole = numbers(16)
    assert verdict(join, (1,), whole[:9], whole[9:], numbers(16), 9) is None
    assert "'a'" in verdict(join, (1,), whole[:9], whole[9:], numbers(16), 10)
    assert "'b'" in verdict(join, (1,), whole[:9], whole[9:], numbers(16), 8)


def test_pointers_carried_through_loops_and_branches(verdict):
    @terrazzo.jit(do_not_specialize=["turns"])
    def ping_pong(a, b, turns):
        source, target = a + tl.arange(0, 4), b + tl.arange(0, 4)
        for turn in range(turns):
            tl.store(target, tl.load(source) + 1)
            source, target = target, source
            if turn % 2 == 1:
                source += 4
                target += 4

    assert verdict(ping_pong, (1,), numbers(12), numbers(8), 4) is None
    assert "'b'" in verdict(ping_pong, (1,), numbers(12), numbers(8), 5)
    assert "'a'" in verdict(ping_pong, (1,), numbers(8), numbers(12), 5)


def test_block_pointers_and_other_element_types(verdict):
    @terrazzo.jit(do_not_specialize=["rows", "last"])
    def clear(x, rows, last):
        block = tl.make_block_ptr(x, (rows, 6), (6, 1), (0, 0), (8, 8), (1, 0))
        tl.store(block, tl.zeros((8, 8), tl.int8), boundary_check=(0, 1))
        tl.store((x + last).to(tl.pointer_type(tl.int32)), 1)

    assert verdict(clear, (1,), numbers(30, np.int8), 5, 26) is None
    assert verdict(clear, (1,), numbers(30, np.int8), 6, 26)
    assert verdict(clear, (1,), numbers(30, np.int8), 5, 27)


@pytest.fixture
def pages():
    """The addresses of a writable page, a read-only one and one that cannot be touched."""
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
    addresses = [memory.ctypes.data + page * mmap.PAGESIZE for page in range(3)]
    protect(addresses[1], readable=True)
    protect(addresses[2])
    yield addresses


def test_a_pointer_from_memory_may_reach_what_is_mapped(verdict, pages):
    @terrazzo.jit
    def follow(table):
        sources = tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.int32))
        target = tl.load(table + 2).to(tl.pointer_type(tl.int32))
        tl.store(target + tl.arange(0, 2), tl.load(sources))

    (writable, readable, closed), heap = pages, numbers(2)
    for table, fault in [
        ([readable, heap.ctypes.data, readable - 8], None),
        ([writable, closed - 3, writable], "readable"),
        ([8, writable, writable], "0x8, loaded or made from an integer"),
        ([writable, writable, readable - 4], "writable"),
    ]:
        message = verdict(follow, (1,), np.array(table))
        assert fault in message if fault else message is None


def test_an_argument_of_unknown_size_may_reach_what_is_mapped(verdict, pages):
    class Bare(types.SimpleNamespace):
        def data_ptr(self):
            return pages[2] - 64

    assert verdict(copy, (2,), Bare(dtype=tl.int32), numbers(32), 0, 1, 16) is None
    assert "derived from 'x'" in verdict(copy, (2,), Bare(dtype=tl.int32), numbers(32), 0, 1, 17)


@terrazzo.jit(do_not_specialize=["row", "stride"])
def far(x, row, stride, FORM: tl.constexpr):
    i = tl.arange(0, 8)
    if FORM == "scalar":
        at = x + row * stride + i
    elif FORM == "tile":
        at = x + (i * 0 + row)[:, None] * stride + i[None, :]
    elif FORM == "widened too late":
        at = x + (row * stride).to(tl.int64) + i
    elif FORM == "loop":
        for _ in range(row):
            i += stride
        at = x + i
    tl.store(at, 1)


@pytest.mark.parametrize("form", ["scalar", "tile", "widened too late", "loop"])
def test_an_overflow_is_caught_even_where_it_wraps_back_into_the_argument(form):
    x = np.zeros(16, np.int32)
    with pytest.raises(
        OutOfBoundsError, match=f"int32 offset into the argument 'x' overflows, by {2**32} elements"
    ):
        far[(1,)](x, 4, 1 << 30, form)
    assert not x.any()
    far[(1,)](x, 2, 4, form)
    assert x.tolist() == [0] * 8 + [1] * 8


def test_wrapping_on_purpose_is_no_fault(verdict):
    @terrazzo.jit
    def hashed(keys, counts, big):
        key = tl.load(keys + tl.arange(0, 16) + big - big) * 1103515245
        tl.atomic_add(counts + (key & 7), 1)
        tl.atomic_add(counts + (key >> 29) + 4, 1)
        tl.atomic_add(counts + (tl.arange(0, 16) // 2 + big - big), 1)

    assert verdict(hashed, (1,), numbers(16), numbers(8), 2**31 - 1) is None


def test_the_knob_is_noticed_by_a_kernel_that_is_launched_often(monkeypatch):
    monkeypatch.setenv("TERRAZZO_CHECK", "0")
    x, out = numbers(8), numbers(8)
    for _ in range(500):
        kernel = copy[(1,)](x, out, 0, 1, 9)
    assert not hasattr(kernel.metadata, "checked")
    monkeypatch.setenv("TERRAZZO_CHECK", "1")
    for _ in range(500):
        kernel = copy[(1,)](x, out, 0, 1, 8)
    for launch in (copy, kernel):
        with pytest.raises(OutOfBoundsError, match="'x'"):
            launch[(1,)](x, out, 0, 1, 9)


def test_a_failed_assertion_is_still_one():
    @terrazzo.jit(debug=True)
    def picky(x):
        tl.device_assert(tl.load(x) == 0, "not zero")

    with pytest.raises(AssertionError, match="not zero"):
        picky[(1,)](numbers(1))
