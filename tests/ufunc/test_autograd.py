"""Gradients against finite differences and against torch's own, eagerly and under torch.compile."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.language.extra import libdevice

torch = pytest.importorskip("torch")
gradcheck, gradgradcheck = torch.autograd.gradcheck, torch.autograd.gradgradcheck


def leaf(*shape, dtype=torch.float64, low=-2.0, high=2.0):
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return (torch.rand(shape, dtype=dtype, generator=generator) * (high - low) + low).requires_grad_()


@terrazzo.ufunc
def lerp(a, b, w):
    return a + w * (b - a)


@terrazzo.ufunc
def gated(x, gate):
    if x > 0:
        return x * tl.sigmoid(gate), tl.sqrt(x), x > 1
    return libdevice.expm1(x) * gate, 0.1, False


@terrazzo.ufunc
def series(x, terms: tl.int32):
    total, term = 0.0, 1.0
    for k in range(1, terms):
        total += term
        term *= x * (1 / k)
    while total > 2:
        total = total * 0.7
    return total


@terrazzo.ufunc
def apply(x, y, function: tl.constexpr, arity: tl.constexpr):
    return function(x) if arity == 1 else function(x, y)


def test_broadcast_operands(mode):
    operands = leaf(3, 4), leaf(4), leaf(2, 1, 1)
    assert gradcheck(lerp, operands, fast_mode=True)
    assert gradcheck(lambda a, w: lerp(a.T, 0.3, w), (leaf(3, 4), leaf()), fast_mode=True)


def test_branches_and_several_results(mode):
    assert gradcheck(lambda *operands: gated(*operands)[:2], (leaf(6), leaf(2, 6)), fast_mode=True)
    assert not gated(leaf(6), 1.0)[2].requires_grad


@pytest.mark.parametrize("architecture", ["sm90", "gfx942"])
def test_backward_in_the_simulators(simulate, architecture):
    x, gate = leaf(3, 50, dtype=torch.float32), leaf(50, dtype=torch.float32)
    expected = torch.where(x > 0, x * gate.sigmoid() + x.abs().sqrt(), x.expm1() * gate)
    simulate(architecture)
    first, second, _ = gated(x, gate)
    actual = torch.autograd.grad((first + second).sum(), (x, gate))
    torch.testing.assert_close(actual, torch.autograd.grad(expected.sum(), (x, gate)))


def test_loops(mode):
    assert gradcheck(lambda x: series(x, torch.tensor([1, 2, 5, 9, 4])), (leaf(5),), fast_mode=True)


def test_second_derivatives():
    @terrazzo.ufunc
    def bell(x, y):
        return tl.exp(x * x * y) * libdevice.atan(y)

    x = torch.tensor([0.0, 0.5, -1.0], dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(bell, (x, leaf(2, 1)), fast_mode=True)


def test_complex():
    @terrazzo.ufunc
    def mix(a, b):
        return a * b.conj() / (a + 2j), abs(a)

    assert gradcheck(mix, (leaf(4, dtype=torch.complex128), leaf(2, 1)), fast_mode=True)


UNARY = """exp exp2 expm1 exp10 log log2 log10 log1p sqrt rsqrt cbrt rcbrt sin cos tan tanh asin acos atan
sinpi cospi sinh cosh asinh acosh atanh erf erfc erfcx erfinv erfcinv normcdf normcdfinv lgamma tgamma
j0 j1 y0 y1 cyl_bessel_i0 cyl_bessel_i1 abs floor ceil trunc rint round logb saturatef rcp_rd sqrt_ru"""
BINARY = "pow fmod remainder copysign fdim nextafter atan2 hypot rhypot add_rd mul_ru div_rz"


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_library_function(monkeypatch, name):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    domains = {"acosh": (1.1, 4), "lgamma": (-3, 12), "tgamma": (-3, 10)}
    is_positive = name.startswith(("log", "sqrt", "rsqrt", "y", "pow", "erfcinv", "normcdfinv"))
    low, high = domains.get(name, (0.05 if is_positive else -0.95, 0.95))
    x, y, function = leaf(12, low=low, high=high), leaf(1, 12), getattr(libdevice, name)
    call, step = lambda x, y: apply(x, y, function, 1 + (name in BINARY.split())), 1e-6
    actual = torch.autograd.grad(call(x, y).sum(), (x, y))
    with torch.no_grad():
        by_x, by_y = call(x + step, y) - call(x - step, y), call(x, y + step) - call(x, y - step)
    torch.testing.assert_close(actual, (by_x[0] / step / 2, by_y / step / 2), rtol=1e-5, atol=1e-7)


def test_kinks_and_extremes_are_torchs(mode):
    @terrazzo.ufunc
    def kinks(x):
        root = tl.sqrt(tl.maximum(x - 0.5, 0.0))
        return tl.abs(x), tl.maximum(x, 0.0), tl.clamp(x, 0.0, 1.0), x.sigmoid(), root

    x = torch.tensor([-200.0, -1.0, 0.0, 1.0, 200.0], requires_grad=True)
    references = (
        x.abs(),
        torch.maximum(x, torch.zeros(())),
        torch.where(x == x.clamp(0, 1), x, x.clamp(0, 1)),  # from 2.14 on, `clamp` has no slope at its bounds
        x.sigmoid(),
        (x - 0.5).relu().sqrt(),
    )
    weights = [torch.full_like(x, 3.0**k) for k in range(5)]
    torch.testing.assert_close(
        torch.autograd.grad(kinks(x), x, weights), torch.autograd.grad(references, x, weights)
    )


def test_backward_is_one_kernel_and_sums_in_float32(monkeypatch):
    a, w = torch.ones(3000, 2, dtype=torch.bfloat16, requires_grad=True), leaf(2, dtype=torch.bfloat16)
    loss, launched = lerp(a, 1.3, w).sum(), []
    monkeypatch.setattr(
        terrazzo.knobs.runtime.launch_enter_hook, "calls", [lambda m: launched.append(m.get())]
    )
    loss.backward()
    assert [launch["name"] for launch in launched] == ["lerp_backward"]
    assert w.grad.tolist() == [900, 900]
    torch.testing.assert_close(a.grad, (1 - w.detach()).expand(3000, 2))


def test_a_body_that_calls_a_ufunc():
    @terrazzo.ufunc
    def nested(x, y):
        return lerp(gated(x, y)[0], apply(x, y, libdevice.atan, 1), 0.1)

    assert gradcheck(nested, (leaf(5), leaf(1, 5)), fast_mode=True)


def test_what_has_no_derivative_is_an_error():
    @terrazzo.ufunc
    def flip(x):
        return (x.to(tl.int64, bitcast=True) ^ 1).to(tl.float64, bitcast=True)

    result = flip(leaf(3)).sum()
    with pytest.raises(terrazzo.CompilationError, match=r"(?s)bitcast=True.*flip cannot be differentiated"):
        result.backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        lerp(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)), 1, 2)
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(flip)(torch.ones(2, 2))


def test_a_float_that_is_converted_to_an_integer_has_no_slope():
    @terrazzo.ufunc
    def gate(keep: tl.int1, x, times: tl.int32):
        return tl.where(keep, x * times, 0)

    x = torch.tensor([0.0, 1.5, -2.5], requires_grad=True)
    assert torch.autograd.grad(gate(x, x, x).sum(), x)[0].tolist() == [0, 1, -2]
    assert torch.autograd.grad(gate(x, 1.0, x).sum(), x)[0].tolist() == [0, 0, 0]


def test_sparse_and_batched_gradients():
    table = leaf(3, 2)
    rows = torch.nn.functional.embedding(torch.tensor([2, 0, 2]), lerp(table, 0, 0.5), sparse=True)
    assert torch.autograd.grad(rows.sum(), table)[0][:, 0].tolist() == [0.5, 0, 1]
    with pytest.raises(TypeError, match="vectorize=False"):
        torch.autograd.functional.jacobian(lambda x: lerp(x, 0, 0.5), table, vectorize=True)


def test_out_and_autograd():
    x, y = leaf(3), torch.ones(3, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="while autograd is recording"):
        lerp(x, y, 0.5, out=y)
    loss = lerp(x, y, x).sum()
    with torch.no_grad():
        lerp(x, y, 0.5, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def model(x, bias, weight):
    first, second, is_large = gated(x.sin(), bias)
    scratch = lerp(x.detach(), 2, w=True, out=torch.empty_like(x))
    return lerp(first, second, weight) * is_large + apply(first, scratch, libdevice.hypot, 2)


def test_compiles_with_no_graph_break():
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for rows, weight in enumerate((0.1, 0.2, 0.3, 0.4), 2):
        x, bias = leaf(7, rows).T, leaf(7)
        actual, expected = compiled(x, bias, weight), model(x, bias, weight)
        torch.testing.assert_close(actual, expected, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (actual, expected)))
    assert counter.frame_count == 2  # once as it is, and once for any size and weight


def test_numbers_of_every_kind_in_a_graph():
    def scaled(x, scale):
        return lerp(0, x, 1 / np.sqrt(4)), lerp(0, x, scale), lerp(0, x.float(), 2**63)

    x = torch.arange(3, dtype=torch.int32)
    actual = torch.compile(scaled, backend="eager", fullgraph=True)(x, np.int64(3))
    torch.testing.assert_close(actual, (x * 0.5, x * 3, x * 2.0**63))


def test_dynamic_sizes_as_operands():
    from torch.fx.experimental.proxy_tensor import make_fx

    def by_size(x):
        return lerp(x.shape[0] > 4, x.shape[0], x), lerp(0, x, 1 / x.shape[0])

    graph, x = make_fx(by_size, tracing_mode="symbolic")(torch.ones(3)), torch.arange(5.0)
    torch.testing.assert_close(graph(x), (1 + 4 * x, x / 5))


def test_tracers_see_an_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, y = torch.randn(2, 3, 4)
    for _ in range(40):
        lerp(x, x, 0.25)
    torch.testing.assert_close(make_fx(lambda a, b: lerp(a, b, 0.25))(x, x.clone())(x, y), x.lerp(y, 0.25))
    described = lerp(
        torch.empty(4, 3, device="meta").T, torch.empty(4, device="meta", dtype=torch.float64), 1
    )
    assert (described.device.type, described.dtype, described.stride()) == ("meta", torch.float64, (1, 3))
