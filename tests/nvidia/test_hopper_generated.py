"""Generated kernels for Hopper, simulated against the interpreter."""

import os
from unittest import mock

import numpy as np
import pytest
from terrazzo.codegen.simt.emitter import context
from terrazzo_nvidia.writer import PTXWriter

from ..simt import paper, recurrences, reuses
from .hopper_kernels import Generated


@pytest.mark.parametrize("seed", range(1000, 1000 + int(os.environ.get("HOPPER_SEEDS", 3))))
def test_a_generated_kernel(seed, tmp_path, simulate, monkeypatch):
    simulate("sm90")
    Generated(seed).check(tmp_path, monkeypatch)


def test_loops_that_take_the_number_of_a_thread_afresh(tmp_path, simulate, monkeypatch):
    """As long ones do. This kernel has a producer, whose threads are numbered after the others."""
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(context, "_LONG_LOOP", 0)
    with mock.patch.object(PTXWriter, "opaque", autospec=True, side_effect=PTXWriter.opaque) as opaque:
        Generated(5).check(tmp_path, monkeypatch)
    assert opaque.called


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOPPER_SEEDS", 3))))
@pytest.mark.parametrize("generator", [recurrences, reuses], ids=["recurrence", "reuse"])
def test_a_loop_that_may_write_what_it_reads(generator, seed, simulate, monkeypatch):
    simulate("sm90")
    code, arguments, stages = generator.generate(seed, size=64)
    kernel, simulated = paper.kernel_of(code, arguments), paper.copies_of(arguments)
    assert "wgmma" in kernel[(1,)](**simulated, num_stages=stages).asm["ptx"]
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    kernel[(1,)](**arguments)
    np.testing.assert_equal(simulated, arguments)
