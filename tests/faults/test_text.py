"""Names, messages and paths stay text on their way through LLVM IR, PTX, assembly and tools' commands."""

import runpy

import numpy as np
import pytest
from terrazzo import knobs

AWKWARD = "a \"b\" 'c' 100%s %n \\0A {d} $(e) `f`; // */ é😀\n\t.entry g"
SOURCE = f"""\
import terrazzo, terrazzo.language as tl

@terrazzo.jit(repr=lambda _: {AWKWARD.replace(".", "")!r}, debug=True)
def größe(données, é):
    tl.device_print({AWKWARD!r}, tl.load(données))
    tl.device_assert(é < 5, {AWKWARD!r})
    tl.store(données, é)
"""


@pytest.mark.parametrize("arch", ["cpu", "checked", "sm80", "gfx942"])
def test_awkward_text(arch, tmp_path, write, simulate, monkeypatch, capfd):
    folder = AWKWARD.replace("/", "")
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
    assert compiled.kernel.startswith(b"\x7fELF")
