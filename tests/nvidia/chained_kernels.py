"""Generated loops of chained dots, as in attention. Their numbers stay whole, so every result is exact."""

import random
import runpy

import numpy as np
from terrazzo.tools.tensor_descriptor import TensorDescriptor

#: The keys in a trip, which is also the length of a key, and in a tensor.
BLOCK, KEYS = 32, 192
#: No trip, one that is ragged, two, and enough to go round every ring.
LENGTHS = (0, 9, 64, 183)
HEADER = """\
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def small(x):
    return (x.to(tl.int32) & 3).to(tl.float32) - 1


@terrazzo.jit(do_not_specialize=["n"])
def kernel(x, y, host, table, out, n, rounds, ROWS: tl.constexpr):
    rows, keys = tl.arange(0, ROWS)[:, None], tl.arange(0, 32)
    block, tile = keys[:, None] * 32 + keys[None, :], rows * 32 + keys[None, :]
    own = tl.make_tensor_descriptor(y, [n, 32], [32, 1], [32, 32])
    q, moving = tl.load(x + tile), y + block
    o, extra, last = tl.zeros((ROWS, 32), tl.float32), small(q), small(q)
    peak, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
"""
FOOTER = """\
    tl.store(out + tile, o + peak[:, None] + total[:, None])
    tl.store(out + ROWS * 32 + tile, extra + last)
"""
LOADS = {
    "pointers": "tl.load(x + i * 32 + block, keys[:, None] < n - i, 0)",
    "carried": "tl.load(moving, keys[:, None] < n - i, 0)",
    "wrapped": "tl.load(y + ((i + keys) % n)[:, None] * 32 + keys[None, :])",
    "paged": "tl.load(x + tl.load(table + i // 32) * 1024 + block)",
    "narrow": "tl.load(y + i * 32 + block, block < (n - i) * 31, 0)",
    "host": "host.load([i - 8, 0])",
    "own": "own.load([i, 0])",
}
#: Lines that may follow the first dot, and the second.
BETWEEN = {
    "bias": "s += tl.load(y + i + keys)[None, :].to(tl.float32)",
    "mask": "s = tl.where(rows >= i + keys[None, :], s, 0)",
    "two parts": "s = tl.dot(q, v.T, s)",
    "three in a row": "s = tl.dot(small(s).to(tl.float16), k)",
    "branch": "if i % 64 == 0:\n    s += 1",
    "idle branch": "if i % 64 == 0:\n    extra += tl.load(y + keys)[None, :]",
    "dot in a branch": "if i > 0:\n    s = tl.dot(q, k, s)",
    "kept": "last = s",
}
AFTER = {
    "second sum": "extra = tl.dot(small(s + 1).to(tl.float16), k, extra)",
    "unchained": "extra = tl.dot(q, v, extra)",
    "late use": "extra += small(o) + p",
    "second chain": "extra += tl.dot(small(tl.dot(q, v.T) * p).to(tl.float16), k)",
    "transposed": "extra += tl.sum(tl.dot(p.to(tl.float16), p.to(tl.float16).T), 1)[:, None]",
}
#: With one of these, the loop must stay as it is.
OBSTACLES = {
    "store": "tl.store(out + 2 * ROWS * 32 + tile, o)",
    "feedback": "q = small(o).to(tl.float16)",
}


class Chained:
    """`fixed` replaces some of the random choices."""

    def __init__(self, seed, **fixed):
        choose, sample = (rng := random.Random(seed)).choice, rng.sample
        kinds = choose([["host", "own"], ["host", "own", "pointers"], ["pointers", "wrapped"], list(LOADS)])
        drawn = {
            "schedule": choose(["overlap", "overlap", "overlap+producer", "pingpong", "pingpong"]),
            "num_stages": choose([1, 2, 3, 3, 4]),
            "num_warps": choose([4, 4, 8]),
            "rows": choose([64, 128, 128]),
            "k": choose(kinds),
            "v": choose([*kinds, None]),
            "between": sample(list(BETWEEN), choose([0, 0, 1, 2])),
            "after": sample(list(AFTER), choose([0, 0, 1])),
            "obstacle": choose([None] * 12 + list(OBSTACLES)),
            "trips": choose(["0, n, 32"] * 3 + ["(n + 31) // 32 * 32 - 32, -1, -32"]),
            "outer": choose([None, None, "twice", "for _ in range(rounds):", "if rounds > 1:"]),
            "v_first": choose([False, True]),
            "num_ctas": 1,
        }
        vars(self).update(drawn | fixed, seed=seed)
        loop = self.loop()
        nest = {None: loop, "twice": loop * 2}.get(self.outer) or [self.outer, *indented(loop)]
        self.source = HEADER + "\n".join([*indented(nest), FOOTER])

    def loop(self):
        load_v, first_dot = f"v = {LOADS[self.v] if self.v else 'k'}", "s = tl.dot(q, k.T)"
        body = [
            f"k = {LOADS[self.k]}",
            *([load_v, first_dot] if self.v_first else [first_dot, load_v]),
            *(line for name in self.between for line in BETWEEN[name].split("\n")),
            "higher = tl.maximum(peak, tl.max(s, 1))",
            "p, scale = small(s - higher[:, None]), tl.where(higher > peak, -1.0, 1.0)",
            "o = tl.dot(p.to(tl.float16), v, o * scale[:, None])",
            "peak, total = higher, total * scale + tl.sum(p, 1)",
            *(AFTER[name] for name in self.after),
            *([OBSTACLES[self.obstacle]] if self.obstacle else []),
            "moving += 1024",
        ]
        return ["moving = y + block", f"for i in range({self.trips}):", *indented(body)]

    def run(self, kernel, n, options):
        rng = np.random.default_rng(self.seed)
        x, y, z = rng.integers(-1, 2, (3, KEYS, BLOCK)).astype(np.float16)
        host, table = TensorDescriptor.from_tensor(z, [BLOCK, BLOCK]), rng.permutation(KEYS // BLOCK)
        out = np.zeros((3, self.rows, BLOCK), np.float32)
        return out, kernel[(1,)](x, y, host, table, out, n, 2, self.rows, **options)

    def load_kernel(self, folder):
        (path := folder / f"chained{self.seed}.py").write_text(self.source, encoding="utf-8")
        return runpy.run_path(str(path))["kernel"]

    def check(self, folder, monkeypatch, lengths=LENGTHS):
        """The simulator must have been chosen, and must agree with the interpreter. Returns the kernel."""
        return check_against_interpreter(self, self.load_kernel(folder), lengths, monkeypatch)


def check_against_interpreter(generated, kernel, cases, monkeypatch):
    options = {name: getattr(generated, name) for name in ("schedule", "num_stages", "num_warps", "num_ctas")}
    for case in cases:
        simulated, compiled = generated.run(kernel, case, options)
        with monkeypatch.context() as patch:
            patch.setenv("TERRAZZO_INTERPRET", "1")
            np.testing.assert_array_equal(simulated, generated.run(kernel, case, {})[0])
    return compiled


def indented(lines):
    return ["    " + line for line in lines]
