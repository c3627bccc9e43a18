"""Generated kernels get one verdict from compiled code and from the interpreter, and keep their results.

For a long run: `python -m tests.checks.test_generated FIRST_SEED COUNT`.
"""

import collections
import sys

from terrazzo import interpreter, knobs
from terrazzo.errors import NaNError, RaceError
from terrazzo.runtime.checks.interpreted import CheckedFunction
from terrazzo_cpu.chips import host_chip
from terrazzo_cpu.driver import CPUDriver

from ..differential import compare
from ..differential.kernels import generate
from ..differential.oracle import Unspecified, with_checks


def outcome(launch, case):
    buffers, values, extents = case.memory()
    try:
        launch((case.programs, 1, 1), values, extents)
    except (NaNError, RaceError) as error:
        return (type(error).__name__, error.span), buffers
    return ("passed", None), buffers


def compare_verdicts(seed):
    case = generate(seed)
    function = compare._build(case)
    names = [parameter.name for parameter in function.parameters]
    try:
        _, memory = outcome(lambda *launch: interpreter.run(with_checks(function), *launch), case)
    except Unspecified:
        return "rejected"
    with knobs.runtime.scope():
        knobs.runtime.check_races = knobs.runtime.check_nans = True
        kernel = CPUDriver().load(*compare._compiled(host_chip().name, function), 0)
    expected, _ = outcome(lambda *launch: CheckedFunction(function, True, True)(*launch, names), case)
    actual, buffers = outcome(lambda grid, *rest: kernel(grid, 0, *rest, names), case)
    assert actual == expected, case
    assert actual[0] != "passed" or compare._difference(buffers, memory) is None, case
    return actual[0]


def test_verdicts_and_memory_are_the_interpreters():
    assert "passed" in list(map(compare_verdicts, range(2)))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(collections.Counter(map(compare_verdicts, range(first, first + count))))
