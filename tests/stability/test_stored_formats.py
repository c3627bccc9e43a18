"""Files that an earlier release wrote, and that must keep opening. Add to them; never make them again.

A cache entry has its sample in tests/runtime, and a bundle in tests/aot.
"""

import collections
import enum
import importlib
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import ir, knobs
from terrazzo.cli import _profile
from terrazzo.host.systems import system
from terrazzo.runtime.arguments.constants import constant_key

STORED = Path(__file__).with_name("stored")
FORM = (tl.float32, 2.5)

on_x86 = pytest.mark.skipif(
    (system.name, system.machine) != ("linux", "x86_64"), reason="the sample is for Linux on x86-64-v2"
)


def check(launch):
    x, out = np.arange(400, dtype=np.float32), np.zeros(2, np.float32)
    launch(x, out, 20)
    assert out.tolist() == (x[:40].reshape(2, 20).sum(1) * 2.5).tolist()
    with pytest.raises(AssertionError, match=r'(?s)too wide.*summing\.py", line 13'):
        launch(x, out, 101)


def test_the_text_of_the_ir():
    check(terrazzo.compile(STORED / "row_sums.ttir")[(2,)])


def test_the_text_of_the_ir_with_a_descriptor_that_only_names_show():
    function = ir.parse((STORED / "copy_block.ttir").read_text())
    assert function.descriptors == [ir.DescriptorPositions(base=0, rank=2)]
    assert [parameter.argument for parameter in function.parameters] == ["source"] * 6 + ["pair"] * 2
    x, out = np.arange(256, dtype=np.float32).reshape(16, 16), np.zeros((16, 16), np.float32)
    terrazzo.compile(STORED / "copy_block.ttir")[(1,)](x, 16, 16, 16, 1, False, out, 16)
    assert (out == x).all()


@on_x86
def test_a_pickled_kernel():
    check(pickle.loads((STORED / "row_sums.pickle").read_bytes())[(2,)])


@on_x86
def test_specialization_data(monkeypatch):
    monkeypatch.syspath_prepend(STORED)
    row_sums = importlib.import_module("summing").row_sums
    del sys.modules["summing"]
    kernel = row_sums.preload((STORED / "specialization.json").read_text())
    options = {"arch": "x86-64-v2", "debug": True, "num_warps": 2}
    assert row_sums.warmup(np.float32, np.float32, 20, FORM, grid=(2,), **options) is kernel
    check(kernel[(2,)])


@on_x86
def test_the_result_of_a_tuning(monkeypatch, tmp_path):
    shutil.copytree(STORED / "tuned", tmp_path / "terrazzo")
    monkeypatch.syspath_prepend(STORED)
    row_sums, events = importlib.import_module("summing").row_sums, []
    del sys.modules["summing"]
    tuner = terrazzo.autotune(
        [terrazzo.Config({"FORM": (dtype, 2.5)}) for dtype in (tl.float64, tl.float32)], ["width"]
    )(row_sums)
    with knobs.cache.scope(), knobs.runtime.scope(), knobs.autotuning.scope():
        knobs.cache.dir, knobs.runtime.override_arch, knobs.runtime.num_threads = (
            str(tmp_path),
            "x86-64-v2",
            1,
        )
        knobs.autotuning.listener = lambda cache_hit, **_: events.append(cache_hit)
        tuner[(2,)](np.ones(400, np.float32), out := np.zeros(2, np.float32), 20)
    assert events == [True] and out.tolist() == [50, 50]


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize(
    ("constant", "key"),
    [
        ((2, 2.0, True, None, "a"), "tuple(2, 2.0, True, None, 'a')"),
        ({"a": [tl.float16]}, "dict(tuple('a', list(fp16)))"),
        (Mode.FAST, "Mode('FAST', 1)"),
        (collections.namedtuple("Tile", "m n")(1, 2), "Tile('m', 'n', 1, 2)"),
        (np.float32, "type('numpy', 'float32', 'float32', True)"),
    ],
)
def test_the_keys_that_tunings_are_stored_under(constant, key):
    assert constant_key(constant) == key


def test_a_profiles_records():
    summary, events = _profile._Summary(), list(_profile._events(STORED))
    for event in events:
        summary.add(event)
    assert [event["cat"] for event in events] == ["compile", "launch"]
    assert "row_sums" in str(summary)
