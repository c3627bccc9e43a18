"""A program that registers its own kernels for CUDA, under `--cuda-as-cpu`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

NAMES = (f"registered{i}" for i in itertools.count())


@pytest.fixture
def aten():
    library = torch.library.Library("aten", "IMPL", "CUDA")
    yield library
    library._destroy()


@pytest.fixture
def own():
    library = torch.library.Library(next(NAMES), "DEF")
    library.define("f(Tensor x) -> Tensor")
    yield library, getattr(torch.ops, library.ns).f
    library._destroy()


@triton.jit
def fill_kernel(x, value, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), value, tl.arange(0, BLOCK) < n)


def filled(value, x):
    """A kernel that is wrong on purpose, so that a result shows who computed it."""
    assert x.is_cuda and not x.is_cpu
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    assert out.is_cuda
    fill_kernel[(1,)](out, value, out.numel(), 16)
    return out


def sevens(x, *args, **kwargs):
    return filled(7, x)


def both(function, **kwargs):
    """The first element of `function` of zeros on the GPU, and of zeros on the host."""
    results = [function(torch.zeros(2, device=device, **kwargs)) for device in ("cuda", "cpu")]
    assert [result.device.type for result in results] == ["cuda", "cpu"]
    return [result.flatten()[0].item() for result in results]


def test_an_override_serves_only_the_gpu_and_only_while_its_library_lives():
    library = torch.library.Library("aten", "IMPL")
    library.impl("cos", sevens, "CUDA")
    with ThreadPoolExecutor(1) as pool:
        assert both(torch.cos) == both(torch.ops.aten.cos) == pool.submit(both, torch.cos).result() == [7, 1]
    later = torch.library.Library("aten", "IMPL")
    later.impl("cos", lambda x: filled(8, x), "CUDA", allow_override=True)
    assert both(torch.cos) == [8, 1]
    del later
    assert both(torch.cos) == [7, 1]
    library._destroy()
    assert both(torch.cos) == [1, 1]


def test_an_override_runs_inside_composite_operators(aten):
    aten.impl("_softmax", sevens)
    assert both(lambda x: F.softmax(x, 0)) == both(lambda x: F.softmin(x, 0)) == [7, 0.5]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_composite_operator_is_overridden_whole(aten, requires_grad):
    aten.impl("square", lambda x: x + 7)
    assert both(torch.square, requires_grad=requires_grad) == [7, 0]
    x = torch.full((1,), 3.0, requires_grad=True)
    assert [torch.autograd.grad(y.square(), x)[0].item() for y in (x.cuda(), x)] == [1, 6]


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return (gradient * context.saved_tensors[0]).cos()


@pytest.mark.parametrize("sine", [torch.sin, Sine.apply])
def test_a_backward_pass_uses_the_kernels_of_each_nodes_side(aten, sine):
    aten.impl("cos", sevens)
    assert both(lambda x: torch.autograd.grad(sine(x).sum(), x)[0], requires_grad=True) == [7, 1]
    x = torch.zeros(1, requires_grad=True)
    sine(sine(sine(x).cuda()).cpu()).backward()
    assert x.grad.item() == (7 if sine is torch.sin else 1) and not x.grad.is_cuda


def test_what_the_hosts_backward_pass_makes_is_the_hosts(aten):
    aten.impl("mul.Tensor", sevens)
    aten.impl("neg", sevens)
    x = torch.ones(1, requires_grad=True)
    x.cos().backward()
    assert x.grad == -x.sin()


def test_a_gradient_from_the_host_crosses_to_the_gpu(aten):
    aten.impl("neg", sevens)
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.neg().cpu().backward(torch.ones(1))
    assert x.grad.item() == 7 and x.grad.is_cuda


def test_factories_follow_their_device(aten):
    def ones(size, *, device=None, **kwargs):
        assert device.type == "cuda"
        return filled(7, torch.empty(size, device=device))

    aten.impl("ones", ones)
    assert both(lambda x: torch.ones(2, device=x.device)) == [7, 1] and torch.ones(1).item() == 1
    with torch.device("cuda"):
        assert torch.ones(1).item() == 7
    assert torch.ones(1, device="meta").is_meta


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
def test_the_host_still_promotes_numbers_as_torch_does(aten, dtype):
    def compute():
        x = torch.tensor([3, 1000], dtype=dtype)
        return [x * 0.1234, x[0] * 0.1234, x % 2.5, x[0] % 2, 7 - x, x.to(torch.float64)]

    expected = compute()
    for name in ("mul.Tensor", "remainder.Tensor", "sub.Tensor", "_to_copy", "copy_"):
        aten.impl(name, sevens)
    torch.testing.assert_close(compute(), expected, rtol=0, atol=0)


def test_a_kernel_can_hand_a_call_on_to_torch(aten):
    original = torch.library.get_kernel("aten::cos", "CUDA")
    aten.impl("cos", lambda keys, x: original.call_boxed(keys, x) + 1, with_keyset=True)
    assert both(torch.cos) == [2, 1]

    generic = torch._C.DispatchKeySet(torch._C.DispatchKey.CompositeExplicitAutograd)

    def to_copy(x, *, dtype, **kwargs):
        return torch.ops.aten._to_copy.default.redispatch(generic, x + 1, dtype=dtype, device=x.device)

    aten.impl("_to_copy", to_copy)
    assert both(lambda x: x.double()) == [1, 0]


def test_an_overridden_sum_gets_the_programs_16_bit_floats(aten):
    aten.impl("native_layer_norm", lambda x, *args: (filled(x.element_size(), x), x[:1], x[:1]))
    assert both(lambda x: F.layer_norm(x, (2,)), dtype=torch.float16) == [2, 0]


def test_the_tuner_copies_with_torchs_kernels(aten):
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (4, 8)], ["n"], restore_value=["x"])
    x, calls = torch.zeros(4, device="cuda"), []
    for name in ("copy_", "clone", "zero_", "fill_.Scalar"):
        aten.impl(name, lambda x, *args, **kwargs: calls.append(x) or x)
    tuned(fill_kernel)[(1,)](x, 3, 4)
    assert x.tolist() == [3] * 4 and not calls


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", ["CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_each_side_gets_its_own_kernel(own, other, order):
    library, f = own
    for kernel, key in [(sevens, "CUDA"), (lambda x: x + 1, other)][::order]:
        library.impl("f", kernel, key)
    assert both(f) == [7, 1]
    with torch.inference_mode():
        assert both(f) == [7, 1]


def test_the_gpu_gets_the_generic_kernel_rather_than_the_cpus(own):
    library, f = own
    library.impl("f", sevens, "CompositeExplicitAutograd")
    library.impl("f", lambda x: x + 1, "CPU")
    assert both(f) == [7, 1]


def test_function_transforms_keep_a_tensors_side(aten):
    aten.impl("cos", sevens)
    assert both(torch.vmap(lambda x: (x * 2).cos())) == [7, 1]
    assert both(torch.func.grad(lambda x: (x * 2).sin().sum())) == [14, 2]


def test_an_operator_that_has_only_a_cuda_kernel_refuses_the_hosts_tensors(own):
    library, f = own
    torch.library.impl(f"{library.ns}::f", "cuda", sevens, lib=library)
    assert f(torch.zeros(1, device="cuda")).item() == 7
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        f(torch.zeros(1))


def test_an_autograd_kernel_for_cuda(own):
    library, f = own

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, keys, x):
            return f.default.redispatch(keys & torch._C._after_autograd_keyset, x)

        backward = staticmethod(lambda context, gradient: (None, filled(5, gradient)))

    library.impl("f", Function.apply, "AutogradCUDA", with_keyset=True)
    library.impl("f", sevens, "CUDA")
    library.impl("f", lambda x: x + 1, "CompositeImplicitAutograd")
    assert both(f) == [7, 1]
    assert both(lambda x: torch.autograd.grad(f(x).sum(), x)[0], requires_grad=True) == [5, 1]


def test_custom_operators_also_when_compiled():
    @torch.library.custom_op(f"{next(NAMES)}::f", mutates_args=(), device_types="cuda")
    def f(x: torch.Tensor) -> torch.Tensor:
        return filled(x.element_size(), x)

    f.register_kernel("cpu", lambda x: x + 1)
    f.register_fake(torch.empty_like)
    f.register_autograd(lambda context, gradient: f(gradient))
    assert both(f) == [4, 1]
    assert both(lambda x: torch.autograd.grad(f(x).sum(), x)[0], requires_grad=True) == [4, 2]
    compiled = torch.compile(lambda x: f(x + 1) + 1, fullgraph=True, backend="aot_eager")
    assert compiled(torch.zeros(1, device="cuda")).item() == 5
    f.register_autocast("cuda", torch.float16)
    with torch.autocast("cuda"):
        assert f(torch.zeros(1, device="cuda")).item() == 2


def test_torch_compile_does_its_own_work_with_torchs_kernels(aten):
    def backend(graph, inputs):
        assert torch.zeros(1).cos() == 1
        return graph

    aten.impl("cos", sevens)
    assert torch.compile(lambda x: x.cos(), backend=backend)(torch.zeros(1, device="cuda")).item() == 7


def test_a_custom_factory():
    @torch.library.custom_op(f"{next(NAMES)}::f", mutates_args=(), device_types=("cuda", "cpu"))
    def f(device: torch.device) -> torch.Tensor:
        x = torch.ones(1, device=device)
        return sevens(x) if device.type == "cuda" else x

    assert both(lambda x: f(x.device)) == [7, 1]


def test_a_kernel_gets_a_generator_with_an_offset(aten):
    aten.impl("normal_", lambda x, *args, generator: x.fill_(generator.get_offset()))
    generator = torch.Generator("cuda").manual_seed(1)
    generator.set_offset(12)
    assert torch.empty(1, device="cuda").normal_(generator=generator).item() == 12


def test_a_kernel_that_cannot_run_is_reported(own):
    with pytest.warns(RuntimeWarning, match="SparseCUDA kernel of registered.*::f will never run"):
        own[0].impl("f", sevens, "SparseCUDA")
