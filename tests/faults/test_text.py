"""Names, messages and paths stay text on their way through LLVM IR, PTX, assembly, C and tools' commands."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from needs import HERE
from terrazzo import aot, knobs

AWKWARD = "a \"b\" 'c' 100%s %n \\0A {d} $(e) `f`; // */ é😀\n\t.entry g"
SOURCE = f"""\
import terrazzo, terrazzo.language as tl

@terrazzo.jit(repr=lambda _: {AWKWARD.replace(".", "")!r}, debug=True)
def größe(données, é, NOTE: tl.constexpr = {AWKWARD!r}):
    tl.device_print({AWKWARD!r}, tl.load(données))
    tl.device_assert(é < 5, {AWKWARD!r})
    tl.store(données, é)
"""


@pytest.mark.parametrize("arch", ["cpu", "checked", "sm80", "gfx942"])
def test_awkward_text(arch, tmp_path, write, simulate, monkeypatch, capfd):
    folder = re.sub("/" if HERE["posix files"] else '[/"\\\\*\n\t]', "", AWKWARD)
    if arch in ("sm80", "gfx942"):
        pytest.importorskip("terrazzo_nvidia" if arch == "sm80" else "terrazzo_amd")
        simulate(arch)
    monkeypatch.setenv("TERRAZZO_CHECK", str(int(arch == "checked")))
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path / folder))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / folder))
    path = write(f"{folder}/-{folder}.py", SOURCE)
    hits = []
    with knobs.compilation.scope():
        knobs.compilation.listener.add(lambda cache_hit, **_: hits.append(cache_hit))
        for _ in ("compiled", "cached"):
            kernel, x = runpy.run_path(str(path))["größe"], np.int32([7])
            compiled = kernel[(1,)](x, 3, num_warps=1)
            assert x[0] == 3 and compiled.name == AWKWARD.replace(".", "")
            assert AWKWARD in capfd.readouterr().out
            with pytest.raises(AssertionError) as failure:
                kernel[(1,)](x, 9, num_warps=1)
            assert AWKWARD in str(failure.value) and str(path) in str(failure.value)
            capfd.readouterr()
    assert hits == [False, True]
    assert compiled.kernel.startswith(b"\x7fELF") or sys.platform == "darwin"


@pytest.mark.needs("elf toolchain")
def test_awkward_text_in_c(tmp_path, write):
    folder = AWKWARD.replace("/", "")
    kernel = runpy.run_path(str(write(f"{folder}*/{folder}.py", SOURCE)))["größe"]
    aot.export_c(kernel.warmup(np.int32, 3, grid=(1,)), tmp_path / f"{folder}*" / "kernel.h")
    main = """
        #include <stdio.h>
        #include "kernel.h"
        int main(void) {
          static __attribute__((aligned(16))) int32_t x[1];
          return kernel_launch(1, 1, 1, 1, x, 3) || puts(kernel_error(kernel_launch(1, 1, 1, 1, x, 9))) < 0;
        }"""
    place = write(f"{folder}*/main.c", main).parent
    subprocess.run(
        ["gcc", "-Wall", "-Werror", "main.c", "kernel.o", "-pthread", "-lm"], cwd=place, check=True
    )
    said = subprocess.check_output([place / "a.out"], encoding="utf-8", timeout=60)
    assert said.count(AWKWARD) >= 3  # two prints and the assertion
