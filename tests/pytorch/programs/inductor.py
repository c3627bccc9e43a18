"""Inductor's own kernels against eager torch, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, special
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("brief_tuning")
thorough = pytest.mark.thorough


def compiled(function, **settings):
    return torch.compile(function, fullgraph=True, options={"cpu_backend": "triton"}, **settings)


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def ints(end, *shape):
    return torch.randint(end, shape)


def with_gradients(function, inputs):
    outputs = tree_leaves(function(*inputs))
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    leaves = [leaf for leaf in (*inputs, *parameters) if leaf.requires_grad]
    ends = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(end.shape, generator=generator).to(end.dtype) for end in ends]
    return [*outputs, *(torch.autograd.grad(ends, leaves, directions) if ends else ())]


def assert_matches(function, *inputs, ours=None):
    got, expected = with_gradients(ours or compiled(function), inputs), with_gradients(function, inputs)
    for actual, wanted in zip(got, expected, strict=True):
        # Eager torch rounds 16-bit floats after each operator, and a fused kernel only once.
        tolerance = 0 if not wanted.is_floating_point() else 5e-2 if wanted.element_size() == 2 else 1e-4
        torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_a_transformer_layer_trains(launched):
    layer = nn.TransformerEncoderLayer(48, 4, 72, dropout=0.0, activation="gelu", batch_first=True)
    assert_matches(layer, floats(3, 13, 48))
    assert any("layer_norm" in name for name in launched)


def test_a_convolutional_net_trains(launched):
    features = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    assert_matches(nn.Sequential(*features, nn.Flatten(), nn.Linear(200, 5)), floats(4, 3, 10, 10))
    assert any("batch_norm" in name for name in launched)


@thorough
def test_compile_workers_do_the_compiling(launched, monkeypatch):
    from torch._inductor.async_compile import AsyncCompile

    compiled_here = []
    monkeypatch.setattr("terrazzo.knobs.compilation.listener", lambda **facts: compiled_here.append(facts))
    with torch._inductor.config.patch(compile_threads=2):
        AsyncCompile.wait_pool_ready()
        assert_matches(lambda x: x.tanh().softmax(1), floats(6, 19))
    assert launched and not compiled_here


def reductions(x):
    extremes = x.amax(0), x.argmax(1), x.argmin(), x.min(1).indices
    return *extremes, x.mean(), torch.var_mean(x, 1), (x > 3).any(1), x.logsumexp(1), x.softmax(1)


def scans(x, counts):
    return x.cumsum(1), x.cumprod(0), x.logcumsumexp(1), x.cummax(1), counts.cumsum(0), (x > 0).cumsum(1)


def sorts(x, keys):
    return x.sort(1), keys.sort(dim=1, stable=True, descending=True), x.topk(3), x.median(1)


def embedding_loss(table, words):
    logits = F.embedding(words, table, padding_idx=2)
    return F.cross_entropy(logits, words % 9, ignore_index=1, label_smoothing=0.1)


def indexing(x, rows, columns):
    scattered = x.scatter_add(1, columns, x[:, :5]), x.index_add(0, rows, x[rows])
    return x.gather(1, columns), scattered, x.flip(0).roll(3, 1), torch.cat([x, x.t()], 1).tril()


def special_functions(x):
    unary = torch.erf, torch.erfinv, torch.lgamma, torch.expm1, torch.log1p, torch.tan, torch.atanh
    more = torch.round, torch.signbit, special.i0, special.erfcx, special.bessel_j1, F.mish, F.softplus
    return [f(x) for f in unary + more], x**2.5, x % 0.3, torch.atan2(x, 1 - x), torch.frexp(x)


def integers(a, b):
    quotients = a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a / b
    return quotients, b**b, a >> 1, a.to(torch.int8) * 9, torch.bucketize(a, torch.arange(-40, 40, 7))


def normalized(x, weight):
    return F.layer_norm(x, (64,), weight).softmax(-1) + F.gelu(x) + x.sum(0)


def images(x):
    resized = F.interpolate(x, scale_factor=1.7, mode="bilinear")
    return resized, F.pad(x, (2, 1, 1, 2), "reflect"), F.group_norm(x, 2), F.avg_pool2d(x, 2)


CASES = {
    "reductions": lambda: (reductions, floats(37, 53)),
    "long reductions": lambda: (reductions, floats(3, 40001)),
    "scans": lambda: (scans, floats(7, 45), ints(9, 50000)),
    "sorts": lambda: (sorts, floats(7, 45), ints(4, 5, 100)),
    "embedding": lambda: (embedding_loss, floats(30, 24), ints(30, 77)),
    "indexing": lambda: (indexing, floats(12, 12), ints(12, 20), ints(12, 12, 5)),
    "special functions": lambda: (special_functions, torch.rand(1000) * 1.8 - 0.9),
    "integers": lambda: (integers, ints(100, 333) - 50, ints(7, 333) + 1),
    "bf16": lambda: (normalized, floats(9, 64, dtype=torch.bfloat16), floats(64, dtype=torch.bfloat16)),
    "fp16": lambda: (normalized, floats(9, 64, dtype=torch.half), floats(64, dtype=torch.half)),
    "fp64": lambda: (normalized, floats(9, 64, dtype=torch.double), floats(64, dtype=torch.double)),
    "images": lambda: (images, floats(2, 4, 9, 7)),
    "transposed": lambda: (lambda a, b: (a.t() + b, (a.t() * b).sum(0)), floats(130, 70), floats(70, 130)),
}


@thorough
@pytest.mark.parametrize("name", CASES)
def test_operators(name, launched):
    assert_matches(*CASES[name]())
    assert launched


@thorough
def test_dynamic_shapes_compile_once():
    def function(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight).softmax(-1), x.cumsum(0), x[1:] * x.shape[1]

    ours = compiled(function, dynamic=True)
    assert_matches(function, floats(11, 37), floats(37), ours=ours)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(function, floats(5, 130), floats(130), ours=ours)


@thorough
def test_random_numbers_have_the_right_distributions_and_follow_the_seed():
    @compiled
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randint(3, 10, x.shape), F.dropout(x, 0.25)

    x = torch.ones(100_000, requires_grad=True)
    torch.manual_seed(5)
    uniform, normal, integer, kept = first = draw(x)
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (kept > 0).float().mean()]
    assert torch.stack(moments).tolist() == pytest.approx([0.5, 1 / 12, 0, 1, 0.75], abs=0.015)
    assert integer.unique().tolist() == [*range(3, 10)]
    torch.testing.assert_close(torch.autograd.grad(kept.sum(), x)[0], kept)
    assert not torch.equal(draw(x)[0], uniform)
    torch.manual_seed(5)
    torch.testing.assert_close(draw(x), first, atol=0, rtol=0)


@thorough
def test_an_optimizer_steps():
    def step(optimizer):
        optimizer.step()

    weights = [[floats(33, 5), floats(7)]]
    weights.append([weight.detach().clone().requires_grad_() for weight in weights[0]])
    for group, run in zip(
        weights, (step, torch.compile(step, options={"cpu_backend": "triton"})), strict=True
    ):
        optimizer = torch.optim.AdamW(group, lr=0.1)
        for _ in range(3):
            for weight in group:
                weight.grad = weight.detach().sin()
            run(optimizer)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-5)


@thorough
def test_an_index_out_of_range_is_an_error():
    with pytest.raises(Exception, match="index out of bounds"):
        compiled(lambda x, index: x[index] + 1)(torch.ones(4), torch.tensor([1, 7]))
