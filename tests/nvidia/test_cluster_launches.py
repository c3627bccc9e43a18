"""Each way to launch a cluster, against the stand-in driver, which keeps the rules that cuda.h gives."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from stand_ins import Tensor, pretend_torch
from terrazzo import aot
from terrazzo.plugin import allocator
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING

from .test_export import DRIVER, OnDevice

#: The launch attributes for a cluster's size, of which the stand-in reports x and y, and for spreading it.
DIMENSION, POLICY = 4, 5


@pytest.fixture
def centre():
    @terrazzo.jit
    def centre(x):
        row = tl.load(x + tl.arange(0, 4096))
        tl.store(x + tl.arange(0, 4096), row - tl.sum(row))

    return centre


@pytest.mark.parametrize("blocks", [2, 16])
def test_from_python_and_natively(cuda, centre, monkeypatch, blocks):
    pretend_torch(monkeypatch, cuda="13.0")
    for _ in range(LAUNCHES_PER_RECORDING + 2):
        centre[3, 5](Tensor(), num_ctas=blocks)
    assert centre._shortcut._launches == LAUNCHES_PER_RECORDING
    python, *_, native = cuda.launches
    assert native == python and native.grid == (3 * blocks, 5, 1)
    assert native.attributes == {DIMENSION: blocks | 1 << 32, POLICY: 1}
    with pytest.raises(ValueError, match=f"at most {2**31 // blocks - 1} programs"):
        centre[(2**31 // blocks,)](Tensor(), num_ctas=blocks)


def test_each_block_has_scratch_of_its_own(cuda, monkeypatch):
    @terrazzo.jit
    def clear(x, rows):
        tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [32, 32]).store(
            [0, 0], tl.zeros((32, 32), tl.float32)
        )

    monkeypatch.setattr(allocator, "_allocator", allocator.NullAllocator())
    size = clear[2, 3](Tensor(), 100, num_ctas=2).metadata.global_scratch_size
    assert cuda.variable("scratch_bytes", ctypes.c_size_t).value == 12 * size > 0


def test_from_a_bundle(compile_for, centre, tmp_path, request):
    aot.save(tmp_path / "centre.tzb", [compile_for("sm90", centre, np.float32, num_ctas=4)])
    cuda = request.getfixturevalue("cuda")
    aot.load(tmp_path / "centre.tzb")["centre"][(5,)](OnDevice())
    assert cuda.launches[0].grid == (20, 1, 1) and cuda.launches[0].attributes[DIMENSION] == 4 | 1 << 32


MAIN = r"""
#include <cuda.h>
#include <stdio.h>
#include "centre.h"

extern void (*on_launch)(const CUlaunchConfig *config, void **parameters, int device);

static void show(const CUlaunchConfig *c, void **p, int device) {
  printf("%u %u %u\n", c->gridDimX, c->gridDimY, c->attrs[0].value.clusterDim.x);
}

int main(void) {
  CUcontext context;
  on_launch = show;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  printf("%d\n", centre_launch(0, 1 << 28 | 1, 1, 1, (float *)0x100));
  return centre_launch(0, 2, 3, 1, (float *)0x100);
}
"""


def test_from_c(cuda_headers, compile_for, centre, write, tmp_path):
    aot.export_c(compile_for("sm90", centre, np.float32, num_ctas=16), tmp_path / "centre.h")
    sources = write("driver.c", DRIVER), write("main.c", MAIN), "centre.o"
    includes = f"-I{cuda_headers[0]}", f"-I{Path(__file__).parent}"
    subprocess.run(["gcc", *includes, *sources, "-pthread", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main"], text=True).splitlines() == ["1", "32 3 16"]
