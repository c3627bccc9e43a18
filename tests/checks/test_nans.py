"""TERRAZZO_CHECK_NANS, compiled and interpreted."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import NaNError
from terrazzo.language.extra import libdevice

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("TERRAZZO_CHECK_NANS", "1")


def birth(kernel, grid, *args):
    """What the error says of how the NaN was made, or None."""
    try:
        kernel[grid](*args)
    except NaNError as error:
        return str(error).splitlines()[0].partition("its inputs: ")[2]
    return None


@terrazzo.jit
def apply(x, out, F: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256).reshape(16, 16)
    tl.store(out + at, F(tl.load(x + at)))


def tiles(dtype=np.float32, count=1, **elements):
    """Ones, but for elements such as `at_2_3=NAN` in the last tile."""
    x = np.ones((count, 16, 16), dtype)
    for name, value in elements.items():
        x[(-1, *map(int, name.split("_")[1:]))] = value
    return x


@terrazzo.jit
def root(x):
    return tl.sqrt(x.to(tl.float64 if x.dtype == tl.float64 else tl.float32))


def test_the_error_shows_the_expression_its_operands_the_lane_and_the_program(machine, source_at):
    x = tiles(count=3, at_2_3=-4, at_0_0=NAN)
    with pytest.raises(NaNError) as raised:
        apply[(3,)](x, np.empty_like(x), root)
    error = pickle.loads(pickle.dumps(raised.value))
    assert str(error) == str(raised.value)
    assert "its inputs: sqrt(-4.0) makes it in program (2, 0, 0), lane [2, 3]\n" in str(error)
    assert source_at(error.span).startswith("tl.sqrt(") and source_at(error.span.caller).startswith("F(")
    assert source_at(error.store_span).startswith("tl.store(")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float64])
def test_types(machine, dtype):
    assert birth(apply, (1,), tiles(dtype, at_0_0=NAN), tiles(dtype), root) is None
    assert birth(apply, (1,), tiles(dtype, at_0_0=NAN, at_0_1=-2), tiles(dtype), root).startswith(
        "sqrt(-2.0)"
    )


@terrazzo.jit
def row_sums(x):
    return tl.sum(tl.sqrt(x), 1, keep_dims=True)


@terrazzo.jit
def scanned(x):
    return tl.cumsum(tl.sqrt(x), 1, reverse=True)


@terrazzo.jit
def multiplied(x):
    return tl.dot(tl.sqrt(x).to(tl.float16), tl.full((16, 16), 1, tl.float16))


@terrazzo.jit
def multiplied_from_the_right(x):
    return tl.dot(tl.full((16, 16), 1, tl.float32), tl.sqrt(x).T)


@terrazzo.jit
def looped(x):
    total = tl.sqrt(x)
    for k in range(tl.num_programs(0) + 2):
        if k != 1:
            total = total * 0.5 + 1
    return total


@terrazzo.jit
def through_bits(x):
    return (tl.sqrt(x).to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)


@terrazzo.jit
def sorted_rows(x):
    return tl.sort(tl.sqrt(x), 1)


@terrazzo.jit
def weighted(a, m, b, n):
    return (a * m + b * n) / (m + n), m + n


@terrazzo.jit
def row_means(x):
    return tl.reduce((tl.sqrt(x), tl.full(x.shape, 1, tl.float32)), 1, weighted, keep_dims=True)[0]


@terrazzo.jit
def kept_by_maximum(x):
    return tl.maximum(tl.sqrt(x), 0.0, propagate_nan=tl.PropagateNan.ALL)


CARRIERS = [row_sums, scanned, multiplied, multiplied_from_the_right, looped]
CARRIERS += [through_bits, sorted_rows, row_means, kept_by_maximum]


@pytest.mark.parametrize("function", CARRIERS, ids=lambda function: function.__name__)
def test_a_nan_from_the_input_excuses_no_other_row(machine, function):
    out = tiles()
    assert birth(apply, (1,), tiles(at_1_5=NAN), out, function) is None and np.isnan(out).any()
    found = birth(apply, (1,), tiles(at_1_5=NAN, at_2_5=-9), out, function)
    assert found == "sqrt(-9.0) makes it in program (0, 0, 0), lane [2, 5]"


@terrazzo.jit
def harmless(x):
    selected, skipped = tl.where(x >= 0, tl.sqrt(x), -INF_), tl.maximum(tl.log(x), tl.max(tl.log(x)))
    return tl.where(x == 2, float("nan"), tl.minimum(selected, skipped))


@terrazzo.jit
def cleaned_too_early(x):
    return tl.maximum(x, 0.0) / tl.where(x != x, 0.0, x)


INF_ = tl.constexpr(INF)


def test_what_is_no_error(machine):
    out = tiles()
    assert birth(apply, (1,), tiles(at_0_0=-1, at_0_1=2), out, harmless) is None
    assert out[0, 0, 0] == -INF and np.isnan(out[0, 0, 1])
    # A lane that once held a NaN from the input can still make one.
    assert birth(apply, (1,), tiles(at_3_3=NAN), out, cleaned_too_early).startswith("0.0 / 0.0 makes")


@terrazzo.jit
def summed(x):
    return tl.sum(x, 1, keep_dims=True)


@terrazzo.jit
def squared(x):
    return tl.dot(x, x)


@terrazzo.jit
def softmax(x):
    return tl.softmax(x, 1)


@terrazzo.jit
def acosh(x):
    return libdevice.acosh(x)


@pytest.mark.parametrize(
    ("function", "elements", "expression", "text"),
    [
        (summed, {"at_4_0": INF, "at_4_9": -INF}, "inf + -inf makes", "tl.sum(x, 1, keep_dims=True)"),
        (squared, {"at_4_7": INF, "at_7_2": 0}, "inf * 0.0, term 7 of a dot,", "tl.dot(x, x)"),
        (softmax, {"at_4": -INF}, "-inf - -inf makes", "tl.softmax(x, 1)"),
        (acosh, {"at_4_4": 0.5}, "acosh of 0.5", "libdevice.acosh(x)"),
    ],
    ids=["sum", "dot", "softmax", "libdevice"],
)
def test_collective_ops_and_library_functions(machine, source_at, function, elements, expression, text):
    assert birth(apply, (1,), tiles(at_0=NAN), tiles(), function) is None
    with pytest.raises(NaNError, match=r"lane \[4") as raised:
        apply[(1,)](tiles(**elements), tiles(), function)
    assert f"its inputs: {expression}" in str(raised.value) and source_at(raised.value.span) == text


def test_masks_padding_and_arguments(machine):
    @terrazzo.jit
    def scale(x, out, n, stored, factor):
        i = tl.arange(0, 16)
        tl.store(out + i, tl.load(x + i, i < n, other=-float("inf")) * factor, i < stored)

    x = np.ones(16, np.float32)
    assert birth(scale, (1,), x, x.copy(), 5, 5, 0.0) is birth(scale, (1,), x, x.copy(), 5, 6, NAN) is None
    assert birth(scale, (1,), x, x.copy(), 5, 6, 0.0) == "-inf * 0.0 makes it in program (0, 0, 0), lane [5]"


def test_a_kernel_that_has_overwritten_its_input(machine):
    @terrazzo.jit
    def count_down(x, stride, steps):
        at = x + (tl.program_id(0) * 4 + tl.arange(0, 4)) * stride
        for _ in range(steps):
            tl.store(at, tl.load(at) - 1)
        tl.store(at, tl.log(tl.load(at)))

    for stride in (1, 2):
        x = np.float32([9] * 9 + [2.5] + [9] * 2).repeat(stride)
        assert birth(count_down, (3,), x, stride, 3) == "log(-0.5) makes it in program (2, 0, 0), lane [1]"


def test_atomics_and_programs_that_wait(machine):
    @terrazzo.jit
    def total(x, out, arrivals):
        tl.atomic_add(arrivals, 1)
        tl.atomic_poll(arrivals, tl.num_programs(0))
        tl.atomic_add(out, tl.load(x + tl.program_id(0)))

    def run(*numbers):
        return birth(total, (3,), np.float32(numbers), np.zeros(1, np.float32), np.zeros(1, np.int32))

    assert run(INF, NAN, INF) is None
    assert run(INF, -INF, 1).startswith(("inf + -inf makes it", "-inf + inf makes it"))


def test_a_nan_that_the_interpreter_cannot_make(monkeypatch, source_at):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "0")

    @terrazzo.jit
    def deviation(x, out):
        tile = tl.load(x + tl.arange(0, 256).reshape(16, 16))
        tl.store(out, tl.sqrt(tl.min(tl.dot(tile, tl.full((16, 16), 1, tl.float32))) / 4 - 0.125))

    x = np.zeros((16, 16), np.float32)
    x[:, :3] = 2**30, 1, -(2**30)  # only a sum in f64 keeps the 1
    with pytest.raises(NaNError, match="depends on rounding") as raised:
        deviation[(1,)](x, np.zeros(1, np.float32))
    assert source_at(raised.value.span).startswith("tl.sqrt(")
