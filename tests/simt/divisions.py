"""Random accesses through `%` and `//`, with dividends that are negative or wrap, and divisors of zero."""

import random

import numpy as np

_REACH = 1 << 12


def _index(pick, size):
    """Small numbers, mostly in runs of neighbours."""
    start = pick.choice(["start", "start", "start * 4", "(start + k * 64)", "0"])
    x = f"({start} + tl.arange(0, {size}))" + pick.choice(["", "", ".to(tl.int64)"])
    n = pick.choice(["n", "n", "32", "48", "(n - 32)"])
    forms = [f"{x} % {n}", f"{x} % {n}", f"{x} // {n} % 8 * 64 + {x} % {n}", f"{x} % (4 * {n}) % {n}"]
    forms += [f"{x}.to(tl.uint32) % (n & 112).to(tl.uint32)"]
    forms += [f"tl.where(start > 0, {x} % {n}, {x} & 63)", f"{x} // {n} % 2 * 16 + tl.arange(0, {size})"]
    return f"({pick.choice(forms)}).to(tl.int32)"


def generate(seed):
    """The body of a kernel, its arguments, and its `num_stages`."""
    pick = random.Random(seed)
    dtype = pick.choice(["int8", "float16", "float16", "float32", "int64"])
    rows, columns = pick.choice([(1, 2048), (32, 64), (64, 32), (16, 128)])
    row = pick.choice(
        [f"tl.arange(0, {rows})", f"(tl.load(Rows + tl.arange(0, {rows})))", f"({_index(pick, rows)} & 7)"]
    )
    mask = pick.choice(["None", "None", "(j < edge)[None, :]", "(j // 16 != 1)[None, :]"])
    lines = [
        f"j = {_index(pick, columns)}",
        f"offsets, mask = {_REACH} + {row}[:, None] * 64 + j[None, :], {mask}",
        "x = tl.load(X + offsets" + (")" if mask == "None" else f", mask, {pick.choice([0, 0, 5])})"),
    ]
    uses = ["total += x", "tl.store(Y + offsets, x, mask)"]
    if dtype == "float16" and rows > 1:
        uses += [f"total += tl.dot(tl.full(({rows}, {rows}), 1, x.dtype), x).to(x.dtype)"] * 2
    header = pick.choice(["tl.static_range(1)", "range(trips)", "tl.range(trips, num_stages=3)"])
    code = [
        f"total = tl.zeros(({rows}, {columns}), tl.{dtype})",
        f"for k in {header}:",
        *(f"    {line}" for line in [*lines, pick.choice(uses)]),
        f"tl.store(Out + tl.arange(0, {rows * columns}).reshape({rows}, {columns}), total)",
    ]
    data = np.random.default_rng(seed)
    arguments = {name: data.integers(-3, 4, 4 * _REACH).astype(dtype) for name in ("X", "Y", "Out")}
    arguments["Rows"] = data.integers(0, 32, 64).astype(np.int32)
    arguments["start"] = pick.choice([-16, -64, -1024, 64, (1 << 31) - 16, (1 << 29) - 16])
    arguments |= {"n": pick.choice([0, 0, 32, 48, -32, 256]), "edge": pick.choice([16, 21]), "trips": 3}
    return "\n".join(code), arguments, pick.randint(1, 3)
