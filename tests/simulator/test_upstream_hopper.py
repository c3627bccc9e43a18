"""The models of Hopper's instructions, held against code that another compiler wrote for the real chip."""

import re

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
def on_hopper(simulate):
    simulate("sm90")


@pytest.fixture
def products(example):
    return example("../benchmarks/gpu/products")


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("m", "n", "k", "warps"), [(64, 16, 16, 4), (64, 32, 32, 4), (128, 128, 128, 8)])
def test_every_swizzle_and_transposition(peer, orders, m, n, k, warps):
    a, b = (np.asarray(x, order=order) for x, order in zip((whole(m, k), whole(k, n)), orders, strict=True))
    np.testing.assert_array_equal(multiply(peer, a, b, num_warps=warps)[0], wide(a) @ wide(b))


def test_an_operand_with_no_swizzle(peer):
    a, b = whole(64, 32), whole(32, 8)
    np.testing.assert_array_equal(multiply(peer, a, b)[0], wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        *((x, x, np.float32) for x in (BF16, np.float32, E4M3)),
        (E5M2, E4M3, np.float32),
        (np.float16, np.float16, np.float16),
        (np.int8, np.int8, np.int32),
    ],
)
def test_every_type(peer, left, right, result):
    a, b = whole(64, 64, dtype=left), whole(32, 64, dtype=right).T
    np.testing.assert_array_equal(multiply(peer, a, b, result)[0], wide(a) @ wide(b))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, E4M3])
def test_a_left_operand_in_registers(peer, dtype):
    a, b = whole(64, 64, dtype=dtype), whole(32, 64, dtype=dtype).T
    out, llir = multiply(peer, a, b, negate=True)
    assert re.search(r"mma_async[^}]*}, {", llir)
    np.testing.assert_array_equal(out, -wide(a) @ wide(b))


@pytest.mark.parametrize("shape", [(128, 64, 160), (80, 48, 16), (70, 50, 90)])
def test_a_pipelined_product(peer, example, shape):
    m, n, k = shape
    a, b = whole(m, k), whole(k, n)
    with peer.compiling():
        out = example("matmul").matmul(a, b, np.zeros((m, n), np.float16))
    np.testing.assert_array_equal(out, wide(a) @ wide(b))


def test_attention(peer, example):
    q, k, v = inputs = np.random.default_rng(0).standard_normal((3, 1, 208, 64)).astype(np.float16)
    with peer.compiling():
        out = example("attention").attention(q, k, v, np.zeros_like(q))
    np.testing.assert_allclose(out, example("attention").numpy_attention(*wide(inputs)), atol=2e-3)


@pytest.mark.parametrize(
    ("maker", "options", "instruction"),
    [
        ("descriptor_matmul", {}, "byval"),
        ("persistent_matmul", {"programs": 2}, "tensormap.replace"),
        ("persistent_matmul", {"programs": 2, "specialize": True}, "setmaxnreg"),
    ],
)
def test_products_through_tensor_maps(peer, products, maker, options, instruction):
    a, b, out = whole(200, 328), whole(136, 328), np.zeros((200, 136), np.float16)
    with peer.compiling() as launched:
        getattr(products, maker)(a, b, out, (128, 128, 64), **options)
    assert instruction in launched[0].llir and "cp.async.bulk.tensor" in launched[0].llir
    np.testing.assert_array_equal(out, wide(a) @ wide(b).T)


@terrazzo.jit
def read_box(source, out, corner):
    box = source.load(corner)
    tl.store(out + tl.arange(0, box.numel), tl.reshape(box, [box.numel]))


