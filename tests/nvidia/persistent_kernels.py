"""Generated loops over tiles, each a loop of dots and an epilogue, which may write a later tile's input."""

import random
import runpy

import numpy as np
from terrazzo.tools.tensor_descriptor import TensorDescriptor

from .chained_kernels import check_against_interpreter, indented

#: Of the memory that holds `a` and `c`. A tile has 64 rows, and a trip 32 columns.
ROWS, COLUMNS = 640, 192
#: Each case is the rows of `a`, its columns, and how many rows `c` starts after it.
APART, FEEDS_NEXT, IN_PLACE = (200, 176, 320), (200, 48, 64), (192, 96, 0)
CASES = (
    APART,
    FEEDS_NEXT,
    IN_PLACE,
    (130, 48, 320),
    (130, 16, 64),
    (150, 0, 320),
    (0, 64, 320),
    (256, 64, 128),
)
HEADER = f"""\
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def small(x):
    return ((x.to(tl.int32) & 3) - 1).to(tl.float16)


@terrazzo.jit(do_not_specialize=["m"])
def kernel(a, b, c, host_a, host_b, host_c, table, sums, m, k):
    down, across, tiles = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :], tl.cdiv(m, 64)
    own_a = tl.make_tensor_descriptor(a, [m, k], [{COLUMNS}, 1], [64, 32])
    own_b = tl.make_tensor_descriptor(b, [32, k], [{COLUMNS}, 1], [32, 32])
    own_c = tl.make_tensor_descriptor(c, [m, 64], [{COLUMNS}, 1], [64, 32])
    tile, square = down * {COLUMNS} + across, across.T * {COLUMNS} + across
    moving, count, total = a + tile, 0, tl.zeros((64,), tl.float32)
"""
LEFT = {
    "pointers": f"tl.load(a + t * 64 * {COLUMNS} + i + tile, (rows < m) & (across < k - i), 0)",
    "carried": "tl.load(moving + i, (count * 64 + down < m) & (across < k - i), 0)",
    "wrapped": f"tl.load(a + rows % m * {COLUMNS} + i + across, across < k - i, 0)",
    "clamped": f"tl.load(a + tl.where(rows < m, rows, 0) * {COLUMNS} + i + across, across < k - i, 0)",
    "host": "host_a.load([t * 64, i])",
    "own": "own_a.load([t * 64, i])",
    "misaligned": "own_a.load([t * 64, i + (m & 2)])",
    # The next tile's loads of these cannot start early.
    "looked up": "own_a.load([tl.load(table + t) * 64, i])",
    "remade": "remade_a.load([0, i])",
}
RIGHT = {
    "pointers": "tl.load(b + i + square, across < k - i, 0)",
    "narrow": "tl.load(b + i + square, square < k * 9 - i, 0)",
    "host": "host_b.load([0, i])",
    "own": "own_b.load([0, i])",
}
STORES = {
    "pointers": f"tl.store(c + rows * {COLUMNS} + across, small(acc), rows < m)",
    "atomic": f"tl.atomic_add(c + rows * {COLUMNS} + across, small(acc), rows < m)",
    "host": "host_c.store([t * 64, 0], small(acc))",
    "own": "own_c.store([t * 64, 0], small(acc))",
    "misaligned": "own_c.store([t * 64, m & 2], small(acc))",
    "beside": "own_c.store([t * 64, 32], small(acc + 1))",
    "add": "host_c.atomic_add([t * 64, 0], small(acc))",
    "remade": "remade_c.atomic_add([0, 0], small(acc))",
    "remade in a loop": "for j in range(2):\n"
    "    remade_c.atomic_add([j * 32, 0], small(acc - tl.max(acc + j, 0)[None, :]))",
    "unrolled": "for j in tl.range(3, loop_unroll_factor=2):\n"
    f"    tl.store(c + (rows + j * 64) * {COLUMNS} + across, small(acc), rows + j * 64 < m)",
    "in a branch": "if t % 2 == 0:\n    own_c.store([t * 64, 0], small(acc))",
    "in a loop": "for j in range(k // 32 % 3):\n    host_c.atomic_add([t * 64, j * 32], small(acc + j))",
}
#: Lines that may go before the inner loop, in it, and after it.
BEFORE = {
    "old output": "acc += own_c.load([t * 64, 0])",
    "old pointers": f"acc += tl.load(c + rows * {COLUMNS} + across, rows < m, 0)",
    "first store": f"tl.store(c + t * 64 * {COLUMNS} + tile, small(acc + t))",
}
INSIDE = {
    "dot": "acc = tl.dot(x, y, acc)",
    "chain": "acc = tl.dot(small(tl.dot(x, y)), y, acc)",
    "store": "acc = tl.dot(x, y, acc)\ntl.store(sums + 64 + i + across, t)",
}
AFTER = {
    "reduction": "acc -= tl.max(acc, 0)[None, :]",
    "second loop": "for i in range(0, k, 64):\n    acc = tl.dot(own_a.load([t * 64, i]), {right}, acc)",
    "barrier": "tl.debug_barrier()",
}


