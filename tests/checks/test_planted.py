"""Bugs planted in the kernels of the examples and the benchmarks. Each must be named at the right line.

A bug replaces some text of its kernel's file. The lines that its error must name are given by a piece of each.
"""

# Each bug has one line of its table.
# ruff: noqa: E501

import pathlib
import runpy

import numpy as np
import pytest
from terrazzo.errors import NaNError, RaceError

ROOT = pathlib.Path(__file__).parents[2]
ROWS, WIDTH = 6, 20


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ints(size):
    return np.zeros(size, np.int32)


def rows():
    """Row 2 is constant, and row 3 has large numbers."""
    x = floats(ROWS, WIDTH)
    x[2], x[3] = 0, x[3] * 1000
    return x


def hidden_start():
    """Logits of which the first block is hidden."""
    x = rows()
    x[4, :8] = -1e30
    return x


ADD, SOFTMAX, NORM, MATMUL, ATTENTION = (
    f"examples/{name}.py" for name in ("vector_add", "softmax", "layer_norm", "matmul", "attention")
)
KERNELS, COOPERATING = "benchmarks/kernels.py", "benchmarks/cooperating.py"

#: Each kernel's file, and a launch of it that is given the kernel or else its wrapper.
LAUNCHES = {
    "add": (ADD, lambda f: f(floats(50), floats(50), floats(50), 16)),
    "softmax": (SOFTMAX, lambda f: f(rows(), rows())),
    "layer_norm": (NORM, lambda f: f(rows(), floats(WIDTH), floats(WIDTH), rows())),
    "matmul": (MATMUL, lambda f: f(floats(40, 20), floats(20, 24), floats(40, 24), (16, 16, 16))),
    "attention": (ATTENTION, lambda f: f(*floats(4, 2, 24, 16), True, (16, 16))),
    "swiglu": (KERNELS, lambda k: k[(4,)](rows(), rows(), rows(), 120, 32)),
    "looping_layer_norm": (KERNELS, lambda k: k[(ROWS,)](rows(), *floats(2, WIDTH), rows(), WIDTH, 1e-5, 8)),
    "rms_norm": (KERNELS, lambda k: k[(ROWS,)](rows(), floats(WIDTH), rows(), WIDTH, WIDTH, 1e-5, 32)),
    "norm_backward": (KERNELS, lambda k: k[(3,)](
        rows(), rows(), floats(WIDTH), *floats(2, ROWS), rows(), *floats(2, 3, WIDTH), WIDTH, ROWS, WIDTH, True, 2, 32
    )),
    "cross_entropy": (KERNELS, lambda k: k[(ROWS,)](hidden_start(), ints(ROWS), floats(ROWS), WIDTH, WIDTH, 8)),
    "rope": (KERNELS, lambda k: k[(2,)](floats(64), *floats(2, 8), floats(64), 3, 4, 4)),
    "transpose": (KERNELS, lambda k: k[(1, 3)](rows(), rows(), ROWS, WIDTH, 8)),
    "cumsum": (KERNELS, lambda k: k[(ROWS,)](rows(), rows(), WIDTH, WIDTH, 32)),
    "matvec": (KERNELS, lambda k: k[(2,)](rows(), floats(WIDTH), floats(ROWS), WIDTH, ROWS, WIDTH, 4, 8)),
    "locked_norm_backward": (COOPERATING, lambda k: k[(ROWS,)](
        rows(), rows(), floats(WIDTH), *floats(2, ROWS), rows(), *floats(2, 2, WIDTH), ints(4), WIDTH, 2, 32
    )),
    "split_matmul": (COOPERATING, lambda k: k[(1, 1, 2)](floats(16, 32), floats(32, 16), floats(16, 16), 16, 32, 16)),
    "last_one_sums": (COOPERATING, lambda k: k[(4,)](rows(), floats(4), ints(1), floats(1), 120, 32, 4)),
    "look_back_scan": (COOPERATING, lambda k: k[(4,)](rows(), rows(), *floats(2, 4), ints(4), 120, 32)),
    "histogram": (COOPERATING, lambda k: k[(4,)](np.arange(32, dtype=np.int32) % 8, ints(8), 32, 8)),
}  # fmt: skip

