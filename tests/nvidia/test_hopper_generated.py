"""Generated kernels for Hopper, simulated against the interpreter."""

import os

import pytest

from .hopper_kernels import Generated


@pytest.mark.parametrize("seed", range(1000, 1000 + int(os.environ.get("HOPPER_SEEDS", 3))))
def test_a_generated_kernel(seed, tmp_path, simulate, monkeypatch):
    simulate("sm90")
    Generated(seed).check(tmp_path, monkeypatch)
