"""Users' kernels inside `torch.compile`, against eager mode. The alias may be on or off."""

import importlib.util
import math
import types

import pytest
import terrazzo
import terrazzo.language as tl
import torch
from terrazzo import Config, cdiv, next_power_of_2
from terrazzo.language import constexpr, store
from terrazzo.language.extra import libdevice as library

pytestmark = pytest.mark.usefixtures("brief_tuning")
thorough = pytest.mark.thorough
ALIASED = importlib.util.find_spec("triton") is not None

FLOOR = tl.constexpr(-math.inf)
WIDE = tl.float32
DEFAULT = 16


@terrazzo.jit
def twice(x):
    return x * 2


doubled = twice


@terrazzo.jit
def many_names(x, y, n, BLOCK: constexpr, K: terrazzo.language.constexpr = DEFAULT):
    i = tl.program_id(0) * BLOCK + tl.arange(0, next_power_of_2(BLOCK))
    value = library.tanh(doubled(tl.load(x + i, i < n).to(WIDE)))
    store(y + i, tl.maximum(value, FLOOR) + terrazzo.cdiv(K, 3) + math.pi, i < n)


@terrazzo.autotune([Config({"BLOCK": 16}), Config({"BLOCK": 64})], key=["n"], restore_value=["y"])
@terrazzo.jit
def add_kernel(x, y, n, BLOCK: tl.constexpr, scale=3.0):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) * scale + tl.load(y + i, i < n), i < n)


