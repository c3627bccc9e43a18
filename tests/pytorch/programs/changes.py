"""A compiled function follows its kernels and arguments as an eager one does, with the alias on or off."""

import dataclasses
import types

import pytest
import terrazzo
import terrazzo.language as tl
import torch
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.fixture
def compiled():
    """`compiled(function)`, which counts the compilations in `compiled.counter`."""

    def compile(function, fullgraph=True):
        return torch.compile(function, backend=compile.counter, fullgraph=fullgraph)

    torch._dynamo.reset()
    compile.counter = CompileCounterWithBackend("aot_eager")
    return compile


@terrazzo.jit
def double_into_second(a, b):
    tl.store(b, tl.load(a) * 2)


@terrazzo.jit
def triple_into_second(a, b):
    tl.store(b, tl.load(a) * 3)


@terrazzo.jit
def negate_first(a, b):
    tl.store(a, -tl.load(a))


helpers = types.ModuleType("helpers")


@terrazzo.jit
def call_helper(a, b):
    helpers.step(a, b)


def launch_on(kernel, x, *more):
    a, b = x + 1, x + 2
    kernel[(1,)](a, b, *more)
    return [a * 1, b * 1, x + 1]


def test_a_rebound_helper_recompiles_only_if_it_writes_elsewhere(compiled):
    ours, x = compiled(launch_on), torch.ones(1)
    for helpers.step, count in [(double_into_second, 1), (triple_into_second, 1), (negate_first, 2)]:
        assert ours(call_helper, x) == launch_on(call_helper, x)
        assert compiled.counter.frame_count == count


FACTOR = tl.constexpr(2)


@terrazzo.jit
def scale(a, b):
    tl.store(b, tl.load(a) * FACTOR)


def test_a_changed_global_constant_raises_as_in_eager_mode(compiled, monkeypatch):
    ours = compiled(launch_on)
    assert ours(scale, torch.ones(1))[1] == 4
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(3))
    with pytest.raises(RuntimeError, match="FACTOR has changed"):
        ours(scale, torch.ones(1))


@terrazzo.jit
def convert(a, b, TYPE: tl.constexpr, step: tl.constexpr):
    tl.store(a, tl.load(a).to(TYPE))
    step(a, b)


def test_other_kernels_types_and_helpers_as_arguments(compiled):
    ours, x = compiled(launch_on), torch.tensor([0.3])
    for kernel in (double_into_second, negate_first):
        assert ours(kernel, x) == launch_on(kernel, x)
    for more in [(tl.float16, negate_first), (tl.int8, negate_first), (tl.int8, triple_into_second)]:
        assert ours(convert, x, *more) == launch_on(convert, x, *more)


def test_a_ufunc_follows_a_rebound_helper(compiled):
    @terrazzo.ufunc
    def apply(x):
        return helpers.scalar(x)

    ours, x = compiled(lambda x: apply(x) + 1), torch.ones(3)
    for helpers.scalar, expected in [(offsetter(1), 3), (offsetter(5), 7)]:
        assert ours(x).tolist() == [expected] * 3


def offsetter(amount):
    step = tl.constexpr(amount)

    @terrazzo.jit
    def offset(x):
        return x + step

    return offset


by_one, by_two = offsetter(1), offsetter(2)


@terrazzo.jit
def both_offsets(a, b):
    tl.store(b, by_two(by_one(tl.load(a))))


def test_a_name_may_have_two_meanings(compiled):
    assert compiled(launch_on)(both_offsets, torch.ones(1))[1] == 5


@terrazzo.jit
def put(a, b, number):
    tl.store(b, number)


@pytest.mark.parametrize("number", [lambda n: 0.1, lambda n: 1 / n, lambda n: n > 2, lambda n: n << 40])
def test_a_number_arrives_with_the_type_that_it_has_in_eager_mode(compiled, number):
    ours = compiled(lambda x: launch_on(put, x, number(len(x))))
    for x in (torch.ones(size, dtype=torch.float64) for size in (2, 3, 7)):
        torch.testing.assert_close(ours(x), launch_on(put, x, number(len(x))), rtol=0, atol=0)


