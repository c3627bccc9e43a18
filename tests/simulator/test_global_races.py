"""Races in global memory between the threads of a program, in kernels whose barriers were taken out."""

import numpy as np
import pytest
from terrazzo import simulator
from terrazzo.ir import ops
from terrazzo.ir.nodes import all_blocks

from ..simt import paper


def run(code, barriers):
    """`Y` is `X` under another name."""
    x = np.arange(1024, dtype=np.int32)
    function = paper.build(f"i = tl.arange(0, 256)\n{code}", {"X": x, "Y": x})
    program = paper.lower(function, paper.chip("narrow"))
    for block in () if barriers else all_blocks(program.function.body):
        block.ops = [op for op in block.ops if op.kind is not ops.barrier]
    extent = x.ctypes.data, x.ctypes.data + x.nbytes
    paper.launcher(program)((2, 1, 1), 0, [x.ctypes.data] * 2, [extent] * 2)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "tl.store(X + i, 1)\ntl.store(X + 512 + i, tl.load(Y + 255 - i))",
            r"reads .* wrote at <paper \d+>:3",
        ),
        ("tl.store(X + i, tl.load(Y + 1 + i))", "writes .* read"),
        ("tl.store(X + i, 1)\ntl.store(Y + 255 - i, 2)", "writes .* wrote"),
        ("tl.store(X + i, 1)\ntl.store(Y.to(tl.pointer_type(tl.int8)) + 801, 2)", "writes .* wrote"),
        ("for k in range(2):\n    tl.store(X + 16 * k + i, k)", "writes .* wrote"),
        ("tl.atomic_add(X + i, 1)\ntl.atomic_xchg(Y + 255 - i, 2)", "updates .* updated"),
        ("tl.store(X + i, 1)\ntl.atomic_add(Y + 255 - i, 2)", "updates .* wrote"),
    ],
)
def test_a_missing_barrier_is_reported(code, message):
    run(code, barriers=True)
    with pytest.raises(simulator.RaceError, match=f"race in global memory: thread \\d+ {message}"):
        run(code, barriers=False)


@pytest.mark.parametrize(
    "code",
    [
        "tl.store(X + i, tl.load(Y + i) + 1)",
        "tl.store(X + 512 + i, tl.load(X + i) + tl.load(Y + 255 - i))",
        "tl.store(X + i, 7)\ntl.store(Y + 255 - i, 7)",
        "tl.store(X + i % 3, i)",
        "tl.atomic_add(X + i % 3, i)",
    ],
)
def test_what_needs_no_barrier_is_not(code):
    run(code, barriers=False)