# fmt: off
RACES = [
    ("add", "tl.store(out + i,", "tl.store(out + tl.arange(0, BLOCK),", ["tl.store"]),
    ("add", "tl.store(out + i,", "tl.store(x + i // 2,", ["tl.store"]),
    ("softmax", "tl.sum(weights), inside", "tl.sum(weights), at < 120", ["tl.store"]),
    ("layer_norm", "tl.store(out + at", "tl.store(weight + columns", ["result =", "tl.store"]),
    ("matmul", " & (columns < N)[None, :]", " & (rows < M - 1)[:, None]", ["tl.store"]),
    ("matmul", "rows[:, None] * c_row", "rows[:, None] * c_column", ["tl.store"]),
    ("attention", "mass[:, None], queries[:, None] < length", "mass[:, None], own < 768", ["tl.store"]),
    ("attention", "tl.store(out + own", "tl.store(k + own", ["scores = tl.dot", "tl.store"]),
    ("norm_backward", "weight_sums + group * width + j", "weight_sums + j", ["tl.store(weight_sums"]),
    ("cross_entropy", "tl.store(losses + row,", "tl.store(losses,", ["tl.store(losses"]),
    ("rope", "first * sin, head < heads", "first * sin, head <= heads", ["out + at + HALF"]),
    ("transpose", "out + j * rows + i", "out + j * (rows - 1) + i", ["j * (rows - 1)"]),
    ("locked_norm_backward", "group, 0, 1)", "group, 0, 1, sem='relaxed')", ["if tl.load(locks", "GROUPS + group, 1"]),
    ("locked_norm_backward", "(locks + group, 0)", "(locks + group, 0, sem='relaxed')", ["if tl.load(locks", "GROUPS + group, 1"]),
    ("locked_norm_backward", "tl.atomic_xchg(locks + group, 0)", "tl.store(locks + group, 0)", ["atomic_cas", "tl.store(locks"]),
    ("locked_norm_backward", "    tl.store(bias_sums", "    tl.atomic_xchg(locks + group, 0)\n    tl.store(bias_sums", ["tl.store(bias_sums", "bias_sum +="]),
    ("locked_norm_backward", "group * width + j", "j", ["tl.store(weight_sums"]),
    ("split_matmul", "tl.atomic_add(c + i * N + j, total)", "tl.store(c + i * N + j, total)", ["tl.store(c"]),
    ("split_matmul", "    tl.atomic_add(c", "    tl.store(c + i * N + j, 0, tl.program_id(2) == 0)\n    tl.atomic_add(c", ["tl.store(c", "tl.atomic_add(c"]),
    ("last_one_sums", "(arrivals, 1) ==", "(arrivals, 1, sem='release') ==", ["tl.store(partial", "tl.store(out, tl.sum"]),
    ("last_one_sums", "== count - 1", "== count - 2", ["tl.store(partial", "tl.store(out, tl.sum"]),
    ("last_one_sums", "(arrivals, 1) == count - 1", "(arrivals, 1) >= 0 and program == count - 1", ["tl.store(partial", "tl.store(out, tl.sum"]),
    ("look_back_scan", "sem=\"acquire\"", "sem='relaxed'", ["tl.store(prefixes", "tl.load(prefixes"]),
    ("look_back_scan", "1, sem=\"release\")", "2, sem='release')", ["tl.store(prefixes", "tl.load(prefixes"]),
    ("look_back_scan", "1, sem=\"release\")", "1, sem='relaxed')", ["tl.store(totals", "tl.load(totals"]),
    ("histogram", "tl.atomic_add(counts + tl.load(keys + i, i < n), 1,", "count = counts + tl.load(keys + i)\n    old = tl.load(count)\n    tl.store(count, old + 1,", ["old =", "tl.store(count"]),
]

