"""Enough of the language's tests to run every op. `tox -e gpus` runs them all, for every chip."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent

#: No kernel has these as it leaves the front end: passes make them, or they are the interpreter's.
NOT_FROM_KERNELS = ["guarded", "host_call", "patch"]


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
def test_a_sample_with_every_op_passes_in_the_simulator(python, tmp_path, arch):
    tests = HERE.parent / "language", HERE / "test_foreign.py"
    python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "--arch", arch, "--sample-ops", "missed.json"
    )
    assert json.loads((tmp_path / "missed.json").read_text()) == {arch: NOT_FROM_KERNELS}
