"""The core's generated loops and accesses on gfx950, against the interpreter. SIMT_SEEDS=N runs N of each."""

import os
import random

import numpy as np
import pytest

from ..simt import divisions, loops, orders, paper, recurrences, reuses


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMT_SEEDS", "1"))))
@pytest.mark.parametrize(
    "generator", [loops, recurrences, reuses, orders, divisions], ids=lambda x: x.__name__.split(".")[-1]
)
def test_memory_is_left_as_the_interpreter_leaves_it(simulate, monkeypatch, generator, seed):
    (code, arguments, stages), pick = generator.generate(seed), random.Random(seed).choice
    expected, actual = paper.copies_of(arguments), paper.copies_of(arguments)
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    paper.kernel_of(code, arguments)[(1,)](**expected)
    simulate("gfx950")
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")
    options = {"num_warps": pick([1, 1, 2, 4, 8]), "schedule": pick(["", "pingpong"])}
    paper.kernel_of(code, arguments)[(1,)](**actual, **options, num_stages=stages)
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], f"{name} in\n{code}")