class Persistent:
    """`fixed` replaces some of the random choices."""

    def __init__(self, seed, **fixed):
        choose, sample = (rng := random.Random(seed)).choice, rng.sample
        drawn = {
            "schedule": "persistent" + choose([""] * 5 + ["+producer", "+overlap", "+tma", "+tma+producer"]),
            "num_stages": choose([1, 2, 2, 3, 3, 4, 5]),
            "num_warps": choose([2, 4, 4, 4, 8]),
            "left": choose(list(LEFT)),
            "right": choose(list(RIGHT)),
            "stores": sample(["pointers", *STORES], choose([0, 1, 1, 1, 2])),
            "before": sample(list(BEFORE), choose([0, 0, 0, 1])),
            "inside": choose(["dot"] * 6 + ["chain"] * 3 + ["store"]),
            "after": sample(list(AFTER), choose([0, 0, 0, 1])),
            "tiles": choose(["tiles"] * 3 + ["tiles - 1, -1, -1", "0, tiles, 2"]),
            "trips": choose(["0, k, 32"] * 2 + ["0, min(k, t % 3 * 64), 32", "t * 32, k, 32"]),
            "outer": choose([None] * 4 + ["for _ in range(2):", "if k > 20:"]),
            "keeps_sums": choose([False, True]),
            "num_ctas": 1,
        }
        vars(self).update(drawn | fixed, seed=seed)
        nest = [self.outer, *indented(self.loop())] if self.outer else self.loop()
        last = ["tl.store(sums + tl.arange(0, 64), total)"] * (self.keeps_sums or not self.stores)
        self.source = HEADER + "\n".join([*indented(nest + last), ""])

    def loop(self):
        def lines(table, names):
            return [line for x in names for line in table[x].format(right=RIGHT[self.right]).split("\n")]

        def remade(x, width):
            fields = f"{x} + t * 64 * {COLUMNS}, [m - t * 64, {width}], [{COLUMNS}, 1], [64, 32]"
            return f"remade_{x} = tl.make_tensor_descriptor({fields})"

        trip = [f"x, y = {LEFT[self.left]}, {RIGHT[self.right]}.T", *lines(INSIDE, [self.inside])]
        body = [
            "rows, acc = t * 64 + down, tl.zeros((64, 32), tl.float32)",
            *(remade("a", "k"), remade("c", 32)),
            *lines(BEFORE, self.before),
            f"for i in range({self.trips}):",
            *indented(trip),
            *lines(AFTER, self.after),
            *lines(STORES, self.stores),
            f"moving, count, total = moving + 64 * {COLUMNS}, count + 1, total + tl.sum(acc, 1)",
        ]
        return ["moving, count = a + tile, 0", f"for t in range({self.tiles}):", *indented(body)]

    def run(self, kernel, case, options):
        """Returns all that the kernel may have written, and the compiled kernel."""
        (m, k, shift), rng = case, np.random.default_rng(self.seed)
        memory, b = (rng.integers(-1, 2, (rows, COLUMNS)).astype(np.float16) for rows in (ROWS, 32))
        a, c, sums = memory[:256], memory[shift : shift + 256], np.zeros(64 + COLUMNS, np.float32)
        views = a[: max(m, 1), : max(k, 1)], b[:, : max(k, 1)], c[: max(m, 1), :64]
        hosts = map(TensorDescriptor.from_tensor, views, ([64, 32], [32, 32], [64, 32]))
        compiled = kernel[(1,)](a, b, c, *hosts, rng.permutation(4), sums, m, k, **options)
        return np.append(memory, sums), compiled

    def check(self, folder, monkeypatch, cases=CASES):
        """The simulator must have been chosen, and must agree with the interpreter. Returns the kernel."""
        (path := folder / f"persistent{self.seed}.py").write_text(self.source, encoding="utf-8")
        kernel = runpy.run_path(str(path))["kernel"]
        return check_against_interpreter(self, kernel, cases, monkeypatch)