@pytest.mark.parametrize(
    ("shape", "box", "corner", "dtype", "padding"),
    [
        ((200,), (128,), (96,), np.float32, "nan"),
        ((20, 24), (16, 8), (-3, 16), np.float16, "zero"),
        ((20, 24), (16, 16), (8, 16), BF16, "nan"),
        ((3, 9, 48), (2, 8, 64), (2, 3, -16), np.int8, "zero"),
        ((9, 40), (8, 64), (2, 2), np.float64, "zero"),
        ((2, 3, 2, 9, 40), (2, 2, 2, 8, 32), (0, 2, 1, 4, 12), np.int32, "zero"),
    ],
)
def test_boxes_over_the_edge(peer, shape, box, corner, dtype, padding):
    x, out = (np.arange(np.prod(shape)).reshape(shape) % 101).astype(dtype), np.zeros(box, dtype)
    with peer.compiling() as launched:
        read_box[(1,)](TensorDescriptor.from_tensor(x, list(box), padding), out, corner)
    assert "cp.async.bulk.tensor" in launched[0].llir
    padded = np.pad(
        wide(x), [(side, side) for side in box], constant_values=np.nan if padding == "nan" else 0
    )
    expected = padded[tuple(slice(at + side, at + 2 * side) for at, side in zip(corner, box, strict=True))]
    np.testing.assert_array_equal(wide(out), expected)


@terrazzo.jit
def combine(x, out, HOW: tl.constexpr):
    result = tl.make_tensor_descriptor(out, [12, 24], [32, 1], [16, 32])
    box = tl.load(x + tl.program_id(0) * 512 + tl.arange(0, 512)).reshape(16, 32)
    if HOW == "add":
        result.atomic_add([0, 0], box)
    elif HOW == "minimum":
        result.atomic_min([0, 0], box)
    else:
        result.atomic_xor([0, 0], box)


@pytest.mark.parametrize(
    ("how", "dtype"),
    [
        ("add", np.float32),
        ("add", BF16),
        ("minimum", np.int32),
        ("minimum", np.uint32),
        ("bitwise_xor", "u4"),
    ],
)
def test_reductions(peer, how, dtype):
    x, out = whole(3, 16, 32, dtype=dtype), whole(16, 32, dtype=dtype)
    expected = out.copy()
    expected[:12, :24] = getattr(np, how).reduce([out, *x])[:12, :24]
    with peer.compiling() as launched:
        combine[(3,)](x, out, how)
    assert "cp.reduce.async.bulk" in launched[0].llir
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (removing("try_wait"), "before the wait for the asynchronous copy"),
        (removing("fence.proxy.async"), "no proxy fence"),
        (removing("wgmma.fence"), "wgmma.fence"),
        (removing("tensormap::generic.acquire"), "fence.proxy.tensormap"),
        (removing("nvvm.cp.async.bulk.wait.group"), "wait for the asynchronous read"),
        (
            replacing("wait_group.sync.aligned 1", "wait_group.sync.aligned 2"),
            "wait for the asynchronous read",
        ),
        (replacing("wait_group.sync.aligned 0", "wait_group.sync.aligned 1"), "used before the wait"),
        (replacing(r"(expect_tx.*), 32768", r"\1, 16384"), "before the wait for the asynchronous copy"),
        (replacing(r"(expect_tx.*), 32768", r"\1, 32784"), "for ever .* 16 bytes"),
    ],
)
def test_a_pipeline_needs_each_of_its_waits_and_fences(peer, products, edit, message):
    a = whole(128, 320)
    with peer.compiling(edit), pytest.raises(simulator.SimulationError, match=message):
        products.persistent_matmul(a, a, whole(128, 128), (128, 128, 64), 1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replacing(r"(init.*), 128", r"\1, 256"), "for ever at the mbarrier"),
        (replacing(r"i32 232\)", "i32 240)"), "for ever"),
    ],
)
def test_producers_and_consumers_that_disagree(peer, products, edit, message):
    a = whole(128, 320)
    with peer.compiling(edit), pytest.raises(simulator.DivergenceError, match=message):
        products.persistent_matmul(a, a, whole(128, 128), (128, 128, 64), 1, specialize=True)
