import sys

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import DeviceAssertionError

X = np.int32([1, 2, 0])


def test_static_print(build, capsys):
    build("tl.static_print(tl.zeros((2, 3), tl.float16), N, f'{n}', sep='|')", N=4, n="i32")
    assert capsys.readouterr().out == "fp16[2, 3]|4|int32[]\n"


def test_debug_mode_lets_libdevice_wrap_but_not_its_caller(subject):
    inputs = {"lib": tl.extra.libdevice, "n": np.int32([-1, -(2**31)]), "x": np.float32(-0.0)}
    code = "lib.popc(n), lib.ffs(n), lib.nextafter(x, 1.0)"
    expected = np.int32([32, 1]), np.int32([1, 32]), np.nextafter(np.float32(0), np.float32(1))
    subject.check(code, expected, options={"debug": True}, **inputs)
    with pytest.raises(DeviceAssertionError, match="overflow detected"):
        subject.check("n - lib.popc(n)", np.int32([0, 0]), options={"debug": True}, **inputs)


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
