import os
import subprocess
import sys

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import DeviceAssertionError
from terrazzo.interpreter import OutOfBoundsError


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")


@terrazzo.jit
def fetch(pointer, offsets):
    return tl.load(pointer + offsets)


@terrazzo.jit
def copy(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, fetch(source, offsets))


def test_print_shows_arrays(capsys):
    @terrazzo.jit
    def kernel(x, BLOCK: tl.constexpr):
        tile = tl.load(x + tl.arange(0, BLOCK))
        for i in range(2):
            print("step", i, tile * (i + 1), f"of {BLOCK}, sum {tl.sum(tile.to(tl.float32)):.2f}")

    kernel[(1,)](np.array([1, 2.5], np.float16), 2)
    assert capsys.readouterr().out.splitlines() == [
        "step 0 [1.  2.5] of 2, sum 3.50",
        "step 1 [2. 5.] of 2, sum 3.50",
    ]


def test_breakpoint_opens_pdb_in_the_kernel(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, terrazzo, terrazzo.language as tl\n"
        "@terrazzo.jit\n"
        "def double(x, BLOCK: tl.constexpr):\n"
        "    pid = tl.program_id(0)\n"
        "    pointers = x + pid * BLOCK + tl.arange(0, BLOCK)\n"
        "    tile = tl.load(pointers)\n"
        "    if pid == 1:\n"
        "        breakpoint()\n"
        "    tl.store(pointers, tile * 2)\n"
        "x = np.arange(4)\n"
        "double[(2,)](x, 2)\n"
        "print('result', x)\n"
    )
    commands = "p 'seen', int(pid), tile.tolist(), BLOCK, np.diff(pointers).tolist()\np pointers\nc\n"
    environment = os.environ | {"PYTHONBREAKPOINT": "", "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, script], input=commands, env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert f"{os.path.normcase(script)}(" in done.stdout and ")double()" in done.stdout
    assert "('seen', 1, [2, 3], 2, [8])" in done.stdout and "(Pdb) array([" in done.stdout
    assert "result [0 2 4 6]" in done.stdout


def test_an_overrun_names_the_line_the_program_the_lane_and_the_argument():
    source, target = np.split(np.zeros(14, np.float32), [6])
    with pytest.raises(OutOfBoundsError) as caught:
        copy[(2,)](source, target, 4)
    message = str(caught.value)
    assert "program (1, 0, 0), lane [2]: element 6 is outside the argument 'source'" in message
    assert message.index("fetch(source, offsets)") < message.index("tl.load(pointer + offsets)")


def test_a_torch_view_ends_where_it_does():
    torch = pytest.importorskip("torch")
    whole = torch.arange(16.0).reshape(4, 4)
    copy[(1,)](whole[2:], whole[:2], 8)
    assert whole[0].tolist() == [8, 9, 10, 11]
    with pytest.raises(OutOfBoundsError, match="argument 'target', which spans 4 elements"):
        copy[(1,)](whole, whole[1], 8)


def test_a_table_of_pointers():
    @terrazzo.jit
    def kernel(table, out):
        pointers = tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.float64))
        tl.store(out + tl.arange(0, 2), tl.load(pointers + 1))

    first, second, out = np.array([1.0, 2]), np.array([3.0, 4]), np.zeros(2)
    kernel[(1,)](np.array([first.ctypes.data, second.ctypes.data]), out)
    assert out.tolist() == [2, 4]


def test_a_failed_assertion_names_its_program():
    @terrazzo.jit(debug=True)
    def kernel():
        tl.device_assert(tl.program_id(1) < 2, "too far")

    with pytest.raises(DeviceAssertionError, match=r"program \(0, 2, 0\): too far"):
        kernel[(1, 3)]()
