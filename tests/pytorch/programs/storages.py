"""A compiled function leaves in memory what it leaves in eager mode, with the alias on or off."""

import collections
import contextlib
import importlib.util

import pytest
import terrazzo
import terrazzo.language as tl
import torch
from terrazzo import Config
from terrazzo.tools.tensor_descriptor import TensorDescriptor

ALIASED = importlib.util.find_spec("triton") is not None
thorough = pytest.mark.thorough


@pytest.fixture(params=["aot_eager", *[pytest.param(name, marks=thorough) for name in ("eager", "inductor")]])
def backend(request, brief_tuning):
    torch._dynamo.reset()
    return request.param


def compiled(function, backend, fullgraph=True, **settings):
    options = {"cpu_backend": "triton"} if backend == "inductor" and ALIASED else None
    return torch.compile(function, backend=backend, fullgraph=fullgraph, options=options, **settings)


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).clone()


def assert_same(function, ours, arguments=lambda memory: [memory], shape=(4, 8)):
    """Both get views of their own copy of some memory, all of which is compared."""
    expected, actual = ramp(*shape), ramp(*shape)
    results = ours(*arguments(actual)), function(*arguments(expected))
    torch.testing.assert_close((results[0], actual), (results[1], expected), rtol=0, atol=0)


@terrazzo.jit
def add(source, target, n, shift=0):
    """`target[shift:][:n] += source[:n]`, one element after another."""
    for i in range(n):
        tl.store(target + shift + i, tl.load(target + shift + i) + tl.load(source + i))


@terrazzo.jit
def exchange(a, b, n):
    for i in range(n):
        x, y = tl.load(a + i), tl.load(b + i)
        tl.store(a + i, y + 1)
        tl.store(b + i, x * 2)


@terrazzo.jit
def add_rows(x, target, row_stride, column_stride):
    for row in range(4):
        i = tl.arange(0, 4)
        tl.store(target + i, tl.load(target + i) * 2 + tl.load(x + row * row_stride + i * column_stride))


def reads_and_writes_beyond_views(x):
    y, z = x + 1, x * 2
    add[(1,)](y[1, 2:3], z[2], 11, -3)
    return z + y


def writes_beyond_a_view_of_an_input(x):
    before = x.sum()
    add[(1,)]((x + 1)[0], x[1, :2], 20)
    return x * before


def overlapping_views(x):
    y = (x + 1).flatten()
    exchange[(1,)](y[0:8], y[2:10], 8)
    add[(1,)](y[:4], y[1:], 12)
    return y


def one_tensor_twice(x):
    y = x + 1
    add[(1,)](y, y, 20, 1)
    exchange[(1,)](x, x, 9)
    return y


def detached_views(x):
    y = x + 1
    exchange[(1,)](y[1].detach(), y.data[0, 3:4], 12)
    return y


def views_of_another_type(x):
    y = x + 1
    add[(1,)](y[0].view(torch.int16)[3:4], y[1:2].view(torch.int16), 20)
    add[(1,)](y[3].view(torch.uint8), x.view(torch.uint8)[2], 3, 41)
    return y.view(torch.int32)


def parts_of_complex_numbers(x):
    z = torch.complex(x, x + 1)
    add[(1,)](z.imag[0], z.real[1], 20)
    return torch.view_as_real(z)


def scales_of_eight_bits(x):
    scales, y = (x + 1).to(torch.uint8).view(torch.float8_e8m0fnu).clone(), x + 1
    add[(1,)](scales.view(torch.uint8)[1], y[0], 12)
    return y


def views_of_one_split(x):
    y = x + 1
    first, second, *_, last = y.unbind()
    exchange[(1,)](second, first, 12)
    return last + second


def expanded_views(x):
    row, y = x[1] + 1, x + 1
    add[(1,)](row.expand(4, -1), y[0, :1].expand(3, 5), 8, 6)
    return y


