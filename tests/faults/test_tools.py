"""An assembler that dies or hangs in the middle of a compilation."""

import shlex

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs
from terrazzo.plugin.tools import Tool, ToolError
from terrazzo.testing import fresh_triton_cache  # noqa: F401

pytestmark = pytest.mark.needs("shell", "ptxas")


@pytest.mark.usefixtures("fresh_triton_cache")
def test_the_error_names_the_tool_and_the_next_compilation_works(write, monkeypatch):
    real = shlex.quote(pytest.importorskip("terrazzo_nvidia.tools").Ptxas().locate().path)
    steps = f'[ "$1" = --version ] || eval "$FAULT"\nexec {real} "$@"'
    stand_in = write("a \"b\" 'c' %s $(d) é\n/ptxas", f"#!/bin/sh\n{steps}\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("TERRAZZO_PTXAS_PATH", str(stand_in))

    @terrazzo.jit
    def one(x):
        tl.store(x, 1)

    def compile_with(fault, timeout):
        def run(*args, **kwargs):  # the knob would also cut short the worker that runs LLVM
            with knobs.compilation.scope():
                knobs.compilation.timeout = timeout
                return run_tool(*args, **kwargs)

        monkeypatch.setattr(Tool, "run", run)
        monkeypatch.setenv("FAULT", fault)
        return one.warmup(np.int32, grid=(1,), arch="sm80")

    run_tool = Tool.run
    with pytest.raises(ToolError, match="ptxas was ended by signal 9"):
        compile_with("kill -9 $$", 60)
    with pytest.raises(ToolError, match=r"ptxas was stopped after 0\.2 s"):
        compile_with("exec sleep 30", 0.2)
    assert compile_with("", timeout=1e12).asm["cubin"].startswith(b"\x7fELF")
