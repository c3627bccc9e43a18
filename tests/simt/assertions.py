"""Random kernels in which an assertion fails just before a load that would leave its array."""

import random

import numpy as np


def generate(seed):
    """The body of a kernel, its arguments, and its `num_stages`."""
    pick = random.Random(seed)
    size, trips = pick.choice((128, 256, 512)), pick.randint(2, 4)
    # Each thread tests one index and follows another's, so only the barrier can hold it back.
    followed = pick.choice(["at", f"tl.load(TABLE + step * {size} + ({size - 1} - i))"])
    lines = [
        f"i, total = tl.arange(0, {size}), tl.zeros(({size},), tl.float32)",
        f"for step in tl.range(trips, num_stages={pick.randint(1, 3)}):",
        f"    at = tl.load(TABLE + step * {size} + i)",
        "    tl.device_assert(at < 64)",
        f"    total += tl.load(X + {followed})",
        "tl.store(X + 64 + i, total)",
    ]
    table = np.random.default_rng(seed).integers(0, 64, (trips, size)).astype(np.int32)
    table[-1, pick.randrange(size)] = 1 << 28
    return "\n".join(lines), {"X": np.ones(64 + size, np.float32), "TABLE": table, "trips": trips}, 1