def transposed_memory(x):
    y, z = x.t() + 1, x.t().contiguous() + 1
    add[(1,)](y[1], z.t()[1], 20)
    add[(1,)](z, y, 32)
    return y + 1, z + 1


def strides_after_operators_in_place(x):
    y, out = x.t() + 1, torch.zeros(4)
    y.masked_fill_(y > 20, 0)
    for tensor in (y, y[2:], y * 2, (y * 2)[1:]):
        add_rows[(1,)](tensor, out, *tensor.stride())
    add[(1,)](x, y[1], 9)
    return out, y


def transposed_in_place(x):
    y = x + 1
    row = y[1]
    y.t_()
    add[(1,)](y, row, 12)
    return y + 1


def a_clone_beside_its_source(x):
    y = x + 1
    z = y.clone()
    add[(1,)](y, z, 20, 1)
    return z


def a_clone_of_a_view(x):
    y = x + 1
    z, w = y[2].clone(), x[3].clone()
    exchange[(1,)](z, w, 8)
    return z + w + y


def values_from_before_the_launch(x):
    y = x + 1
    before, copy = y[3] * 2, y.clone()
    add[(1,)](x, y[0], 32)
    return before + y[3], copy


def a_value_whose_source_is_then_written(x):
    y = x.t() + 1
    add[(1,)](y[1], x[1], 20)
    return y * 2


def a_clone_of_a_written_input(x):
    add[(1,)](x, x[1], 20)
    result = x[2].clone()
    x.zero_()
    return result


def a_write_to_what_was_concatenated(x):
    y, z = x + 1, x * 2
    rows, columns = torch.cat([y, x]), torch.cat([x, z], 1)
    add[(1,)](rows, y, 32)
    add[(1,)](columns, z, 32)
    return rows, columns, y + z


def an_element_of_a_clone_with_other_strides(x):
    y = x.t() + 1
    y.masked_fill_(y > 20, 0)
    z = y.clone()
    add[(1,)](x, z[1, 2], 12)
    return z


def operators_between_launches(x):
    y = x + 1
    add[(1,)](x, y[0], 20)
    y[2].mul_(2)
    x[1:].add_(1)
    exchange[(1,)](x[0], y[1], 20)
    return torch.cat([y, x])


def gaps_between_rows(x):
    padded, out = torch.empty_strided((4, 4), (8, 1)), torch.zeros(28)
    for source, target in [(x, padded), (x, padded), (padded, out)]:
        copy[(1,)](source, target, 28)
    return out, padded + 1


@terrazzo.jit
def copy(source, target, n):
    for i in range(n):
        tl.store(target + i, tl.load(source + i))


def in_a_branch(x):
    def launching(row):
        y = torch.zeros(3, 8)
        add[(1,)](row, y[0], 20)
        return y

    return torch.cond(x.sum() > 0, launching, lambda row: torch.ones(3, 8), [(x + 1)[1]])


Pair = collections.namedtuple("Pair", "source target")


@terrazzo.jit
def add_pairs(pair, more):
    add(pair.source, pair.target, more[0])
    add(pair.target, more[1][0], more[0])


def views_in_tuples(x):
    y = x + 1
    add_pairs[(1,)](Pair(x[1], y[0]), (x.shape[1] + 3, (y[2],)))
    return y


@terrazzo.autotune([Config({"STEP": 1}), Config({"STEP": 2})], key=["n"], reset_to_zero=["unused"])
@terrazzo.heuristics({"IS_LONG": lambda arguments: arguments["n"] > 8})
@terrazzo.jit
def tuned_add(source, target, unused, n, STEP: tl.constexpr, IS_LONG: tl.constexpr):
    add(source + tl.program_id(0) * STEP, target + tl.program_id(0) * STEP, STEP, IS_LONG)


