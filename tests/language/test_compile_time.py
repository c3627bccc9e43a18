"""Constexprs, tuples, aggregates, and the functions that run while a kernel compiles."""

import enum
import math
from typing import NamedTuple

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.frontend import Semantic
from terrazzo.ir import ops


class Affine(NamedTuple):
    scale: tl.tensor
    shift: tl.tensor


class Kind(enum.Enum):
    PLAIN = 1
    DOUBLE = 2


@terrazzo.aggregate
class Mean:
    total: tl.tensor
    count: tl.tensor
    POWER: tl.constexpr = 1

    @terrazzo.jit
    def add(self, x):
        return tl.aggregate_replace(self, total=self.total + x, count=self.count + 1)

    @terrazzo.jit
    def __getitem__(self, index):
        return (self.total / self.count)[index]

    @terrazzo.constexpr_function
    def doubled_power(self):
        return 2 * self.POWER


@terrazzo.aggregate
class NamedMean(Mean):
    NAME: tl.constexpr = "mean"


@terrazzo.constexpr_function
def digits(number):
    return [int(digit) for digit in str(number)]


@terrazzo.jit
def tree_sum(x):
    if x.shape[0] == 1:
        return x[0]
    return tree_sum(x[: x.shape[0] // 2]) + tree_sum(x[x.shape[0] // 2 :])


@terrazzo.jit
def weighted(first, *rest, weight=2):
    for value in rest:
        first += weight * value
    return first


def test_python_runs_on_constexprs(build):
    code = """
        HALF: tl.constexpr = N // 2
        NAME: "tl.constexpr" = f"{'ab'.upper()}{HALF:02d}"
        tl.static_assert(HALF**2 == 9 and -N % 4 == 1 and N / 2 == 3.5 and N.value == 7 and NAME == "AB03")
        tl.static_assert(N in (1, 7) and 1 < N <= 7 and NOTHING is None and (NOTHING or 5) == 5)
        tl.static_assert(min(N, 3, 5) == 3 and int(2.5) == 2 and float("inf") > N and math.isqrt(N) == 2)
        tl.static_assert(terrazzo.cdiv(N, 2) == 4 and terrazzo.next_power_of_2(N) == 8)
        PAIR: tl.constexpr = (N, 1)
        tl.static_assert(KIND == Kind.DOUBLE and PAIR.type == tl.constexpr_type((7, 1)))
        tl.static_assert([k * k for k in range(4) if k != 2] == [0, 1, 9] and isinstance(N, int))
        if N < 0:
            raise tl.no_such_name
    """
    names = {"math": math, "terrazzo": terrazzo, "Kind": Kind}
    assert build(code, names, N=7, NOTHING=None, KIND=Kind.DOUBLE).body.ops == []


def test_tuples(check):
    code = """
        first, *middle, last = (x, 2) + (x * 2,) * 2 + (5,)
        line = Affine(shift=last, scale=first)
        for _ in range(n):
            line = Affine(line.scale + middle[-1], line[1] + len(middle))
        tl.static_assert(line.type == tl.tuple_type([x.type, tl.int32], ["scale", "shift"]))
        tl.tuple([item + 1 for item in line])
    """
    x = np.int32([1, 2])
    check(code, (5 * x + 1, np.int32(12)), x=x, n=np.int32(2), Affine=Affine)


def test_tuple_arguments(mode):
    @terrazzo.jit
    def kernel(pointers, line, shape: tl.constexpr):
        i = tl.arange(0, shape[0])
        tl.store(pointers[1][0] + i, tl.load(pointers[0] + i) * line.scale + line.shift)

    x, out = np.float32([1, 2, 3]), np.zeros(3, np.float32)
    kernel[(1,)]((x, (out, None)), Affine(0.5, 1), x.shape)
    np.testing.assert_array_equal(out, x * 0.5 + 1)


def test_aggregates_pass_through_calls_branches_and_loops(check):
    code = """
        mean = NamedMean(tl.zeros_like(x), 0, POWER=3)
        for k in range(n):
            if k != 1:
                mean = mean.add(x * k)
        tl.static_assert(mean.NAME == "mean" and mean.doubled_power() == 6)
        mean[1], mean.count
    """
    check(code, (np.float32(10), np.int32(3)), x=np.float32([1, 6]), n=np.int32(4), NamedMean=NamedMean)


def test_aggregates_are_checked_and_immutable():
    @terrazzo.aggregate
    class Size:
        rows: tl.constexpr

    @terrazzo.aggregate
    class Square(Size):
        @terrazzo.constexpr_function
        def __init__(self, area):
            self.rows = math.isqrt(area)

    assert Square(tl.constexpr(9)).rows == 3
    with pytest.raises(AttributeError, match="immutable"):
        Size(2).rows = 3
    with pytest.raises(TypeError, match="missing the field 'rows'"):
        Size()
    with pytest.raises(TypeError, match="must be a tensor"):
        Mean("text", 1)


def test_calls(check):
    x = np.int32([1, 2, 3, 4, 5])
    expected = (np.int32(15), 7 * x, x + 3, np.int32(4))
    code = "tree_sum(x), weighted(x, x, x, weight=3), weighted(x, *(1, 0.5 > 1)) + 1, digits(345)[1]"
    check(code, expected, x=x, tree_sum=tree_sum, weighted=weighted, digits=digits)


def test_functions_and_numpy_numbers_as_constexprs(mode):
    @terrazzo.jit(noinline=True)
    def negated(x):
        return -x

    @terrazzo.jit
    def kernel(X, function: tl.constexpr, FACTOR: tl.constexpr):
        tl.store(X, FACTOR * function(tl.load(X)))

    for function, expected in ((tl.floor, 3), (tl.ceil, 6), (negated, -4.5)):
        x = np.float32([1.5])
        kernel[(1,)](x, function, np.int64(3))
        assert x[0] == expected


def test_a_constexpr_function_runs_on_the_host_too():
    assert digits(tl.constexpr(120)) == [1, 2, 0]


def test_builtins_written_by_others(check):
    @tl.core.builtin
    def scaled(x, factor, _semantic=None):
        return tl.add(x * factor.value, 1, _semantic=_semantic)

    def marked(number, *, _semantic=None):
        return tl.constexpr(number.value + 1)

    marked.__triton_builtin__ = True
    check("scaled(x, marked(2))", np.int32([4, 7]), x=np.int32([1, 2]), scaled=scaled, marked=marked)


def test_a_plugin_overrides_a_rule(build):
    class AlwaysPrecise(Semantic):
        def truediv(self, lhs, rhs):
            return self.fdiv(lhs, rhs, ieee_rounding=True)

    for semantic_class, approximate in ((Semantic, True), (AlwaysPrecise, False)):
        (division,) = build("x / x", x="fp32", semantic_class=semantic_class).body.ops
        assert (division.kind, division.attrs["approximate"]) == (ops.div, approximate)


def test_target_info_describes_the_target_being_compiled_for(check, mode):
    backend = "cpu" if mode == "cpu" else terrazzo.driver.active.get_current_target().backend
    code = "tl.target_info.is_cpu(), tl.target_info.is_hip(), tl.target_info.cuda_capability_geq(8)"
    check(code, tuple(np.bool_(backend == name) for name in ("cpu", "hip", "cuda")))


def test_builtins_work_only_in_kernels():
    with pytest.raises(ValueError, match="only inside a kernel"):
        tl.arange(0, 4)
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        tree_sum(1)