def add_thrice(x, y):
    add_kernel[lambda meta: (cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


@terrazzo.autotune([Config({"BLOCK": 16}), Config({"BLOCK": 64})], key=["n"], reset_to_zero=["out"])
@terrazzo.heuristics({"WEIGHTED": lambda arguments: arguments["weight"] is not None})
@terrazzo.jit
def total(x, weight, out, n, TYPE: tl.constexpr, WEIGHTED: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(x, (n,), (1,), (tl.program_id(0) * BLOCK,), (BLOCK,), (0,))
    values = tl.load(block, boundary_check=(0,)).to(TYPE)
    if WEIGHTED:
        values *= tl.load(weight)
    tl.atomic_add(out, tl.sum(tl.abs(values)))


@terrazzo.jit
def scale_rows(x, row_stride, column_stride):
    at = x + tl.program_id(0) * row_stride + tl.arange(0, 4) * column_stride
    tl.store(at, tl.load(at) * 3 + tl.program_id(0))


def globals_of_every_kind(x):
    y = torch.empty_like(x)
    many_names[(cdiv(x.numel(), 16),)](x, y, x.numel(), 16, num_warps=2)
    return y


def tuned_with_heuristics(x):
    out = torch.zeros(1)
    total[lambda meta: (cdiv(x.numel(), meta["BLOCK"]),)](x, None, out, x.numel(), TYPE=tl.float32)
    return out


def writes_its_input(x):
    return add_thrice(x.sin(), x) + 1


def reads_what_it_writes(x):
    y = x + 1
    return add_thrice(y, y) + 1


def writes_a_row(x):
    y = x + 1
    add_thrice(x[0], y[2])
    return y + 1


def writes_columns(x):
    y = x + 1
    part = y[1:, 2:10:2]
    scale_rows[(part.shape[0],)](part, *part.stride())
    return y + 1


def writes_a_transposed_tensor(x):
    y = x.t() + 1
    scale_rows[(y.shape[0],)](y, *y.stride())
    return y + 1


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return add_thrice(x, torch.zeros_like(x))

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.contiguous()
        return add_thrice(gradient, torch.zeros_like(gradient))


def compiled(function):
    """With no C++ to compile, which would take most of the time."""
    if ALIASED:
        return torch.compile(function, fullgraph=True, options={"cpu_backend": "triton"})
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_matches(function, ours, shapes):
    for shape in shapes:
        x = torch.randn(shape)
        copy = x.clone()
        torch.testing.assert_close((ours(x), x), (function(copy), copy))


FUNCTIONS = [globals_of_every_kind, tuned_with_heuristics, writes_columns]
MORE = [writes_a_row, writes_its_input, reads_what_it_writes, writes_a_transposed_tensor]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_kernel_joins_the_graph(function):
    assert_matches(function, compiled(function), [(5, 21)])


@thorough
@pytest.mark.parametrize("function", FUNCTIONS + MORE)
def test_the_default_back_end_with_changing_shapes(function):
    assert_matches(function, torch.compile(function, fullgraph=True), [(5, 21), (7, 33), (9, 40)])


@thorough
def test_kernels_in_an_autograd_function_train():
    x = torch.randn(40, requires_grad=True)
    compiled(lambda x: Triple.apply(x).sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * (3 * x).cos())


def test_a_tensor_that_is_only_read_is_not_changed_for_autograd():
    x = torch.randn(40)
    version = x._version
    torch.compile(lambda x: add_thrice(x, x.cos()), fullgraph=True, backend="aot_eager")(x)
    assert x._version == version


def test_a_tensor_inside_another_object_is_written_outside_the_graph():
    def function(x, wrapped):
        scale_rows[(1,)](wrapped, 0, 1)
        return x + 1

    x = torch.ones(4)
    wrapped = terrazzo.reinterpret(x, tl.float32)
    assert torch.compile(function, backend="aot_eager")(x, wrapped).tolist() == [4] * 4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_kernel_that_is_compiled_already_is_launched_outside_the_graph(is_bundled, tmp_path):
    kernel = scale_rows.warmup(torch.float32, 0, 1, grid=(1,))
    if is_bundled:
        terrazzo.aot.save(tmp_path / "kernels.tzb", [kernel])
        kernel = terrazzo.aot.load(tmp_path / "kernels.tzb")["scale_rows"]

    def function(x):
        y = x + 0
        kernel[(1,)](y, 0, 1)
        return y + 1

    assert torch.compile(function, backend="aot_eager")(torch.ones(4)).tolist() == [4] * 4
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"Message: .* compiled already"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(4))


@terrazzo.jit
def map_kernel(x, factor, USE: tl.constexpr, WITH: tl.constexpr):
    at = x + tl.arange(0, 4)
    tl.store(at, USE(WITH, tl.load(at)) * factor)


@terrazzo.jit
def call(function, x):
    return function(x)


@terrazzo.jit
def call_member(owner, x):
    return owner.exp(x)


def mapped(x, factor, use, given):
    y = x + 1
    map_kernel[(1,)](y, factor, use, given)
    return y


class Doubling:
    exp = twice


DOUBLING = types.ModuleType("doubling")
DOUBLING.exp = twice


@pytest.mark.parametrize(
    ("use", "choices"),
    [
        (call, {tl.exp: torch.exp, tl.log: torch.log, tl.sigmoid: torch.sigmoid}),
        (call_member, {tl: torch.exp, DOUBLING: lambda x: 2 * x, Doubling: lambda x: 2 * x}),
    ],
    ids=["functions", "modules and classes"],
)
def test_a_definition_that_is_passed_joins_the_graph_and_is_guarded(use, choices):
    torch.compiler.reset()
    ours, x = torch.compile(mapped, fullgraph=True, backend="aot_eager"), torch.rand(4)
    for given, reference in choices.items():
        torch.testing.assert_close(ours(x, 1.0, use, given), reference(x + 1))


@pytest.mark.parametrize(
    "number",
    [lambda y: 1 / y.numel(), lambda y: y[0].item(), lambda y: (y[0] > 3).item()],
    ids=["of a size", "float", "bool"],
)
def test_a_number_that_the_graph_computes_needs_no_new_graph(number):
    def function(x, y):
        return mapped(x, number(y), call, twice)

    torch.compiler.reset()
    ours, x = compiled(function), torch.rand(4)
    with torch._dynamo.config.patch(recompile_limit=2, capture_scalar_outputs=True):
        for size in range(2, 6):
            y = torch.full((size,), size + 0.5)
            torch.testing.assert_close(ours(x, y), 2 * (x + 1) * number(y))