def tuned_in_place(x):
    y, n = x + 1, 2 * x.shape[1]
    tuned_add[lambda meta: (n // meta["STEP"],)](x[1], y[0], torch.zeros(1), n)
    return y


halved_add = terrazzo.heuristics({"n": lambda arguments: arguments["source"].numel() // 2})(add)


def heuristics_outermost(x):
    y = x + 1
    halved_add[(1,)](x, y[1], num_warps=2)
    return y


hooked_add = terrazzo.autotune([Config({}, pre_hook=lambda named: named["source"].fill_(3))], key=[])(add)


def a_hook_that_writes(x):
    y, z = x + 1, x + 2
    hooked_add[(1,)](y[1], z, 12)
    return y, z


PROGRAMS = [
    reads_and_writes_beyond_views,
    writes_beyond_a_view_of_an_input,
    overlapping_views,
    one_tensor_twice,
    detached_views,
    views_of_another_type,
    parts_of_complex_numbers,
    scales_of_eight_bits,
    views_of_one_split,
    expanded_views,
    transposed_memory,
    strides_after_operators_in_place,
    transposed_in_place,
    a_clone_beside_its_source,
    a_clone_of_a_view,
    values_from_before_the_launch,
    a_value_whose_source_is_then_written,
    a_clone_of_a_written_input,
    a_write_to_what_was_concatenated,
    an_element_of_a_clone_with_other_strides,
    operators_between_launches,
    gaps_between_rows,
    in_a_branch,
    views_in_tuples,
    tuned_in_place,
    heuristics_outermost,
    a_hook_that_writes,
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_static_shapes(function, backend):
    assert_same(function, compiled(function, backend))


@thorough
@pytest.mark.parametrize("function", PROGRAMS)
def test_dynamic_shapes(function, backend):
    ours = compiled(function, backend, dynamic=True)
    for shape in [(5, 8), (6, 10)]:
        assert_same(function, ours, shape=shape)


@thorough
@pytest.mark.parametrize("function", PROGRAMS)
def test_inference_mode(function, backend):
    with torch.inference_mode():
        assert_same(function, compiled(function, backend))


def test_a_branch_that_writes_its_operand_loses_no_write():
    def launching(y):
        add[(1,)](y, y, 4)
        return y + 1

    def branching(x):
        return torch.cond(x.sum() > 0, launching, torch.neg, [x[1]])

    refusal = pytest.raises(Exception, match=r"write a clone instead|modifying the input")
    with torch.no_grad(), refusal if torch.__version__ < "2.14" else contextlib.nullcontext():
        assert_same(lambda x: launching(x[1]), compiled(branching, "aot_eager"))


def test_a_clone_of_a_written_input_is_not_the_input(backend):
    def view(x):
        add[(1,)](x, x[1], 20)
        return x[2]

    def clone(x):
        return view(x).clone()

    for function in (view, clone):
        x = ramp(4, 8)
        assert (compiled(function, backend)(x).data_ptr() == x[2].data_ptr()) == (function is view)


def around_an_input(x, n):
    x.mul_(2)
    out = torch.zeros(32)
    add[(1,)](x[1:], out, n)
    add[(1,)](out, x, n, 1)
    add[(1,)](x, out, n)
    return out, x + 1


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=thorough)])
def test_an_input_that_is_part_of_a_storage(backend, dynamic):
    ours = compiled(around_an_input, backend, dynamic=dynamic)
    assert_same(around_an_input, ours, lambda memory: [memory, 3], shape=(4,))
    assert_same(around_an_input, ours, lambda memory: [memory[1, :4], 3])
    for row in (1, 2):
        assert_same(around_an_input, ours, lambda memory, row=row: [memory[row, :4], 12])
    assert_same(around_an_input, ours, lambda memory: [memory[:2, 3], 20])


def test_a_graph_for_a_whole_input_is_not_used_for_a_part(backend):
    def function(x, count):
        exchange_counted[(1,)](x, count)

    ours = compiled(function, backend)
    assert_same(function, ours, lambda memory: [memory, torch.tensor(4)], shape=(4,))
    assert_same(function, ours, lambda memory: [memory[1, :4].detach(), torch.tensor(20)])


@terrazzo.jit
def exchange_counted(x, count):
    exchange(x, x + 1, tl.load(count) - 1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"], indirect=True)
def test_a_write_beyond_an_input_that_is_then_overwritten(backend):
    def function(x):
        add[(1,)](torch.ones(20), x, 20)
        x.zero_()

    assert_same(function, compiled(function, backend), lambda memory: [memory[1]])


def two_inputs(a, b):
    before = b + 1
    add[(1,)](b, a, 8, 4)
    return before, b * 2


@pytest.mark.parametrize("fullgraph", [True, False])
def test_inputs_that_share_a_storage(backend, fullgraph):
    ours = compiled(two_inputs, backend, fullgraph, dynamic=False)
    assert_same(two_inputs, ours, lambda memory: [memory[0], ramp(4, 8)[1]])
    for first, second in [(0, 8), (8, 16), (0, 3), (4, 9), (5, 5)]:
        views = lambda memory, a=first, b=second: [memory[a : a + 8], memory[b : b + 8]]  # noqa: E731
        assert_same(two_inputs, ours, views, shape=(32,))


def test_inputs_that_no_graph_can_write_break_it(backend):
    ours = compiled(two_inputs, backend, fullgraph=False)
    assert_same(two_inputs, ours, lambda memory: [memory[1].expand(3, 8), memory[3].clone()])
    assert_same(two_inputs, ours, lambda memory: [memory[:3].view(torch.int32), memory[1:].view(torch.int16)])


@terrazzo.jit
def add_through(table, n):
    source, target = (tl.load(table + i).to(tl.pointer_type(tl.float32)) for i in (0, 1))
    add(source, target, n)


@terrazzo.jit
def add_from(table, target, n):
    add(tl.load(table).to(tl.pointer_type(tl.float32)), target, n)


def through_a_table(table, x, y):
    x.add_(1)
    before, out = y * 2, torch.zeros(8)
    add_through[(1,)](table, 12)
    add_from[(1,)](table, out, 8)
    x.mul_(2)
    add_through[(1,)](table, 3)
    return before, out, y + 1


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_table_of_pointers(backend, fullgraph):
    def arguments(memory):
        return [torch.tensor([memory[0].data_ptr(), memory[2].data_ptr()]), memory[0], memory[2]]

    assert_same(through_a_table, compiled(through_a_table, backend, fullgraph), arguments)


@terrazzo.jit
def add_at(source, target: tl.pointer_type(tl.float32), n):
    add(source, target, n)


def test_an_integer_for_a_pointer(backend):
    def function(x, address):
        before = x + 1
        add_at[(1,)](before, address, 8)
        return before, x * 2

    assert_same(function, compiled(function, backend), lambda memory: [memory, memory[1].data_ptr()])


@terrazzo.jit
def note(table, source, target):
    tl.store(table, source.to(tl.int64))
    tl.store(table + 1, target.to(tl.int64))


def a_table_from_the_host(x):
    y, z = x + 1, x * 2
    table = torch.tensor([y.data_ptr(), z.data_ptr()])
    other = torch.full_like(x, -1)
    add_through[(1,)](table, 20)
    return z + other


def a_table_from_a_kernel(x):
    y, z, table = x + 1, x * 2, torch.empty(2, dtype=torch.int64)
    note[(1,)](table, y, z)
    other = torch.full_like(x, -1)
    add_through[(1,)](table, 20)
    return z + other


@pytest.mark.parametrize("function", [a_table_from_the_host, a_table_from_a_kernel])
def test_addresses_of_intermediates_break_the_graph(function, backend):
    assert_same(function, compiled(function, backend, fullgraph=False))
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        compiled(lambda x: function(x), backend)(ramp(4, 8))


@terrazzo.jit
def say(x, ignored):
    tl.device_print("value", tl.load(x).to(tl.int32))
    tl.store(ignored, 1.0)


@terrazzo.jit
def say_number(number):
    tl.device_print("value", number)


def test_launches_that_only_print_keep_their_order(backend, capfd):
    def function(x):
        say[(1,)](x.cos().sum(0) * 0 + 7, torch.empty(1))
        say_number[(1,)](8)
        say[(1,)](x[1, 1], torch.empty(1))
        return x + 1

    compiled(function, backend)(ramp(4, 8))
    assert [line.split()[-1] for line in capfd.readouterr().out.splitlines()] == ["7", "8", "9"]


@terrazzo.jit
def double_block(descriptor):
    descriptor.store([1, 0], descriptor.load([0, 0]) * 2)


def test_a_descriptor_is_part_of_the_graph(backend):
    def function(descriptor, x):
        double_block[(1,)](descriptor)
        return x + 1

    def arguments(memory):
        return [TensorDescriptor.from_tensor(memory, [2, 8]), memory]

    assert_same(function, compiled(function, backend), arguments)


class Scaled(torch.autograd.Function):
    """Uses a row as the address of all rows, and overwrites its gradient, as many libraries' kernels do."""

    @staticmethod
    def forward(context, x):
        y = x * 2
        add[(1,)](x[0], y[0], x.numel())
        context.save_for_backward(y[0])
        return y

    @staticmethod
    def backward(context, gradient):
        (row,) = context.saved_tensors
        gradient = gradient.contiguous() * 1
        add[(1,)](row, gradient[0], gradient.numel())
        return gradient


def a_function_of_autograd(x):
    return Scaled.apply(x * 2).t() * x.t()


def a_write_that_autograd_does_not_see(x):
    y = x * x
    add[(1,)](x, y[1], 12)
    return y * y


def a_write_to_a_saved_tensor(x):
    y = x + 1
    z = y * y
    add[(1,)](x, y[1].detach(), 12)
    return z


def a_write_to_a_leaf(x):
    add[(1,)](torch.ones(12), x[1], 12)
    return x * x


def old_values_of_a_written_leaf(x):
    clone, square = x.clone(), x * x
    add[(1,)](torch.ones(12), x[1], 12)
    return clone * clone + square * x


def equal_buffers(x):
    a, b = torch.ones(4, 8), torch.ones(4, 8)
    add[(1,)](a, b, 20, 1)
    return x * a * b


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(a_function_of_autograd, x, use_reentrant=False)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        say[(1,)](x, torch.empty(1))
        return x * 2

    @staticmethod
    def backward(context, gradient):
        say[(1,)](gradient, torch.empty(1))
        return gradient * 2


def effects_in_both_passes(x):
    return torch.utils.checkpoint.checkpoint(lambda x: Noisy.apply(x) ** 2, x, use_reentrant=False)


TRAINED = [
    a_function_of_autograd,
    a_write_that_autograd_does_not_see,
    a_write_to_a_saved_tensor,
    a_write_to_a_leaf,
    old_values_of_a_written_leaf,
    equal_buffers,
    checkpointed,
    effects_in_both_passes,
]


@pytest.mark.parametrize("function", TRAINED)
def test_gradients(function, backend):
    def trained(forward):
        def step(memory):
            x = memory.detach().requires_grad_()
            y = forward(x)
            return y.detach(), torch.autograd.grad(y, x, ramp(*y.shape[::-1]).t())

        return step

    assert_same(trained(function), trained(compiled(function, backend)))


def test_gradients_through_a_part_of_a_storage_that_is_updated(backend):
    def function(part):
        part.mul_(2)
        add[(1,)](part, part, 12, 9)
        return part * part

    def trained(forward):
        def step(memory):
            x = memory.detach().requires_grad_()
            y = x * 1
            result = forward(y[1, ::2])
            return result.detach(), y.detach(), torch.autograd.grad(result.sum(), x)

        return step

    assert_same(trained(function), trained(compiled(function, backend)))
