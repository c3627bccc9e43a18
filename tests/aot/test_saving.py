"""A bundle keeps all that is saved or refuses it, and says nothing of the machine that made it."""

import base64
import gzip
import json
import runpy

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from needs import HERE, require
from terrazzo import aot
from terrazzo.errors import DeviceAssertionError, TargetError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernels.tzb"


def make(value):
    amount = tl.constexpr(value)

    @terrazzo.jit
    def add(out, n):
        tl.store(out, n + amount)

    return add


def added(value, n=2, dtype=np.int32, **options):
    return make(value).warmup(dtype, n, grid=(1,), **options)


def result(kernel, *args, dtype=np.int32, **kwargs):
    kernel[(1,)](out := np.zeros(4, dtype), *args, **kwargs)
    return out[0]


@terrazzo.jit
def count_warps(out):
    tl.store(out, tl.extra.cuda.num_warps())


def test_options_choose_among_configs(path, simulate):
    pytest.importorskip("terrazzo_nvidia")
    simulate("sm80")
    aot.save(path, [count_warps.warmup(np.int32, grid=(1,), num_warps=n) for n in (2, 8)])
    assert result(aot.load(path)["count_warps"]) == 8
    for warps in 4, 1:
        aot.save(path, [count_warps.warmup(np.int32, grid=(1,), num_warps=warps)], append=True)
    bundle = aot.load(path)
    assert [result(bundle["count_warps"], num_warps=n) for n in (1, 2, 8, None)] == [1, 2, 8, 4]
    assert [line.split()[-1] for line in str(bundle).splitlines()[1:]] == [
        f"num_warps={n}" for n in (2, 8, 4, 1)
    ]
    with pytest.raises(ValueError, match="compiled with num_warps=2, not 16"):
        result(bundle["count_warps"], num_warps=16)


@pytest.mark.parametrize("other", [{}, {"n": 16}, {"n": 1}, {"n": 0.5}, {"debug": True}], ids=str)
def test_functions_that_a_launch_could_confuse_are_refused(path, other):
    with pytest.raises(ValueError, match="different names"):
        aot.save(path, [added(10), added(20, **other)])
    assert not path.exists()
    aot.save(path, [added(10)])
    with pytest.raises(ValueError, match="replace=True"):
        aot.save(path, [added(20, **other)], append=True)
    assert result(aot.load(path)["add"], 2) == 12


def test_functions_of_one_name_that_take_different_tensors_are_kept(path):
    aot.save(path, [added(10), added(20, dtype=np.int64), added(10, n=16)])
    kernel = aot.load(path)["add"]
    assert [result(kernel, 16), result(kernel, 3), result(kernel, 3, dtype=np.int64)] == [26, 13, 23]


def test_naming_and_replacing(path):
    aot.save(path, {"add": [added(10), added(10, n=16)], "other": added(20)})
    aot.save(path, [added(30)], replace=True)
    bundle = aot.load(path)
    assert [result(bundle["add"], 16), result(bundle["other"], 2)] == [46, 22]


SOURCE = """
import terrazzo, terrazzo.language as tl

@terrazzo.jit(debug=True)
def small(x):
    tl.device_assert(tl.max(tl.load(x + tl.arange(0, 4))) < 10, "/ too large")
"""
PLUGINS = {"x86-64-v2": "terrazzo_cpu", "sm80": "terrazzo_nvidia", "gfx942": "terrazzo_amd"}


@pytest.fixture
def small(write):
    return runpy.run_path(str(write("secret folder/kernels.py", SOURCE)))["small"]


@pytest.mark.parametrize("arch", PLUGINS)
def test_no_folder_is_shipped(arch, small, path, simulate, tmp_path):
    plugin = pytest.importorskip(PLUGINS[arch])
    if arch == "sm80":
        require("ptxas")
    kernel = small.warmup(np.int32, grid=(1,), arch=arch)
    aot.save(path, [kernel])
    text = gzip.decompress(path.read_bytes().split(b"\n", 2)[2])
    (stored,) = json.loads(text)["kernels"]
    shipped = [text, *[base64.b64decode(output.get("base64", "")) for output in stored["outputs"].values()]]
    if arch != "gfx942" and HERE["linux"]:
        aot.export_c(kernel, tmp_path / "small.h")
        shipped += [(tmp_path / name).read_bytes() for name in ("small.h", "small.o")]
    for folder in (
        "secret folder",
        "site-packages",
        "terrazzo/language",
        str(tmp_path.parent),
        plugin.__path__[0],
    ):
        for spelling in (folder, json.dumps(folder)[1:-1]):
            assert not any(spelling.encode() in content for content in shipped), folder
    if arch != "x86-64-v2":
        simulate(arch)
        with pytest.raises(DeviceAssertionError, match=r'/ too large\n  File "kernels.py", line 6'):
            aot.load(path)["small"][(1,)](np.full(4, 10, np.int32))


def test_an_overridden_stage_is_not_swapped_for_the_original(small, path, write, monkeypatch):
    monkeypatch.setenv("TERRAZZO_ALWAYS_COMPILE", "1")  # a cached entry names another test's folder
    pytest.importorskip("terrazzo_nvidia")
    llir = small.warmup(np.int32, grid=(1,), arch="sm80").asm["llir"]
    edited = write("edited.llir", llir.replace("too large", "too LARGE"))
    with pytest.raises(TargetError, match="TERRAZZO_DISABLE_LINE_INFO"):
        aot.save(path, [small.warmup(np.int32, grid=(1,), arch="sm80", ir_override=str(edited))])
