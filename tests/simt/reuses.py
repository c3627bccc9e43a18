"""Random loops whose tiles have several uses: as factors, transposed, beside products, and in stores."""

import random

import numpy as np


def generate(seed, size=32):
    """The body of a kernel, its arguments, and its `num_stages`. Tiles are squares of this size."""
    pick, area, tiles = random.Random(seed), size * size, ["fixed"]

    def at(name):
        return f"{name} + step * {area} + {pick.choice(['rows', 'rows', 'columns'])}"

    def tile():
        return pick.choice(["{}", "{}", "tl.trans({})"]).format(pick.choice(tiles))

    def made():
        mask = pick.choice(["", "", ", i[:, None] < edge", ", i[None, :] < edge, 1"])
        return pick.choice(
            [
                *[f"tl.load({at(pick.choice('AB'))}{mask})"] * 3,
                f"(tl.load({at('A')}{mask}) - {tile()})",
                "(total.to(tl.int32) & 1).to(tl.float16)",
            ]
        )

    def use():
        vector = f"tl.load(Scales + (step * {size} + i) * {pick.choice([1, 2])}, i < edge)"
        return pick.choice(
            [
                *[f"total = tl.dot({tile()}, {tile()}, total)"] * 3,
                f"total += {tile()}",
                f"total -= {vector}{pick.choice(['[None, :]', '[None, :]', '[:, None]'])}",
                f"tl.store({at('H')}, {tile()})",
            ]
        )

    body = []
    for name in "abcd"[: pick.randint(2, 4)]:
        body.append(f"{name} = {made()}")
        tiles.append(name)
        body += [use() for _ in range(pick.randint(0, 3))]
    lines = [
        f"i, total = tl.arange(0, {size}), tl.zeros(({size}, {size}), tl.float32)",
        f"rows, columns = i[:, None] * {size} + i[None, :], i[:, None] + i[None, :] * {size}",
        "fixed = tl.load(B + rows)",
        f"for step in tl.range({pick.choice(['trips', 'trips', 'trips - 1, -1, -1'])}):",
        *(f"    {line}" for line in [*body, f"total = tl.dot({tile()}, {tile()}, total)"]),
        f"tl.store(Y + rows, tl.dot(fixed, tl.trans(fixed), total) + {pick.choice(['fixed', '0'])})",
    ]
    numbers = np.random.default_rng(seed)
    memory = numbers.integers(-2, 3, 18 * area).astype(np.float16)
    starts = {"A": area, "B": 7 * area, "H": area * pick.choice([0, 1, 2, 7, 13, 13, 13])}
    arguments = {name: memory[start : start + 4 * area] for name, start in starts.items()}
    arguments |= {"Y": np.zeros(area, np.float32), "Scales": numbers.integers(0, 9, 8 * size).astype("f")}
    return "\n".join(lines), arguments | {"edge": 16, "trips": pick.choice([0, 2, 4, 4])}, pick.randint(1, 4)
