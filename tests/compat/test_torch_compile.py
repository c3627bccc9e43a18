"""Once `import triton` works, all of `torch.compile` depends on it."""

import importlib.util
import shutil

import pytest

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
    pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler"),
]


@pytest.fixture
def aliased(python, write, tmp_path):
    def run(text):
        return python(
            "-m", "terrazzo", "run", write("model.py", text), TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor"
        )

    return run


def test_the_default_back_end_works_with_and_without_user_kernels(aliased):
    aliased("""
        import torch, triton
        import triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})], key=["n"])
        @triton.jit
        def square(x, y, n, BLOCK: tl.constexpr):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + i, tl.load(x + i, i < n) * tl.load(x + i, i < n), i < n)

        def plain(x):
            return (x * x).softmax(-1)

        def with_kernel(x):
            y, n = torch.empty_like(x), x.numel()
            square[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
            return y.softmax(-1)

        x = torch.randn(9, 33)
        for function in (plain, with_kernel):
            torch.testing.assert_close(torch.compile(function, fullgraph=True)(x), plain(x))
    """)


def test_inductors_own_kernels_train_a_transformer_layer(aliased):
    aliased("""
        import terrazzo, torch

        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(48, 4, 72, dropout=0.0, activation="gelu", batch_first=True)
        x, direction = torch.randn(3, 13, 48, requires_grad=True), torch.randn(3, 13, 48)

        def step(model):
            y = model(x)
            return y, *torch.autograd.grad(y, [x, *layer.parameters()], direction)

        launched = set()
        terrazzo.knobs.runtime.launch_enter_hook.add(lambda metadata: launched.add(metadata.get()["name"]))
        compiled = torch.compile(layer, options={"cpu_backend": "triton"})
        torch.testing.assert_close(step(compiled), step(layer), atol=1e-4, rtol=1e-4)
        assert any("layer_norm" in name for name in launched), launched
    """)
