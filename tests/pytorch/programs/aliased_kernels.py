"""What only PyTorch's own support for Triton kernels does, which needs the alias."""

import collections

import pytest
import torch
import triton
import triton.language as tl
from torch._higher_order_ops import triton_kernel_wrap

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
    tensors = dict.fromkeys(["source", "even", "odd", "partial", "unused"], torch.zeros(1))
    arguments = {"index": torch.zeros(1, dtype=torch.int32), **tensors, "n": 5}
    accesses = triton_kernel_wrap.identify_accessed_tensors(tangled, arguments, {})
    assert [write.name for write in accesses.read_writes.writes] == ["even", "odd", "partial"]


LIMITS = tl.constexpr(collections.namedtuple("Limits", "low high")(1.0, 2.0))
POINTER, NANS = tl.constexpr(tl.pointer_type(tl.float32)), tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def confine(x):
    at = x.to(POINTER) + tl.arange(0, 4)
    tl.store(at, tl.clamp(tl.load(at), LIMITS.low, LIMITS.high, NANS))


def test_named_tuples_pointer_types_and_enums_are_copied_with_a_kernel():
    def function(x):
        confine[(1,)](x)

    x = torch.tensor([0, 1.5, 3, torch.nan])
    expected = x.clamp(1, 2)
    torch.compile(function, fullgraph=True, options={"cpu_backend": "triton"})(x)
    torch.testing.assert_close(x, expected, equal_nan=True)


def offsetter(amount):
    step = tl.constexpr(amount)

    @triton.jit
    def offset(x):
        return x + step

    return offset


by_one, by_two = offsetter(1), offsetter(2)


@triton.jit
def ambiguous(x):
    tl.store(x, by_two(by_one(tl.load(x))))


def test_one_name_with_two_meanings_is_refused():
    def function(x):
        ambiguous[(1,)](x)

    with pytest.raises(Exception, match="'offset' would mean both"):
        torch.compile(function, options={"cpu_backend": "triton"})(torch.zeros(1))
