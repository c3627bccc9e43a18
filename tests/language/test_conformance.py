"""The conformance suite, as `terrazzo conform` runs it, but in this process and in every `mode`."""

import numpy as np
import pytest
from terrazzo.testing.conformance.catalog import cases

CASES = [
    pytest.param(case, id=name, marks=[pytest.mark.fails_an_assertion] * case.fails_an_assertion)
    for name, case in cases().items()
]


@pytest.mark.parametrize("case", CASES)
def test_case(subject, case):
    case.run(subject)


@pytest.fixture
def on_the_host(mode):
    """The CPU and the interpreter promise more than the suite asks of every target."""
    if mode not in ("cpu", "interpreter"):
        pytest.skip("a GPU does not promise this")


@pytest.mark.parametrize("precision", ["tf32", "bf16x3", "tf32x3"])
def test_the_host_multiplies_float32_in_full_precision(on_the_host, subject, precision):
    a = np.random.default_rng(0).uniform(1, 2, (8, 8)).astype(np.float32)
    subject.check(f"tl.dot(a, a, input_precision={precision!r})", a @ a, rtol=1e-6, a=a)


def test_the_host_prints_in_order(on_the_host, subject):
    x = np.int32([5, 4])
    with subject.printed() as lines:
        subject.check("tl.device_print('x', x)\ntl.device_print('end')\nx", x, x=x)
    assert lines == ["pid (0, 0, 0) idx (0) x: 5", "pid (0, 0, 0) idx (1) x: 4", "pid (0, 0, 0) end"]