@terrazzo.heuristics({"IS_POSITIVE": lambda arguments: arguments["number"] > 0})
@terrazzo.jit
def put_by_sign(a, b, number, IS_POSITIVE: tl.constexpr):
    tl.store(a if IS_POSITIVE else b, number)


def test_a_float_that_changes_needs_no_new_graph(compiled):
    ours, x = compiled(launch_on), torch.ones(1, dtype=torch.float64)
    for number in (0.1, 0.2, 0.3, 1e30):
        assert ours(put_by_sign, x, number) == launch_on(put_by_sign, x, number)
    assert compiled.counter.frame_count == 2
    assert ours(put_by_sign, x, -0.5) == launch_on(put_by_sign, x, -0.5)


@terrazzo.jit
def put_from(a, b, TABLE: tl.constexpr, KEY: tl.constexpr):
    tl.store(b, TABLE[KEY])


def test_dicts_and_ranges_stay_in_the_graph(compiled):
    ours, x = compiled(launch_on), torch.ones(1)
    for table, key, expected in [({"a": 5}, "a", 5), ({"a": 6}, "a", 6), (range(2, 9, 3), 1, 5)]:
        assert ours(put_from, x, table, key)[1] == expected


@dataclasses.dataclass
class Settings:
    size: int


@terrazzo.jit
def put_setting(a, b, SETTINGS: tl.constexpr):
    tl.store(b, SETTINGS.size)


def test_a_dataclass_stays_in_the_graph_and_may_change(compiled):
    ours, x, settings = compiled(launch_on), torch.ones(1), Settings(0)
    for settings.size in (5, 6):
        assert ours(put_setting, x, settings)[1] == settings.size
    assert compiled(lambda x: launch_on(put_setting, x, Settings(3)))(x)[1] == 3


@pytest.mark.parametrize("is_input", [False, True])
def test_a_lazily_negated_tensor_is_refused_as_in_eager_mode(compiled, is_input):
    def function(z):
        out = torch.zeros(1)
        double_into_second[(1,)](z if is_input else (z + 1).conj().imag, out)
        return out

    z = torch.tensor([1 + 2j])
    for each in (function, compiled(function), compiled(function, fullgraph=False)):
        with pytest.raises((TypeError, torch._dynamo.exc.Unsupported), match="resolve_neg"):
            each(z.conj().imag if is_input else z)


def test_run_and_constants_made_in_the_function_stay_in_the_graph(compiled):
    def function(x):
        a, b = x + 1, x + 2
        convert.run(a, b, tl.constexpr(tl.int8), double_into_second, grid=(1,), warmup=False)
        return [a, b]

    assert compiled(function)(torch.tensor([0.5])) == function(torch.tensor([0.5]))


class Incrementing(terrazzo.JITFunction):
    def run(self, a, b, **keywords):
        a.add_(1)
        return super().run(a, b, **keywords)


def test_a_subclass_launches_in_its_own_way(compiled):
    kernel, x = Incrementing(double_into_second.fn), torch.ones(1)
    assert compiled(launch_on)(kernel, x) == launch_on(kernel, x)


def test_a_kernel_that_is_wrapped_in_the_function_breaks_the_graph(compiled):
    def function(x):
        return launch_on(terrazzo.heuristics({"number": lambda arguments: 7})(put), x)

    assert compiled(function, fullgraph=False)(torch.ones(1)) == function(torch.ones(1))


def test_a_launch_with_an_error_is_not_dropped(compiled):
    with pytest.raises(TypeError, match="number"):
        compiled(lambda x: launch_on(put, x)[2])(torch.ones(1))


def test_inductor_copies_nothing_for_a_launch():
    def function(x, part, neighbour):
        y = torch.empty_like(x)
        for source, target in [
            (x, y),
            (y[1], y[2]),
            (y, x),
            (x[1], part),
            (part, part[1]),
            (part, neighbour),
        ]:
            double_into_second[(1,)](source, target)
        return y, x[1:]

    x, memory = torch.ones(4), torch.ones(8)
    ours = torch.compile(function, fullgraph=True)
    _, (code,) = torch._inductor.utils.run_and_get_code(ours, x, memory[2:6], memory[6:])
    assert code.count("empty_strided_cpu(") == 1
    assert "async_compile.cpp" not in code
