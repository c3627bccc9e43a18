"""What long use and large kernels cost: memory that grows, compile time that scales, and checked mode.

python benchmarks/endurance.py [launches] [kernels] [scaling] [checked] [--fraction 0.01]
"""

import argparse
import gc
import linecache
import mmap
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs

sys.path.append(str(Path(__file__).parents[1] / "examples"))

MB = 1e6
#: Each is repeated, with `{k}` counting the copies.
STATEMENTS = {
    "arithmetic": "v = v * v + {k}",
    "loads and stores": "tl.store(x + {k} * n + i, tl.load(x + {k} * n + i + 1, i < n) + v, i < n)",
    "reductions": "v += tl.sum(v * {k})",
    "branches": "if n > {k}:\n    v = v * v + {k}",
    "loops": "for j in range(n):\n    v += tl.load(x + j * {k} + i)",
    "variables": "v{k} = tl.load(x + {k})\nif v{k} > 0:\n    v += v{k}",
}


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def report(what, figure, unit, limit):
    print(f"{what:<48}{figure:9.2f} {unit:<3} {'within' if figure <= limit else 'OVER'} {limit}", flush=True)


def growth(action, count):
    """Megabytes that `count` calls add, after enough calls to load all that is loaded once."""
    for number in range(-min(count // 20, 1000) - 2, 0):
        action(number)
    before = resident_bytes()
    for number in range(count):
        action(number)
    return (resident_bytes() - before) / MB


def new_kernel(statements):
    body = ["i = tl.arange(0, 64)", "v = tl.load(x + i)", *statements, "tl.store(x + i, v)"]
    text = "def kernel(x, n):\n" + textwrap.indent("\n".join(body), "    ") + "\n"
    linecache.cache["<endurance>"] = len(text), None, text.splitlines(keepends=True), "<endurance>"
    exec(compile(text, "<endurance>", "exec"), scope := {"tl": tl, "__name__": __name__})
    return terrazzo.jit(scope["kernel"])


def launches(fraction):
    count, kernel = int(1e6 * fraction), new_kernel(["v += n"])

    def launch(number):
        kernel[(1 + number % 3,)](np.zeros(64, np.float32), number)

    report(f"{count:,} launches", growth(launch, count), "MB", 1)
    kernel.add_pre_run_hook(lambda *args: None)
    report(f"{count:,} launches that stay in Python", growth(launch, count), "MB", 1)


def kernels(fraction):
    count, x = max(int(1000 * fraction), 1), np.zeros(64, np.float32)

    def compile_and_drop(number):
        new_kernel([f"v = tl.exp(v - tl.max(v)) + {number}"])[(1,)](x, 2)

    report(f"{count:,} kernels compiled, run and dropped", growth(compile_and_drop, count), "MB", 50)


def compile_time(statement, copies):
    kernel = new_kernel(statement.format(k=k) for k in range(copies))
    with knobs.compilation.scope():
        knobs.compilation.always_compile = True
        start = time.process_time()
        kernel.warmup(np.float32, 2, grid=(1,))
        return time.process_time() - start


def scaling(fraction):
    copies = max(int(30 * fraction), 1)
    for name, statement in STATEMENTS.items():
        short, long = (min(compile_time(statement, n) for _ in range(3)) for n in (copies, 10 * copies))
        report(f"compiling {10 * copies} {name}, over {copies}", long / short, "x", 15)


@terrazzo.jit
def take(x, indices, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + tl.load(indices + i)))


@terrazzo.jit
def embed(table, tokens, out, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    rows = tl.load(table + tl.load(tokens + i)[:, None] * width + j, j < width)
    tl.store(out + i[:, None] * width + j, rows, j < width)


def workloads(n):
    import attention
    import layer_norm
    import matmul
    import softmax
    import vector_add

    rng = np.random.default_rng(0)
    a, b, out = rng.standard_normal((3, n, n), np.float32)
    heads = rng.standard_normal((4, 2, n, 64), np.float32)
    indices = rng.integers(0, n, n * n, np.int32)
    return {
        "vector add": lambda: vector_add.add(a.ravel(), b.ravel(), out.ravel()),
        "softmax": lambda: softmax.softmax(a, out),
        "layer norm": lambda: layer_norm.layer_norm(a, b[0], b[1], out),
        "matmul": lambda: matmul.matmul(a, b, out),
        "attention": lambda: attention.attention(*heads),
        "gather": lambda: take[(n * n // 1024,)](a, indices, out, 1024),
        "embedding": lambda: embed[(n // 8,)](a, indices, out, n, 8, n),
    }


def run_time(launch, check):
    with knobs.runtime.scope():
        knobs.runtime.check = check
        launch()
        times = []
        for _ in range(9):
            start = time.perf_counter()
            launch()
            times.append(time.perf_counter() - start)
    return min(times)


def checked(fraction):
    for name, launch in workloads(max(int(32 * fraction), 1) * 32).items():
        report(f"checked {name}, over unchecked", run_time(launch, True) / run_time(launch, False), "x", 3)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (launches, kernels, scaling, checked)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--fraction", type=float, default=1.0, help="of the full counts and sizes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TERRAZZO_CACHE_DIR"]:
        for name in arguments.parts or parts:
            parts[name](arguments.fraction)
