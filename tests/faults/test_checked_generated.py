"""Generated kernels, whose arguments are cut down until accesses fall outside them.

For a long run: `python -m tests.faults.test_checked_generated FIRST_SEED COUNT`.
"""

import collections
import random
import sys

from terrazzo import interpreter, knobs
from terrazzo_cpu.chips import host_chip
from terrazzo_cpu.driver import CPUDriver

from ..differential import compare
from ..differential.kernels import generate
from ..differential.oracle import Unspecified, with_checks

#: How many bytes on either side of its pointer an argument may reach.
ROOM = [0, 8, 64, 300, 2000, 10_000]


def outcome(launch, case, room):
    buffers, values, whole = case.memory()
    extents = [
        extent and (max(extent[0], value - below), min(extent[1], value + above))
        for extent, value, (below, above) in zip(whole, values, room, strict=True)
    ]
    try:
        launch((case.programs, 1, 1), values, extents)
    except interpreter.OutOfBoundsError as error:
        return str(error), buffers
    return None, buffers


def compare_verdicts(seed):
    case, rng, counts = generate(seed), random.Random(seed), collections.Counter()
    function = compare._build(case)
    reference, names = with_checks(function), [parameter.name for parameter in function.parameters]
    with knobs.runtime.scope():
        knobs.runtime.check, knobs.runtime.num_threads = True, 1
        kernel = CPUDriver().load(*compare._compiled(host_chip().name, function), 0)
        for attempt in range(6):
            room = [[rng.choice([1 << 30] * 2 * (6 - attempt) + ROOM * attempt) for _ in "<>"] for _ in names]
            try:
                expected, memory = outcome(lambda *launch: interpreter.run(reference, *launch), case, room)
            except Unspecified:
                continue
            actual, buffers = outcome(lambda grid, *rest: kernel(grid, 0, *rest, names), case, room)
            if actual and "overflows" in actual:  # the interpreter does not look for these
                counts["overflowed"] += 1
                continue
            assert (actual, compare._difference(buffers, memory)) == (expected, None), f"{case}\n{room}"
            counts["refused" if expected else "passed"] += 1
    return counts


def test_verdicts_and_memory_are_the_interpreters():
    counts = sum(map(compare_verdicts, range(3)), collections.Counter())
    assert counts["refused"] >= 3 and counts["passed"] >= 3


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(compare_verdicts, range(first, first + count)), collections.Counter()))
