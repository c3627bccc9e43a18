import sys

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import DeviceAssertionError

DEBUG = {"debug": True}
X = np.int32([1, 2, 0])


def test_device_print(check, mode, capfd):
    check("tl.device_print('x', x[:2])\ntl.device_print('bits:', x[0], hex=True)\nx", X, x=X)
    lines = ["idx (0) x: 1", "idx (1) x: 2", "idx () bits: 0x00000001"]
    arrange = list if mode in ("cpu", "interpreter") else sorted  # a GPU's threads print in any order
    assert arrange(capfd.readouterr().out.splitlines()) == arrange(f"pid (0, 0, 0) {line}" for line in lines)


def test_static_print(build, capsys):
    build("tl.static_print(tl.zeros((2, 3), tl.float16), N, f'{n}', sep='|')", N=4, n="i32")
    assert capsys.readouterr().out == "fp16[2, 3]|4|int32[]\n"


@pytest.mark.fails_an_assertion
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tl.device_assert(x > 0, 'needs positives')", "needs positives"),
        ("assert x > 0, 'needs positives'", "needs positives"),
        ("tl.expect_zero(x, x < 2)", "not zero"),
    ],
)
def test_assertions_fail_in_debug_mode(check, statement, message):
    with pytest.raises(DeviceAssertionError, match=message) as caught:
        check(f"{statement}\nx", X, options=DEBUG, x=X)
    assert statement in str(caught.value)


def test_assertions_skip_masked_lanes_and_normal_mode(check):
    check("tl.device_assert(x > 0, mask=x != 0)\ntl.expect_zero(x, x < 1)", X, options=DEBUG, x=X)
    check("tl.device_assert(x > 0)\nx", X, x=X)


def test_hints_keep_values(check):
    code = """
        tl.assume(n > 0)
        i = tl.max_contiguous(tl.multiple_of(n + tl.arange(0, 4), 4), 4)
        tl.max_constancy(i // 2, 2), tl.multiple_of(16, 16)
    """
    check(code, (np.int32([4, 4, 5, 5]), np.int32(16)), n=np.int32(8))


@terrazzo.jit
def inspected(X, STOP: tl.constexpr):
    x = tl.load(X + tl.arange(0, 3))
    if STOP:
        breakpoint()
    print("x is", x, f"and sums to {tl.sum(x):03d}", (x[0], STOP)[1], end="!")


def test_print_shows_arrays_in_the_interpreter(monkeypatch, capsys):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    inspected[(1,)](X, False)
    assert capsys.readouterr().out == "x is [1 2 0] and sums to 003 False!"


def test_breakpoint_stops_in_a_frame_with_the_variables(monkeypatch):
    seen = []

    def debugger():
        frame = sys._getframe(1)
        seen.append(
            (frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, frame.f_locals["x"].tolist())
        )

    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    monkeypatch.setattr(sys, "breakpointhook", debugger)
    inspected[(1,)](X, True)
    assert seen == [(__file__, "inspected", inspected.starting_line_number + 3, [1, 2, 0])]
