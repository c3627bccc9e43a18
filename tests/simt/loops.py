"""Random loops of loads and products, whose sums are exact, for the pipeliner."""

import random

import numpy as np

_SIZES = (16, 16, 32, 32, 64, 24)


def _factor(pick, name, rows, columns, depth_axis):
    """Lines that load a tile, and the expression for it."""
    swapped = pick.random() < 0.3
    shape, depth_axis = ((columns, rows), 1 - depth_axis) if swapped else ((rows, columns), depth_axis)
    index = [f"tl.arange(0, {shape[0]})[:, None]", f"tl.arange(0, {shape[1]})[None, :]"]
    strides = pick.choice([("stride", "1"), ("stride", "1"), ("1", "stride")])
    moving = pick.choice(["step * 16", "tl.load(TABLE + step) * 16", "walk", "step"])
    index[depth_axis] = f"({index[depth_axis]} + {moving})"
    mask = pick.choice(["", f", {index[depth_axis]} < edge", f", {index[1 - depth_axis]} < edge"])
    other = pick.choice(["", "", ", 2"]) if mask else ""
    offsets = " + ".join(f"{each} * {stride}" for each, stride in zip(index, strides, strict=True))
    line = f"{name.lower()} = tl.load({name} + {offsets}{mask}{other})"
    return line, f"tl.trans({name.lower()})" if swapped else name.lower()


def generate(seed):
    """The body of a kernel, its arguments, and its `num_stages`."""
    pick, random_data = random.Random(seed), np.random.default_rng(seed)
    m, n, k = (pick.choice(_SIZES) for _ in range(3))
    dtype = pick.choice(["float16", "float16", "float32"])
    (load_a, a), (load_b, b) = _factor(pick, "A", m, k, 1), _factor(pick, "B", k, n, 0)
    extras = [
        f"total += tl.sum({a}.to(tl.float32), 1)[:, None]",
        f"total += tl.dot(tl.dot(a2, tl.trans(a2)).to(a2.dtype) * 0 + 1, tl.full(({m}, {n}), 1, a2.dtype))",
        f"total += tl.dot(last, {b})",
        f"tl.store(Y + 4096 + step * 64 + tl.arange(0, {n}), tl.max(total, 0))",
        f"if step % 2 == 0: total += tl.dot({a}.to(tl.{dtype}), {b})",
        "if step % 3 == 1: walk += 16",
        f"total += tl.load(Y + 8192 + step + tl.arange(0, {n}))[None, :]",
    ]
    body = [load_a, load_b, f"a2 = {a}.to(tl.{dtype})", f"total += tl.dot(a2, {b})"]
    body += [*pick.sample(extras, pick.randrange(4)), "walk += 16", "last = a2"]
    bounds = pick.choice(["trips", "trips - 1, -1, -1", "0, trips, 2", "again, trips"])
    hints = pick.choice(["", "", f", num_stages={pick.randint(2, 5)}", ", loop_unroll_factor=2"])
    lines = [
        f"total, last = tl.zeros(({m}, {n}), tl.float32), tl.zeros(({m}, {k}), tl.{dtype})",
        f"for again in {pick.choice(['range(2)', 'tl.static_range(1)'])}:",
        "    walk = 0",
        f"    for step in tl.range({bounds}{hints}):",
        *(f"        {line}" for line in body),
        f"    tl.store(Y + tl.arange(0, {m})[:, None] * 64 + tl.arange(0, {n})[None, :], total)",
    ]
    arguments = {
        "A": random_data.integers(-2, 3, 1 << 16).astype(pick.choice([dtype, dtype, "int8"])),
        "B": random_data.integers(-2, 3, 1 << 16).astype(dtype),
        "Y": np.ones(9000, np.float32),
        "TABLE": random_data.integers(0, 5, 5).astype(np.int32),
        "stride": pick.choice([208, 208, 208, 201]),
        "edge": pick.choice([48, 48, 37]),
        "trips": pick.randrange(6),
    }
    return "\n".join(lines), arguments, pick.randint(2, 4)
