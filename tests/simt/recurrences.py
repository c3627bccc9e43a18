"""Random loops that store between their loads and products, through an argument that may overlap theirs."""

import random

import numpy as np


def generate(seed, size=32):
    """The body of a kernel, its arguments, and its `num_stages`. Tiles are squares of this size."""
    pick, area = random.Random(seed), size * size

    def at(name, step="step"):
        return f"{name} + {step} * {area} + {pick.choice(['rows', 'rows', 'columns'])}"

    def load(tile, name):
        mask = pick.choice(["", "", ", i[:, None] < edge", ", i[None, :] < tl.load(Edges + step)"])
        return f"{tile} = tl.load({at(name)}{mask}){pick.choice(['', '', ' * 2'])}"

    def store():
        guard = pick.choice(["", "", "if step % 2 == 0: "])
        return f"{guard}tl.store({at('H')}, (total.to(tl.int32) + step & 3).to(tl.float16))"

    body = [load("a", "A"), load("b", "B"), "total = tl.dot(a, b, total)"]
    if pick.random() < 0.5:
        body += [load("c", pick.choice("AB")), f"total = tl.dot(c, {pick.choice('ab')}, total)"]
    for _ in range(pick.randint(1, 2)):
        body.insert(pick.randint(0, len(body)), store())
    lines = [
        f"i, total = tl.arange(0, {size}), tl.zeros(({size}, {size}), tl.float32)",
        f"rows, columns = i[:, None] * {size} + i[None, :], i[:, None] + i[None, :] * {size}",
        f"for step in tl.range({pick.choice(['trips', 'trips', 'trips - 1, -1, -1'])}):",
        *(f"    {line}" for line in body),
        "tl.store(Y + rows, total)",
    ]
    memory = np.random.default_rng(seed).integers(-2, 3, 18 * area).astype(np.float16)
    starts = {"A": area, "B": 7 * area, "H": area * pick.choice([0, 1, 1, 2, 7, 7, 8, 13])}
    arguments = {name: memory[start : start + 5 * area] for name, start in starts.items()}
    arguments |= {"Y": np.zeros(area, np.float32), "Edges": np.int32([16, 32, 0, 48, 16])}
    return "\n".join(lines), arguments | {"edge": 16, "trips": pick.choice([2, 5])}, pick.randint(2, 4)
