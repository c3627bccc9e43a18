"""Generated kernels, given views of shared storages, leave the same memory compiled and in eager mode."""

import dataclasses
import importlib.util
import random

import numpy as np
import pytest
import torch

from tests.differential.cases import REACH, Pointer
from tests.differential.compare import examine
from tests.differential.kernels import generate

ALIASED = importlib.util.find_spec("triton") is not None
FIRST = 100 * ALIASED

#: Each is a tensor that starts at `memory[at]`. The kernel reaches far beyond it, in both directions.
VIEWS = [
    lambda memory, at: memory[at:],
    lambda memory, at: memory[at],
    lambda memory, at: memory[at : at + 12 : 3].detach(),
    lambda memory, at: memory[at : at + 1].expand(3, 5),
    lambda memory, at: memory[at : at + 12].view(3, 4).t()[:2],
    lambda memory, at: memory.view(torch.uint8)[at * memory.element_size() :][:16].view(memory.dtype),
    lambda memory, at: memory.split([at, 2, len(memory) - at - 2])[1],
]


def storages(case):
    types = {each.buffer: each.dtype for each in case.arguments.values() if isinstance(each, Pointer)}
    return {
        number: torch.from_numpy(array.view(np.uint8).copy()).view(getattr(torch, types[number])).clone()
        for number, array in case.memory()[0].items()
    }


def program(case, compile):
    """A function that launches the kernel on some storages, and gives their bytes.

    Each storage is an input, an intermediate, or outside the graph with views of it for inputs.
    """
    rng, kernel = random.Random(case.seed), case.kernel()
    pointers = {name: each for name, each in case.arguments.items() if isinstance(each, Pointer)}
    numbers = {name: each for name, each in case.arguments.items() if name not in pointers}
    roles = {each.buffer: rng.choice(["input", "intermediate", "outside"]) for each in pointers.values()}
    # PyTorch itself refuses to write inputs that overlap themselves, or each other in most of these ways.
    views = {
        name: rng.choice(VIEWS[: 2 if roles[each.buffer] == "outside" else None])
        for name, each in pointers.items()
    }
    places = {name: (views[name], each.buffer, REACH + each.offset) for name, each in pointers.items()}

    @compile
    def launch(memory, given):
        memory = {at: each.clone() if roles[at] == "intermediate" else each for at, each in memory.items()}
        made = {
            name: view(memory[buffer], at) for name, (view, buffer, at) in places.items() if name not in given
        }
        kernel[(1,)](**numbers, **given, **made)
        return {at: each.clone() for at, each in memory.items()}

    def run(memory):
        inside = {at: each for at, each in memory.items() if roles[at] != "outside"}
        given = {
            name: view(memory[buffer], at)
            for name, (view, buffer, at) in places.items()
            if buffer not in inside
        }
        return [*memory.values(), *launch(inside, given).values()]

    return run


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("aot_eager", range(FIRST, FIRST + 6)),
        pytest.param("aot_eager", range(FIRST + 6, FIRST + 60), marks=pytest.mark.thorough),
        pytest.param("inductor", range(FIRST + 60, FIRST + 70), marks=pytest.mark.thorough),
    ],
)
def test_generated_kernels_leave_the_same_memory(backend, seeds):
    cases = [dataclasses.replace(generate(seed), programs=1) for seed in seeds]
    valid = [case for case in cases if examine(case, {}, only=["the reference"]).outcome == "agreed"]
    assert len(valid) >= len(cases) // 2
    for case in valid:
        torch._dynamo.reset()
        expected = program(case, lambda function: function)(storages(case))
        actual = program(case, torch.compile(backend=backend, fullgraph=True))(storages(case))
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text, case=case: f"{text}\n{case}"
        )
