"""Generated kernels leave the same memory from a bundle and as compiled kernels as under `@jit`."""

import random
from dataclasses import replace

import pytest
from terrazzo import aot, knobs

from ..differential.cases import REACH, Pointer
from ..differential.compare import examine_each
from ..differential.kernels import generate

pytestmark = pytest.mark.needs("fork")


def memory_after(kernel, case, keywords):
    """The last `keywords` arguments go by name, in reverse."""
    buffers, _, _ = case.memory()
    given = [
        (name, buffers[each.buffer][REACH + each.offset :] if isinstance(each, Pointer) else each)
        for name, each in case.arguments.items()
    ]
    split = len(given) - keywords
    compiled = kernel[(case.programs,)](*[value for _, value in given[:split]], **dict(given[split:][::-1]))
    return compiled, {number: buffer.tobytes() for number, buffer in buffers.items()}


def shifted(case):
    """With every pointer one element lower, which is another specialisation."""
    pointers = {name: each for name, each in case.arguments.items() if isinstance(each, Pointer)}
    moved = {name: replace(each, offset=each.offset - 1) for name, each in pointers.items()}
    return replace(case, arguments=case.arguments | moved)


def test_generated_kernels_leave_the_same_memory(tmp_path):
    """One bundle has them all, each in two specialisations, so a launch must also find its own."""
    cases = [variant for case in map(generate, range(100, 110)) for variant in (case, shifted(case))]
    verdicts = list(examine_each(cases, rewrites={}, only=["the reference"]))
    cases = [case for case, verdict in zip(cases, verdicts, strict=True) if verdict.outcome == "agreed"]
    assert len(cases) >= 12
    with knobs.runtime.scope():
        knobs.runtime.num_threads = 1  # programs may overlap in what they write
        launches, kernels = [], {}
        for case in cases:
            compiled, expected = memory_after(case.kernel(), case, 0)
            launches.append((case, compiled, expected))
            kernels.setdefault(str(case.seed), []).append(compiled)
        aot.save(tmp_path / "all.tzb", kernels)
        bundle, rng = aot.load(tmp_path / "all.tzb"), random.Random(0)
        for case, compiled, expected in launches:
            for kernel in compiled, bundle[str(case.seed)]:
                keywords = rng.randrange(len(case.arguments))
                assert memory_after(kernel, case, keywords)[1] == expected, f"seed {case.seed}"
