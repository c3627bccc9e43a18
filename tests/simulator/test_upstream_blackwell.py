"""The models of Blackwell's instructions, held against code that another compiler wrote for the real chip."""

import microscaled
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from upstream_products import BF16, E4M3, E5M2, multiply, removing, replacing, whole, wide

pytestmark = pytest.mark.peer
pytest.importorskip("terrazzo_nvidia")


@pytest.fixture(autouse=True)
def on_blackwell(simulate):
    simulate("sm100")


@pytest.fixture
def products(example):
    return example("../benchmarks/gpu/products")


@pytest.mark.parametrize(
    ("m", "n", "k", "warps", "orders", "dtype"),
    [
        (64, 16, 16, 4, "FC", np.float16),
        (64, 32, 32, 8, "CC", BF16),
        (256, 64, 64, 8, "FF", np.float16),
        (128, 32, 32, 4, "CF", np.float32),
        (128, 64, 64, 4, "FC", E4M3),
        (64, 256, 32, 4, "CC", E5M2),
    ],
)
def test_every_shape_type_and_transposition(peer, m, n, k, warps, orders, dtype):
    a, b = (np.asarray(x, dtype, order) for x, order in zip((whole(m, k), whole(k, n)), orders, strict=True))
    np.testing.assert_array_equal(multiply(peer, a, b, num_warps=warps)[0], wide(a) @ wide(b))


@pytest.mark.parametrize(("dtype", "result"), [(np.float16, np.float16), (np.int8, np.int32)])
def test_other_sums(peer, dtype, result):
    a, b = whole(128, 64, dtype=dtype), whole(32, 64, dtype=dtype).T
    np.testing.assert_array_equal(multiply(peer, a, b, result)[0], wide(a) @ wide(b))


@pytest.mark.parametrize(("m", "dtype"), [(64, np.float16), (128, np.float16), (128, E4M3)])
def test_a_left_factor_in_tensor_memory(peer, m, dtype):
    a, b = whole(m, 64, dtype=dtype), whole(32, 64, dtype=dtype).T
    out, llir = multiply(peer, a, b, negate=True)
    assert "], [" in llir
    np.testing.assert_array_equal(out, -wide(a) @ wide(b))


def attend(peer, example, edit=None):
    q, k, v = inputs = np.random.default_rng(0).standard_normal((3, 1, 208, 64)).astype(np.float16)
    with peer.compiling(edit) as launched:
        out = example("attention").attention(q, k, v, np.zeros_like(q))
    assert "tcgen05.mma" in launched[0].llir
    np.testing.assert_allclose(out, example("attention").numpy_attention(*wide(inputs)), atol=2e-3)


def test_attention(peer, example):
    attend(peer, example)


@pytest.mark.parametrize("specialize", [False, True])
def test_a_persistent_product(peer, products, specialize):
    a, b, out = whole(200, 328), whole(136, 328), np.zeros((200, 136), np.float16)
    with peer.compiling():
        products.persistent_matmul(a, b, out, (128, 128, 64), 2, specialize)
    np.testing.assert_array_equal(out, wide(a) @ wide(b).T)


@pytest.mark.parametrize("kind", microscaled.KINDS, ids=str)
def test_block_scaling(peer, products, kind):
    tile = (128, 256, 256) if kind[0] == "e2m1" else (128, 128, 128)
    with peer.compiling() as launched:
        microscaled.check_product(products.scaled_matmul, (128, 256, 512), kind, tile, num_stages=2)
    assert "block_scale" in launched[0].llir


def copy_scales(peer, products, edit=str):
    """Triton has TMA overwrite the word that `tcgen05.alloc` wrote with no proxy fence, so one is added."""
    fenced = replacing(
        r".*tcgen05.relinquish.*", r'\g<0>\n  call void asm sideeffect "fence.proxy.async;", ""()'
    )
    with peer.compiling(lambda llir: edit(fenced(llir))):
        code = microscaled.check_blocked_product(products.blocked_scales_matmul, "e2m1", (128, 256, 256))
    assert "tcgen05.cp" in code.llir


def test_scales_that_are_copied_to_tensor_memory(peer, products):
    copy_scales(peer, products)
    with pytest.raises(simulator.UninitializedReadError, match="tensor memory"):
        copy_scales(peer, products, removing("tcgen05.cp"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (removing("tcgen05.commit"), "for ever at the mbarrier"),
        (removing("try_wait"), "before the commit and the wait for the product"),
        (removing("tcgen05.wait.st"), "tcgen05.wait for its access"),
        (removing("tcgen05.wait.ld"), "tcgen05.wait for its access"),
        (removing("tcgen05.dealloc"), "never freed"),
        (removing("fence.proxy.async"), "no proxy fence"),
        (replacing(r"(tcgen05.alloc.*\]), \d+", r"\1, 32"), "tensor memory"),
        (replacing(r"(tcgen05.ld.*\[\$\d+ \+) 0", r"\1 2097152"), "reaches only"),
    ],
)
def test_each_fault_is_reported(peer, example, edit, message):
    with pytest.raises(simulator.SimulationError, match=message):
        attend(peer, example, edit)


@terrazzo.jit
def move_rows(source, target, taken, put):
    i = tl.arange(0, 32)
    target.scatter(source.gather(tl.load(taken + i), -8) + 1, tl.load(put + i), 8)


def route(peer, width, first_row=0, edit=None):
    """What is taken reaches beyond both ends of its tensor, and what is put beyond one."""
    x, out = whole(24, width), np.zeros((24, width), np.float16)
    taken, put = (np.random.default_rng(k).permutation(32).astype(np.int32) for k in (0, 1))
    descriptors = (TensorDescriptor.from_tensor(each, [1, width]) for each in (x, out))
    with peer.compiling(edit) as launched:
        move_rows[(1,)](*descriptors, taken - 4, put + first_row)
    assert "gather4" in launched[0].llir and "scatter4" in launched[0].llir
    expected = (np.pad(x, [(4, 4), (8, 0)])[taken] + 1)[np.argsort(put)[:24], : width - 8]
    np.testing.assert_array_equal(out, np.pad(expected, [(0, 0), (8, 0)]))


@pytest.mark.parametrize("width", [16, 32, 128])
def test_gathers_and_scatters(peer, width):
    route(peer, width)


@pytest.mark.parametrize(
    ("first_row", "edit", "message"),
    [
        (-1, None, "negative corner"),
        (0, removing("try_wait"), "before the wait for the asynchronous copy"),
        (0, removing("bulk.wait.group"), "wait for the asynchronous read"),
        (0, removing("fence.proxy.async"), "no proxy fence"),
    ],
)
def test_each_fault_of_those_is_reported(peer, first_row, edit, message):
    with pytest.raises(simulator.SimulationError, match=message):
        route(peer, 64, first_row, edit)
