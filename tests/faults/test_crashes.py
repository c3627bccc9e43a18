"""What could end the process: a wild access says whose it was, and a division does not."""

import os
import signal

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

CRASHED = 0xC0000005 if os.name == "nt" else -signal.SIGSEGV

WILD = """
import ctypes, faulthandler
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

@terrazzo.jit
def runaway(x):
    tl.store(x + (1 << 50), 1, tl.program_id(0) > 100)

def crash():
    runaway[(1000,)](np.zeros(1))
"""


@pytest.mark.parametrize(
    ("steps", "tracebacks"),
    [
        ("crash()", 0),
        ("faulthandler.enable(); still_works(); crash()", 1),
        ("still_works(); faulthandler.enable(); crash()", 1),
        ("faulthandler.enable(); still_works(); faulthandler.disable(); crash()", 0),
    ],
)
def test_a_crash_names_its_kernel_once_and_faulthandler_still_speaks(script, steps, tracebacks):
    said = script(WILD + steps, status=CRASHED, TERRAZZO_NUM_THREADS=1 if tracebacks else 4).stderr
    assert said.count("the kernel runaway of ") == said.count("TERRAZZO_CHECK=1") == 1
    assert said.count("most recent call first") == tracebacks


def test_a_crash_elsewhere_is_not_blamed_on_a_kernel(script):
    steps = "still_works(); ctypes.c_char.from_address(8).value"
    assert "terrazzo" not in script(WILD + steps, status=CRASHED).stderr


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_division_by_zero_and_of_the_least_integer(mode, dtype):
    @terrazzo.jit
    def divide(a, b, out):
        i = tl.arange(0, 4)
        x, y = tl.load(a + i), tl.load(b + i)
        tl.store(out + i, x // y)
        tl.store(out + 4 + i, x % y)
        for k in range(4):
            tl.store(out + 8 + k, tl.load(a + k) // tl.load(b + k))
        for _ in range(0, 4, tl.load(b)):
            tl.store(out, 99)
        tl.store(out + 12 + i % tl.load(b).to(tl.int32), 1)

    least, minus_one = np.iinfo(dtype).min, -1 if np.iinfo(dtype).min else 1
    out = np.zeros(13, dtype)
    divide[(1,)](np.array([7, 0, least, 9], dtype), np.array([0, 0, minus_one, 2], dtype), out)
    assert out.tolist() == [7, 0, least, 4, 0, 0, 0, 1, 7, 0, least, 4, 1]
