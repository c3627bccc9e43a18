"""Rounding once, in each mode, against mpmath's arithmetic at the same precision."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
from mpmath import libmp
from terrazzo.simulator import floats

MODES = {"rn": "n", "rz": "d", "rm": "f", "rp": "c"}
DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
OPERATIONS = {
    "add": (2, libmp.mpf_add),
    "multiply": (2, libmp.mpf_mul),
    "divide": (2, libmp.mpf_div),
    "sqrt": (1, libmp.mpf_sqrt),
    "fma": (3, lambda a, b, c, bits, mode: libmp.mpf_add(libmp.mpf_mul(a, b), c, bits, mode)),
}


def precision(dtype):
    return ml_dtypes.finfo(dtype).nmant + 1


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_round_once(name, dtype, rounding):
    arity, reference = OPERATIONS[name]
    rng = np.random.default_rng(0)
    signs = 1 if name == "sqrt" else rng.choice([-1, 1], (arity, 200))
    operands = (rng.uniform(0.25, 8, (arity, 200)) * signs).astype(dtype)
    rows = [[mpmath.mpf(x)._mpf_ for x in row] for row in operands.astype(np.float64).T.tolist()]
    expected = [libmp.to_float(reference(*row, precision(dtype), MODES[rounding])) for row in rows]
    assert getattr(floats, name)(*operands, rounding).astype(np.float64).tolist() == expected


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_wide_integers_round_once(dtype, rounding):
    numbers = [sign * (2**62 + 2**k + nudge) for k in (9, 38, 54) for nudge in (-1, 0, 1) for sign in (1, -1)]
    expected = [libmp.to_float(libmp.from_int(n, precision(dtype), MODES[rounding])) for n in numbers]
    assert floats.from_integer(np.array(numbers), dtype, rounding).astype(np.float64).tolist() == expected


def test_fma_is_not_fooled_by_a_sum_that_f64_rounds_to_a_tie():
    a, b, c = (np.array([x], np.float32) for x in (1 + 2**-12, 1 + 2**-12, 2**-80))
    assert floats.fma(a, b, c)[0] == np.float32(1 + 2**-11 + 2**-23)
    assert floats.fma(a, b, -c)[0] == np.float32(1 + 2**-11)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("rn", [np.inf, -np.inf, 0.0]),
        ("rz", [65504, -65504, 0.0]),
        ("rm", [65504, -np.inf, 0.0]),
        ("rp", [np.inf, -65504, 2**-24]),
    ],
)
def test_the_ends_of_the_range(rounding, expected):
    with np.errstate(over="ignore"):
        assert floats.round_to(np.array([1e6, -1e6, 1e-9]), np.float16, rounding).tolist() == expected
