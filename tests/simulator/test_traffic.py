"""The examples ask no more of the memory system than upstream's code for them does. `-s` shows the counts."""

import re
from pathlib import Path

import numpy as np
import pytest
from terrazzo import simulator

pytestmark = pytest.mark.peer


def normal(*shape, dtype=np.float16):
    """Aligned as a GPU's allocator would."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 256, np.uint8)
    array = buffer[-buffer.ctypes.data % 256 :][:size].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(0).standard_normal(shape)
    return array


def matmul(example, dtype=np.float16, transposed=False):
    a, b, out = (normal(128, 128, dtype=dtype) for _ in range(3))
    return example("matmul").matmul(a, b.T if transposed else b, out, tile=(128, 128, 32))


LAUNCHES = {
    "vector add": lambda example: example("vector_add").add(*(normal(4096, dtype="f4") for _ in range(3))),
    "softmax": lambda example: example("softmax").softmax(normal(4, 1024), normal(4, 1024)),
    "ragged softmax": lambda example: example("softmax").softmax(normal(4, 781), normal(4, 781)),
    "layer norm": lambda example: example("layer_norm").layer_norm(
        normal(4, 2048), normal(2048), normal(2048), normal(4, 2048)
    ),
    "matmul": matmul,
    "matmul, transposed b": lambda example: matmul(example, transposed=True),
    "matmul, tf32": lambda example: matmul(example, np.float32),
    "attention": lambda example: example("attention").attention(*(normal(1, 128, 64) for _ in range(4))),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_no_more_sectors_or_bank_conflicts_than_upstream(peer, example, simulate, name):
    pytest.importorskip("terrazzo_nvidia")
    simulate("sm80")
    with simulator.count() as ours:
        our_result = LAUNCHES[name](example)
    with simulator.count() as theirs, peer.compiling():
        their_result = LAUNCHES[name](example)
    print(f"\n{name}\n  terrazzo {ours}\n  Triton   {theirs}")
    np.testing.assert_allclose(our_result, their_result, rtol=2e-3, atol=5e-2)
    assert 0 < ours.sectors <= theirs.sectors
    assert ours.bank_conflicts <= theirs.bank_conflicts


def test_the_comparison_finds_the_main_loops(peer, python):
    """A warp's quarter of a 128x64x32 step is 32 products of 16x8x16."""
    script = Path(__file__).parents[2] / "benchmarks" / "gpu" / "static.py"
    table = python(script, "matmul", "-t", "sm80", "-c", "products,sectors,compile").stdout
    assert re.search(r"\| matmul +\| +32 / 32 \| +3584 / 3584 \|", table) and "Triton, ms by stage" in table
