"""The quality of the examples' code, compiled only."""

import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo_amd.chips import CHIPS


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


LAUNCHES = {
    "vector_add": lambda module: module.add(*zeros(3, 4096, dtype=np.float32)),
    "softmax": lambda module: module.softmax(*zeros(2, 4, 4096, dtype=np.float32)),
    "layer_norm": lambda module: module.layer_norm(zeros(4, 4096), *zeros(2, 4096), zeros(4, 4096)),
    "matmul": lambda module, tile=(128, 128, 32): module.matmul(*zeros(3, 256, 256), tile=tile),
    "attention": lambda module: module.attention(*zeros(4, 2, 256, 64)),
}


@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("arch", CHIPS)
def test_no_spills_wide_accesses_and_matrix_cores(example, monkeypatch, arch, name):
    run, compiled = terrazzo.JITFunction.run, []

    def compile_only(*args, **kwargs):
        compiled.append(run(*args, **kwargs | {"arch": arch, "warmup": True}))

    monkeypatch.setattr(terrazzo.JITFunction, "run", compile_only)
    monkeypatch.setattr(terrazzo.JITFunction, "__getitem__", terrazzo.KernelInterface.__getitem__)
    # gfx1100 holds each operand twice, which leaves four waves no room for sums of 128 x 128.
    smaller = {"tile": (128, 64, 32)} if (arch, name) == ("gfx1100", "matmul") else {}
    LAUNCHES[name](example(name), **smaller)
    (kernel,) = compiled
    assembly = kernel.asm["amdgcn"]
    assert kernel.n_spills == 0
    accesses = re.findall(r"\b(?:global|flat|buffer)_(load|store)_(?:lds_)?(\w+)", assembly)
    wide = [kind for kind, width in accesses if width in ("dwordx4", "b128")]
    assert {*wide} == {"load", "store"}
    if name == "matmul":
        # Where its `% N` wraps within a vector, a thread takes narrow loads in place of that wide one.
        m, n, k = smaller.get("tile", (128, 128, 32))
        vectors_in_a_trip = (m + n) * k // 8 // (4 * CHIPS[arch].warp_size)
        assert wide.count("load") >= 2 * vectors_in_a_trip  # the first trip's are before the loop
        accesses = [each for each in accesses if each[0] == "store" or not re.search("16|short", each[1])]
    assert len(wide) == len(accesses)
    assert bool(re.search(r"v_(mfma|wmma)", assembly)) == (name in ("matmul", "attention"))


@terrazzo.jit
def tiles_in_turn(a, b, c, tiles, stride, depth):
    for tile in range(tiles):
        i, k = tl.arange(0, 128).to(tl.int64), tl.arange(0, 32)
        total = tl.zeros((128, 128), tl.float32)
        for done in range(0, depth, 32):
            x, y = tl.load(a + i[:, None] * 32 + done + k), tl.load(b + (done + k[:, None]) * 128 + i)
            total = tl.dot(x, y, total)
        tl.store(c + tile * 128 + (i[:, None] * stride + i), total)


def test_an_epilogues_addresses_take_no_registers_from_the_loop_of_products():
    one, many = (
        tiles_in_turn.warmup(np.float16, np.float16, np.float32, tiles, 1001, 64, grid=(1,), arch="gfx950")
        for tiles in (1, 3)
    )
    assert many.n_regs < one.n_regs + 64  # a lane's 64 addresses would take 128
