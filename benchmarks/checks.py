"""What the checks for races and NaNs cost, in time over that of the plain launch, and in memory.

python benchmarks/checks.py [--side 1024] [--threads 2] [workload ...]

Each workload has about `side` squared elements. Memory is the most that the checks allocate for one launch.
"""

import argparse
import math
import sys
import timeit
from pathlib import Path
from unittest import mock

import cooperating
import kernels
import numpy as np
from terrazzo import cdiv, knobs, next_power_of_2
from terrazzo.runtime.checks import monitor

sys.path.append(str(Path(__file__).parents[1] / "examples"))

CHECKS = {
    "races": ["check_races"],
    "NaNs": ["check_nans"],
    "all three": ["check", "check_races", "check_nans"],
}
ROUNDS = 15


def workloads(n):
    import attention
    import matmul
    import softmax
    import vector_add

    rng, size, block = np.random.default_rng(0), n * n, next_power_of_2(n)
    a, b, out, own = rng.standard_normal((4, n, n), np.float32)
    spoiled = np.where(rng.random((n, n)) < 0.01, np.nan, a)
    heads, sums = rng.standard_normal((4, 2, n, 64), np.float32), np.zeros((2, 64, n), np.float32)
    sources, targets = (rng.permutation(size).astype(np.int32) for _ in range(2))
    keys, order, blocks = sources % 256, np.empty(size, np.int32), cdiv(size, 1024)
    starts = (np.cumsum(counts := np.bincount(keys)) - counts).astype(np.int32)
    turns = np.full(size, 0.5**0.5, np.float32)
    huge, far = np.zeros(1 << 28, np.float32), np.arange(1024, dtype=np.int32) << 18

    def zeros(count):
        return np.zeros(count, np.int32)

    return {
        "add": lambda: vector_add.add(a.ravel(), b.ravel(), out.ravel()),
        "add in place": lambda: vector_add.add(flat := own.ravel(), b.ravel(), flat),
        "rope in place": lambda: kernels.rope[(size // 4096,)](own, turns, turns, own, 32, 32, 64),
        "interleave": lambda: cooperating.interleave[(blocks // 2,)](a, b, out, 1024),
        "redundant stores": lambda: cooperating.scale_rows[(n,)](a, b, out, own, n, block),
        "softmax": lambda: softmax.softmax(a, out),
        "softmax of NaNs": lambda: softmax.softmax(spoiled, out),
        "layer norm backward": lambda: cooperating.locked_norm_backward[(n,)](
            a, b, a[0], a[1], a[2], out, *sums, zeros(128), n, 64, block
        ),
        "matmul": lambda: matmul.matmul(a, b, out),
        "attention": lambda: attention.attention(*heads),
        "transpose": lambda: kernels.transpose[(cdiv(n, 32),) * 2](a, out, n, n, 32),
        "gather and scatter": lambda: cooperating.permute[(blocks,)](a, sources, targets, out, size, 1024),
        "histogram": lambda: cooperating.histogram[(blocks,)](keys, zeros(256), size, 1024),
        "bucket sort": lambda: cooperating.bucket_sort[(blocks,)](keys, starts.copy(), order, size, 1024),
        "last one sums": lambda: cooperating.last_one_sums[(blocks,)](
            a, own, zeros(1), out, size, 1024, next_power_of_2(blocks)
        ),
        "look-back scan": lambda: cooperating.look_back_scan[(blocks,)](
            a, out, *np.empty((2, blocks), np.float32), zeros(blocks), size, 1024
        ),
        "1,024 stores into 1 GB": lambda: cooperating.permute[(8,)](a, sources, far, huge, 1024, 128),
    }


def peak_megabytes(launch):
    """The monitor's buffers only grow during a launch, and are empty before it if it keeps none."""
    with mock.patch.object(monitor, "_MOST_BYTES_KEPT", 0):
        launch()
    with mock.patch.object(monitor, "_MOST_BYTES_KEPT", math.inf):
        launch()
    return sum(each.arena.capacity + each.journal.capacity for each in monitor._idle) / 1e6


def measure(launch, checks):
    """The least seconds that a launch takes, and its megabytes."""
    with knobs.runtime.scope():
        for name in checks:
            setattr(knobs.runtime, name, True)
        return min(timeit.repeat(launch, number=1, repeat=ROUNDS)), peak_megabytes(launch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help="by default all")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2, help="of the plain launch")
    options = parser.parse_args()
    knobs.runtime.num_threads = options.threads
    print(f"{'':<24}{'plain':>10}" + "".join(f"{name:>20}" for name in CHECKS))
    for name, launch in workloads(options.side).items():
        if name in (options.workloads or [name]):
            plain, _ = measure(launch, [])
            figures = (measure(launch, checks) for checks in CHECKS.values())
            cells = "".join(f"{seconds / plain:10.1f}x{megabytes:6.1f} MB" for seconds, megabytes in figures)
            print(f"{name:<24}{plain * 1e3:7.2f} ms{cells}", flush=True)


if __name__ == "__main__":
    main()
