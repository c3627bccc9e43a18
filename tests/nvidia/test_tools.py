"""Choosing among assemblers, with scripts that stand for them."""

import json

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import TargetError
from terrazzo.plugin.tools import Candidate, ToolError
from terrazzo_nvidia import tools
from terrazzo_nvidia.chips import CHIPS

pytestmark = pytest.mark.needs("shell", "ptxas")


@pytest.fixture
def ptxas(write):
    """`ptxas(version, body)`: the path of a script that has this version, and otherwise runs `body`."""

    def make(version, body="exit 1"):
        banner = f"Cuda compilation tools, release {version}, V{version}.1"
        path = write(f"{version}/ptxas", f'#!/bin/sh\n[ "$1" = --version ] && exec echo "{banner}"\n{body}\n')
        path.chmod(0o755)
        return str(path)

    return make


def fresh_kernel():
    @terrazzo.jit
    def one(x):
        tl.store(x, 1)

    return one


def test_those_that_do_not_fit_are_passed_over_with_a_reason(ptxas, cuda, write, monkeypatch):
    cuda["version"] = 12080
    paths = ["/nowhere/ptxas", str(write("ptxas", "text")), ptxas("12.4"), ptxas("13.0"), ptxas("12.9")]
    monkeypatch.setattr(tools.Ptxas, "candidates", lambda _: [Candidate(path, "here") for path in paths])
    found, passed_over = tools.Ptxas(CHIPS[120]).search()
    assert (found.path, found.version) == (paths[4], (12, 9, 1)) and list(passed_over) == paths[1:4]
    for reason, words in zip(
        passed_over.values(), ["cannot be run", "too old for sm_120a", "CUDA 12.8"], strict=True
    ):
        assert words in reason
    assert tools.Ptxas(CHIPS[80]).locate().path == paths[2]


def test_the_knobs_choice_is_never_replaced(ptxas, monkeypatch, python):
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/nowhere/ptxas")
    with pytest.raises(TargetError, match=r"(?s)no usable ptxas.*/nowhere/ptxas: does not exist"):
        fresh_kernel().warmup(np.int32, grid=(1,), arch="sm80")
    assert "passed over /nowhere/ptxas: does not exist" in python("-m", "terrazzo", "targets").stdout
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", ptxas("13.1"))
    assert tools.Ptxas(CHIPS[100]).locate().version == (13, 1, 1)


def test_targets_shows_the_tools(python):
    plugins = {
        each["name"]: each for each in json.loads(python("-m", "terrazzo", "targets", "--json").stdout)
    }
    assert plugins["nvidia"]["tools"][0]["path"] == tools.Ptxas().locate().path


def test_the_version_is_in_the_cache_key_and_decides_the_ptx(ptxas, monkeypatch):
    real = tools.Ptxas().locate().path
    kernels = []
    for version in ("12.4", "12.6"):
        path = ptxas(version, f'exec "{real}" "$@"')
        monkeypatch.setattr(tools.Ptxas, "candidates", lambda _, path=path: [Candidate(path, "here")])
        kernels.append(fresh_kernel().warmup(np.int32, grid=(1,), arch="sm80"))
    assert kernels[0].hash != kernels[1].hash
    assert ".version 8.4" in kernels[0].asm["ptx"] and ".version 8.5" in kernels[1].asm["ptx"]


@pytest.mark.parametrize(
    ("body", "message"),
    [("exec sleep 60", "stopped after 0.2 s"), ("kill -9 $$", "signal 9"), ("exit 0", "wrote no output")],
)
def test_a_tool_that_misbehaves(ptxas, monkeypatch, body, message):
    monkeypatch.setenv("TERRAZZO_PTXAS_PATH", ptxas("12.9", body))
    if "sleep" in body:
        monkeypatch.setenv("TERRAZZO_COMPILE_TIMEOUT", "0.2")
    with pytest.raises(ToolError, match=message):
        tools.Ptxas().run([], {}, "kernel.cubin")


def test_without_a_disassembler_only_sass_is_missing(monkeypatch):
    monkeypatch.setenv("TERRAZZO_NVDISASM_PATH", "/nowhere/nvdisasm")
    monkeypatch.setenv("TERRAZZO_CUOBJDUMP_PATH", "/nowhere/cuobjdump")
    compiled = fresh_kernel().warmup(np.int32, grid=(1,), arch="sm80")
    with pytest.raises(TargetError, match=r"install terrazzo-nvidia\[sass\]"):
        compiled.asm["sass"]


def test_cuobjdump_disassembles_where_nvdisasm_is_not_found(monkeypatch):
    if not tools.Cuobjdump().search().found:
        pytest.skip("needs cuobjdump")
    monkeypatch.setenv("TERRAZZO_NVDISASM_PATH", "/nowhere/nvdisasm")
    assert "STG" in fresh_kernel().warmup(np.int32, grid=(1,), arch="sm80").asm["sass"]
