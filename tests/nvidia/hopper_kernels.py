"""Generated kernels that mix products, descriptors, loops and branches, over arguments that overlap."""

import random
import runpy

import ml_dtypes
import numpy as np
from terrazzo.tools.tensor_descriptor import TensorDescriptor

#: The rows of an input, and of each program's part of the trail.
ROWS, TRAIL = 300, 256
HEADER = f"""\
import terrazzo
import terrazzo.language as tl

PUT = tl.constexpr("st.release.gpu.global.b32 [$1], $2;")
GET = tl.constexpr("ld.acquire.gpu.global.b32 $0, [$1];")


@terrazzo.jit
def small(x, like):
    return (x.to(tl.float32).to(tl.int32) % 3).to(tl.float32).to(like.dtype.element_ty)


@terrazzo.jit
def meet(flags, sent, BY_ASSEMBLY: tl.constexpr):
    me, count = tl.program_id(0), tl.num_programs(0)
    own, other = flags + me, flags + (me + 1) % count
    if not BY_ASSEMBLY:
        tl.atomic_xchg(own, sent + 1)
        while tl.atomic_add(other, 0) <= sent:
            pass
    elif count > 1:
        tl.debug_barrier()
        tl.inline_asm_elementwise(PUT, "=r,l,r", [own, sent + 1], tl.int32, False, 1)
        while tl.inline_asm_elementwise(GET, "=r,l", [other], tl.int32, False, 1) <= sent:
            pass
        tl.debug_barrier()
    return sent + 1


@terrazzo.jit
def kernel(x, y, host, out, trail, same_trail, cells, mail, flags, trips, backwards):
    me, count = tl.program_id(0), tl.num_programs(0)
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    own = tl.make_tensor_descriptor(y, [{ROWS}, 64], [64, 1], [64, 64])
    flipped = tl.make_tensor_descriptor(y + {ROWS - 1} * 64, [{ROWS}, 64], [backwards, 1], [64, 64])
    first, cells = me * {TRAIL}, cells + me * {TRAIL} * 64
    mine = tl.make_tensor_descriptor(cells, [{TRAIL}, 64], [64, 1], [64, 64])
    outbox = tl.make_tensor_descriptor(mail + me * 8192, [128, 64], [64, 1], [64, 64])
    inbox = tl.make_tensor_descriptor(mail + (me + 1) % count * 8192, [128, 64], [64, 1], [64, 64])
    p, q, i, sent = tl.zeros((64, 64), tl.float32), tl.full((64, 64), 1, tl.float32), 0, 0
"""
#: What a statement may be beside a product. Each kernel draws a few of these, so that they meet often.
STATEMENTS = {
    "mix": ["{sum} += {tile}.to(tl.float32)"],
    "peak": ["{sum} -= tl.max(small({other}, out), {bit}, keep_dims=True)"],
    "held": ["{sum} = tl.dot(held, {tile}, {sum})", "held = small(held.to(tl.float32) + 1, x)"],
    "restart": ["r = tl.dot({tile}, {tile}, start + {index})"],
    "store box": ["trail.store([first + {row}, 0], {sum} + {index})"],
    "add box": ["same_trail.atomic_add([first + {row}, 0], {sum})"],
    "straddle": ["mine.store([{index} * 8 - 20, 0], {sum} + {index})"],
    "store": ["tl.store(cells + ({row}) * 64 + square, {sum} + {index})"],
    "load box": ["{sum} += small(same_trail.load([first + {row}, 0]), out)"],
    "load": ["{sum} += small(tl.load(cells + ({row}) * 64 + square), out)"],
    "retable": ["trail.store([first, 0], q + {index})"],
    # The programs compute the same, so each gets from the other what a single one gets from itself.
    "exchange": [
        "outbox.store([sent % 2 * 64, 0], {sum} + sent)",
        "sent = meet(flags, sent, {bit})",
        "{sum} = inbox.load([(sent - 1) % 2 * 64, 0])",
    ],
}
LOADS = {
    "pointers": f"tl.load(x + {{0}} * 4096 + square, tl.arange(0, 64)[:, None] < {ROWS} - {{0}} * 64)",
    "own": "own.load([{0} * 64, 0])",
    "host": "host.load([{0} * 64 - 8, 0])",
    "flipped": "flipped.load([{0} * 64, 0])",
    "looked up": "own.load([row + {0}, 0])",
    "written": "small(same_trail.load([first + {0} * 40, 0]), x)",
    "remade": "remade.load([{0} * 8, 0])",
}


