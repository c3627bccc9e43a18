"""What only PyTorch's own support for Triton kernels does, which needs the alias."""

import collections

import pytest
import torch
import triton
import triton.language as tl
from torch._higher_order_ops import triton_kernel_wrap
from torch.fx.experimental.proxy_tensor import make_fx
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("brief_tuning")


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def cube(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    tl.store(y + i, value * value * value, i < n)


@torch.library.triton_op("tests::cube", mutates_args=())
def cube_op(x: torch.Tensor) -> torch.Tensor:
    y, n = torch.empty_like(x), x.numel()
    torch.library.wrap_triton(cube)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
    return y


cube_op.register_autograd(
    lambda context, gradient: 3 * context.x**2 * gradient,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


def test_a_triton_op_trains(launched):
    x = torch.randn(70, requires_grad=True)
    y = torch.compile(lambda x: cube_op(x).sin(), fullgraph=True, options={"cpu_backend": "triton"})(x)
    y.sum().backward()
    torch.testing.assert_close((y, x.grad), ((x**3).sin(), 3 * x**2 * (x**3).cos()))
    assert "cube" in launched


def test_the_default_back_end_works_with_and_without_users_kernels():
    x = torch.randn(9, 33)
    for function in (lambda x: (x**3).softmax(-1), lambda x: cube_op(x).softmax(-1)):
        torch.testing.assert_close(torch.compile(function, fullgraph=True)(x), (x**3).softmax(-1))


@triton.jit
def put(pointer, value):
    tl.store(pointer, value)


@triton.autotune([triton.Config({"SPLIT": False}), triton.Config({"SPLIT": True})], key=[])
@triton.jit
def tangled(index, source, even, odd, partial, unused, n, SPLIT: tl.constexpr):
    target = even
    for _ in range(n):
        put(target + tl.load(index), tl.load(source))
        target = odd
    if SPLIT:
        tl.atomic_add(partial, 1.0)


def test_pytorch_learns_exactly_what_any_config_writes():
    tensors = {name: torch.zeros(1) for name in ["source", "even", "odd", "partial", "unused"]}
    arguments = {"index": torch.zeros(1, dtype=torch.int32), **tensors, "n": 5}
    table = triton_kernel_wrap.kernel_side_table
    written = triton_kernel_wrap.get_mutated_tensors(
        table.add_kernel(tangled), table.add_constant_args({}), arguments, {}
    )
    assert written == ["even", "odd", "partial"]


def test_an_autotuner_that_pytorch_remakes_still_undoes_its_trials():
    @triton.autotune([triton.Config({"STEP": 1}), triton.Config({"STEP": 2})], key=[], restore_value=["x"])
    @triton.jit
    def increment(x, STEP: tl.constexpr):
        tl.store(x, tl.load(x) + 1)

    def function(x):
        torch.library.wrap_triton(increment)[(1,)](x, num_warps=2)
        return ()

    x = torch.zeros(1)
    torch._inductor.compile(make_fx(function)(x.clone()), [x], {"cpu_backend": "triton"})(x)
    assert x.item() == 1


LIMITS = tl.constexpr(collections.namedtuple("Limits", "low high")(1.0, 2.0))
POINTER, NANS = tl.constexpr(tl.pointer_type(tl.float32)), tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def confine(x):
    at = x.to(POINTER) + tl.arange(0, 4)
    tl.store(at, tl.clamp(tl.load(at), LIMITS.low, LIMITS.high, NANS))


def test_named_tuples_pointer_types_and_enums_are_copied_with_a_kernel():
    def function(x):
        torch.library.wrap_triton(confine)[(1,)](x)
        return ()

    x = torch.tensor([0, 1.5, 3, torch.nan])
    expected = x.clamp(1, 2)
    graph = make_fx(function)(x.clone())
    torch._inductor.compile(graph, [x], {"cpu_backend": "triton"})(x)
    torch.testing.assert_close(x, expected, equal_nan=True)


def test_an_exported_program_keeps_pytorchs_own_node():
    program = torch.export.export(Launching(lambda x: confine[(1,)](x)), (torch.zeros(4),), strict=True)
    assert "triton_kernel_wrapper_functional" in str(program.run_decompositions().graph)
    assert program.module()(torch.zeros(4)).tolist() == [1] * 4


def test_an_exported_branch_keeps_its_launch():
    launching = Launching(lambda x: confine[(1,)](x))

    class Branching(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() < 1, launching, torch.neg, (x,))

    program = torch.export.export(Branching(), (torch.zeros(4),))
    for each in (program, program.run_decompositions()):
        assert each.module()(torch.zeros(4)).tolist() == [1] * 4


def test_an_exported_program_refuses_to_write_through_a_view():
    module = Launching(lambda x: confine[(1,)](x[1:2]))
    with pytest.raises(triton.TritonError, match="it writes x, which is a part of another tensor"):
        torch.export.export(module, (torch.zeros(8),), strict=True).run_decompositions()


class Launching(torch.nn.Module):
    def __init__(self, launch):
        super().__init__()
        self.launch = launch

    def forward(self, x):
        y = x * 2
        self.launch(y)
        return y


@torch.library.triton_op("tests::shifted_cubes", mutates_args=())
def shifted_cubes(x: torch.Tensor) -> torch.Tensor:
    y = x + 1
    torch.library.wrap_triton(cube)[(1,)](y[8:9], y[:1], 8)
    return y


def test_a_triton_op_takes_views_for_addresses():
    x = torch.randn(20)
    ours = torch.compile(lambda x: shifted_cubes(x) * 2, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(ours(x), shifted_cubes(x) * 2)


def test_a_descriptor_that_is_made_in_the_function_stays_in_the_graph(monkeypatch):
    """PyTorch traces `from_tensor` only on a GPU with TMA."""
    monkeypatch.setattr(torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: True)

    def function(x):
        y = x + 1
        double_block[(1,)](TensorDescriptor.from_tensor(y[1:], [2, 8]))
        return y

    x = torch.randn(4, 8)
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@triton.jit
def double_block(descriptor):
    descriptor.store([1, 0], descriptor.load([0, 0]) * 2)