NANS = [
    ("softmax", "logits - tl.max(logits)", "logits", "weights / tl.sum"),
    ("softmax", "tl.max(logits)", "tl.min(logits)", "weights = tl.exp"),
    ("softmax", 'other=-float("inf")', 'other=float("inf")', "weights = tl.exp"),
    ("softmax", "weights / tl.sum(weights)", "tl.sum(weights * logits)", "weights * logits"),
    ("softmax", "weights / tl.sum(weights)", "weights * tl.log(weights)", "tl.log(weights)"),
    ("layer_norm", " + epsilon)\n", ")\n", "result ="),
    ("layer_norm", "width + epsilon)", "width - epsilon)", "tl.rsqrt"),
    ("layer_norm", "tl.sum(centred * centred)", "tl.sum(centred * centred * centred)", "tl.rsqrt"),
    ("layer_norm", "(x + at, inside)", "(x + at, inside, -float('inf'))", "result ="),
    ("matmul", "tl.load(a, inside[None, :])", "tl.load(a, inside[None, :], float('inf'))", "tl.dot"),
    ("attention", "keys[None, :] <= queries", "keys[None, :] < queries", "weights, fade ="),
    ("attention", "tl.where(visible, scores, -float(\"inf\"))", "scores + ~visible * -float('inf')", "~visible"),
    ("attention", "tl.maximum(peak, tl.max", "tl.minimum(peak, tl.max", "weights, fade ="),
    ("attention", "tl.exp(peak - new_peak)", "tl.exp(new_peak - peak)", "peak, mass = new_peak"),
    ("swiglu", "g * tl.sigmoid(g)", "g * tl.exp(g) / (1 + tl.exp(g))", "tl.exp(g)"),
    ("looping_layer_norm", "squares += centred * centred", "squares -= centred * centred", "tl.sum(squares)"),
    ("rms_norm", "row * row) / width + epsilon", "row * row) / width", "row * scale"),
    ("rms_norm", "tl.rsqrt(tl.sum(row * row) / width + epsilon)", "tl.sum(row) / tl.sum(tl.abs(row))", "tl.abs(row)"),
    ("norm_backward", "scale, gradient = tl.load(scales + row),", "scale, gradient = tl.rsqrt(tl.load(scales + row)),", "tl.rsqrt(tl.load"),
    ("cross_entropy", "        new_peak =", "        block = block.to(tl.float16)\n        new_peak =", "mass = mass *"),
    ("cross_entropy", "peak + tl.log(mass)", "tl.log(mass - peak)", "tl.log(mass"),
    ("cumsum", "tl.cumsum(tl.load(x + at, j < width), 0)", "tl.cumsum(tl.load(x + at, j < width).to(tl.float16) * 6e4, 0)", "tl.cumsum"),
    ("matvec", "tile * tl.load(vector + j, j < width)", "tile / tl.load(vector + j, j < width)", "tile / tl.load"),
]
# fmt: on


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """`launch(name, old, new)` runs a kernel with the first `old` from its definition on replaced by `new`."""
    for variable in ("TERRAZZO_CHECK", "TERRAZZO_CHECK_RACES", "TERRAZZO_CHECK_NANS"):
        monkeypatch.setenv(variable, "1")

    def launch(name, old="", new=""):
        file, call = LAUNCHES[name]
        text = (ROOT / file).read_text("utf-8")
        start = text.index(f"def {name}")
        assert old in text[start:]
        (path := tmp_path / "planted.py").write_text(
            text[:start] + text[start:].replace(old, new, 1), "utf-8"
        )
        call(runpy.run_path(str(path))[name])

    return launch


def line_at(span):
    return pathlib.Path(span.file).read_text("utf-8").splitlines()[span.line - 1]


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_kernels_are_clean(launch, monkeypatch, name):
    monkeypatch.setenv(
        "TERRAZZO_INTERPRET", str(int(name not in ("attention", "look_back_scan")))
    )  # is quicker
    launch(name)


@pytest.mark.parametrize(("name", "old", "new", "pieces"), RACES, ids=[bug[0] for bug in RACES])
def test_races(launch, monkeypatch, name, old, new, pieces):
    monkeypatch.setenv("TERRAZZO_CHECK", "0")
    monkeypatch.setenv("TERRAZZO_CHECK_NANS", "0")
    with pytest.raises(RaceError) as raised:
        launch(name, old, new)
    lines = {line_at(raised.value.span), line_at(raised.value.other_span)}
    assert len(lines) == len(pieces) and all(any(piece in line for line in lines) for piece in pieces), lines


@pytest.mark.parametrize(("name", "old", "new", "piece"), NANS, ids=[bug[0] for bug in NANS])
def test_nans(launch, monkeypatch, name, old, new, piece):
    monkeypatch.setenv("TERRAZZO_CHECK", "0")
    monkeypatch.setenv("TERRAZZO_CHECK_RACES", "0")
    with pytest.raises(NaNError, match="makes it in") as raised:
        launch(name, old, new)
    assert piece in line_at(raised.value.span)
