"""Tuples, aggregates, calls and constexprs."""

from typing import NamedTuple

import numpy as np

import terrazzo
import terrazzo.language as tl


class Affine(NamedTuple):
    scale: tl.tensor
    shift: tl.tensor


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


def test_calls(check):
    x = np.int32([1, 2, 3, 4, 5])
    expected = (np.int32(15), 7 * x, x + 3, np.int32(4))
    code = "tree_sum(x), weighted(x, x, x, weight=3), weighted(x, *(1, 0.5 > 1)) + 1, digits(345)[1]"
    check(code, expected, x=x, tree_sum=tree_sum, weighted=weighted, digits=digits)


def test_functions_and_numpy_numbers_as_constexprs(launch):
    @terrazzo.jit(noinline=True)
    def negated(x):
        return -x

    @terrazzo.jit
    def kernel(X, function: tl.constexpr, FACTOR: tl.constexpr):
        tl.store(X, FACTOR * function(tl.load(X)))

    for function, expected in ((tl.floor, 3), (tl.ceil, 6), (negated, -4.5)):
        x = np.float32([1.5])
        launch(kernel, (1,), x, function, np.int64(3))
        assert x[0] == expected


def test_builtins_written_by_others(check):
    @tl.core.builtin
    def scaled(x, factor, _semantic=None):
        return tl.add(x * factor.value, 1, _semantic=_semantic)

    def marked(number, *, _semantic=None):
        return tl.constexpr(number.value + 1)

    marked.__triton_builtin__ = True
    check("scaled(x, marked(2))", np.int32([4, 7]), x=np.int32([1, 2]), scaled=scaled, marked=marked)
