"""What each operating system must do for terrazzo. These run on all of them."""

import ctypes
import mmap
import os
import pathlib
import re
import subprocess
import sys
import threading

import llvmlite.binding
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from pages import protect
from rounding import downward
from terrazzo.host.memory import mapped_ranges
from terrazzo.host.systems import system
from terrazzo.runtime import cache

ROOT = pathlib.Path(__file__).parents[2]


def test_only_the_layer_asks_which_system_this_is():
    asks = r"sys\.platform|os\.(name|uname|fork)\b|platform\.machine\(\) *[=!]|DLL\(None\)|[\"']/proc/|windll"
    files = [*ROOT.glob("core/terrazzo/**/*.py"), *ROOT.glob("plugins/*/terrazzo_*/**/*.py")]
    found = [path for path in files if re.search(asks, path.read_text("utf-8"))]
    assert found and [path for path in found if path.parent.name != "systems"] == []


def test_what_is_mapped_and_what_can_be_touched():
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
    pages = [memory.ctypes.data + page * mmap.PAGESIZE for page in range(3)]
    protect(pages[1], readable=True)
    protect(pages[2])
    for writing, expected in enumerate([[True, True, False, False], [True, False, False, False]]):
        assert [system.accessible(address + 5, writing) for address in (*pages, 0)] == expected
        inside = np.searchsorted(mapped_ranges()[writing], [*pages, 0], "right") % 2
        assert inside.tolist() == expected
    assert 0 < system.free_memory() <= system.total_memory()


def test_libraries_and_their_functions():
    llvmlite.binding.get_process_triple()
    assert any("llvmlite" in os.path.basename(path) for path in system.loaded_libraries())
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(system.function_address("abs"))(-3) == 3
    assert system.function_address("Py_DecRef") and system.function_address("no_such_function") is None


def test_a_file_that_is_being_read_is_replaced(write):
    old, new = write("old", "1"), write("new", "2")
    with old.open() as reader:
        threading.Timer(0.02, reader.close).start()
        system.replace_file(str(new), str(old))
    assert old.read_text() == "2"


def test_kernels_names_need_not_suit_the_file_system(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path / "größe 漢字"))
    names = ["aux.obj", "NUL", "a:b", "a?b", "x" * 150 + "1.obj", "x" * 150 + "2.obj"]
    manager = cache.get_cache_manager("ab" * 32)
    manager.put_group("con.json", {name: manager.put(name, name) for name in names})
    stored = cache.get_cache_manager("ab" * 32).get_group("con.json")
    assert {name: pathlib.Path(path).read_text() for name, path in stored.items()} == {x: x for x in names}


SLEEPER = "print('started', flush=True); import time; time.sleep(200)"


def test_killing_a_detached_process_ends_its_children():
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SLEEPER!r}], stdout=sys.stdout)"
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE, **system.detached) as child:
        assert child.stdout.readline().strip() == b"started"
        system.kill_detached(child)
        child.communicate(timeout=60)  # the pipe closes when the last of them has ended


def test_a_program_ends_with_the_command_that_runs_it():
    command = [sys.executable, "-m", "terrazzo", "run", "-c", SLEEPER]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"started"
        child.kill()
        child.communicate(timeout=60)


def test_constants_fold_in_the_default_environment_whatever_the_threads():
    @terrazzo.jit
    def third(out):
        tl.store(out, tl.div_rn(tl.full((), 1, tl.float32), 3.0))

    with downward():
        third[(1,)](out := np.zeros(1, np.float32))
        after = np.float32(1) / np.float32(3)
    assert (out.view(np.int32)[0], after.view(np.int32)) == (0x3EAAAAAB, 0x3EAAAAAA)


def test_a_long_line_is_printed_whole(capfd):
    """Its buffer spans several pages of the stack, which Windows must be told of one by one."""

    @terrazzo.jit
    def say(x, PREFIX: tl.constexpr):
        tl.device_print(PREFIX, tl.load(x))

    say[(1,)](np.float64([-1e308]), prefix := "é%" * 7000)
    assert capfd.readouterr().out == f"pid (0, 0, 0) idx () {prefix}: {-1e308:f}\n"


def test_a_command_prints_a_path_that_its_output_cannot_encode(python):
    done = python("-m", "terrazzo", "cache", "info", TERRAZZO_CACHE_DIR="漢", PYTHONIOENCODING="cp1252")
    assert "\\u6f22" in done.stdout


@pytest.mark.needs("linux")
def test_another_system_is_refused_by_name(python):
    code = "import sys, terrazzo.errors; sys.platform = 'freebsd14'; import terrazzo.host.systems"
    assert "runs on Linux, macOS, Windows, and this is freebsd14" in python("-c", code, status=1).stderr
