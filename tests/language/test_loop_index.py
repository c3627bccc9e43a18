"""A loop's index after the loop. Python, running the same lines, is the reference."""

import itertools

import numpy as np
import pytest
from terrazzo.errors import CompilationError
from terrazzo.ir import ops
from terrazzo.testing.conformance.snippets import define

LOOPS = {
    "up": "for i in range(a, b):\n  pass",
    "down": "for i in tl.range(b, a, -2, num_stages=2):\n  pass",
    "run-time step": "for i in range(a, b, step):\n  pass",
    "unrolled": "for i in tl.static_range(7, 0, -3):\n  pass",
    "break": "for i in range(a, b, step):\n  if i % 3 == 2:\n    break",
    "continue": "for i in range(a, b):\n  if i % 2 == 0:\n    continue\n  i += 100",
    "return": "for i in range(a, b):\n  if i == 5:\n    return",
    "earlier value": "i = a - 50\nfor i in range(a, b):\n  pass",
    "earlier constexpr": "for i in tl.static_range(4):\n  pass\nfor i in range(a, b):\n  pass",
    "earlier and wider": "i = 1 << 40\nfor i in range(a, b):\n  pass",
    "widened by the body": "i = -1\nfor i in range(a, b):\n  i = i + wide",
    "assigned": "for i in range(a, b):\n  i = i * 3 + wide",
    "bound of the next loop": "for i in range(a, b):\n  pass\nfor i in range(i, b + 2):\n  pass",
    "next trip": "i = t = 9\nfor j in range(3):\n  t += i\n  for i in range(a, b):\n    pass\ni = t",
    "inner": "for j in range(a, b):\n  for i in range(j, b - 2):\n    pass",
    "inner and wide": "for j in range(a, b):\n  for i in range(wide, wide + j):\n    pass",
    "inner and unrolled": "for j in range(a, b):\n  for i in tl.static_range(3):\n    pass",
    "inner and skipped": "for j in range(a, b):\n  if j > 3:\n    continue\n  for i in range(j):\n    pass",
    "innermost": "while a < b:\n  a += 2\n  for j in range(a):\n    for i in range(j, 3):\n      pass",
    "same name": "for i in range(a, b):\n  for i in range(i, 4):\n    pass",
}


class PlainLanguage:
    range = static_range = staticmethod(lambda *bounds, **hints: range(*bounds))
    store = staticmethod(np.ndarray.fill)


@pytest.mark.parametrize("code", LOOPS.values(), ids=LOOPS)
def test_the_index_has_pythons_value_or_else_zero(mode, code):
    parameters, code = ["out", "a", "b", "step", "wide"], f"{code}\ntl.store(out, i)"
    kernel = define(parameters, code)
    python = define(parameters, f"i = 0\n{code}", {"tl": PlainLanguage}).fn
    for a, b, step in itertools.product([2, 7], [-3, 2, 5, 9], [-2, 3]):
        got, expected = np.full((2, 1), -99, np.int64)
        kernel[(1,)](got, a, b, step, 1 << 33)
        python(expected, a, b, step, 1 << 33)
        assert got == expected, (a, b, step)


@pytest.mark.parametrize(
    "after",
    [
        "pass",
        "for i in range(n):\n  n + i",
        "for j in range(n):\n  i = tl.arange(0, 4)\n  i + 1",
        "if n > 2:\n  i = 0.5\n  i + 1",
        "[i for i in (1, 2)]",
    ],
)
def test_an_index_that_is_not_read_ends_with_its_loop(build, after):
    function = build(f"for i in range(n):\n  n + i\n{after}", n="i32")
    assert not any(op.results for op in function.body.walk() if op.kind is ops.for_)


def test_an_index_with_two_types_cannot_be_read(build):
    with pytest.raises(CompilationError, match="before the loop that it indexes"):
        build("i = tl.arange(0, 4)\nfor i in range(n):\n  pass\ni + 1", n="i32")


def test_an_index_may_end_as_a_tile(subject):
    code = "for i in range(n):\n  i = i * 4 + tl.arange(0, 4)\ni"
    subject.check(code, np.arange(8, 12, dtype=np.int32), n=np.int32(3))