class Generated:
    def __init__(self, seed):
        self.seed, self.random, self.lines, self.names = seed, random.Random(seed), [], 0
        choose, sample = self.random.choice, self.random.sample
        self.dtype = choose([np.float16] * 6 + [np.float32, ml_dtypes.float8_e4m3fn])
        self.statements = sample(list(STATEMENTS), choose([1, 2, 3]))
        self.loads, self.specialize = sample(list(LOADS), choose([1, 2])), choose([0, 0, 0.5, 1])
        stages = self.random.randint(1, 2 if self.dtype is np.float32 else 3)
        self.options = {"num_stages": stages, "num_warps": choose([4, 4, 8])}
        self.write(1, f"fixed = {self.load('i', ['pointers', 'own', 'host'])}")
        self.write(1, "start = tl.dot(fixed, fixed)", "held, r, row, remade = small(start, x), q, 0, own")
        for _ in range(choose([1, 1, 2])):
            self.loop(1)
        self.write(
            1, "tl.store(out + me * 8192 + square, p + r)", "tl.store(out + me * 8192 + 4096 + square, q)"
        )
        self.source = HEADER + "\n".join([*self.lines, ""])

    def write(self, depth, *lines):
        self.lines += ["    " * depth + line for line in lines]

    def load(self, index, kinds):
        return LOADS[self.random.choice(kinds)].format(index)

    def factor(self, tiles):
        tile = self.random.choice([*tiles * 4, "fixed", "small(p, x)", "small(q, x)"])
        return tile + self.random.choice(["", "", ".T"])

    def block(self, depth, index):
        choose = self.random.choice
        tiles = [f"t{self.names + k}" for k in range(choose([1, 2]))]
        self.names += len(tiles)
        self.write(depth, *(f"{tile} = {self.load(index, self.loads)}" for tile in tiles))
        for _ in range(choose([1, 2, 3])):
            target, kind = choose("pq"), choose([*["dot"] * 3, *self.statements * 2, "if", "for"])
            if kind == "for" and depth < 3:
                self.loop(depth)
            elif kind == "if" and depth < 3:
                self.write(depth, f"if {index} % 2 == {choose('01')}:")
                self.block(depth + 1, index)
            elif kind in STATEMENTS:
                names = {"sum": target, "other": choose("pq"), "tile": choose(tiles), "bit": choose("01")}
                names |= {"index": index, "row": f"{index} * {choose([0, 8, 40])} + {choose([0, 24])}"}
                self.write(depth, *(line.format(**names) for line in STATEMENTS[kind]))
            else:
                factors, acc = (self.factor(tiles), self.factor(tiles)), choose([target] * 4 + ["p", "None"])
                self.write(depth, f"{target} = tl.dot({', '.join(factors)}, {acc})")

    def loop(self, depth):
        index, specialize = f"i{self.names}", self.random.random() < self.specialize
        self.names += 1
        self.write(depth, f"for {index} in tl.range(trips, warp_specialize={specialize}):")
        if depth > 1 or not {"looked up", "remade"} & {*self.loads}:
            return self.block(depth + 1, index)
        self.write(
            depth + 1,
            "row = tl.load(cells).to(tl.int32) & 15",
            f"remade = tl.make_tensor_descriptor(y + {index} * 512, [100, 64], [64, 1], [64, 64])",
        )
        self.loop(depth + 1)
        if "retable" in self.statements:
            self.write(depth + 1, STATEMENTS["retable"][0].format(index=index))

    def load_kernel(self, folder):
        """A new one each time, which has compiled nothing."""
        (path := folder / f"generated{self.seed}.py").write_text(self.source, encoding="utf-8")
        return runpy.run_path(str(path))["kernel"]

    def run(self, kernel, trips, programs):
        """For each program, all that it has written."""
        x, y, z = np.random.default_rng(self.seed).integers(-1, 2, (3, ROWS, 64)).astype(self.dtype)
        out, trail, mail = (np.zeros((rows, 64), np.float32) for rows in (256, 2 * TRAIL, 256))
        host, rows = (TensorDescriptor.from_tensor(each, [64, 64]) for each in (z, trail))
        flags = np.zeros(2, np.int32)
        arguments = x, y, host, out, rows, rows, trail, mail, flags, trips, -64
        kernel[(programs,)](*arguments, **self.options)
        return np.concatenate([out.reshape(2, -1), trail.reshape(2, -1)], axis=1)[:programs]

    def check(self, folder, monkeypatch, lengths=(-1, 4)):
        """The simulator must have been chosen, and must agree with the interpreter."""
        kernel = self.load_kernel(folder)
        for trips in lengths:
            simulated = self.run(kernel, trips, 2 if "outbox.store" in self.source else 1)
            with monkeypatch.context() as patch:
                patch.setenv("TERRAZZO_INTERPRET", "1")
                (expected,) = self.run(kernel, trips, 1)
            for written in simulated:
                np.testing.assert_array_equal(written, expected)
