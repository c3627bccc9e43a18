"""Generated kernels, given views of shared storages, leave the same memory compiled and in eager mode."""

import dataclasses
import importlib.util
import random

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
import torch

from tests.differential.cases import REACH, Pointer
from tests.differential.compare import examine
from tests.differential.kernels import generate

ALIASED = importlib.util.find_spec("triton") is not None
FIRST = 100 * ALIASED

trials = pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("aot_eager", range(FIRST, FIRST + 4)),
        pytest.param("aot_eager", range(FIRST + 4, FIRST + 60), marks=pytest.mark.thorough),
        pytest.param("inductor", range(FIRST + 60, FIRST + 70), marks=pytest.mark.thorough),
    ],
)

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


@trials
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


@terrazzo.jit
def mix(source, target, start, n):
    for i in range(start, start + n):
        tl.store(target + i, (tl.load(target + i) * 3 + tl.load(source + i)) % 17)


STARTS = [
    "{}[1]",
    "{}[1, 2:3]",
    "{}.t()[1, 1:]",
    "{}[1:].detach()",
    "{}[1, :1].expand(2, 2)",
    "{}.unbind()[1]",
]
VALUES = [
    "{} + 1",
    "{}.clone()",
    "{}.t() * 2",
    "{}.t().contiguous()",
    "{} - {}",
    "torch.ones(6, 6)",
    "torch.cat([{}, {}])[3:9].clone()",
]
UPDATES = [
    "{}.add_(1)",
    "{}[2].mul_(2)",
    "{}[:, 1].zero_()",
    "{0}.masked_fill_({0} > 8, 1)",
    "{}.copy_({} + 1)",
]


def statements(seed):
    """A function of two matrices that mixes launches with torch's operators, and its source."""
    rng, names, lines = random.Random(seed), ["a", "b"], []

    def fill(templates):
        return rng.choice(templates).format(rng.choice(names), rng.choice(names))

    for _ in range(rng.randint(4, 10)):
        kind = rng.choice(["value", "value", "update", "launch", "launch"])
        if kind == "value":
            lines.append(f"v{len(names)} = {fill(VALUES)}")
            names.append(f"v{len(names)}")
        else:
            launch = f"mix[(1,)]({fill(STARTS)}, {fill(STARTS)}, {rng.randint(-1, 3)}, {rng.randint(1, 20)})"
            lines.append(launch if kind == "launch" else fill(UPDATES))
    results = ", ".join(rng.choice(["{}", "{} * 2"]).format(name) for name in rng.sample(names, 2))
    source = "\n    ".join(["def function(a, b):", *lines, f"return {results}"])
    exec(source, scope := {"torch": torch, "mix": mix})
    return scope["function"], source


def outcome(function, seed):
    """The matrices are separate for some seeds, and parts of one tensor for the others."""
    memory = torch.arange(108.0).view(3, 6, 6) % 13
    inputs = [memory[0].clone(), memory[1].t().clone()] if seed % 2 else [memory[1], memory[2]]
    return function(*inputs), inputs, memory


@trials
def test_launches_among_operators_leave_the_same_memory(backend, seeds):
    for seed in seeds:
        torch._dynamo.reset()
        function, source = statements(seed)
        actual = outcome(torch.compile(function, backend=backend, fullgraph=True), seed)
        torch.testing.assert_close(actual, outcome(function, seed), rtol=0, atol=0, msg=source)
