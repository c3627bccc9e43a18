"""Constexprs, aggregates, and the functions that run while a kernel compiles."""

import enum
import math

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.frontend import Semantic
from terrazzo.ir import ops
from terrazzo.testing.conformance.cases.compile_time import Mean, digits, tree_sum


class Kind(enum.Enum):
    PLAIN = 1
    DOUBLE = 2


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
        tl.static_assert(max(-9, N, key=abs) == -9 and min((), default=N) == 7)
        if N < 0:
            raise tl.no_such_name
    """
    names = {"math": math, "terrazzo": terrazzo, "Kind": Kind}
    assert build(code, names, N=7, NOTHING=None, KIND=Kind.DOUBLE).body.ops == []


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


def test_a_constexpr_function_runs_on_the_host_too():
    assert digits(tl.constexpr(120)) == [1, 2, 0]


def test_a_plugin_overrides_a_rule(build):
    class AlwaysPrecise(Semantic):
        def truediv(self, lhs, rhs):
            return self.fdiv(lhs, rhs, ieee_rounding=True)

    for semantic_class, approximate in ((Semantic, True), (AlwaysPrecise, False)):
        (division,) = build("x / x", x="fp32", semantic_class=semantic_class).body.ops
        assert (division.kind, division.attrs["approximate"]) == (ops.div, approximate)


def test_target_info_describes_the_target_being_compiled_for(subject, mode):
    backend = "cpu" if mode == "cpu" else terrazzo.driver.active.get_current_target().backend
    code = "tl.target_info.is_cpu(), tl.target_info.is_hip(), tl.target_info.cuda_capability_geq(8)"
    subject.check(code, tuple(np.bool_(backend == name) for name in ("cpu", "hip", "cuda")))


def test_builtins_work_only_in_kernels():
    with pytest.raises(ValueError, match="only inside a kernel"):
        tl.arange(0, 4)
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        tree_sum(1)


def test_an_override_of_a_builtins_rule_is_given_every_argument_by_position(build):
    class Precise(Semantic):
        def dot(self, lhs, rhs, acc, precision, *options):
            return super().dot(lhs, rhs, acc, "tf32x3", *options)

    code = "a = tl.full([16, 16], x, tl.float32)\ntl.dot(other=a, input=a)"
    assert build(code, x="fp32", semantic_class=Precise).body.ops[-1].attrs["precision"] == "tf32x3"
