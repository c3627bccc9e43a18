"""Generated kernels that mix products, descriptors, loops and branches, simulated against the interpreter."""

import os
import random
import runpy

import numpy as np
import pytest
from terrazzo.tools.tensor_descriptor import TensorDescriptor

SEEDS = range(int(os.environ.get("HOPPER_SEEDS", 1)))
HEADER = """\
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def small(x):
    return (x.to(tl.int32) % 3).to(tl.{dtype})


@terrazzo.jit
def kernel(x, y, host, out, trail, trips):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    own = tl.make_tensor_descriptor(y, [300, 64], [64, 1], [64, 64])
    p, q, i = tl.zeros((64, 64), tl.float32), tl.full((64, 64), 1, tl.float32), 0
    fixed = {fixed}
"""


class Writer:
    def __init__(self, seed):
        self.random, self.lines, self.names = random.Random(seed), [], 0
        self.dtype = self.random.choice(["float16", "float16", "float16", "float32"])

    def load(self, index):
        row = f"{index} * 64"
        pointers = f"tl.load(x + {row} * 64 + square, tl.arange(0, 64)[:, None] < 300 - {row})"
        return self.random.choice([pointers, f"own.load([{row}, 0])", f"host.load([{row} - 8, 0])"])

    def factor(self, tiles):
        tile = self.random.choice([*tiles, *tiles, "fixed", "small(p)", "small(q)"])
        return tile + self.random.choice(["", "", ".T"])

    def block(self, depth, index):
        choose, pad = self.random.choice, "    " * depth
        tiles = [f"t{self.names + k}" for k in range(choose([1, 2, 2]))]
        self.names += len(tiles)
        self.lines += [f"{pad}{tile} = {self.load(index)}" for tile in tiles]
        for _ in range(choose([1, 2, 3])):
            target, kind = choose("pq"), choose(["dot"] * 6 + ["mix", "peak", "store", "if", "for"])
            product = (
                f"tl.dot({self.factor(tiles)}, {self.factor(tiles)}, {choose([target] * 3 + ['p', 'None'])})"
            )
            if kind == "for" and depth < 3:
                self.loop(depth)
            elif kind == "if" and depth < 3:
                self.lines.append(f"{pad}if {index} % 2 == {choose('01')}:")
                self.block(depth + 1, index)
            else:
                others = {
                    "mix": f"{target} += {choose(tiles)}",
                    "peak": f"{target} -= tl.max(small({choose('pq')}), {choose('01')}, keep_dims=True)",
                    "store": f"trail.store([{self.names * 320} + {index} * 64, 0], {target})",
                }
                self.names += 1
                self.lines.append(pad + others.get(kind, f"{target} = {product}"))

    def loop(self, depth):
        index, specialize = f"i{self.names}", self.random.random() < 0.4
        self.lines.append(f"{'    ' * depth}for {index} in tl.range(trips, warp_specialize={specialize}):")
        self.block(depth + 1, index)

    def source(self):
        for _ in range(self.random.choice([1, 1, 2])):
            self.loop(1)
        ending = ["    tl.store(out + square, p)", "    tl.store(out + 4096 + square, q)", ""]
        return HEADER.format(dtype=self.dtype, fixed=self.load("i")) + "\n".join(self.lines + ending)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_kernel(seed, write, simulate, monkeypatch):
    writer = Writer(seed)
    kernel = runpy.run_path(str(write("generated.py", writer.source())))["kernel"]
    most = 3 if writer.dtype == "float16" else 2
    options = {"num_stages": writer.random.randint(1, most), "num_warps": writer.random.choice([4, 8])}
    x, y, z = np.random.default_rng(seed).integers(-1, 2, (3, 300, 64)).astype(writer.dtype)

    def run(trips):
        out, trail = np.zeros((2, 64, 64), np.float32), np.zeros((320 * (writer.names + 1), 64), np.float32)
        host, rows = (TensorDescriptor.from_tensor(tensor, [64, 64]) for tensor in (z, trail))
        kernel[(1,)](x, y, host, out, rows, trips, **options)
        return np.concatenate([*out, trail])

    for trips in (2, 5):
        simulate("sm90")
        simulated = run(trips)
        monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
        np.testing.assert_array_equal(simulated, run(trips))
